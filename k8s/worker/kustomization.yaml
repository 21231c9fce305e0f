# Workers that start once there is a checkpoint in /checkpoints, and get each new one there.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml]
components: [../components/sidecar]
