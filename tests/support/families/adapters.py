"""LoRA adapters as peft writes and applies them."""

from copy import deepcopy
from itertools import count
from typing import NamedTuple

import torch
from vllm.lora.request import LoRARequest

from tests.support.families import new_folder
from tests.support.oracle import Oracle

_NUMBERS = count(1)


class LoraCase(NamedTuple):
    request: LoRARequest | None
    oracle: Oracle

    def asking(self, prompt):
        return {"prompt_token_ids": prompt, "adapter": self.request}


def make_lora(base, **settings):
    """`base` is an oracle."""
    import peft

    number, folder = next(_NUMBERS), new_folder("adapter")
    given = {"r": 8, "lora_alpha": 4, "target_modules": "all-linear", "init_lora_weights": False}
    torch.default_generator.manual_seed(number)
    model = peft.get_peft_model(deepcopy(base.model), peft.LoraConfig(**given | settings))
    for parameter in model.parameters():
        parameter.data = (
            parameter.data.bfloat16().to(parameter.dtype)
            if parameter.requires_grad
            else parameter.data
        )
    model.save_pretrained(folder, save_embedding_layers=False)
    return LoraCase(LoRARequest(f"adapter {number}", number, str(folder)), Oracle(model.eval()))
