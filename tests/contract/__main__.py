"""Records the installed release. Begin with the newest."""

from tests.contract import record
from vllm_piton.plugin.releases import release

record.write(release())
