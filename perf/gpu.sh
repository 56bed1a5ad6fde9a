#!/usr/bin/env bash
# The GPU tests, then throughput, with the python3 on PATH and no network. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1
python3 -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "no CUDA device")'

# Most of the time goes into compiling, so the contenders do that beside the tests, each on a core or two.
status=0
OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=2 python3 perf/throughput.py --device cuda --compile-only &
OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 python3 -m pytest -m gpu -n 10 --dist worksteal "$@" || status=1
wait $! || status=1
echo "tests and compiling: $SECONDS s"
python3 perf/throughput.py --device cuda || status=1
python3 perf/with_input.py bridgetower || status=1
echo "in all: $SECONDS s"
exit $status
