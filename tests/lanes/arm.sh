#!/usr/bin/env bash
# Cross-compiles the extension for aarch64 into FOLDER, beside a Python that qemu can run it in.
# It needs Debian 12 with g++-aarch64-linux-gnu and qemu-user, and changes nothing outside FOLDER.
# Usage: arm.sh FOLDER
set -euo pipefail
mkdir -p "$1"
lane=$(realpath "$1")
root=$lane/root

if [[ ! -e $lane/installed ]]; then
  mkdir -p "$lane"/apt/{lists,archives}/partial
  touch "$lane/apt/status"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
    -o "Dir::State=$lane/apt" -o "Dir::State::status=$lane/apt/status" -o "Dir::Cache=$lane/apt"
    -o APT::Sandbox::User="$(id -un)")
  # A source of other packages may have no arm64.
  "${apt[@]}" update || true
  "${apt[@]}" install --download-only --no-install-recommends python3.11 libpython3.11-dev libstdc++6
  for package in "$lane"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
  # PyPI's last build of torch for Arm that needs no CUDA. It only gives the references.
  grep -v '^torch==' constraints.txt >"$lane/pins.txt"
  uv pip install --quiet --python .venv/bin/python --python-platform aarch64-manylinux_2_34 \
    --compile-bytecode --target "$lane/site" --constraint "$lane/pins.txt" \
    torch==2.9.1 numpy scipy pydantic safetensors xxhash psutil pytest hypothesis
  touch "$lane/installed"
fi

cmake -S . -B "$lane/build" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" \
  -DCMAKE_CROSSCOMPILING_EMULATOR="qemu-aarch64;-L;$root" \
  -DPython_EXECUTABLE="$root/usr/bin/python3.11" -DPython_INCLUDE_DIR="$root/usr/include/python3.11" \
  -Dnanobind_DIR="$(.venv/bin/python -m nanobind --cmake_dir)"
cmake --build "$lane/build" --parallel "$(nproc)"

export QEMU_LD_PREFIX=$root PYTHONPATH=$lane/build:$lane/site:src
python=$root/usr/bin/python3.11
chooses() {
  local sets
  sets=$(qemu-aarch64 -cpu "$1" "$python" -c 'import _native; print(*_native.instruction_sets())')
  echo "$1: $sets"
  [[ $sets == "$2" ]]
}
chooses cortex-a72 "neon portable"
chooses neoverse-n1 "neon_dot neon portable"
chooses max "neon_i8mm neon_bf16 neon_dot neon portable"
# Arm's build of torch links OpenMP in another way.
OMP_PROC_BIND=true qemu-aarch64 "$python" -c "import os
from vllm_piton.devices.openmp import restore_affinity
restore_affinity()
assert len(os.sched_getaffinity(0)) == $(env -u OMP_NUM_THREADS nproc)"
# torch would take SVE, which is slower to emulate.
qemu-aarch64 -cpu max,sve=off,pauth=off "$python" -m tests.lanes.kernels "$lane/build" "${@:2}"
