#!/usr/bin/env bash
# The GPU tests, then throughput, with the python3 on PATH and no network. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1
python3 -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "no CUDA device")'
python3 -m pytest -m gpu "$@"
python3 perf/throughput.py --device cuda
