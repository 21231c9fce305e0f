#!/bin/sh
# A stand-in for a rollout worker that knows nothing of ckpt-sync. It loads each checkpoint that the
# state file names, until the run has finished.
#
# Usage: worker.sh [DIR]
set -eu
dir=${1:-demo/worker}
trap 'exit 0' TERM

loaded=
while :; do
    # Looked at first, so that the last checkpoint is not missed.
    if [ -e "$dir/.finished" ]; then finished=yes; else finished=; fi
    name=$(cat "$dir/.coach_checkpoint" 2>/dev/null || true)
    if [ "$name" != "$loaded" ] && [ -n "$name" ]; then
        echo "worker: loaded $(cat "$dir/$name.index")"
        loaded=$name
    fi
    [ -z "$finished" ] || break
    sleep 0.1
done
echo "worker: the run has finished"
