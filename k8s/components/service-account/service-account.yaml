apiVersion: v1
kind: ServiceAccount
metadata:
  name: ckpt-sync
