#!/usr/bin/env bash
# Train every mini benchmark, then score them together. Skip one whose weights cannot be downloaded.
set -uo pipefail
unset DATADIR EVALDIR MODEL TARGET SAVE_DIR # Values left over from other work would change the results.

logs="logs/demo-$(date +%Y%m%d-%H%M%S)"
skipped=()
status=0

configs="$(dirname "$0")/../configs"
offline=() online=() # Those that need no download run first.
for config in "$configs"/*/config_mini.sh; do
    benchmark=$(basename "$(dirname "$config")")
    if grep -q DEFAULT_MODEL "$config"; then online+=("$benchmark"); else offline+=("$benchmark"); fi
done

for benchmark in "${offline[@]}" "${online[@]}"; do
    if [[ " ${online[*]} " == *" $benchmark "* ]] && ! report=$(mlperf-train prepare "$benchmark/mini" 2>&1); then
        echo "$report" >&2
        [[ $report == *"cannot reach"* ]] || exit 2
        skipped+=("$benchmark/mini")
        continue
    fi
    mlperf-train run "$benchmark/mini" --logdir "$logs/${benchmark}_mini" || status=$?
    ((status < 2)) || exit "$status"
    echo
done

echo "\$ mlperf-score --table $logs"
mlperf-score --table "$logs" || status=$?
((${#skipped[@]} == 0)) || echo -e "\nSkipped ${skipped[*]}: their weights must first be downloaded."
exit "$status"
