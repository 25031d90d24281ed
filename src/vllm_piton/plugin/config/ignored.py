"""The vLLM options that only tune speed on other back ends. Piton accepts each with a log note."""

from copy import copy
from operator import attrgetter
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.v1.attention.backends.registry import AttentionBackendEnum


class IgnoredOption(NamedTuple):
    """A vLLM option that has no effect on Piton, and the clause that tells the user why."""

    # As the user writes it.
    name: str
    # From the `VllmConfig` to the field.
    path: str
    default: object
    reason: str


_OWN_ATTENTION = "Piton has its own attention kernels"
IGNORED = (
    IgnoredOption("--attention-backend", "attention_config.backend", None, _OWN_ATTENTION),
    IgnoredOption(
        "backend_per_kind in --attention-config",
        "attention_config.backend_per_kind",
        {},
        _OWN_ATTENTION,
    ),
    IgnoredOption(
        "--kv-offloading-backend",
        "cache_config.kv_offloading_backend",
        "native",
        "Piton has its own KV store in host memory",
    ),
    IgnoredOption(
        "--all2all-timeout-seconds",
        "parallel_config.all2all_timeout_seconds",
        None,
        "it is for the all-to-all kernels of GPUs",
    ),
    IgnoredOption(
        "initial_placement in --eplb-config",
        "parallel_config.eplb_config.initial_placement",
        None,
        "experts start in the default placement",
    ),
    IgnoredOption(
        "--release-weight-page-cache",
        "load_config.release_weight_page_cache",
        False,
        "Piton unmaps the checkpoint, and leaves its page cache for the OS to reclaim",
    ),
    IgnoredOption(
        "prefill_skip_draft_verification in --speculative-config",
        "speculative_config.prefill_skip_draft_verification",
        False,
        "a prefill server reserves room for draft tokens, as a decode server does",
    ),
    IgnoredOption(
        "draft_temperature_scale in --speculative-config",
        "speculative_config.draft_temperature_scale",
        None,
        "drafts are sampled at the request's temperature",
    ),
)


def reset_ignored_options(config: VllmConfig) -> list[str]:
    """Set each option of `IGNORED` to its default, and return a note for each that had another.

    Without the reset, vLLM's scheduler and models would act on an option that Piton's worker
    does not follow.
    """
    notes = []
    for name, path, default, reason in IGNORED:
        section_path, _, field = path.rpartition(".")
        # The section may be None, and the older vLLM may lack the field.
        section = attrgetter(section_path)(config)
        if getattr(section, field, default) not in (default, AttentionBackendEnum.CUSTOM):
            setattr(section, field, copy(default))
            notes.append(f"{name} has no effect: {reason}.")
    return notes
