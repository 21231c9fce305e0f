apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  completionMode: Indexed
  # The number of nodes stands here twice, and twice below: a pod is told its index, but not the count.
  completions: 2
  parallelism: 2
  # A trainer that loses a peer fails too, so one lost node can cost a retry on every other.
  backoffLimit: 60
  template:
    spec:
      subdomain: trainer
      initContainers:
        - name: ckpt-sync
          # The rank comes from JOB_COMPLETION_INDEX.
          env:
            - { name: CKPT_SYNC_NODES, value: "2" }
      containers:
        - name: trainer
          env:
            - { name: PET_NNODES, value: "2" }
            - { name: PET_MASTER_ADDR, value: trainer-0.trainer }
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          # torchrun must not restart its workers by itself, which is its default of --max-restarts=0.
          args: [torchrun, --nproc-per-node=gpu, train.py]
