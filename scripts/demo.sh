#!/usr/bin/env bash
# Train the four mini benchmarks, then score them together. One whose weights are out of reach is skipped.
set -uo pipefail
unset DATADIR EVALDIR MODEL TARGET SAVE_DIR # Left over from other work, they would change what is shown.

logs="logs/demo-$(date +%Y%m%d-%H%M%S)"
skipped=()
status=0

for benchmark in resnet bert llama_lora llama31; do
    if [[ $benchmark == bert || $benchmark == llama_lora ]] && ! report=$(mlperf-train prepare "$benchmark/mini" 2>&1); then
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
