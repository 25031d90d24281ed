"""A user's own MindSpore Cell: the guide's example is served, and a faulty Cell is refused."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mindspore import nn
from safetensors.torch import load_file, save_file
from vllm import EngineArgs

from tests.support.checkpoints import CONFIGS, random_prompts, write_checkpoint
from tests.support.engines import engine, generate
from tests.support.oracle import FLOAT32_BOUND, Oracle
from tests.support.server import COMMANDS, serve
from vllm_piton.errors import StartupError
from vllm_piton.mindspore import register
from vllm_piton.mindspore.llama import Llama
from vllm_piton.plugin.kv_connector.fingerprint import describe_config
from vllm_piton.plugin.models.mindspore.parameters import ShardedParameter, TPShard

pytestmark, full = pytest.mark.mindspore, pytest.mark.full
MINDSPORE = {"model_impl": "mindspore"}
ROOT, GPT2 = Path(__file__).parents[2], "openai-community/gpt2"


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=full)])
def test_the_example_is_served_as_the_page_says(tmp_path, ranks):
    page = (ROOT / "docs/guides/mindspore.md").read_text()
    source, flags = re.search(rf"pip install (\S+)\nvllm serve {GPT2} (.*)", page).groups()
    copy = shutil.copytree(ROOT / source, tmp_path / "source")
    install = [COMMANDS / "uv", "pip", "install", f"--python={sys.executable}", copy]
    subprocess.run([*install, f"--target={tmp_path / 'site'}"], check=True)
    flags = *flags.split(), f"--tensor-parallel-size={ranks}", "--kv-cache-memory-bytes=128M"
    with serve(GPT2, *flags, log=tmp_path / "log", PYTHONPATH=str(tmp_path / "site")) as server:
        request = {"prompt": (prompt := random_prompts(70)[0]), "max_tokens": 6, "logprobs": 0}
        (answer,) = server.client.completions.create(
            model=GPT2, temperature=0, extra_body={"return_token_ids": True}, **request
        ).choices
    logprobs = Oracle(GPT2).logits(prompt + answer.token_ids)[len(prompt) - 1 : -1].log_softmax(-1)
    assert answer.token_ids == logprobs.argmax(-1).tolist()
    assert (
        torch.tensor(answer.logprobs.token_logprobs) - logprobs.amax(-1)
    ).abs().max() < FLOAT32_BOUND


@full
def test_pitons_own_cell_is_served_as_the_page_says(tmp_path):
    page = (ROOT / "docs/guides/mindspore.md").read_text()
    model, *flags = re.search(r"\[mindspore]'\nvllm serve (.*)", page)[1].split()
    with serve(model, *flags, log=tmp_path / "log") as server:
        request = {"prompt": "The capital of France is", "max_tokens": 3, "temperature": 0}
        assert "Paris" in server.client.completions.create(model=model, **request).choices[0].text


def test_a_cell_serves_an_architecture_that_vllm_does_not_know(tiny):
    register("NovelForCausalLM", Llama)
    novel = {"hf_overrides": {"architectures": ["NovelForCausalLM"]}}
    with engine(tiny("llama"), **novel, **MINDSPORE) as llm:
        assert Oracle(tiny("llama")).worst_error(generate(llm, random_prompts(70))) < FLOAT32_BOUND
    with pytest.raises(StartupError, match="Pass --model-impl mindspore"):
        EngineArgs(tiny("llama"), **novel).create_engine_config()


def test_a_users_cell_does_not_share_its_kv_cache_with_an_ordinary_server(tiny):
    def identity(**options):
        return describe_config(
            EngineArgs(tiny("llama"), **options).create_engine_config().model_config
        )

    assert identity(**MINDSPORE) == identity(dtype="float32")
    register("LlamaForCausalLM", "elsewhere:Llama")
    assert identity(**MINDSPORE) != identity(dtype="float32")


class WithoutAttention(nn.Cell):
    def __init__(self, config, rank):
        super().__init__()

    def logits(self, hidden):
        return hidden


class WrongKVHeads(WithoutAttention):
    def __init__(self, config, rank):
        rank.attention(6, 3, 16)


class FewLogits(Llama):
    def logits(self, hidden):
        return hidden


class FlatQueries(Llama):
    def construct(self, token_ids, positions):
        x = self.model.embed_tokens(token_ids)
        return self.model.layers[0].self_attn.attend(x, x, x)


class OneAttentionTwice(Llama):
    def construct(self, token_ids, positions):
        first, second = (layer.self_attn for layer in self.model.layers)
        second.attend = first.attend
        return super().construct(token_ids, positions)


class HalfQueries(Llama):
    def construct(self, token_ids, positions):
        x = self.model.embed_tokens(token_ids).half()
        return self.model.layers[0].self_attn.attend(x, x, x)


class WrongSections(WithoutAttention):
    def __init__(self, config, rank):
        rank.cut(torch.empty(8, 4), 0, sections=[4, 2])


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("nowhere:Cell", "nowhere:Cell cannot be imported: No module named 'nowhere'"),
        (nn.Cell, "is no mindspore.nn.Cell with a method `logits`"),
        (WithoutAttention, "no attention of Piton's"),
        (WrongKVHeads, "3 KV heads, but vLLM reads 2"),
        (FewLogits, r"`logits` must give \[1, 331\], not \[1, 96\]"),
        (FlatQueries, r"the query as \[num_tokens, 6, 16\], not as \[\d+, 96\]"),
        (HalfQueries, "the query in Float32, not in Float16"),
        (OneAttentionTwice, r"each of its 2 attentions once, but it calls \[0, 0\]"),
        (WrongSections, r"with the sections \[4, 2\] along the axis 0"),
    ],
)
def test_a_faulty_cell_does_not_start(tiny, cell, message):
    register("LlamaForCausalLM", cell)
    with (
        pytest.raises((StartupError, ValueError), match=message),
        engine(tiny("llama"), **MINDSPORE),
    ):
        pass


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, "no activation gelu"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "and not by dynamic",
        ),
        ("deepseek_v3", {"scoring_func": "softmax"}, "cannot route by noaux_tc and softmax"),
    ],
)
def test_a_config_that_pitons_cells_do_not_support_is_refused(tiny, family, overrides, message):
    with (
        pytest.raises(StartupError, match=message),
        engine(tiny(family), hf_overrides=overrides, **MINDSPORE),
    ):
        pass


def test_a_layer_has_no_window_unless_the_cell_gives_it_one(tiny):
    with engine(tiny("llama"), hf_overrides={"sliding_window": 16}, **MINDSPORE) as llm:
        assert Oracle(tiny("llama")).worst_error(generate(llm, random_prompts(70))) < FLOAT32_BOUND


def test_sections_of_different_sizes_are_each_sharded():
    parameter = torch.nn.Parameter(torch.zeros(4), requires_grad=False)
    ShardedParameter(parameter, TPShard(axis=0, part=1, parts=2, sections=(2, 1, 1))).load(
        torch.arange(8.0)
    )
    assert parameter.tolist() == [2, 3, 5, 7]


NORM = "model.layers.1.input_layernorm.weight"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x.pop(NORM), f"{NORM} is missing"),
        (lambda x: x.update({NORM: torch.ones(1)}), rf"{NORM}.* the Cell takes \[96\]"),
        (lambda x: x.update({"extra.weight": torch.ones(1)}), "extra.weight is no parameter"),
    ],
)
def test_a_checkpoint_that_does_not_fit_names_the_tensor(tmp_path, spoil, message):
    model = write_checkpoint(CONFIGS["qwen2"](), tmp_path)
    spoil(tensors := load_file(file := Path(model, "model.safetensors")))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
    with pytest.raises(StartupError, match=message), engine(model, **MINDSPORE):
        pass


def test_a_device_that_this_mindspore_cannot_use_is_named():
    script = "import torch; from vllm_piton.plugin.models.mindspore.runtime import start; "
    script += "start('Ascend', torch.device('cpu'), 1)"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "StartupError: MindSpore cannot share tensors with torch on its Ascend" in ended.stderr
