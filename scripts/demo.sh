#!/usr/bin/env bash
# Train every mini benchmark, then score them together. One whose weights are out of reach is skipped.
set -uo pipefail
unset DATADIR EVALDIR MODEL TARGET SAVE_DIR # Left over from other work, they would change what is shown.

logs="logs/demo-$(date +%Y%m%d-%H%M%S)"
skipped=()
status=0

configs="$(dirname "$0")/../configs"
benchmarks=(resnet) # First, as it is quick and needs no network.
for config in "$configs"/*/config_mini.sh; do
    benchmark=$(basename "$(dirname "$config")")
    [[ $benchmark == resnet ]] || benchmarks+=("$benchmark")
done

for benchmark in "${benchmarks[@]}"; do
    if grep -q DEFAULT_MODEL "$configs/$benchmark/config_mini.sh" && ! report=$(mlperf-train prepare "$benchmark/mini" 2>&1); then
        echo "$report" >&2
        [[ $report == *"cannot reach"* ]] || exit 2
        skipped+=("$benchmark/mini")
        continue
    fi
    mlperf-train run "$benchmark/mini" --logdir "$logs/${benchmark}_mini" || status=$?
    ((status < 2)) || exit "$status"
    echo
done

echo "\$ mlperf-score $logs"
mlperf-score "$logs" || status=$?
((${#skipped[@]} == 0)) || echo -e "\nSkipped ${skipped[*]}: their weights need a network, once."
exit "$status"
