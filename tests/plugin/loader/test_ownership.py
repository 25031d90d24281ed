"""Loading never modifies the tensors or files that it reads, and the model keeps none of them."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from vllm import ModelRegistry
from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

from tests.support.checkpoints import random_prompts
from tests.support.engines import engine, generate
from tests.support.formats import quantized_checkpoint
from tests.support.oracle import FLOAT32_BOUND, Oracle, reported

PROMPTS = random_prompts(20)
NORM, UP = "model.norm.weight", "model.layers.0.mlp.up_proj.weight"


def trained(folder):
    """Return a model after two SGD steps. Its parameters are private pages of the mapped file."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    optimizer, tokens = torch.optim.SGD(model.parameters(), lr=0.1), torch.tensor(PROMPTS)
    for _ in range(2):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    return model


def changed(tensors, before):
    """Return the names of the tensors that differ from `before`."""
    return [name for name, x in tensors.items() if not torch.equal(x, before[name])]


@pytest.mark.parametrize(
    ("collect", "quantization"),
    [(iter, None), pytest.param(list, None, marks=pytest.mark.full), (list, "int8")],
)
def test_reload_weights_neither_changes_nor_keeps_a_trainers_tensors(
    tiny, tmp_path, collect, quantization
):
    model = trained(tiny("llama"))
    model.save_pretrained(tmp_path)
    before = {name: x.clone() for name, x in model.named_parameters()}
    with engine(tiny("llama"), quantization=quantization) as llm:
        weights = collect(model.named_parameters())
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        assert changed(dict(model.named_parameters()), before) == []

        for parameter in model.parameters():
            parameter.data.zero_()
        served = reported(*generate(llm, PROMPTS))
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path)})
        llm.reset_prefix_cache()
        assert torch.equal(served, reported(*generate(llm, PROMPTS)))


class Careless(Qwen3ForCausalLM):
    """Doubles one tensor in place, zeroes tensors after their copy, and keeps one uncopied."""

    def load_weights(self, weights):
        def edited():
            for name, tensor in weights:
                if name == NORM:
                    self.model.norm.weight.data = tensor
                    continue
                yield name, tensor.mul_(2) if name == UP else tensor
                if name.endswith(("up_proj.weight", "down_proj.weight")):
                    tensor.zero_()

        return super().load_weights(edited()) | {NORM}


@pytest.fixture
def careless(tiny, tmp_path):
    """An engine on a copy of a checkpoint, the copy's weights file, and the oracle."""
    ModelRegistry.register_model("Careless", Careless)
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    oracle = Oracle(tiny("qwen3"))
    oracle.model.get_parameter(UP).data.mul_(2)
    with engine(str(folder), hf_overrides={"architectures": ["Careless"]}) as llm:
        yield llm, folder / "model.safetensors", oracle


def test_model_code_that_edits_or_keeps_a_tensor_gets_a_copy(careless):
    llm, file, oracle = careless
    before = {name: x.clone() for name, x in load_file(file).items()}
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert oracle.worst_error(generate(llm, PROMPTS)) < FLOAT32_BOUND

    tensors = {name: x.clone() for name, x in before.items()}
    llm.collective_rpc("reload_weights", args=(tensors.items(),))
    assert changed(tensors, before) == []
    # FSDP frees a gathered parameter in this way.
    for x in tensors.values():
        x.zero_().untyped_storage().resize_(0)
    llm.reset_prefix_cache()
    assert oracle.worst_error(generate(llm, PROMPTS)) < FLOAT32_BOUND


class Computing(DeepseekV3ForCausalLM):
    """Negates one quantized matrix twice: first in place, then into a new tensor."""

    def load_weights(self, weights):
        name = "model.layers.0.mlp.down_proj.weight"
        return super().load_weights((n, -x.neg_() if n == name else x) for n, x in weights)


@pytest.mark.full
def test_model_code_that_edits_a_quantized_matrix_gets_its_values():
    ModelRegistry.register_model("Computing", Computing)
    model, results = str(quantized_checkpoint("fp8-block-deepseek")), []
    for overrides in ({}, {"architectures": ["Computing"]}):
        with engine(model, hf_overrides=overrides) as llm:
            results.append(reported(*generate(llm, PROMPTS)))
    torch.testing.assert_close(*results, rtol=0, atol=FLOAT32_BOUND)
