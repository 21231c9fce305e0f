apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ckpt-sync
spec:
  selector:
    matchExpressions:
      - { key: ckpt-sync/role, operator: Exists }
  podMetricsEndpoints:
    - port: ckpt-sync
      interval: 30s
      # A pod is Pending until its restore is done, and that is worth watching too.
      filterRunning: false
      relabelings:
        - { action: drop, sourceLabels: [__meta_kubernetes_pod_phase], regex: Failed|Succeeded }
        - { action: replace, targetLabel: job, replacement: ckpt-sync }
