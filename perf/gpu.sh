#!/usr/bin/env bash
# perf/gpu.sh [PART [ARGUMENT...]]: the work that needs a GPU, with the python3 on PATH and no network.
# docs/hardware.md describes the parts. Those that no GPU has run come first.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1

parts=(new retinanet dlrm diffusion rgat rgat_input qualify paths bert input convergence tests throughput)
never_passed="test_device_decoder or bridgetower or packed_rows or in_fp32 or test_casts_on_a_gpu"
never_passed+=" or test_layout_check or test_shard_optim or test_the_head or fp8_attention or the_switch"
never_passed+=" or retinanet or dlrm or stable_diffusion or rgat"
status=0

run_tests() {
    OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 python3 -m pytest -m gpu -n 10 --dist worksteal "$@" || status=1
}

# Most of the time goes into compiling, so all contenders first do that at once, each on a core or two.
compare() {
    OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=2 python3 perf/throughput.py "$@" --device cuda --compile-only || status=1
    python3 perf/throughput.py "$@" --device cuda || status=1
}

# Time a slice of a config as it ships, and then with each of the given changes. The part `new` checks them.
try_paths() {
    local config=$1 change
    shift
    for change in FP8=1 "$@"; do
        echo "$config with $change"
        python3 -m mlperf_train bench "$config" --set OVERWRITTEN_NUM_LAYERS=4 --set "$change" --steps 10 \
            --set CHECK_FAST_PATHS=0 |
            grep -E '^(throughput|compute|memory)' || status=1
    done
}

run_part() {
    local part=$1 started=$SECONDS
    shift
    case $part in
    new)
        python3 -m mlperf_train doctor &
        run_tests -k "$never_passed" "$@"
        wait $! || status=1
        ;;
    qualify)
        python3 -m mlperf_train qualify --out "$(mktemp -d)" --only inventory,compute,correctness,soak --minutes 1 "$@" ||
            status=1
        ;;
    paths)
        try_paths llama31/DGXH100_8b SHARDING=none FP8_HEAD=0 FP8_KEEP_TRANSPOSE=1 CUDA_GRAPHS=1
        try_paths llama_lora/DGXB200 FP8_HEAD=1 FP8_KEEP_TRANSPOSE=1
        ;;
    diffusion) compare stable_diffusion "$@" ;;
    convergence) python3 perf/convergence.py "$@" || status=1 ;;
    bert)
        compare bert "$@"
        python3 -m mlperf_train bench bert/DGXH100 --devices 1 --set SHARDING=none || status=1
        ;;
    retinanet)
        compare retinanet "$@" # The target is 310 images/s on an H100.
        python3 perf/retinanet_evaluation.py || status=1
        ;;
    dlrm)
        python3 -m mlperf_train bench dlrm/DGXH100 --devices 1 --set MAX_TABLE_ROWS=5000000 --steps 200 || status=1
        python3 perf/dlrm_step.py --device cuda "$@" || status=1
        ;;
    input) for benchmark in bridgetower resnet; do python3 perf/with_input.py "$benchmark" "$@" || status=1; done ;;
    rgat)
        python3 -m mlperf_train bench rgat/DGXH100 --devices 1 || status=1
        python3 perf/rgat.py --device cuda --part step "$@" || status=1
        ;;
    rgat_input) python3 perf/rgat.py --device cuda --part run "$@" || status=1 ;; # The target is 20,000 seeds/s.
    tests) run_tests -k "not ($never_passed)" "$@" ;;
    throughput) compare resnet llama_lora llama31 bridgetower "$@" ;;
    esac
    echo "$part: $((SECONDS - started)) s"
}

if (($#)) && [[ " ${parts[*]} " != *" $1 "* ]]; then
    echo "gpu.sh: there is no part $1. Choose from: ${parts[*]}" >&2
    exit 2
fi
python3 -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "no CUDA device")'
if (($#)); then run_part "$@"; else for part in "${parts[@]}"; do run_part "$part"; done; fi
exit $status
