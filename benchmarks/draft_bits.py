"""Measure how well a model would draft from the leading bits of its exact weights, with no copy.

A 12-bit weight is a 4-bit index of its high byte, and its low byte. A draft pass could read the
index and the first few bits of that byte. This computes the model with just those, in torch.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.divergence import TEXTS
from benchmarks.engines import MODELS, download

_TEXT_TOKENS = 512


def _leading(weight: torch.Tensor, bits: int) -> torch.Tensor:
    """Return the middle of the range that a bfloat16 weight's first `bits` of 12 leave open."""
    unread = 1 << (12 - bits)
    return (weight.view(torch.int16) & -unread | unread // 2).view(torch.bfloat16)


@torch.inference_mode()
def main() -> None:
    """Print the share of positions at which the likeliest token stays the same."""
    folder = download(MODELS["1.7B"])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [tokenizer(x.read_text(), return_tensors="pt").input_ids for x in TEXTS]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    layers = {x: x.weight for x in model.modules() if isinstance(x, torch.nn.Linear)}

    def likeliest() -> torch.Tensor:
        return torch.cat([model(x[:, :_TEXT_TOKENS]).logits[0].argmax(-1) for x in texts])

    exact = likeliest()
    for bits in 5, 6, 7:
        for layer, weight in layers.items():
            layer.weight = torch.nn.Parameter(_leading(weight.data, bits))
        print(f"{bits} bits: {(likeliest() == exact).float().mean():.1%}")


if __name__ == "__main__":
    main()
