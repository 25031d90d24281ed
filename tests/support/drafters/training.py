"""Tiny target models with predictable output, and drafters that are briefly trained on them."""

import hashlib
import json
import os
import shutil
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import CONFIGS, EXPERT_CONFIGS, VOCAB_SIZE, write_checkpoint
from tests.support.drafters import networks
from tests.support.drafters.networks import NUM_DRAFTS
from tests.support.oracle import Oracle
from vllm_piton.selftest import checkpoints

_FOLDER = TemporaryDirectory()
_NUM_STEPS, _BATCH_SIZE, _NUM_SEQUENCES, _PROMPT_LEN, _SEQ_LEN = 200, 32, 256, 4, 24


def _replace_config(config, **changes):
    return type(config)(**config.to_dict() | changes)


_DEEP = {"num_hidden_layers": 4, "layer_types": None}
_FEW_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2}
TARGETS = {
    "dense": lambda: _replace_config(CONFIGS["qwen3"](), **_DEEP),
    "windows": CONFIGS["gemma3"],
    "deepseek": EXPERT_CONFIGS["deepseek_v3"],
    # In sizes that Ascend's fused operators take.
    "npu dense": lambda: _replace_config(checkpoints.dense(), **_DEEP),
    "npu deepseek": lambda: _replace_config(checkpoints.deepseek(), **_FEW_EXPERTS),
    "mc2 deepseek": lambda: _replace_config(
        checkpoints.deepseek(), hidden_size=1024, **_FEW_EXPERTS
    ),
}


def _draft_model(config, **changes):
    small = _replace_config(config, num_hidden_layers=1, tie_word_embeddings=False, **changes)
    return partial(networks.DraftModel, config=small)


# By kind: the `method` of `--speculative-config`, and what builds the drafter from its target.
DRAFTERS = {
    "draft_model": ("draft_model", lambda target: _draft_model(CONFIGS["llama"]())(target)),
    "moe": ("draft_model", lambda target: _draft_model(EXPERT_CONFIGS["qwen3_moe"]())(target)),
    "sliding": ("draft_model", lambda target: _draft_model(CONFIGS["mistral"]())(target)),
    "eagle": ("eagle", networks.Eagle),
    "eagle3": ("eagle3", networks.Eagle3),
    "mtp": ("mtp", networks.Mtp),
    "dflash": ("dflash", networks.DFlash),
    "dflash window": ("dflash", partial(networks.DFlash, use_swa=True, swa_window_size=20)),
    "dflash causal": ("dflash", partial(networks.DFlash, causal=True)),
    "dflash2": ("dflash", networks.DFlash2),
    "dflash2 causal": ("dflash", partial(networks.DFlash2, causal=True)),
    "dspark": ("dspark", networks.DSpark),
}


def _new_folder():
    return Path(mkdtemp(dir=_FOLDER.name))


def _weights_file(name):
    """Return where trained weights are cached under build/, keyed by the code that trains them."""
    root, modules = Path(__file__).parents[3], (networks, checkpoints)
    files = [__file__, *(x.__file__ for x in modules), root / "tests/support/checkpoints.py"]
    digest = hashlib.sha256(b"".join(Path(x).read_bytes() for x in files)).hexdigest()[:12]
    (folder := root / "build/drafters" / digest).mkdir(parents=True, exist_ok=True)
    return folder / f"{name}.pt"


@torch.no_grad()
def _round_to_bfloat16(model):
    """Round the weights in place, so that they are the same in every dtype."""
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())


@cache
def target_checkpoint(name):
    """Write a target model whose next token mostly follows from its last, and return its folder."""
    config = _replace_config(TARGETS[name](), tie_word_embeddings=False)
    model = Oracle(write_checkpoint(config, folder := _new_folder())).model.requires_grad_(False)
    for path, parameter in model.named_parameters():
        factors = {"embed_tokens": 8, "o_proj": 1 / 8, "down_proj": 1 / 8, "lm_head": 2}
        parameter *= next((factor for part, factor in factors.items() if part in path), 1)
    model.save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def target_hidden_states(model, tokens):
    """Return the target's hidden states after each layer, and its logits."""
    result = model(tokens, output_hidden_states=True)
    return result.hidden_states, result.logits


@torch.no_grad()
def _sample_sequences(model):
    """Generate training sequences from the target, half of them greedily."""
    tokens = torch.randint(3, VOCAB_SIZE, (_NUM_SEQUENCES, _PROMPT_LEN))
    temperatures, past = (torch.arange(_NUM_SEQUENCES) % 2)[:, None], None
    while tokens.shape[1] < _SEQ_LEN:
        result = model(tokens[:, -1:] if past else tokens, cache=past)
        logits, past = result.logits[:, -1], result.past_key_values
        noisy = logits - temperatures * torch.empty_like(logits).exponential_().log()
        tokens = torch.cat((tokens, noisy.argmax(1, keepdim=True)), 1)
    return tokens


def _train(drafter, model, steps):
    # On a busy machine, threads that spin-wait for each other take ten times as long.
    torch.set_num_threads(1)
    tokens = _sample_sequences(model)
    states, logits = target_hidden_states(model, tokens)
    target_probs = (2 * logits).softmax(-1) + logits.softmax(-1)
    optimizer, rate = torch.optim.Adam(drafter.parameters(), fused=True), 0.6 / drafter.hidden_size
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps, anneal_strategy="linear")
    for _ in range(steps):
        batch = torch.randint(_NUM_SEQUENCES, (_BATCH_SIZE,))
        end = int(torch.randint(_PROMPT_LEN, _SEQ_LEN - NUM_DRAFTS, ()))
        context = [x[batch, :end] for x in states]
        draft_logits = drafter(
            tokens[batch, : end + 1], context, tokens[batch, end + 1 : end + NUM_DRAFTS]
        )
        logprobs = draft_logits.log_softmax(-1).clamp(min=-30)
        optimizer.zero_grad()
        (-(logprobs * target_probs[batch, end : end + NUM_DRAFTS]).sum()).backward()
        optimizer.step()
        schedule.step()


def _add_mtp(drafter, source, folder):
    """Save MTP as one more layer of the target's checkpoint, with its embedding and `lm_head`."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    drafter.body.save_pretrained(scratch := _new_folder())
    weights, body = (
        load_file(folder / "model.safetensors"),
        load_file(scratch / "model.safetensors"),
    )
    layer = {name.partition("layers.0.")[2]: x for name, x in body.items() if "layers.0." in name}
    layer |= {name: x for name, x in drafter.state_dict().items() if not name.startswith("body.")}
    layer["shared_head.norm.weight"] = drafter.body.norm.weight.data
    layer["shared_head.head.weight"] = weights["lm_head.weight"].clone()
    layer["embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
    weights |= {f"model.layers.{config['num_hidden_layers']}.{n}": x for n, x in layer.items()}
    save_file(weights, folder / "model.safetensors")


class TrainedDrafter(NamedTuple):
    """A saved drafter, with the torch models that serve as its oracle."""

    # The checkpoint to serve, and its `--speculative-config`.
    model: str
    config: dict
    target: torch.nn.Module
    drafter: torch.nn.Module

    @torch.no_grad()
    def logits(self, tokens, drafts):
        """Return the reference logits of the draft token that follows `tokens` and `drafts`."""
        tokens, drafts = torch.tensor([tokens]), torch.tensor([drafts], dtype=torch.int64)
        return self.drafter(tokens, target_hidden_states(self.target, tokens[:, :-1])[0], drafts)[
            0, -1
        ]


@cache
def trained_drafter(kind, family, steps=None):
    """Train, or load from the cache, a drafter in `DRAFTERS` for a target in `TARGETS`."""
    (method, build), source, folder = DRAFTERS[kind], target_checkpoint(family), _new_folder()
    model = Oracle(source).model.requires_grad_(False)
    steps = steps or (3 * _NUM_STEPS if method == "dflash" else _NUM_STEPS)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        drafter, file = build(model), _weights_file(f"{kind} {family} {steps}")
        if not file.exists():
            _train(drafter, model, steps)
            torch.save(drafter.state_dict(), temporary := file.with_suffix(f".{os.getpid()}"))
            temporary.rename(file)
    drafter.load_state_dict(torch.load(file))
    _round_to_bfloat16(drafter.eval())
    config = {"method": method, "num_speculative_tokens": NUM_DRAFTS}
    if method == "mtp":
        _add_mtp(drafter, source, folder)
        return TrainedDrafter(str(folder), config, model, drafter)
    if method == "draft_model":
        drafter.model.save_pretrained(folder)
    else:
        drafter.config.save_pretrained(folder)
        weights = {name.removeprefix("body."): x for name, x in drafter.state_dict().items()}
        save_file(weights, folder / "model.safetensors")
    return TrainedDrafter(source, config | {"model": str(folder)}, model, drafter)
