. "$(dirname "$0")/common.sh"
worker=$1
dir=checkpoint_robomaker/agent
mkdir -p "outbox/$worker/training-simtrace" outbox/metrics outbox/mp4/camera-pip

[ -e inbox/ip/done ]
await "$dir/.ready"
cat inbox/ip/ip.json custom_files/reward_function.py custom_files/preset.py "$dir/model_metadata.json"

iteration=0
act() {
    trace="outbox/$worker/training-simtrace/$iteration-iteration.csv"
    echo "episode,steps" >>"$trace"
    echo "$iteration,$1" >>"$trace"
    if [ "$worker" = 0 ]; then
        metrics=TrainingMetrics.json
        echo "video" >"outbox/mp4/camera-pip/$iteration-video.mp4"
        [ "$iteration" -gt 1 ] || best=$1
        entry='{"name": "%s", "avg_eval_metric": null, "time_stamp": 1.5}'
        printf "{\"best_checkpoint\": $entry, \"last_checkpoint\": $entry}" "$best" "$1" \
            >evaluations/deepracer_checkpoints.json
    else
        metrics=TrainingMetrics_$worker.json
    fi
    printf '{"metrics": [%s], "version": 2.0}' "$iteration" >"outbox/metrics/$metrics"
    : >"acted-$iteration"
    iteration=$((iteration + 1))
}
coach_follow "$dir"
