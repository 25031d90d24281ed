"""Records the installed release. Begin with the newest."""

from tests.contract import record
from vllm_piton.plugin.compat.versions import vllm_release

record.write(vllm_release())
