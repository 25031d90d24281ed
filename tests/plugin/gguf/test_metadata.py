"""Whatever a GGUF file's metadata holds, it gives a config and a tokenizer or Piton's own error."""

import pytest
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st
from vllm import EngineArgs

from tests.support.fuzzing import capped, many
from tests.support.gguf_tensors import write_llama
from vllm_piton.errors import StartupError
from vllm_piton.plugin.gguf.hf_config import hf_config
from vllm_piton.plugin.gguf.stand_in import open_gguf_models
from vllm_piton.plugin.gguf.tokenizer import build_tokenizer, generation_config, tokenizer_config
from vllm_piton.quant.gguf.families import FAMILIES
from vllm_piton.quant.gguf.model import GgufModel
from vllm_piton.quant.gguf.unconvert import checkpoint_tensors

_SCALARS = (
    st.sampled_from([-1, 0, 1, 3, 64, 2**31 - 1, 2**64 - 1, True, "yarn", "llama"]),
    st.floats(),
)
# An array's items have one type.
_ITEMS = st.integers(-1, 9), st.floats(), st.text(max_size=3)
VALUES = st.one_of(*_SCALARS, *(st.lists(x, max_size=4) for x in _ITEMS))
SIZES = (
    *("expert_count", "expert_used_count", "expert_feed_forward_length", "full_attention_interval"),
    *(f"attention.{x}" for x in ("kv_lora_rank", "key_length", "value_length", "sliding_window")),
    *(f"ssm.{x}" for x in ("time_step_rank", "conv_kernel", "state_size", "group_count")),
    "expert_shared_feed_forward_length",
    *("ssm.inner_size", "attention.head_count_kv", "rope.dimension_count", "rope.freq_base"),
)
OTHERS = (
    *(f"rope.scaling.{x}" for x in ("type", "factor", "yarn_log_multiplier")),
    *("attention.sliding_window_pattern", "nextn_predict_layers"),
)
READERS = hf_config, checkpoint_tensors, build_tokenizer, tokenizer_config, generation_config


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("gguf") / "model.gguf")


@many
@given(st.sampled_from(sorted(FAMILIES)), st.data())
def test_spoiled_metadata_is_read_or_refused(file, architecture, data):
    model = GgufModel(file, with_vocabulary=True)
    metadata = {key.replace("llama.", f"{architecture}."): x for key, x in model.metadata.items()}
    metadata |= {f"{architecture}.{key}": 4 for key in SIZES}
    metadata[f"{architecture}.rope.dimension_sections"] = [1, 1, 0, 0]
    model.metadata, model.architecture = metadata, architecture
    metadata["general.architecture"] = architecture
    assert hf_config(model)["hidden_size"] == 256
    keys = [*metadata, *(f"{architecture}.{key}" for key in OTHERS), "tokenizer.chat_templates"]
    metadata |= data.draw(st.dictionaries(st.sampled_from(keys), VALUES, min_size=1, max_size=3))
    for read in READERS:
        with capped(StartupError):
            read(model)


def test_ollamas_keys_for_gemma_3(tmp_path):
    model = GgufModel(write_llama(tmp_path / "model.gguf", architecture="gemma3"))
    keys = {
        "rope.global.freq_base": 5e5,
        "rope.local.freq_base": 2e4,
        "final_logit_softcapping": 30.0,
    }
    model.metadata |= {f"gemma3.{key}": value for key, value in keys.items()}
    config = hf_config(model)
    thetas = {kind: x["rope_theta"] for kind, x in config["rope_parameters"].items()}
    assert thetas == {"full_attention": 5e5, "sliding_attention": 2e4}
    assert config["final_logit_softcapping"] is None


def test_tokens_whose_type_the_converter_has_changed(file):
    model, call = GgufModel(file, with_vocabulary=True), "<\uff5ctool\u2581call\u2581begin\uff5c>"
    model.metadata["tokenizer.ggml.tokens"][4:6] = call, "<end_of_turn>"
    model.metadata["tokenizer.ggml.token_type"][4] = TokenType.CONTROL
    tokenizer = build_tokenizer(model)
    assert tokenizer.encode(f"{call}ab<end_of_turn>").ids == [4, 3, 5]
    assert tokenizer.decode([4, 5], skip_special_tokens=True) == call
    assert generation_config(model)["eos_token_id"] == [0, 5]


def test_a_deepseek_file_from_before_kv_b_was_split(tmp_path):
    sizes = {"key_length": 48, "value_length": 24, "kv_lora_rank": 64}
    keys = {f"attention.{x}": size for x, size in sizes.items()} | {"rope.dimension_count": 16}
    keys |= dict.fromkeys(("expert_count", "expert_used_count", "expert_feed_forward_length"), 4)
    metadata = {f"deepseek2.{key}": value for key, value in keys.items()}
    file = write_llama(tmp_path / "model.gguf", metadata=metadata, architecture="deepseek2")
    config = hf_config(model := GgufModel(file))
    assert [config[f"{x}_head_dim"] for x in ("qk_nope", "qk_rope", "v")] == [32, 16, 24]
    # ik_llama.cpp adds halves of its own shape.
    for name in ("kv_b", "k_b", "v_b"):
        model.tensors[f"blk.0.attn_{name}.weight"] = model.tensors["blk.0.attn_k.weight"]
    assert checkpoint_tensors(model)["model.layers.0.self_attn.kv_b_proj.weight"].shape == (
        256,
        256,
    )
    (note,) = open_gguf_models(EngineArgs(str(file)))
    assert "routed in groups" in note
