# Names each pod trainer-INDEX.trainer, for the trainer's own rendezvous. ckpt-sync needs only the bucket.
apiVersion: v1
kind: Service
metadata:
  name: trainer
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { batch.kubernetes.io/job-name: trainer }
