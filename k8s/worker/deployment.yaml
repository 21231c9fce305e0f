apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
  labels: { ckpt-sync/role: follower }
spec:
  replicas: 1
  selector:
    matchLabels: { app.kubernetes.io/name: worker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: worker, ckpt-sync/role: follower }
    spec:
      initContainers:
        # ../components/sidecar has the rest of it.
        - name: ckpt-sync
          args: [follow, $(RUN_URL), /checkpoints]
      containers:
        - name: worker
          image: worker
          args: [python, worker.py]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: checkpoints, mountPath: /checkpoints }
