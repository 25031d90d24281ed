"""Every sampling parameter (top-k, top-p, penalties, logprobs, grammars), in a real engine."""

import numpy as np
import pytest
import torch
import transformers
from vllm import SamplingParams
from vllm.config import ReasoningConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from tests.support.checkpoints import VOCAB_SIZE, random_prompts
from tests.support.engines import SMOL, core_of, engine, generate, preemptions, tokens_of
from tests.support.oracle import FLOAT32_BOUND, Oracle, all_tokens
from tests.support.processors import Echo
from vllm_piton.devices.host import Host
from vllm_piton.kv_cache.budget import MemoryInfo

(PROMPT,) = random_prompts(70)


@pytest.fixture(scope="module", params=[True, pytest.param(False, marks=pytest.mark.full)])
def llm(tiny, request):
    with engine(
        tiny("llama"),
        async_scheduling=request.param,
        num_gpu_blocks_override=12,
        logits_processors=[Echo],
        max_logprobs=-1,
        enable_trace_replay=True,
    ) as llm:
        yield llm


@pytest.fixture(scope="module")
def oracle(tiny):
    return Oracle(tiny("llama"))


def generate_one(llm, prompt=PROMPT, **options):
    return generate(llm, [prompt], **options)[0]


def test_penalties_and_bias_choose_the_oracles_tokens(llm, oracle):
    bias = {7: 4.0, PROMPT[0]: 5.0}
    options = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.7}
    tokens = all_tokens(generate_one(llm, max_tokens=40, logit_bias=bias, **options))
    for position, logits in list(enumerate(oracle.logits(tokens[:-1]), 1))[len(PROMPT) - 1 :]:
        for token, added in bias.items():
            logits[token] += added
        repetition = transformers.RepetitionPenaltyLogitsProcessor(1.3)
        logits = repetition(torch.tensor([tokens[:position]]), logits[None])[0]
        output_tokens = tokens[len(PROMPT) : position]
        for token in set(output_tokens):
            logits[token] -= 0.4 * output_tokens.count(token) - 0.7
        assert tokens[position] == logits.argmax()
    assert tokens != all_tokens(generate_one(llm, max_tokens=40, logit_bias=bias))


def test_processed_logprobs_are_those_of_transformers_warpers(tiny, oracle):
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(0.8),
            transformers.MinPLogitsWarper(0.02),
            transformers.TopKLogitsWarper(30),
            transformers.TopPLogitsWarper(0.85),
        ]
    )
    with engine(tiny("llama"), logprobs_mode="processed_logprobs", max_logprobs=-1) as llm:
        output = generate_one(
            llm, temperature=0.8, min_p=0.02, top_k=30, top_p=0.85, seed=1, logprobs=-1
        )
    tokens = all_tokens(output)
    expected = warpers(None, oracle.logits(tokens[:-1])[len(PROMPT) - 1 :]).log_softmax(-1)
    actual = [
        [row[token].logprob for token in range(VOCAB_SIZE)] for row in output.outputs[0].logprobs
    ]
    torch.testing.assert_close(torch.tensor(actual), expected, atol=FLOAT32_BOUND, rtol=0)
    assert expected[range(len(expected)), tokens[len(PROMPT) :]].isfinite().all()


def test_logits_mode_and_masked_tokens(tiny, oracle):
    best, second = oracle.logits(PROMPT)[-1].topk(2).indices.tolist()
    with engine(tiny("llama"), logprobs_mode="raw_logits", masked_token_ids=[best]) as llm:
        (first,) = generate_one(llm, max_tokens=1, logprobs=0).outputs[0].logprobs
    assert first[second].logprob == pytest.approx(
        float(oracle.logits(PROMPT)[-1, second]), abs=1e-4
    )


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}], ids=str)
def test_the_narrowest_top_k_top_p_or_min_p_is_greedy(llm, narrow):
    greedy = all_tokens(generate_one(llm))
    assert all_tokens(generate_one(llm, temperature=2, seed=3, **narrow)) == greedy
    assert all_tokens(generate_one(llm, temperature=2, seed=3)) != greedy


def test_a_seeded_request_is_independent_of_neighbours_order_and_preemption(llm):
    prompts = random_prompts(*range(10, 58, 8))
    params = [
        SamplingParams(
            seed=seed, max_tokens=70, ignore_eos=True, top_p=0.9, frequency_penalty=seed / 9
        )
        for seed in range(len(prompts))
    ]
    alone = [
        tokens_of(generate(llm, [p], param))[0] for p, param in zip(prompts, params, strict=True)
    ]
    together = generate(llm, prompts, params)
    assert preemptions(together) > 0
    assert tokens_of(together) == alone
    assert tokens_of(generate(llm, prompts[::-1], params[::-1])) == alone[::-1]


def test_the_noise_depends_on_the_position_and_not_on_the_prompt_length(llm):
    whole = all_tokens(generate_one(llm, temperature=1, seed=5, max_tokens=20))
    assert all_tokens(generate_one(llm, whole[:-8], temperature=1, seed=5, max_tokens=8)) == whole


def test_n_samples_and_unseeded_requests_differ(llm):
    samples = generate_one(llm, temperature=1, seed=1, n=3).outputs
    assert len({tuple(sample.token_ids) for sample in samples}) == 3
    assert all_tokens(generate_one(llm, temperature=1)) != all_tokens(
        generate_one(llm, temperature=1)
    )


def test_only_allowed_token_ids_are_sampled(llm):
    output = generate_one(llm, temperature=2, seed=0, allowed_token_ids=[5, 9, 330], max_tokens=60)
    assert set(output.outputs[0].token_ids) == {5, 9, 330}


def test_long_lists_choose_the_oracles_tokens_for_every_child(llm, oracle):
    allowed = list(range(3, VOCAB_SIZE, 2))
    bias = {token: token % 7 / 2 for token in range(VOCAB_SIZE)}
    output = generate_one(
        llm,
        PROMPT[:9],
        n=4,
        temperature=1,
        top_k=1,
        allowed_token_ids=allowed * 50,
        logit_bias=bias,
    )
    for child in output.outputs:
        tokens = list(child.token_ids)
        logits = oracle.logits(PROMPT[:9] + tokens[:-1])[8:] + torch.tensor(list(bias.values()))
        assert tokens == [allowed[best] for best in logits[:, allowed].argmax(-1)]


def test_min_tokens_delays_a_stop_token_exactly_that_long(llm):
    options = {"stop_token_ids": [9], "logit_bias": {9: 100}}
    assert len(generate_one(llm, **options).outputs[0].token_ids) == 1
    assert generate_one(llm, min_tokens=5, **options).outputs[0].token_ids.index(9) == 5


def test_forced_tokens_are_returned_with_their_own_logprobs(llm, oracle):
    output = generate_one(llm, trace_decode_token_ids=[4, 8, 15, 16])
    assert list(output.outputs[0].token_ids) == [4, 8, 15, 16]
    assert oracle.worst_error([output]) < FLOAT32_BOUND


def test_each_request_of_a_batch_gets_the_logprobs_it_asked_for(llm, oracle):
    cases = [{"logprobs": 5}, {}, {"logprob_token_ids": [3, 300]}, {"logprobs": 0}]
    params = [SamplingParams(seed=0, max_tokens=3, ignore_eos=True, **options) for options in cases]
    top, none, listed, bare = generate(llm, random_prompts(4, 5, 6, 7), params)
    assert oracle.worst_error([top, listed, bare]) < FLOAT32_BOUND
    assert none.outputs[0].logprobs is None
    assert set(listed.outputs[0].logprobs[0]) == {3, 300, listed.outputs[0].token_ids[0]}
    assert list(bare.outputs[0].logprobs[0]) == [bare.outputs[0].token_ids[0]]
    order = oracle.logits(top.prompt_token_ids)[-1].argsort(descending=True).tolist()
    ranks = {token: entry.rank for token, entry in top.outputs[0].logprobs[0].items()}
    assert ranks == {
        token: order.index(token) + 1 for token in (*order[:5], top.outputs[0].token_ids[0])
    }


def test_prompt_logprobs_from_a_start_position_and_for_listed_token_ids(llm, oracle):
    candidates = [[row, -1] for row in range(len(PROMPT) - 1 - 40)]
    output = generate_one(
        llm, prompt_logprobs=1, prompt_logprob_start=40, prompt_logprob_token_ids=candidates
    )
    assert [entry is None for entry in output.prompt_logprobs] == [True] * 41 + [False] * 29
    assert oracle.worst_error([output]) < FLOAT32_BOUND
    logprobs = torch.as_tensor(output.prompt_token_id_logprobs)
    expected = oracle.logits(PROMPT).log_softmax(-1)[40:-1].diagonal()
    torch.testing.assert_close(logprobs[:, 0], expected, atol=FLOAT32_BOUND, rtol=0)
    assert (logprobs[:, 1] == -torch.inf).all()


def test_a_custom_processor_sees_its_own_requests_history_through_preemption(llm):
    prompts = random_prompts(*[20] * 6)
    params = [
        SamplingParams(temperature=0, max_tokens=70, ignore_eos=True, extra_args={"echo": back})
        for back in range(1, 7)
    ]
    outputs = generate(llm, prompts, params)
    assert preemptions(outputs) > 0
    assert tokens_of(outputs) == [(p[-back:] * 70)[:70] for back, p in enumerate(prompts, 1)]
    with pytest.raises(VLLMValidationError, match="echo must be positive"):
        generate_one(llm, extra_args={"echo": 0})


@pytest.mark.parametrize(
    "fault",
    [
        {"extra_args": {"raise_in": "add_request"}},
        {"extra_args": {"raise_in": "apply"}},
        {"allowed_token_ids": [9], "logit_bias": {9: -torch.inf}},
        {"logit_bias": {9: torch.nan}},
    ],
    ids=str,
)
def test_a_request_fails_alone_and_leaves_valid_blocks_in_the_prefix_cache(llm, oracle, fault):
    llm.reset_prefix_cache()
    free = core_of(llm).scheduler.kv_cache_manager.block_pool.get_num_free_blocks
    before, (other, prompt) = free(), random_prompts(10, 120, seed=len(str(fault)))
    healthy = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=1)
    outputs = generate(llm, [other, prompt], [healthy, SamplingParams(logprobs=1, **fault)])
    assert [output.outputs[0].finish_reason for output in outputs] == ["length", "error"]
    assert free() == before
    again = generate_one(llm, prompt)
    assert again.num_cached_tokens > 0
    assert oracle.worst_error([outputs[0], again]) < FLOAT32_BOUND


@pytest.mark.parametrize(
    "extreme",
    [
        {"seed": 2**64 - 1},
        {"seed": -(2**63)},
        {"temperature": 1e-30},
        {"top_k": 2**63},
        {"top_p": 1e-300},
        {"repetition_penalty": 1e300},
        {"repetition_penalty": 1e-300},
        {"logit_bias": {9: torch.inf}},
        {"logit_bias": {9: 1e300}},
        {"logit_bias": {9: 0}},
        {"seed": np.int64(3), "allowed_token_ids": [np.int32(3)]},
        {"presence_penalty": 1},
    ],
    ids=str,
)
def test_extreme_values_are_served(llm, extreme):
    assert generate_one(llm, **{"temperature": 1} | extreme).outputs[0].finish_reason == "length"


@pytest.mark.parametrize("name", ["seed", "top_k"])
def test_an_integer_beyond_64_bits_is_refused(llm, name):
    with pytest.raises(VLLMValidationError, match=f"{name} must fit in 64 bits"):
        generate_one(llm, temperature=1, **{name: 2**64})


@pytest.mark.parametrize(
    "mistake",
    [
        {"allowed_token_ids": [1.5]},
        {"allowed_token_ids": [True]},
        {"allowed_token_ids": np.arange(3)},
        {"allowed_token_ids": [VOCAB_SIZE]},
        {"logit_bias": {torch.nan: 1.0}},
        {"logit_bias": {-1: 1.0}},
        {"logit_bias": {9: "high"}},
        {"logit_bias": {9: 10**400}},
        {"stop_token_ids": [VOCAB_SIZE], "min_tokens": 2},
        {"logprob_token_ids": [2.0], "logprobs": 1},
        {"logprob_token_ids": [VOCAB_SIZE], "logprobs": 1},
        {"trace_decode_token_ids": [VOCAB_SIZE]},
        {"prompt_logprob_token_ids": [[VOCAB_SIZE]] * (len(PROMPT) - 1)},
        {"prompt_logprob_start": 1.5, "prompt_logprobs": 1},
        {"logprobs": 1.5},
        {"seed": 1.5},
    ],
    ids=lambda mistake: str(mistake)[:50],
)
def test_a_bad_id_or_count_is_refused_by_name_and_the_engine_lives(llm, mistake):
    with pytest.raises(VLLMValidationError, match=next(iter(mistake))):
        generate_one(llm, **mistake)
    assert generate_one(llm, PROMPT[:2], max_tokens=1).outputs[0].finish_reason == "length"


class TestWithATokenizer:
    @pytest.fixture(scope="class")
    def llm(self):
        markers = ReasoningConfig(reasoning_start_str="<think>", reasoning_end_str="</think>")
        with engine(SMOL, dtype="bfloat16", reasoning_config=markers, max_logprobs=-1) as llm:
            yield llm

    def text(self, llm, prompt, **options):
        return generate_one(llm, prompt, **options).outputs[0].text

    def test_bad_words_of_one_and_of_several_tokens(self, llm):
        prompt = "1, 2, 3, 4. The capital of France is"
        assert self.text(llm, prompt).startswith(" Paris.")
        assert "Paris" not in self.text(llm, prompt, bad_words=["Paris"])
        assert self.text(llm, "a b c d e f g").startswith(" h i j")
        without_pair = self.text(llm, "a b c d e f g", bad_words=["h i"])
        assert without_pair.startswith(" h")
        assert "h i" not in without_pair

    def test_each_grammar_reaches_its_own_request(self, llm):
        choices = [["red"], None, ["seventeen apples"]]
        params = [
            SamplingParams(
                seed=0, structured_outputs=choice and StructuredOutputsParams(choice=choice)
            )
            for choice in choices
        ]
        texts = [output.outputs[0].text for output in generate(llm, ["Say:"] * 3, params)]
        assert texts == [
            "red",
            generate(llm, ["Say:"], params[1])[0].outputs[0].text,
            "seventeen apples",
        ]

    def test_a_grammar_bitmask_is_not_overwritten_by_that_of_the_next_step(self, llm):
        """Each prompt fills a step, and its request ends with that step."""
        words = ["a", "b", "c"]
        grammars = [StructuredOutputsParams(choice=[word]) for word in words]
        params = [SamplingParams(max_tokens=1, structured_outputs=grammar) for grammar in grammars]
        for seed in range(3):
            outputs = generate(llm, random_prompts(50, 50, 50, seed=seed), params)
            assert tokens_of(outputs) == [llm.get_tokenizer().encode(word) for word in words]

    def test_prompt_logprobs_too_large_for_memory_fail_their_request(self, llm, monkeypatch):
        monkeypatch.setattr(Host, "memory", lambda _: MemoryInfo(2**30, 2**26))
        assert generate_one(llm, prompt_logprobs=-1).outputs[0].finish_reason == "error"
        assert generate_one(llm, prompt_logprobs=100).outputs[0].finish_reason == "length"

    def test_a_finished_grammar_may_stop_before_min_tokens(self, llm):
        grammar = StructuredOutputsParams(choice=["no"])
        assert (
            self.text(llm, "Say:", structured_outputs=grammar, min_tokens=9, ignore_eos=False)
            == "no"
        )

    def test_a_thinking_budget_forces_the_end_marker(self, llm):
        tokenizer = llm.get_tokenizer()
        start, end = tokenizer.encode("<think>"), tokenizer.encode("</think>")
        tokens = (
            generate_one(llm, tokenizer.encode("Hello") + start, thinking_token_budget=4)
            .outputs[0]
            .token_ids
        )
        assert list(tokens[4 : 4 + len(end)]) == end
