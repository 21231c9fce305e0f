# One of AWS DeepRacer's rollout workers, with the same variables as trainer.yaml.
#
#   ckpt-sync run -c worker.yaml -- python rollout_worker.py

run_id: ${RUN_ID}
acl: bucket-owner-full-control
log_format: simapp

# Fetched once the trainer is up. A missing reward function is the user's error, and exits 2.
inputs:
  custom_files/reward_function.py: ${CUSTOM_URL}/reward_function.py
optional_inputs:
  custom_files/preset.py: ${RUN_URL}/presets/preset.py
  custom_files/deepracer_racetrack_env.py: ${RUN_URL}/environments/deepracer_racetrack_env.py

syncs:
  # The worker starts once inbox/ip/done is there, and fails if that takes longer than the limit.
  - follow: inbox
    url: ${RUN_URL}
    layout: none
    side_files: "off"
    handshake: [ip/hyperparameters.json, ip/ip.json, ip/done]
    handshake_timeout: 1200s

  - follow: checkpoint_robomaker/agent
    url: ${RUN_URL}/model
    exclude: ["*.pb", deepracer_checkpoints.json]

  # Traces, videos and metrics under their keys, such as outbox/0/training-simtrace/3-iteration.csv.
  # All workers share the prefix, and none takes a lease.
  - publish: outbox
    url: ${RUN_URL}
    layout: none
    side_files: upload
    side_interval: 10s

  # Worker 0 writes deepracer_checkpoints.json here.
  - publish: evaluations
    url: ${RUN_URL}/model
    layout: none
    side_files: upload
    side_interval: 1s
