# cwyc, which has no S3 code: it saves into its job directory when its time is up, and exits 3.
#
#   RUN_URL=s3://bucket/cwyc-1 ckpt-sync run -c sidecar.yaml -- python train.py --restart-after 3600 …

# Exit code 3 means "run me again". Leave this out to hand the 3 to a scheduler instead.
rerun_on: 3
# cwyc dies of SIGTERM, and saves at the end of the episode on SIGUSR1.
save_signal: USR1
save_timeout: 2m

syncs:
  - publish: ${JOBDIR:-jobdir}
    url: ${RUN_URL}
    layout: files
    # It resumes only if `restart` is there, removes it as its loop starts, and saves once more after
    # writing it. So a snapshot needs the marker, and is taken after the exit.
    resume_marker: restart
    finished_name: done
    # Without `restart`, cwyc deletes the whole job directory as it starts. `ckpt-sync flush` needs the
    # same --state-dir.
    state_dir: ${JOBDIR:-jobdir}.ckpt-sync
