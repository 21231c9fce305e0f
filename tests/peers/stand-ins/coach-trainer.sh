. "$(dirname "$0")/common.sh"
for number in 0 1 2; do
    await "go-$number"
    coach_save "$CHECKPOINT_DIR" "$number"
    [ "$number" -gt 0 ] || : >"$CHECKPOINT_DIR/.ready"
    echo "$number,1.0" >>experiment/worker_0.csv
done
echo '{}' >experiment/network_parameters.json
echo "left out" >experiment/log.txt
echo video >experiment/videos/episode-1.mp4
echo gif >experiment/gifs/episode-1.gif
