"""Request records made from vLLM's sampling parameters, without an engine."""

from types import SimpleNamespace

from vllm import SamplingParams

from vllm_piton.plugin.forward.request_table import RequestTable

# Qwen's vocabulary.
LARGE_VOCAB_SIZE = 151_936


def params_with(bad_words=(), stops=(), **options):
    """The two lists are as vLLM's front end leaves them, with its limits on their sizes raised."""
    params = SamplingParams(**{"temperature": 0, "max_tokens": 10**6} | options)
    params._bad_words_token_ids = list(bad_words)
    params.all_stop_token_ids.update(stops)
    return params


def admit(every_params, prompt, vocabulary=LARGE_VOCAB_SIZE, requests=None):
    model = SimpleNamespace(get_vocab_size=lambda: vocabulary, max_model_len=10**6, seed=0)
    requests = RequestTable(model, lambda: 0) if requests is None else requests
    new = [
        SimpleNamespace(
            req_id=str(nth),
            sampling_params=params,
            prefill_token_ids=prompt,
            prompt_len=len(prompt),
            num_computed_tokens=len(prompt) - 1,
            block_ids=[],
            lora_request=None,
            mm_features=None,
            pooling_params=None,
        )
        for nth, params in enumerate(every_params)
    ]
    running = SimpleNamespace(req_ids=[], new_block_ids=[])
    requests.update(
        SimpleNamespace(finished_req_ids=(), scheduled_new_reqs=new, scheduled_cached_reqs=running)
    )
    return [requests[each.req_id] for each in new]
