"""Random LoRA adapters that peft writes, each with the peft model as its oracle."""

from copy import deepcopy
from itertools import count
from typing import NamedTuple

import torch
from vllm.lora.request import LoRARequest

from tests.support.families import new_folder
from tests.support.oracle import Oracle

_NUMBERS = count(1)


class LoraCase(NamedTuple):
    """An adapter's `LoRARequest` (None for the base model), and the oracle for its outputs."""

    request: LoRARequest | None
    oracle: Oracle

    def asking(self, prompt):
        """Return a prompt of the token ids `prompt` that asks for this adapter."""
        return {"prompt_token_ids": prompt, "adapter": self.request}


def make_lora(base, save_embedding_layers=False, seed=None, **settings):
    """Write a random adapter for the oracle `base`. `settings` go to `peft.LoraConfig`.

    Without a `seed`, each adapter of a process is another.
    """
    import peft

    number, folder = next(_NUMBERS), new_folder("adapter")
    defaults = {"r": 8, "lora_alpha": 4, "target_modules": "all-linear", "init_lora_weights": False}
    torch.default_generator.manual_seed(seed or number)
    model = peft.get_peft_model(deepcopy(base.model), peft.LoraConfig(**defaults | settings))
    for parameter in model.parameters():
        parameter.data = (
            parameter.data.bfloat16().to(parameter.dtype)
            if parameter.requires_grad
            else parameter.data
        )
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return LoraCase(LoRARequest(f"adapter {number}", number, str(folder)), Oracle(model.eval()))
