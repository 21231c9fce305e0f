# A Pipeline-PSRO evaluator, with the variables of learner.yaml and manager.yaml.
#
#   ckpt-sync run -c evaluator.yaml -- python evaluator.py

syncs:
  # It plays against every policy, so it gets and keeps them all.
  - follow: ${MPRL_DEFAULT_SAVE_PATH}/${EXPERIMENT}/policy_checkpoints
    url: s3://${BUCKET}/${EXPERIMENT}/policy_checkpoints
    all: true

  - follow: ${MPRL_DEFAULT_SAVE_PATH}/${EXPERIMENT}/policy_submissions
    url: s3://${BUCKET}/${EXPERIMENT}/policy_submissions
    layout: none
    side_interval: 2s

  # latest.dill is a link to the newest table, so unlike PSRO's own download it is never stale.
  - follow: ${MPRL_DEFAULT_SAVE_PATH}/${ROOT}/payoff_tables
    url: s3://${BUCKET}/${ROOT}/payoff_tables
