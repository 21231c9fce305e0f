# What the stand-ins share. They read and write local files, and nothing else.
set -eu

# The test paces a stand-in by creating files in its working directory.
await() {
    until [ -e "$1" ]; do sleep 0.02; done
}

# As Coach saves checkpoint $2 into $1: its files, TensorFlow's state file, then its own in place.
coach_save() {
    name="$2_Step-$(($2 * 100)).ckpt"
    for suffix in data-00000-of-00001 index meta; do echo "$suffix of $name" >"$1/$name.$suffix"; done
    echo "model_checkpoint_path: \"$PWD/$1/$name\"" >"$1/checkpoint"
    printf %s "$name" >"$1/.coach_checkpoint"
}

# As a rollout worker in $1: calls `act NAME` for each new checkpoint, which must be whole, until .finished.
coach_follow() {
    await "$1/.ready"
    last=
    while :; do
        finished=$(ls "$1/.finished" 2>/dev/null || true)
        name=$(cat "$1/.coach_checkpoint")
        if [ "$name" != "$last" ]; then
            for suffix in data-00000-of-00001 index meta; do
                [ "$(cat "$1/$name.$suffix")" = "$suffix of $name" ]
            done
            [ ! -e "$1/checkpoint" ]
            act "$name"
            last=$name
        fi
        [ -z "$finished" ] || return 0
        sleep 0.05
    done
}
