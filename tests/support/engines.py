"""Real vLLM engines, in the test's own process."""

import gc
import operator
from contextlib import contextmanager
from unittest import mock

from vllm import LLM, SamplingParams

from tests.support.packed import is_quantized

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Small enough that ordinary prompts cross blocks and chunks.
SMALL = {
    "dtype": "float32",
    "block_size": 32,
    "max_model_len": 256,
    "max_num_batched_tokens": 50,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 64 << 20,
    "disable_log_stats": False,
    "use_tqdm_on_load": False,
}

# To keep CUDA out of this process, vLLM starts another to inspect each architecture. That takes
# as long as an engine does.
mock.patch("vllm.model_executor.models.registry._run_in_subprocess", operator.call).start()


@contextmanager
def engine(model, **options):
    """Yield an in-process `LLM` with small limits, and shut it down afterwards."""
    # An engine that is collected later would end vLLM's process groups while this one starts.
    gc.collect()
    llm = LLM(model, **SMALL | {"skip_tokenizer_init": model.startswith("/")} | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def core_of(llm):
    return llm.llm_engine.engine_core.engine_core


def worker_of(llm):
    return core_of(llm).model_executor.driver_worker.worker


def _quantized(llm):
    methods = {getattr(module, "quant_method", None) for module in worker_of(llm).model.modules()}
    return [x for method in methods for x in getattr(method, "weights", ()) if is_quantized(x)]


def quantized_weights_of(llm):
    """Return how many weights the model holds quantized, with their padding."""
    weights = _quantized(llm)
    return sum(8 * x.data.numel() // int(getattr(x, "bits", x.format[-1])) for x in weights)


def quantized_bytes_of(llm):
    """Return the memory that the model's quantized weights take, with their scales."""
    return sum(x.nbytes for weight in _quantized(llm) for x in weight.tensors())


def generate(llm, prompts, params=None, **options):
    """Generate from strings, prompt dicts or token ids. The default is 12 greedy tokens."""
    defaults = {"temperature": 0, "max_tokens": 12, "logprobs": 3, "ignore_eos": True}
    prompts = [
        each if isinstance(each, str | dict) else {"prompt_token_ids": each} for each in prompts
    ]
    return llm.generate(prompts, params or SamplingParams(**defaults | options), use_tqdm=False)


def tokens_of(outputs):
    return [list(output.outputs[0].token_ids) for output in outputs]


def preemptions(outputs):
    return sum(output.metrics.num_preemptions for output in outputs)
