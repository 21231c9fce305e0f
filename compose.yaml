# MinIO, a trainer and a worker: `docker compose up --build`. The trainer's directory goes with its container and
# the bucket stays in a volume, so after `docker compose down` the next run resumes from the bucket.
name: ckpt-sync

x-client: &client
  image: busybox:1.37
  environment:
    AWS_ENDPOINT_URL: http://minio:9000
    AWS_ACCESS_KEY_ID: developer
    AWS_SECRET_ACCESS_KEY: developer-password
    AWS_EC2_METADATA_DISABLED: "true"
    CKPT_SYNC_CREATE_BUCKET: "true"
  volumes:
    - binary:/ckpt-sync:ro
    - ./examples:/examples:ro
  depends_on:
    minio:
      condition: service_started
    install:
      condition: service_completed_successfully
  # For a last save and its upload.
  stop_grace_period: 10m

services:
  minio:
    build:
      context: packaging
      dockerfile: minio.Containerfile
    environment:
      MINIO_ROOT_USER: developer
      MINIO_ROOT_PASSWORD: developer-password
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["bucket:/data"]

  # Hands the binary to images that lack it.
  install:
    build:
      context: .
      dockerfile: Containerfile
    command: [copy-self, /ckpt-sync]
    # A new volume is root's.
    user: "0"
    volumes: ["binary:/ckpt-sync"]

  trainer:
    <<: *client
    entrypoint: [/ckpt-sync/ckpt-sync, publish, /work/run, "s3://demo/run-1", --keep=5, --]
    command: [sh, /examples/trainer.sh, /work/run, "10"]

  worker:
    <<: *client
    entrypoint: [/ckpt-sync/ckpt-sync, follow, "s3://demo/run-1", /work/model, --]
    # A worker that starts first may see the last run's .finished, so this one goes on looking.
    command: [sh, -c, "while sh /examples/worker.sh /work/model; do while [ -e /work/model/.finished ]; do sleep 1; done; done"]

volumes:
  binary:
  bucket:
