#!/usr/bin/env bash
# Makes an environment in FOLDER with a release, wheel or source checkout of vLLM, and Piton's wheel.
# Usage: vllm.sh VLLM FOLDER
set -euo pipefail
vllm=$1 lane=$2

mkdir -p "$lane"
if [[ -e $vllm ]]; then
  echo "vllm @ file://$(realpath "$vllm")"
else
  echo "vllm==$vllm"
fi >"$lane/vllm.txt"

# uv keeps the versions that it finds in its output, wherever this vLLM allows them.
cp constraints.txt "$lane/pins.txt"
# Piton needs none of vLLM's kernels, so a checkout is built without them.
export VLLM_TARGET_DEVICE=empty
uv pip compile --quiet --python .venv/bin/python pyproject.toml --group test --group build \
  --override "$lane/vllm.txt" --output-file "$lane/pins.txt"
uv venv --quiet --allow-existing --python .venv/bin/python "$lane/env"
install=(uv pip install --quiet --python "$lane/env/bin/python" --no-deps --compile-bytecode)
# uv would not notice that a checkout's sources have changed.
[[ -d $vllm ]] && again=(--reinstall-package vllm) || again=()
"${install[@]}" "${again[@]}" --requirement "$lane/pins.txt"

uv build --quiet --wheel --no-build-isolation --python .venv/bin/python --clear --out-dir "$lane/wheel"
"${install[@]}" --reinstall-package vllm-piton "$lane"/wheel/*.whl
