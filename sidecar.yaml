# The main job in one process: what the trainer saves is committed to a store and arrives in a
# worker's directory.
#
#   ckpt-sync run -c sidecar.yaml -- examples/trainer.sh demo/trainer
#
# The store is a directory unless STORE names a bucket, as in STORE=s3://bucket/run-1.
syncs:
  - publish: demo/trainer
    url: ${STORE:-file://./demo/store}
    keep: 5
  - follow: demo/worker
    url: ${STORE:-file://./demo/store}
    poll: 100ms
