"""Tiny models with encoder-only attention."""

from functools import cache

import torch
import transformers

from tests.support.checkpoints import write_checkpoint
from tests.support.families import new_folder
from tests.support.families.configs import SIZES

_SIZES = SIZES | {"num_hidden_layers": 2, "intermediate_size": 192}
ENCODERS = {
    "bert": lambda: transformers.BertConfig(**_SIZES),
    "xlm_roberta": lambda: transformers.XLMRobertaConfig(
        **_SIZES | {"pad_token_id": 1}, position_embedding_type="absolute"
    ),
    # It has RoPE, and a sliding window in its second layer.
    "modernbert": lambda: transformers.ModernBertConfig(**_SIZES, local_attention=40),
}


@cache
def checkpoint(family):
    """Return the folder of a family's tiny random checkpoint, written once in each process."""
    return write_checkpoint(ENCODERS[family](), new_folder(family), transformers.AutoModel)


@torch.no_grad()
def hidden_states_of(folder, prompt, dtype=torch.float32):
    """Return transformers' last hidden states [num_tokens, hidden_size] for a prompt."""
    model = transformers.AutoModel.from_pretrained(folder, dtype=dtype)
    return model(torch.tensor([prompt])).last_hidden_state[0].float()
