# Hands the stand-ins to k8s/dev, which may not read files outside its own folder.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: examples
    files: [trainer.sh, sharded-trainer.sh, worker.sh]
