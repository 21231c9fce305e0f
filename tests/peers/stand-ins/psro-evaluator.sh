. "$(dirname "$0")/common.sh"
[ -s "$MPRL_DEFAULT_SAVE_PATH/$ROOT/payoff_tables/latest.dill" ]
await go-end
