# The recommended Job: ../plain, with the trainer started through `ckpt-sync exec`. It completes only
# when the run has finished and its last checkpoint is in the bucket.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../plain]
patches:
  - path: exec.yaml
