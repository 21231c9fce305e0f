# For /etc/ckpt-sync/run-1.yaml. Relative paths start from /var/lib/ckpt-sync/run-1.
syncs:
  - publish: checkpoints
    url: ${RUN_URL}
    keep: 5
