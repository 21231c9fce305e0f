apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  template:
    spec:
      containers:
        - name: trainer
          args: [python, train.py, --output-dir, /checkpoints]
          # PyTorch asks for both, and an image made for root has no entry for our uid.
          env:
            - { name: USER, value: trainer }
            - { name: HOME, value: /tmp }
          resources:
            # /checkpoints: those that the trainer keeps, and two more.
            requests: { ephemeral-storage: 100Gi }
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - { name: shared-memory, emptyDir: { medium: Memory } }
