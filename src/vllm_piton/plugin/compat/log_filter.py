"""Drops the warnings of vLLM and torch that a sound start or stop causes, and no user can act on.

Each is matched by its logger and the start of its text. Safe to import while vLLM is still
importing itself.
"""

import logging
import re
import threading

_FALSE_ALARMS = (
    # vLLM imports this module of a CUDA build of torch, and Piton compiles nothing for CUDA.
    ("torch.utils.cpp_extension", "No CUDA runtime is found"),
    # vLLM imports a module of Triton kernels, of which Piton runs none.
    ("torch._library.triton", "Triton not available"),
    # It is not installed at all, and vLLM has other decoders.
    (
        "vllm.utils.import_utils",
        r"Optional module torchcodec\S* is installed but .*: No module named 'torchcodec'",
    ),
    # A CUDA build of torch says so of a forked engine even without a GPU, and vLLM then spawns.
    (
        "vllm.utils.system_utils",
        r"We must use the `spawn` .* Reasons: Forked from a process with CUDA initialized$",
    ),
    # The option is on by default, and only a GPU's multimodal processor has a use for it.
    ("vllm.config.model", "Model does not support mm_device_do_normalize"),
    # The hangs that it means are CUDA's.
    ("vllm.config.vllm", "Whisper is known to have issues with forked workers"),
    # The "user" is Piton, whose graph mode takes the place of torch.compile.
    ("vllm.config.vllm", "Inductor compilation was disabled by user settings"),
    # Piton has a scheduler class with async scheduling, and chooses it when that is on.
    ("vllm.config.scheduler", r"Using custom scheduler class vllm_piton\.plugin\.scheduler\."),
    # Piton names this back end to keep sequence-parallel MoE off, and uses none of vLLM's.
    ("vllm.config.parallel", "The 'naive' all2all backend has been removed"),
    # The API is one that Piton uses, and not the user.
    ("vllm.distributed.kv_transfer.kv_connector.v1.base", "Initializing KVConnectorBase_V1"),
    # One line for each tensor. vLLM has already said once that it casts the model.
    (
        "vllm.model_executor.models.utils",
        r"Attempted to load weight \S+ with dtype torch\.float32 into parameter with dtype "
        r"torch\.b?float16$",
    ),
)
# As Python exits, vLLM ends a program's engine without telling the thread that watches it, and
# kills it after a time that cannot be set.
_FALSE_ALARMS_AT_EXIT = (
    ("vllm.v1.engine.core_client", r"\[shutdown\] MPClient: engine core exited unexpectedly"),
    ("vllm.v1.utils", r"\[shutdown\] Process manager: force killing"),
)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    is_exiting = not threading.main_thread().is_alive()
    return record.levelno != logging.WARNING or not any(
        record.name == name and re.match(pattern, record.getMessage())
        for name, pattern in (*_FALSE_ALARMS, *(_FALSE_ALARMS_AT_EXIT if is_exiting else ()))
    )


def drop_false_alarms() -> None:
    """Add the filter to this process's loggers. A second call changes nothing."""
    for name, _ in (*_FALSE_ALARMS, *_FALSE_ALARMS_AT_EXIT):
        logging.getLogger(name).addFilter(_is_worth_logging)
