# One of Intel Coach's rollout workers, with the NFS data store. It gets each checkpoint's files, then
# .coach_checkpoint, then .ready and .finished, and never TensorFlow's `checkpoint` file.
#
#   BUCKET=coach ckpt-sync run -c worker.yaml -- coach --distributed_coach_run_type rollout-worker …

syncs:
  - follow: ${CHECKPOINT_DIR:-/checkpoint}
    url: s3://${BUCKET}
    side_files: "off"
    # For an old run that has only TensorFlow's state file.
    state_file: coach
