#!/bin/bash
# Runs what CI cannot: the GPU's tests, and the benchmarks behind the docs' figures. See CONTRIBUTING.md.
set -u
cd "$(dirname "$0")/.." || exit
PYTHON=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
LOGS=${LOGS:-build/gpu-logs}
PARTS="quick tests emulated sanitize_ops sanitize_rest jpeg package speed accuracy photos peer fine_tuning"
TRAINING="lenet resnet20 vgg-bn alexnet resnet50 adder-resnet20 char-lstm"
INFERENCE="inception-infer-1 resnet50-infer-1 resnet50-infer-256"
REGNET="timm:regnetx_016:train:128 timm:regnetx_016:infer:256"
export CUDAMAT_DEVICE=${CUDAMAT_DEVICE:-cuda} PYTHONUNBUFFERED=1
failed=""

# Runs a command, appends its output to the part's log, and prints its last lines and exit status.
run() {
    local start=$SECONDS status
    echo "\$ $*" | tee -a "$LOGS/$part.log"
    "$@" 2>&1 | tee -a "$LOGS/$part.log" | tail -n 12 | cut -c 1-240
    status=${PIPESTATUS[0]}
    echo "status $status after $((SECONDS - start)) s" | tee -a "$LOGS/$part.log"
    [ "$status" = 0 ] || failed="${failed% "$part"} $part"
}

benchmark() { run "$PYTHON" "benchmarks/$1.py" "${@:2}"; }

# Tests choose their own devices.
pytest() { OMP_WAIT_POLICY=passive run env -u CUDAMAT_DEVICE "${sanitizer[@]}" "$PYTHON" -m pytest -q -rfEs --tb=short "$@"; }

# Host backtraces would keep Python's frames alive, and so fail the tests of when memory is freed. A process that finds
# none of the sanitizer's connections free waits for one, and there are only 10 by default.
sanitize() {
    local sanitizer=(compute-sanitizer --target-processes all --show-backtrace device --max-connections 100)
    sanitizer+=(--error-exitcode 1)
    pytest -n 12 -m "gpu and not cudnn" --exact-memory "$@"
}

part_quick() { pytest -n 12 -m "gpu and not slow"; }

part_tests() {
    # Without these libraries their tests would skip, and pass.
    run "$PYTHON" -c "from cudamat.runtime import cudnn, nccl; cudnn.library(); nccl.library()"
    pytest -n 12
}

part_emulated() {
    for architecture in sm_75 sm_120; do
        CUDAMAT_EMULATE=$architecture pytest -n 12 -m "gpu and not cudnn"
    done
}

part_sanitize_ops() { sanitize tests/ops; }

part_sanitize_rest() { sanitize tests/network tests/streams tests/matrix; }

part_jpeg() {
    pytest -n 12 -m gpu tests/photos
    sanitize tests/photos/test_device_jpeg.py
    benchmark jpeg_decoding "${PHOTOS:?name a folder of images}" --subsampling 4:4:4 --count 8192
    benchmark jpeg_decoding "$PHOTOS" --side 4000 --distinct 16 --count 256
}

part_package() {
    run "$PYTHON" scripts/build_dist.py
    run "$PYTHON" scripts/check_dist.py wheel --device "$CUDAMAT_DEVICE"
}

part_speed() {
    benchmark run
    benchmark run $REGNET
    CUDAMAT_TIER=mma benchmark run $TRAINING --engine native
    benchmark run $INFERENCE lenet alexnet --precision float32
    CUDAMAT_TIER=fma benchmark run $INFERENCE lenet alexnet --precision float32
    CUDAMAT_EMULATE=sm_75 benchmark run resnet50 --precision float16
    CUDAMAT_EMULATE=sm_75 CUDAMAT_TIER=fma benchmark run resnet50 --precision float16
    benchmark run resnet50 inception-infer-1 --engine cudnn
    benchmark startup resnet50 efficientnet-b0 convnext-tiny --repeats 1
    benchmark startup resnet50-infer-1 dinov2-small-infer-1 efficientnet-b0-infer-256 --repeats 1
    benchmark epochs
    benchmark streaming
    benchmark cudamat_ops
}

part_accuracy() {
    benchmark converge --text "${TEXT:?name a text file}" ${CIFAR10:+--cifar10 "$CIFAR10"} \
        ${FASHION_MNIST:+--fashion-mnist "$FASHION_MNIST"}
    if [ -n "${CAMVID:-}" ]; then benchmark segmentation --camvid "$CAMVID"; fi
    benchmark agreement --deterministic
    benchmark agreement --deterministic --smooth
    benchmark gradient_agreement
    benchmark gradient_agreement --precision bfloat16
    benchmark onnx_agreement --device "$CUDAMAT_DEVICE" --jobs 8
}

part_photos() {
    local files=("${PHOTOS:?name a folder of images}" --subsampling 4:4:4)
    benchmark photos_extract "${files[@]}" ${MODEL:+--model "$MODEL"} --count 40000
    benchmark photos_extract "${files[@]}" ${MODEL:+--model "$MODEL"} --ours-only --count 200000
    benchmark photos_train "${files[@]}" --count 40000 --warm-up 40
    benchmark hub_agreement "$PHOTOS" ${MODEL:+"$MODEL"} --precision float32 float16 bfloat16
}

part_fine_tuning() {
    benchmark fine_tuning "${CLASSES:?name a folder with train/ and test/}/train" "$CLASSES/test" --device "$CUDAMAT_DEVICE"
}

part_peer() {
    benchmark peer --modes compiled
    benchmark peer $REGNET --modes compiled
}

for part in "${@:-}"; do
    declare -F "part_$part" >/dev/null || { echo "usage: $0 PART..., each one of: $PARTS" >&2; exit 2; }
done
mkdir -p "$LOGS"
sanitizer=() part=doctor
run "$PYTHON" -m convnet doctor --device "$CUDAMAT_DEVICE" # Without a GPU the tests would skip, and pass.
[ -z "$failed" ] || exit 1
for part in "$@"; do
    : >"$LOGS/$part.log"
    "part_$part"
done
[ -z "$failed" ] || { echo "Failed:$failed. See $LOGS." >&2; exit 1; }
