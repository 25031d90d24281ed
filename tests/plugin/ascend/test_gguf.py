"""A GGUF file on the emulated NPU matches transformers on the weights that `gguf` decodes."""

import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type

from tests.plugin.ascend.test_engine import on_npu
from tests.support.engines import generate
from tests.support.gguf_tensors import write_llama
from tests.support.npu import fresh_npu, no_references, vendor_calls  # noqa: F401
from tests.support.oracle import Oracle, mean_error, reported

pytestmark = pytest.mark.ascend
TYPES = {
    "attn_q": Type.Q4_K,
    "attn_k": Type.Q4_K,
    "attn_v": Type.Q6_K,
    "attn_output": Type.IQ4_XS,
    "ffn_gate": Type.Q4_0,
    "ffn_up": Type.Q4_0,
    "ffn_down": Type.Q5_1,
}


def test_each_type_runs_on_the_nearest_gemm(tmp_path):
    # Without this key, transformers leaves K's heads permuted.
    file = write_llama(tmp_path / "model.gguf", TYPES, {"llama.attention.head_count_kv": 4})
    prompts = torch.randint(256, (3, 40), generator=torch.Generator()).tolist()
    with no_references(), on_npu(file) as llm:
        outputs = generate(llm, prompts, prompt_logprobs=2)
    assert "weight_quant_batchmatmul" in vendor_calls()
    load = transformers.AutoModelForCausalLM.from_pretrained
    exact = Oracle(load(tmp_path, gguf_file=file.name, dtype=torch.float32))
    bound = 2 * mean_error(exact.rounded().expected, exact, outputs)
    assert mean_error(reported, exact, outputs) < bound
    reversed_oracle = mean_error(lambda x: exact.expected(x).flip(0), exact, outputs)
    assert reversed_oracle > bound
