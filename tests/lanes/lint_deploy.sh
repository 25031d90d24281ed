#!/usr/bin/env bash
# Lints deploy/ and the shell scripts, with tools that it installs into FOLDER. It needs micromamba
# and systemd-analyze, and no container engine or cluster.
# Usage: lint_deploy.sh FOLDER
set -euo pipefail
tools=$(realpath --canonicalize-missing "$1")

for program in micromamba systemd-analyze; do
  command -v $program >/dev/null || { echo "Linting deploy/ needs $program." >&2 && exit 1; }
done
if [[ ! $tools/installed -nt $0 ]]; then
  rm -rf "$tools"
  micromamba create --quiet --yes --prefix "$tools/conda" --override-channels --channel conda-forge \
    shellcheck=0.11 docker-compose=5 kustomize=5
  uv venv --quiet --python .venv/bin/python "$tools/python"
  uv pip install --quiet --python "$tools/python/bin/python" checkov==3.3.30 kubernetes-validate==1.37.0
  touch "$tools/installed"
fi
PATH=$tools/conda/bin:$tools/python/bin:$PATH
work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT
set -x

shellcheck deploy/*.sh tests/lanes/*.sh .ci/run
PITON_TRANSFER_TOKEN=unused docker-compose --file deploy/compose.yaml config --quiet

mkdir "$work/kubernetes"
for folder in deploy/kubernetes/*/; do
  kustomize build "$folder" >"$work/kubernetes/$(basename "$folder").yaml"
done
kubernetes-validate --strict --quiet "$work"/kubernetes/*.yaml

checkov() {
  CKV_SKIP_PACKAGE_UPDATE_CHECK=true command checkov --skip-download --quiet --compact "$@"
}
checkov --framework dockerfile --file deploy/*.Dockerfile
# The namespace (21), and the image's digest and pull policy (43, 15), are the operator's choice.
# vLLM and huggingface_hub read their tokens from the environment (35). The proxy and a whole server
# are for any client to reach (CKV2_K8S_6).
checkov --framework kubernetes --directory "$work/kubernetes" \
  --skip-check CKV_K8S_21,CKV_K8S_43,CKV_K8S_15,CKV_K8S_35,CKV2_K8S_6

# systemd-analyze wants the commands to exist. With --recursive-errors, a warning fails it.
for unit in deploy/systemd/*.service; do
  sed 's|^ExecStart=/opt/piton/bin/[a-z]*|ExecStart=/bin/true|' "$unit" >"$work/$(basename "$unit")"
done
systemd-analyze verify --recursive-errors=no "$work"/*.service
