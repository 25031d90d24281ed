#!/usr/bin/env bash
# Runs the kernel tests on the AMX kernels, built into FOLDER with the stand-in tests/support/amx.h.
# Usage: amx.sh FOLDER [pytest's flags]
set -euo pipefail
if ! grep -qw avx512_bf16 /proc/cpuinfo; then
  echo "The AMX kernels were not tested: the code around their tiles needs AVX-512 BF16."
  exit
fi
cmake -S . -B "$1" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
  -DPITON_INSTRUCTION_SETS=amx -DCMAKE_CXX_FLAGS="-include $PWD/tests/support/amx.h" \
  -DPython_EXECUTABLE="$(command -v python)" -Dnanobind_DIR="$(python -m nanobind --cmake_dir)"
cmake --build "$1" --parallel "$(nproc)" --target _native
PYTHONPATH=$1 python -c 'import _native; assert _native.instruction_sets()[0] == "amx"'
python -m tests.lanes.kernels "$1" -k "not avx512_bf16" "${@:2}"
