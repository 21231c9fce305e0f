#!/bin/sh
# A stand-in for one node of a trainer that saves as torch.distributed.checkpoint does: a shard on each node,
# and the marker on node 0. It resumes only from a step of which it has every node's shard.
#
# Usage: sharded-trainer.sh DIR RANK NODES STEPS
set -eu
cd "$1"
rank=$2 nodes=$3 steps=$4

step=$(find . -maxdepth 1 -name 'step-*' | sed 's/.*-//' | sort -n | tail -n 1)
step=${step:-0}
if [ "$step" -gt 0 ]; then
    for node in $(seq 0 $((nodes - 1))); do
        [ "$(cat "step-$step/__${node}_0.distcp")" = "step $step of node $node" ]
    done
fi
echo "node $rank: resumed from $step"

while [ "$step" -lt "$steps" ]; do
    sleep 1
    step=$((step + 1))
    mkdir "step-$step"
    echo "step $step of node $rank" >"step-$step/__${rank}_0.distcp"
    if [ "$rank" = 0 ]; then echo "step $step" >"step-$step/.metadata"; fi
done
echo "node $rank: done"
