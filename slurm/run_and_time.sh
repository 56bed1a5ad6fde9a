#!/usr/bin/env bash
# Run one rank of one trial, with the exported settings. Arguments go to `mlperf-train run`.
# Start it once for each device with srun, mpirun or `torchrun --no-python`; started alone, it starts the node's ranks.
set -euo pipefail
python=${MLPERF_PYTHON:-python3}

if [[ -z ${BENCHMARK:-} ]]; then
    described=$("$python" -m mlperf_train.trials describe)
    eval "$(grep '^export BENCHMARK=' <<<"$described")"
fi

# With exec, the launcher's signals reach the rank, which then ends its log.
exec "$python" -u -m mlperf_train run "$BENCHMARK" --runs 1 "$@"
