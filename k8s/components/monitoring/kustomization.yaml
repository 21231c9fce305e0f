# For the Prometheus Operator, whose resource definitions must be installed.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [pod-monitor.yaml, alerts.yaml]
