"""Builds Piton's `Request` from vLLM's `SamplingParams`, through a `RequestTable` and no engine."""

from types import SimpleNamespace

from vllm import SamplingParams

from vllm_piton.plugin.forward.request_table import RequestTable

# The size of Qwen's vocabulary.
LARGE_VOCAB_SIZE = 151_936


def params_with(bad_words=(), stops=(), **options):
    """Return greedy `SamplingParams` with bad words and stop tokens given as token ids.

    Both lists are set as vLLM's front end would set them, but without its limits on their size.
    """
    params = SamplingParams(**{"temperature": 0, "max_tokens": 10**6} | options)
    params._bad_words_token_ids = list(bad_words)
    params.all_stop_token_ids.update(stops)
    return params


def admit(all_params, prompt, vocab_size=LARGE_VOCAB_SIZE, requests=None):
    """Return a `Request` for each of `all_params`, with only the prompt's last token uncomputed."""
    model = SimpleNamespace(
        get_vocab_size=lambda: vocab_size, max_model_len=10**6, seed=0, enable_prompt_embeds=False
    )
    requests = RequestTable(model, lambda: 0) if requests is None else requests
    new = [
        SimpleNamespace(
            req_id=str(index),
            sampling_params=params,
            prefill_token_ids=prompt,
            prompt_embeds=None,
            prompt_len=len(prompt),
            num_computed_tokens=len(prompt) - 1,
            block_ids=[],
            lora_request=None,
            mm_features=None,
            pooling_params=None,
        )
        for index, params in enumerate(all_params)
    ]
    running = SimpleNamespace(req_ids=[], new_block_ids=[])
    requests.update(
        SimpleNamespace(finished_req_ids=(), scheduled_new_reqs=new, scheduled_cached_reqs=running)
    )
    return [requests[data.req_id] for data in new]
