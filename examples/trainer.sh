#!/bin/sh
# A stand-in for a trainer that knows nothing of ckpt-sync. It saves as Coach does: a checkpoint's
# files, and then the state file that names it. On SIGTERM it saves once more, and exits.
#
# Usage: trainer.sh [DIR [SAVES]]
set -eu
dir=${1:-demo/trainer}
saves=${2:-3}
mkdir -p "$dir"

if [ -s "$dir/.coach_checkpoint" ]; then
    last=$(cat "$dir/.coach_checkpoint")
    number=$((${last%%_*} + 1))
    echo "trainer: resuming from $last"
else
    number=0
    echo "trainer: starting from nothing"
fi

end=$((number + saves))
trap 'end=0' TERM
while [ "$number" -lt "$end" ]; do
    sleep 1
    name="${number}_Step-$((number * 100)).ckpt"
    head -c 1048576 /dev/urandom >"$dir/$name.data-00000-of-00001"
    echo "index of $name" >"$dir/$name.index"
    echo "graph of $name" >"$dir/$name.meta"
    printf %s "$name" >"$dir/.coach_checkpoint"
    echo "trainer: saved $name"
    number=$((number + 1))
done
