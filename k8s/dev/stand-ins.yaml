apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  template:
    spec:
      containers:
        - name: trainer
          args: [sh, /examples/trainer.sh, /checkpoints, "15"]
          volumeMounts:
            - { name: examples, mountPath: /examples }
      volumes:
        - { name: examples, configMap: { name: examples } }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  template:
    spec:
      # The shell below ignores SIGTERM, and has nothing to save.
      terminationGracePeriodSeconds: 1
      containers:
        - name: worker
          # A Deployment would restart a worker that exits.
          args: [sh, -c, "sh /examples/worker.sh /checkpoints && sleep infinity"]
          volumeMounts:
            - { name: examples, mountPath: /examples }
      volumes:
        - { name: examples, configMap: { name: examples } }
