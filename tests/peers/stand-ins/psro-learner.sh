. "$(dirname "$0")/common.sh"
cd "$MPRL_DEFAULT_SAVE_PATH/$EXPERIMENT"
iteration=0
for time in 11.58.01AM_Dec-31-2026 12.59.30PM_Dec-31-2026 01.00.59PM_Dec-31-2026 01.02.00AM_Jan-01-2027; do
    iteration=$((iteration + 4))
    echo "policy $iteration" >"policy_checkpoints/policy_0_${time}_iter_$iteration.dill"
done
echo "submission" >"policy_submissions/${time}_iter_$iteration.dill"
