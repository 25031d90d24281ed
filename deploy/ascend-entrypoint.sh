#!/usr/bin/env bash
# Runs a command with CANN's environment, and with the driver's libraries that the host mounts.
# There is no `set -eu`, which the vendor's scripts are not written for.
ascend=/usr/local/Ascend
# A sourced script would take the command's words for its own options.
arguments=("$@")
set --
# shellcheck source=/dev/null
source "$ascend/ascend-toolkit/set_env.sh"
# A 310P's attention operators are in NNAL.
if [[ -e $ascend/nnal/atb/set_env.sh ]]; then
  # shellcheck source=/dev/null
  source "$ascend/nnal/atb/set_env.sh"
fi
driver=$ascend/driver/lib64
export LD_LIBRARY_PATH=$driver:$driver/common:$driver/driver${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
exec "${arguments[@]}"
