#!/usr/bin/env bash
# Builds, tests and benchmarks on a GPU machine that has its packages already. It needs no network.
#
#   scripts/gpu.sh [build] [test] [sanitize] [bench]     (all four if none is named)
#
# PYTEST_ADDOPTS, SANITIZERS and BENCH_ARGS adjust the steps. CUDAARCHS=80 builds the launch shape
# for cards without clusters, which a newer card can run too.
#
# `test` starts pytest twice, and both get PYTEST_ADDOPTS, so choose tests there with -k or -m.
# The tests fail if JAX finds no GPU. Those that lack a package or a cached model are listed as
# skipped, unless PYTEST_ADDOPTS has `--require=packages` or `--require=hub`.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}
pytest=("$python" -m pytest --require=gpu --require=extension)

step_build() {
  JAXDECODE_CUDA=1 CUDAARCHS=${CUDAARCHS:-$(scripts/card.sh)} \
    "$python" -m pip install --quiet --no-index --no-deps --no-build-isolation --editable .
  "$python" -m jaxdecode
}

step_test() {
  local huge=tests/ops/test_huge.py many=0 one=0
  # Status 5 means that PYTEST_ADDOPTS chose no test of a part. Choosing none of either is an error.
  "${pytest[@]}" -n auto --maxprocesses 12 --dist worksteal --ignore $huge || many=$?
  "${pytest[@]}" -n 0 $huge || one=$?
  [[ $many$one =~ ^(00|05|50)$ ]]
}

step_sanitize() {
  local jobs=() failed=0
  # The tools would watch only a shim, since they are told to follow no child process.
  pytest[0]=$("$python" -c 'import sys; print(sys.executable)')
  # XLA's tuning of matmuls reads uninitialised memory, and the tools lose track of what the CUDA
  # graphs of its loops write. They crash or hang when it starts many copies of ptxas at once.
  local plain="--xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer="
  plain+=" --xla_gpu_enable_cublaslt=false --xla_gpu_enable_triton_gemm=false"
  plain+=" --xla_gpu_force_compilation_parallelism=1"
  for tool in ${SANITIZERS:-memcheck racecheck synccheck initcheck}; do
    # initcheck must see XLA's kernels too, or it takes what they write for uninitialised.
    local only=(--kernel-name kns=jaxdecode)
    [[ $tool != initcheck ]] || only=()
    # XLA's memory pool would hide an access beyond a buffer.
    XLA_PYTHON_CLIENT_ALLOCATOR=platform XLA_FLAGS="${XLA_FLAGS:-} $plain" \
      compute-sanitizer --tool "$tool" --error-exitcode 1 --target-processes application-only \
      "${only[@]}" --report-api-errors no --prefix "== $tool:" \
      "${pytest[@]}" -q tests/ops/test_every_kernel.py &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job" || failed=1; done
  return $failed
}

step_bench() {
  # shellcheck disable=SC2086
  "$python" -m benchmarks ${BENCH_ARGS:-}
}

(($#)) || set -- build test sanitize bench
for step; do "step_$step"; done
