"""Checks on a model's files, made before anything is loaded."""

import math
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import errors, hf_hub_download
from vllm import envs
from vllm.config import VllmConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

from vllm_piton.cache.budget import require_room_for_weights
from vllm_piton.devices.device import Device
from vllm_piton.errors import StartupError

_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt")
# Flags that change where vLLM looks for a model.
_REDIRECTS = ("--hf", "--config", "--revision", "--download")


def require_model(name: str, flags: Sequence[str]) -> None:
    """Refuses a name that certainly leads to no model. In any doubt, vLLM gets its try."""
    elsewhere = envs.VLLM_USE_MODELSCOPE or any(flag.startswith(_REDIRECTS) for flag in flags)
    if Path(name).exists() or ":" in name or elsewhere:
        return
    try:
        hf_hub_download(name, "config.json")
        return
    except errors.HFValidationError:
        cause = "it is neither a folder nor a name on the Hugging Face Hub"
    except errors.RepositoryNotFoundError:
        cause = (
            "it is no folder, and the Hugging Face Hub does not have it or needs HF_TOKEN for it"
        )
    except errors.LocalEntryNotFoundError:
        cause = "it is no folder, it is not downloaded, and the Hugging Face Hub does not serve it"
    except OSError:
        return
    raise StartupError(
        f"There is no model at {name!r}: {cause}. Name a folder with a config.json, or a model "
        "such as HuggingFaceTB/SmolLM2-360M-Instruct."
    )


def check_weights(config: VllmConfig, device: Device) -> None:
    """Refuses early, before any download. The worker checks what the headers cannot tell."""
    model = config.model_config
    if config.load_config.load_format not in ("auto", "safetensors") or model.model_weights:
        return
    folder = Path(model.model)
    if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES):
        raise StartupError(
            f"The folder {model.model!r} has no weights ({', '.join(_WEIGHT_FILES)}). Finish "
            "its download, or name another model."
        )
    # A folder may hold several copies, and only a part of a multimodal model is loaded.
    has_copies = any(not file.name.startswith("model") for file in folder.glob("*.safetensors"))
    if has_copies or model.is_multimodal_model:
        return
    tensors = get_safetensors_params_metadata(model.model, revision=model.revision)
    elements = sum(math.prod(tensor["shape"]) for tensor in tensors.values() if "shape" in tensor)
    require_room_for_weights(elements * model.dtype.itemsize, device.memory())
