"""Ends, restarts and constrains requests while the engine has submitted their next step.

Each check compares with what a request gives alone and undisturbed. Both devices run them all.
"""

from itertools import count

from transformers import AutoTokenizer, Qwen3Config
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.support.checkpoints import random_prompts, write_checkpoint
from tests.support.engines import core_of, generate, preemptions, tokens_of

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = random_prompts(3, 9, 120, 125)
# Two requests of 128-token blocks, or four short ones, fill the KV cache.
OPTIONS = {"num_gpu_blocks_override": 5, "block_size": 128, "skip_tokenizer_init": False}
_ids = count()


def write_model(folder):
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 128}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    return write_checkpoint(Qwen3Config(vocab_size=len(tokenizer), **sizes, **heads), folder)


def seeded(**options):
    defaults = {"temperature": 0.8, "seed": 7, "max_tokens": 10, "ignore_eos": True}
    return SamplingParams(**defaults | options)


def alone(llm, prompt, params):
    return tokens_of(generate(llm, [prompt], params))[0]


def token_by_token(llm, prompt, length, **options):
    """Return the tokens from one request for each, so that no step follows one in flight."""
    tokens = []
    for _ in range(length):
        tokens += alone(llm, prompt + tokens, seeded(max_tokens=1, **options))
    return tokens


def check_the_next_step_gets_each_sampled_token(llm):
    assert core_of(llm).async_scheduling
    together = tokens_of(generate(llm, PROMPTS[:2], seeded(max_tokens=6)))
    assert together == [token_by_token(llm, prompt, 6) for prompt in PROMPTS[:2]]


def check_stops(llm):
    whole = [alone(llm, prompt, seeded()) for prompt in PROMPTS[:3]]
    params = [
        seeded(stop_token_ids=[tokens[end]]) for tokens, end in zip(whole, (0, 4, 9), strict=True)
    ]
    stopped = tokens_of(generate(llm, PROMPTS[:3], params))
    assert stopped == [whole[0][:1], whole[1][:5], whole[2]]


def check_constraints_see_the_token_in_flight(llm):
    few = {"allowed_token_ids": list(range(50, 58)), "max_tokens": 8}
    assert len(set(alone(llm, PROMPTS[0], seeded(**few)))) < 8
    params = seeded(
        **few, temperature=0.01, repetition_penalty=1e4, logit_bias=dict.fromkeys(range(50, 58), 50)
    )
    assert sorted(alone(llm, PROMPTS[0], params)) == few["allowed_token_ids"]


def check_a_request_without_a_token_fails_alone(llm):
    # After these two tokens, each would complete a bad word.
    params = seeded(allowed_token_ids=[50])
    params._bad_words_token_ids, params.bad_words = [[50, 50, 50]], None
    failed, other = generate(llm, PROMPTS[:2], [params, seeded()])
    assert failed.outputs[0].finish_reason == "error" and list(failed.outputs[0].token_ids) == [
        50,
        50,
    ]
    assert tokens_of([other]) == [alone(llm, PROMPTS[1], seeded())]


def check_aborts(llm):
    expected = [alone(llm, prompt, seeded()) for prompt in PROMPTS[:2]]
    engine = llm.llm_engine
    for num_steps in (1, 2, 4):
        aborted, kept, added = (f"in flight {next(_ids)}" for _ in range(3))
        for name, prompt in ((aborted, PROMPTS[2]), (kept, PROMPTS[0])):
            engine.add_request(name, {"prompt_token_ids": prompt}, seeded())
        outputs = [output for _ in range(num_steps) for output in engine.step()]
        engine.abort_request([aborted])
        # It takes the aborted request's blocks, and the others change their places in the batch.
        engine.add_request(added, {"prompt_token_ids": PROMPTS[1]}, seeded())
        while engine.has_unfinished_requests():
            outputs += engine.step()
        finished = {output.request_id: output for output in outputs if output.finished}
        assert tokens_of([finished[kept], finished[added]]) == expected


def check_preemption(llm):
    outputs = generate(llm, PROMPTS, seeded(max_tokens=14))
    assert preemptions(outputs)
    assert tokens_of(outputs) == [alone(llm, prompt, seeded(max_tokens=14)) for prompt in PROMPTS]


def check_grammars(llm):
    grammar = seeded(
        structured_outputs=StructuredOutputsParams(regex="[0-9]{3}-[a-c]{3}"), ignore_eos=False
    )
    constrained, other = generate(llm, PROMPTS[:2], [grammar, seeded()])
    text = llm.get_tokenizer().decode(tokens_of([constrained])[0], skip_special_tokens=True)
    digits, letters = text.split("-")
    assert digits.isdigit() and len(digits) == len(letters) == 3 and set(letters) <= set("abc")
    assert tokens_of([other]) == [alone(llm, PROMPTS[1], seeded())]


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]
