# Intel Coach's distributed trainer, with the NFS data store, whose load and save do nothing.
# Coach's own S3 reader knows no prefix, so all keys sit at the bucket's root.
#
#   BUCKET=coach ckpt-sync run -c trainer.yaml -- coach --distributed_coach_run_type trainer …

syncs:
  - publish: ${CHECKPOINT_DIR:-/checkpoint}
    url: s3://${BUCKET}
    layout: coach
    # Coach creates .ready after checkpoint 0.
    ready_when: trainer
    # The experiment's files share the root, and must not come back into this directory.
    side_files: "off"

  # Coach flattens the experiment's tables, videos and gifs into the root.
  - publish: experiment
    url: s3://${BUCKET}
    layout: none
    side_files: upload
    include: ["*.csv", "*.json"]
    exclude: [videos, gifs]
  - publish: experiment/videos
    url: s3://${BUCKET}
    layout: none
    side_files: upload
  - publish: experiment/gifs
    url: s3://${BUCKET}
    layout: none
    side_files: upload
