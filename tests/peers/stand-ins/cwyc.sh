# Three runs of two episodes each. The weights are the list of the episodes that went into them.
. "$(dirname "$0")/common.sh"
if [ -e jobdir/restart ]; then
    episode=$(cat jobdir/train_latest.npy)
    weights=$(cat jobdir/agent_latest.npy)
    echo "resuming at $episode with$weights"
else
    rm -rf jobdir
    mkdir -p jobdir/tf_board
    episode=0 weights=
    echo "starting afresh"
fi
echo '{"seed": 1}' >jobdir/basic_params.json
exec 3>>jobdir/events.log
trap 'must_save=1' USR1
must_save=
rm -f jobdir/restart

save() {
    echo "$weights" >jobdir/agent_latest.npy
    echo "buffer of$weights" >jobdir/agent_buffer_latest.npy
}

end=$((episode + 2))
while [ "$episode" -lt "$end" ]; do
    : >"in-episode-$episode"
    until [ -e "go-$episode" ]; do
        [ -z "$must_save" ] || { weights="$weights forced" must_save= && save; }
        sleep 0.02
    done
    weights="$weights $episode"
    echo "$weights" >"jobdir/agent_00$episode.npy"
    echo "episode $episode" >&3
    episode=$((episode + 1))
done

if [ "$episode" -lt 6 ]; then
    save
    echo "$episode" >jobdir/train_latest.npy
    marker=restart code=3
else
    marker=done code=0
fi
: >"jobdir/$marker"
# The destructor, later than any settle time of the test.
sleep 0.8
weights="$weights end"
save
exit "$code"
