"""Records the signatures of the installed vLLM. Run it on the newest release first."""

from tests.contract import record
from vllm_piton.plugin.compat.versions import vllm_release

record.write(vllm_release())
