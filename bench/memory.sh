#!/usr/bin/env bash
# Peak memory of a push and a pull of one large file, against a MinIO of its own on loopback.
# It needs Linux, and minio and aws on PATH, and exits 1 above 256 MiB.
#
# Usage: bench/memory.sh BINARY [BYTES [PORT]]
set -euo pipefail
binary=$(realpath "${1:?usage: bench/memory.sh BINARY [BYTES [PORT]]}")
bytes=${2:-2147483648}
address=127.0.0.1:${3:-19400}
work=$(mktemp -d)
cd "$work"

export AWS_ACCESS_KEY_ID=benchmark AWS_SECRET_ACCESS_KEY=benchmark-secret AWS_REGION=us-east-1
export AWS_ENDPOINT_URL=http://$address AWS_EC2_METADATA_DISABLED=true
MINIO_UPDATE=off MINIO_BROWSER=off MINIO_ROOT_USER=$AWS_ACCESS_KEY_ID MINIO_ROOT_PASSWORD=$AWS_SECRET_ACCESS_KEY \
    minio server --quiet --address "$address" disk >minio.log 2>&1 &
minio=$!
trap 'kill "$minio"; wait "$minio" || true; rm -rf "$work"' EXIT

mkdir trainer
head -c "$bytes" /dev/urandom >trainer/ckpt-1.data-00000-of-00001
echo index >trainer/ckpt-1.index
echo 'model_checkpoint_path: "ckpt-1"' >trainer/checkpoint
AWS_MAX_ATTEMPTS=10 aws s3 mb s3://bench >/dev/null

# The kernel keeps the high-water mark, so only growth in the last 20 ms can be missed.
measure() {
    "$binary" "$@" --log-level warn >/dev/null &
    local run=$! peak=0 mark
    while mark=$(awk '/^VmHWM/ { print $2; found = 1 } END { exit !found }' "/proc/$run/status" 2>/dev/null); do
        peak=$((mark / 1024))
        sleep 0.02
    done
    wait "$run"
    echo "$1: $peak MiB at most"
    ((peak > 0 && peak <= 256))
}
measure push trainer s3://bench/run
measure pull s3://bench/run worker
cmp trainer/ckpt-1.data-00000-of-00001 worker/ckpt-1.data-00000-of-00001
