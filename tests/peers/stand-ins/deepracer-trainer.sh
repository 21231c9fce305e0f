. "$(dirname "$0")/common.sh"
dir=checkpoint_sagemaker/agent
mkdir -p outbox/ip outbox/presets frozen_models/agent

cp custom_files/model_metadata.json "$dir"
echo "preset" >outbox/presets/preset.py
printf '{\n  "batch_size": 64,\n  "lr": 0.0003\n}' >outbox/ip/hyperparameters.json
printf '{"IP": "10.0.0.5"}' >outbox/ip/ip.json
printf done >outbox/ip/done

for number in 0 1 2 3 4 5 6; do
    await "go-$number"
    coach_save "$dir" "$number"
    rm -f "$dir/$((number - 5))_Step-"*
    echo "graph $number" >"frozen_models/agent/model_$number.pb"
    [ "$number" -gt 0 ] || : >"$dir/.ready"
done
await go-end
