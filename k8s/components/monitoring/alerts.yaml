apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: ckpt-sync
spec:
  groups:
    - name: ckpt-sync
      rules:
        - alert: CkptSyncAlarm
          expr: ckpt_sync_alarm == 1
          for: 5m
          labels: { severity: critical }
          annotations:
            summary: "{{ $labels.url }} and its directory are not being kept in step; the sidecar's log says why."
        - alert: CkptSyncDown
          expr: up{job="ckpt-sync"} == 0
          for: 5m
          labels: { severity: critical }
          annotations:
            summary: "The sidecar of {{ $labels.pod }} is not running; its termination message says why."
        # Set this above the time that one upload takes.
        - alert: CkptSyncCheckpointWaiting
          expr: ckpt_sync_checkpoint_waiting_seconds > 1800
          labels: { severity: warning }
          annotations:
            summary: "A complete checkpoint has not reached {{ $labels.url }} for half an hour."
        # Set this to about three of the trainer's intervals between saves. It waits as long as a
        # run that resumes from an old commit may take to save.
        - alert: CkptSyncNoRecentCommit
          expr: ckpt_sync_newest_commit_age_seconds{direction="publish"} > 7200 unless ckpt_sync_finished == 1
          for: 1h
          labels: { severity: warning }
          annotations:
            summary: "{{ $labels.url }} has had no commit for three hours."
        - alert: CkptSyncWaitingForLease
          expr: ckpt_sync_lease{state="waiting"} == 1
          for: 15m
          labels: { severity: warning }
          annotations:
            summary: "Another publisher holds {{ $labels.url }}, so the trainer cannot start."
        - alert: CkptSyncFollowerBehind
          expr: ckpt_sync_follower_lag_seconds > 600 or ckpt_sync_follower_poll_age_seconds > 600
          labels: { severity: warning }
          annotations:
            summary: "A follower of {{ $labels.url }} is ten minutes behind."
