"""Prompts of embeddings, and transformers' logprobs and routed experts for any kind of prompt."""

import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from tests.support.checkpoints import random_prompts
from tests.support.oracle import Oracle, all_tokens

EMBEDS = {"enable_prompt_embeds": True}
ROUTED = {"enable_return_routed_experts": True}


def embedded(*lengths, width=96, seed=0, dtype=torch.float32):
    """Return prompts of random embeddings, which are no token's and are exact in bfloat16."""
    generator = torch.Generator().manual_seed(seed)
    noise = (torch.randn(n, width, generator=generator) * width**-0.5 for n in lengths)
    return [{"prompt_embeds": x.bfloat16().to(dtype)} for x in noise]


def mixed(length, embedded_positions, **options):
    """Return a prompt of tokens with embeddings among them, as vLLM makes one from a chat."""
    is_token = [position not in embedded_positions for position in range(length)]
    (tokens,), (prompt,) = random_prompts(length), embedded(length, **options)
    # The placeholder's id lies beyond the model's vocabulary.
    ids = [token if is_real else 10**6 for token, is_real in zip(tokens, is_token, strict=True)]
    return prompt | {"prompt_token_ids": ids, "prompt_is_token_ids": is_token}


def of_each_kind(**options):
    """Return prompts of embeddings, tokens and both, with lengths that cross chunks and blocks."""
    positions = {*range(5, 60), 62, 64, 100}
    return [
        *embedded(1, 2, 31, 150, **options),
        *random_prompts(40),
        mixed(101, positions, **options),
    ]


class TrainingOracle(Oracle):
    """transformers on `inputs_embeds`, for the `outputs` that answer `prompts` of any kind."""

    def __init__(self, model, prompts, outputs, dtype=torch.float32):
        super().__init__(model, dtype)
        self._prompts = {id(x): prompt for prompt, x in zip(prompts, outputs, strict=True)}

    @torch.no_grad()
    def logprobs(self, output, **inputs):
        """Return the logprobs [num_tokens, vocab_size] after each token of prompt and answer."""
        prompt, ids = self._prompts[id(output)], torch.tensor(all_tokens(output))
        if not isinstance(prompt, dict) or "prompt_embeds" not in prompt:
            return self.logits(ids.tolist(), **inputs).log_softmax(-1)
        given = prompt["prompt_embeds"]
        is_given = ~torch.tensor(prompt.get("prompt_is_token_ids", [False] * len(given)))
        ids[: len(given)][is_given] = 0
        embeds = self.model.get_input_embeddings()(ids)
        embeds[: len(given)][is_given] = given[is_given].to(embeds.dtype)
        logits = self.model(inputs_embeds=embeds[None], **inputs).logits
        return logits[0].float().log_softmax(-1)

    def expected(self, output, **inputs):
        rows = self.logprobs(output, **inputs)[len(output.prompt_token_ids) - 1 : -1]
        pairs = zip(rows, output.outputs[0].logprobs, strict=True)
        return torch.cat([row[list(reported)] for row, reported in pairs])

    def routed_experts(self, output, compact=False):
        """Return [num_tokens - 1, num_layers, top_k], sorted by id, with zeros for dense layers."""
        return chosen_experts(self.model, lambda: self.logprobs(output), compact)

    def assert_same_experts(self, outputs, start=0, **options):
        for output in outputs:
            expected = self.routed_experts(output, **options)[start:]
            np.testing.assert_array_equal(experts_of(output), expected)


def chosen_experts(model, run, compact=False):
    """Call `run`, a forward pass of a transformers `model`, and return what its routers chose."""
    chosen = {}
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if match := re.search(r"layers\.(\d+)\.(\w+\.)?experts$", name):

                def keep(_, args, layer=int(match[1])):
                    chosen[layer] = args[1].flatten(0, -2).sort().values.numpy()

                hooks.enter_context(module.register_forward_pre_hook(keep))
        run()
    dense = np.zeros_like(next(iter(chosen.values())))
    layers = chosen if compact else range(model.config.get_text_config().num_hidden_layers)
    return np.stack([chosen.get(layer, dense) for layer in layers], axis=1)[:-1]


def experts_of(output):
    """Return the routed experts of an output, sorted by id, since routers differ in the order."""
    return np.sort(output.outputs[0].routed_experts)


class FolderStore:
    """An object store for `--aux-output-config` with one file for each object."""

    def __init__(self, folder):
        self._folder = Path(folder)

    @classmethod
    def create(cls, folder):
        return cls(folder)

    def put_batch(self, keys, values):
        for key, value in zip(keys, values, strict=True):
            (self._folder / "partial").write_bytes(value)
            (self._folder / "partial").rename(self._file(key))

    def get(self, key):
        return self._file(key).read_bytes() if self._file(key).exists() else None

    def close(self):
        pass

    def _file(self, key):
        return self._folder / key.replace("/", " ")
