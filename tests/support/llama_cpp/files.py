"""Writes a case's checkpoint, converts and quantizes it, and gives transformers the same weights.

The oracle knows nothing of what the converter does. Every weight of a checkpoint has a value of its
own, by which it is found in the float32 file. The quantized file has its value in the same place.
"""

import json
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.llama_cpp import program, run
from benchmarks.perplexity import TEXT
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.engines import SMOL
from tests.support.llama_cpp.cases import CASES, MORE_CASES
from tests.support.oracle import Oracle
from vllm_piton.selftest.checkpoints import randomize_weights

SOURCE = program("llama-quantize").parents[2]
_GLM_TOKENS = ["[gMASK]", "<|user|>", "<|observation|>"]


class Converted(NamedTuple):
    file: str
    oracle: Oracle
    checkpoint: Path


def decoded_tensors(file):
    """Return a GGUF file's tensors by name, as the `gguf` package decodes them."""
    tensors = gguf.GGUFReader(file).tensors
    return {x.name: gguf.dequantize(x.data, x.tensor_type) for x in tensors}


@contextmanager
def converting(root):
    """Yield a function from a case's name to its `Converted`, which is written on first use.

    Its attribute `convert` runs the converter with any arguments.
    """
    command = [sys.executable, "-P", Path(__file__).with_name("converter.py"), SOURCE]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        (log := root / "converter.log").open("w") as errors,
        subprocess.Popen(command, stderr=errors, **pipes) as converter,
    ):

        def convert(*arguments):
            print(json.dumps(list(map(str, arguments))), file=converter.stdin, flush=True)
            assert converter.stdout.readline(), log.read_text()[-3000:]

        converted = cache(lambda name: _write((CASES | MORE_CASES)[name], root / name, convert))
        converted.convert = convert
        yield converted


def _write(case, folder, convert):
    checkpoint, exact, file = (folder / x for x in ("checkpoint", "exact.gguf", "model.gguf"))
    model = transformers.AutoModelForCausalLM.from_config(
        case.config(), attn_implementation="eager", experts_implementation="eager"
    )
    model = model.float().eval().requires_grad_(False)
    randomize_weights(model)
    matrices = [x for x in model.parameters() if x.dim() > 1]
    _make_distinct(matrices)
    model.save_pretrained(checkpoint)
    _add_mtp_layer(model.config, checkpoint / "model.safetensors")
    (_write_sentencepiece if case.has_sentencepiece else _write_bpe)(checkpoint)
    convert(checkpoint, "--outtype=f32", f"--outfile={exact}", *case.convert.split())
    *flags, type = (case.quantize or "F16").split()
    if flags == ["--outtype"]:
        convert(checkpoint, *flags, type, f"--outfile={file}")
    else:
        run(program("llama-quantize"), *flags, exact, file, type)

    before, after = decoded_tensors(exact), decoded_tensors(file)
    before = {name: x for name, x in before.items() if x.ndim > 1}
    keys, values = (np.concatenate([x[name].flatten() for name in before]) for x in (before, after))
    keys, order = torch.from_numpy(keys).sort()
    for matrix in matrices:
        found = torch.searchsorted(keys, matrix).clamp(max=len(keys) - 1)
        assert torch.equal(keys[found], matrix)
        matrix.copy_(torch.from_numpy(values)[order[found]])
    return Converted(str(file), Oracle(model), checkpoint)


def _make_distinct(matrices):
    """Move each weight by less than bfloat16's last place, so that no two are equal."""
    weights = torch.cat([x.flatten() for x in matrices])
    bits, order = weights.view(torch.int32).sort()
    steps = torch.arange(len(bits))
    weights.view(torch.int32)[order] = ((bits - steps).cummax(0).values + steps).int()
    for matrix, part in zip(matrices, weights.split([x.numel() for x in matrices]), strict=True):
        matrix.copy_(part.view_as(matrix))


def _add_mtp_layer(config, file):
    """Add an MTP layer, which transformers leaves out. It is made from the last layer."""
    if config.model_type != "glm4_moe" and not config.model_type.startswith("qwen3_5"):
        return
    tensors, count, size = load_file(file), config.num_hidden_layers, config.hidden_size
    if config.model_type == "glm4_moe":
        prefix = layer = f"model.layers.{count}."
        projection, norms = "eh_proj", ("enorm", "hnorm", "shared_head.norm")
        added = {f"{prefix}embed_tokens.weight": tensors["model.embed_tokens.weight"]}
        added[f"{prefix}shared_head.head.weight"] = tensors["lm_head.weight"]
    else:
        prefix, layer, added = "mtp.", "mtp.layers.0.", {}
        projection, norms = "fc", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    for name, tensor in tensors.items():
        if part := name.partition(f"layers.{count - 1}.")[2]:
            added[layer + part] = tensor
    added |= {f"{prefix}{x}.weight": torch.ones(size) for x in norms}
    added[f"{prefix}{projection}.weight"] = torch.eye(size).repeat(1, 2)
    # This keeps its weights apart from the model's.
    added = {name: x.sign() * (x.abs() + 4) for name, x in added.items()}
    save_file(tensors | added, file)


def _write_sentencepiece(folder):
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            input=TEXT,
            model_writer=file,
            model_type="bpe",
            vocab_size=VOCAB_SIZE,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix="gemma" not in (folder / "config.json").read_text(),
            minloglevel=2,
        )


def _write_bpe(folder):
    """Write SmolLM2's tokenizer, cut to the tiny vocabulary."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    content = json.loads(tokenizer.backend_tokenizer.to_str())
    model, size = content["model"], VOCAB_SIZE - len(_GLM_TOKENS)
    model["vocab"] = {token: index for token, index in model["vocab"].items() if index < size}
    model["merges"] = [x for x in model["merges"] if {*x, "".join(x)} <= model["vocab"].keys()]
    (file := folder / "tokenizer.json").write_text(json.dumps(content))
    cut = transformers.TokenizersBackend(tokenizer_file=str(file), eos_token="<|im_end|>")
    cut.add_tokens(_GLM_TOKENS, special_tokens=True)
    cut.chat_template = tokenizer.chat_template
    cut.save_pretrained(folder)
