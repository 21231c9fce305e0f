. "$(dirname "$0")/common.sh"
for table in 1_polices_0 1_polices_1 2_polices_0; do
    await "go-$table"
    echo "table $table" >"$MPRL_DEFAULT_SAVE_PATH/$ROOT/payoff_tables/payoff_table_${table}_pending_host_pid_7_01.00.59PM_Dec-31-2026.dill"
done
