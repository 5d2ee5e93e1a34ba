#!/bin/sh
# Runs the GPU tests and the benchmarks that lie beside this script, or the parts that are named:
# rust, rust-one-queue, torch, torch-one-queue, torch-streams, torch-suite, bench and torch-bench. The
# parts with torch need a python3 of version 3.11 or later that has torch and NumPy.
# With TENSORVERBS_TEST_HOST set to the address of an RDMA device, it also runs the tests over RDMA.
set -u
cd "$(dirname "$0")" || exit
TENSORVERBS_KEY=$(od -An -N16 -tx1 /dev/urandom)
# The tests fork their ranks, so the parent must not start CUDA.
export TENSORVERBS_KEY PYTHONPATH="$PWD/site" PYTORCH_NVML_BASED_CUDA_CHECK=1 OMP_NUM_THREADS=1

rust() {
    set -- --ignored --test-threads=1 --skip double
    if [ -z "${TENSORVERBS_TEST_HOST:-}" ]; then
        echo "TENSORVERBS_TEST_HOST is not set, so the tests over RDMA are left out"
        set -- "$@" --skip rdma --skip verbs
    fi
    (unset TENSORVERBS_KEY && ./gpu "$@" && ./suite "$@" gpu::)
}

on_loopback() {
    TENSORVERBS_BIND=127.0.0.1 GLOO_SOCKET_IFNAME=lo "$@"
}

# Runs a function with a variable set.
with() (
    export "$1=$2"
    shift 2
    "$@"
)

pytest() {
    TENSORVERBS_TEST_DEVICE=cuda python3 -m pytest --quiet --tb=short -m '' "$@"
}

bench() {
    TENSORVERBS_LINK=$1 ./tensorverbs launch --ranks 2 -- ./gpu_bench &&
        TENSORVERBS_LINK=$1 ./tensorverbs bench allreduce,allgather,alltoall,adamw-step --ranks 2 \
            --memory gpu --bytes 4096,16777216,268435456
}

torch_bench() {
    echo "TENSORVERBS_STREAM_ORDERED=$1"
    on_loopback env TENSORVERBS_STREAM_ORDERED="$1" ./tensorverbs launch --ranks 2 -- python3 torch_calls.py --device cuda
}

run() {
    case $1 in
    rust) rust ;;
    rust-one-queue) with CUDA_DEVICE_MAX_CONNECTIONS 1 rust ;;
    torch-one-queue) with CUDA_DEVICE_MAX_CONNECTIONS 1 pytest tests/test_streams_cuda.py ;;
    torch) pytest -k 'gpu or cuda or test_torch' tests ;;
    torch-streams) with TENSORVERBS_STREAM_ORDERED 1 pytest tests/test_torch_frameworks.py ;;
    torch-suite) on_loopback python3 tests/torch_suite.py tensorverbs --spawn -k 'cuda|gpu' ;;
    bench) bench shm && bench tcp ;;
    torch-bench) torch_bench 0 && torch_bench 1 ;;
    *) echo "there is no part $1" && return 2 ;;
    esac
}

[ $# -gt 0 ] || set -- rust rust-one-queue torch torch-one-queue torch-streams torch-suite bench torch-bench
status=0
for part; do
    echo "== $part =="
    run "$part" || status=1
done
exit $status
