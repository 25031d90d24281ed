"""The config class for a config.json of MiniMax M3 that has only the language model's keys."""

from transformers import AutoConfig, MiniMaxM3VLTextConfig


class MiniMaxM3Config(MiniMaxM3VLTextConfig):
    """transformers' config of the language model, under a `model_type` that it does not know."""

    model_type = "minimax_m3"


def register_hf_config() -> None:
    """Let transformers, and so vLLM, read the `model_type` minimax_m3."""
    AutoConfig.register(MiniMaxM3Config.model_type, MiniMaxM3Config, exist_ok=True)
