. "$(dirname "$0")/common.sh"
act() {
    echo "$1"
    : >"acted-${1%%_*}"
}
coach_follow "$CHECKPOINT_DIR"
