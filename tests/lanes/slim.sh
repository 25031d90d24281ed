#!/usr/bin/env bash
# Installs Piton with no GPU package into FOLDER, checks its size, and runs the tests there.
# Usage: slim.sh TORCH FOLDER [pytest's arguments]
set -euo pipefail
torch=$1 lane=$2
shift 2

rm -rf "$lane"
# One of the agreement tests forces the portable kernels.
PITON_INSTRUCTION_SETS="native portable" deploy/install.sh --torch "$torch" "$lane"
"$lane/bin/python" -I tests/lanes/check_slim.py

uv pip install --quiet --python "$lane/bin/python" --constraint constraints.txt pytest pytest-timeout hypothesis
(($#)) || set -- tests/plugin/test_agreement.py tests/plugin/test_server.py
"$lane/bin/pytest" "$@"
