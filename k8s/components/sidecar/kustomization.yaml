# Completes the container `ckpt-sync` in each workload that has the label ckpt-sync/role.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: sidecar.yaml
    target: { labelSelector: ckpt-sync/role }
