# A Pipeline-PSRO learner, with MINIO_ENDPOINT unset so that it works on local files. As there, the key K
# is the file $MPRL_DEFAULT_SAVE_PATH/K.
#
#   BUCKET=psro EXPERIMENT=learners/leduc-1 ckpt-sync run -c learner.yaml -- python learner.py

# Other processes refer to a policy by its key, so no key may ever get other bytes.
write_once: "*.dill"

syncs:
  # The times in the names do not sort, so the number after iter_ gives the order.
  - publish: ${MPRL_DEFAULT_SAVE_PATH}/${EXPERIMENT}/policy_checkpoints
    url: s3://${BUCKET}/${EXPERIMENT}/policy_checkpoints
    layout:
      name: psro-policies
      checkpoint: policy_*_iter_{step}.dill
    all: true

  - publish: ${MPRL_DEFAULT_SAVE_PATH}/${EXPERIMENT}/policy_submissions
    url: s3://${BUCKET}/${EXPERIMENT}/policy_submissions
    layout: none
    side_interval: 1s
