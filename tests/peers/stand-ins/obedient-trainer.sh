#!/bin/sh
# A trainer that saves as Coach does, when a file in ORDERS tells it to: `save`, `half` (a save that never ends)
# or `finish` (a save, and the end). It also saves on SIGTERM. It says what it resumes from, and what else it finds.
#
# Usage: obedient-trainer.sh DIR ORDERS
set -eu
cd "$1"
orders=$2
last=$(cat .coach_checkpoint 2>/dev/null || true)
number=${last%%_*}
number=${number:-0}
if [ -n "$last" ]; then [ "$(cat "$last.index")" = "$(sha256sum <"$last.data")" ]; fi

begin() {
    number=$((number + 1))
    name=${number}_Step-${number}00.ckpt
    head -c "${BYTES:-100000}" /dev/urandom >"$name.data"
}
save() {
    begin
    sha256sum <"$name.data" >"$name.index"
    printf %s "$name" >.coach_checkpoint
    echo "saved $number"
}
obey() { rm "$orders/$1" 2>/dev/null; }

stopping=
trap 'stopping=yes' TERM
echo "resumed from $number, with the next save $([ -e "$((number + 1))_Step-$((number + 1))00.ckpt.data" ] && echo begun || echo absent)"
until [ -n "$stopping" ] || obey finish; do
    if obey save; then save; fi
    if obey half; then begin && echo "began $number"; fi
    sleep 0.1
done
save
