#!/usr/bin/env bash
# Installs jaxdecode as its users do, in new environments outside the checkout, with this machine's
# nvcc hidden. Each runs a first example, and those from git and the wheel run the demo too.
#
#   scripts/check_installs.sh [git] [sdist] [release] [wheel]     (all four if none is named)
#
#   git      installs the last commit from a git+file:// URL, as pure Python
#   sdist    builds dist/*.tar.gz, and installs it as pure Python
#   release  compiles that sdist into dist/*.whl, with PyPI's nvcc, for CUDAARCHS or every card
#   wheel    installs that wheel
#
# PYTHON names the interpreter, which must be 3.12 or later for an abi3 wheel.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

mkdir programs no-toolkit
ln -s /usr/bin/* programs
rm -f programs/nvcc
export PATH=$scratch/programs CUDA_HOME=$scratch/no-toolkit
unset CUDACXX JAXDECODE_CUDA PYTHONPATH
IFS=';' read -ra architectures <<<"${CUDAARCHS:-80-real;86-real;90;100-real;120-real}"

fail() { echo "check_installs: $*" >&2 && exit 1; }
expect() { grep -qE -- "$1" "$2" || fail "expected /$1/ in: $(<"$2")"; }

# run_first_example NAME PAGE
run_first_example() {
  awk '/^```python$/ {inside = 1; next} inside && /^```/ {exit} inside' "$root/$2" >example.py
  expect "import jaxdecode" example.py
  "$1/bin/python" example.py
}

# install_and_run NAME URL TAG ARCHITECTURES
install_and_run() {
  "$python" -m venv "$1"
  "$1/bin/pip" install --quiet --no-compile "$2"
  local site=("$1"/lib/python*/site-packages)
  expect "^Tag: $3" "$site"/jaxdecode-*.dist-info/WHEEL
  [[ -f $site/jaxdecode/py.typed ]] || fail "py.typed is missing"
  "$1/bin/python" -m jaxdecode | tee report
  expect "^architectures +$4$" report

  run_first_example "$1" docs/generation.md  # before any extra, since the core needs none
}

# run_demo NAME
run_demo() {
  "$1/bin/pip" install --quiet --no-compile "jaxdecode[demo]"  # adds to the installed copy
  run_first_example "$1" README.md
  "$1/bin/python" -m jaxdecode.demo "Once upon a time" --model EleutherAI/pythia-14m \
    --max-new-tokens 8 | tee text
  expect '[a-z]' text
}

step_git() {
  install_and_run git "git+file://$root" py3-none-any none
  run_demo git
}

step_sdist() {
  rm -f "$root"/dist/jaxdecode-*
  "$python" -m venv builder
  builder/bin/pip install --quiet build
  builder/bin/python -m build --sdist "$root"
  install_and_run sdist "file://$(echo "$root"/dist/*.tar.gz)" py3-none-any none
}

step_release() {
  "$python" -m venv compiler
  time JAXDECODE_CUDA=pypi compiler/bin/pip wheel --quiet --no-deps --no-cache-dir \
    --config-settings build-dir="$scratch/build" --wheel-dir "$root/dist" "$root"/dist/*.tar.gz

  grep '^CMAKE_CUDA_COMPILER:' build/CMakeCache.txt >chosen
  expect 'site-packages/nvidia/cu13/bin/nvcc$' chosen
  if grep -l /usr/local/cuda build/{build.ninja,.ninja_deps}; then
    fail "the build used the toolkit's headers or libraries"
  fi
  local size
  size=$(stat -c %s "$root"/dist/*.whl)
  echo "The wheel has $size bytes"
  ((size < 6000000 * ${#architectures[@]})) || fail "the wheel is over 6 MB an architecture"

  compiler/bin/pip install --quiet --no-deps nvidia-cuda-cuobjdump
  "$python" -m zipfile --extract "$root"/dist/*.whl unpacked
  for listing in --list-elf --list-ptx; do
    compiler/lib/python*/site-packages/nvidia/cu13/bin/cuobjdump $listing unpacked/*/_ffi/_cuda.*
  done >code
  for architecture in "${architectures[@]}"; do
    [[ $architecture == *-virtual ]] || expect "sm_${architecture%-*}.cubin" code
    [[ $architecture == *-real ]] || expect "sm_${architecture%-*}.ptx" code
  done
}

step_wheel() {
  install_and_run wheel "file://$(echo "$root"/dist/*.whl)" cp312-abi3- "${architectures[*]}"
  run_demo wheel
}

(($#)) || set -- git sdist release wheel
for step; do
  echo "== Install check: $step"
  "step_$step"
done
