# AWS DeepRacer's trainer.
#
#   RUN_URL=s3://bucket/rl-deepracer-sagemaker CUSTOM_URL=s3://bucket/custom_files RUN_ID=race-7 \
#     ckpt-sync run -c trainer.yaml -- python training_worker.py

# Workers with the same id ignore the markers of any earlier run under this prefix.
run_id: ${RUN_ID}
acl: bucket-owner-full-control
log_format: simapp
# DeepRacer writes .finished in a `finally` block, so also after an error.
finish_on_any_exit: true

inputs:
  custom_files/model_metadata.json: ${CUSTOM_URL}/model_metadata.json

syncs:
  # Checkpoints, .coach_checkpoint, .lock, .ready and .finished. The model_metadata.json that the
  # trainer copies here travels as a side file.
  - publish: checkpoint_sagemaker/agent
    url: ${RUN_URL}/model
    layout: coach
    attach: ../../frozen_models/agent/model_{step}.pb
    ready_when: trainer
    # The best, which deepracer_checkpoints.json names, stays too: four in all.
    keep: 3
    # To start from a pretrained model, and to refuse a prefix that has been used:
    # init_from: s3://bucket/pretrained/model
    # init_checkpoint: best
    # require_empty: true

  # A second agent has a directory and a prefix of its own, and shares the first one's lock:
  # - publish: checkpoint_sagemaker/agent_1
  #   url: s3://bucket/agent-1/model
  #   lock_url: ${RUN_URL}/model

  # The address of the trainer, and presets/preset.py if it writes one.
  - publish: outbox
    url: ${RUN_URL}
    layout: none
    side_files: upload
    handshake: [ip/hyperparameters.json, ip/ip.json, ip/done]
