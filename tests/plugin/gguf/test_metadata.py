"""Whatever a GGUF file's metadata holds, it gives a config and a tokenizer or Piton's own error."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fuzzing import capped, many
from tests.support.gguf_tensors import write_llama
from vllm_piton.errors import StartupError
from vllm_piton.plugin.gguf.hf_config import hf_config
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
