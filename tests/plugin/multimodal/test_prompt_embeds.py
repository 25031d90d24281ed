"""With `--enable-prompt-embeds`, embeddings give the result of transformers' `inputs_embeds`."""

import base64
import io
import shutil

import pytest
import torch
import transformers
from vllm import PoolingParams, SamplingParams

from tests.support import families
from tests.support.checkpoints import VOCAB_SIZE, random_prompts, write_checkpoint
from tests.support.cluster import cluster
from tests.support.disaggregation import pd_pair, transport_setup, with_transfer_params
from tests.support.drafters.checks import spec_decode_cluster
from tests.support.drafters.training import target_checkpoint, trained_drafter
from tests.support.engines import engine, generate, preemptions, tokens_of, worker_of
from tests.support.families import images
from tests.support.families.adapters import make_lora
from tests.support.inspection import host_work
from tests.support.oracle import FLOAT32_BOUND, Oracle, reported
from tests.support.training import EMBEDS, TrainingOracle, embedded, mixed, of_each_kind
from vllm_piton.errors import StartupError

full = pytest.mark.full


def assert_agrees(model, prompts, outputs):
    assert TrainingOracle(model, prompts, outputs).worst_error(outputs) < FLOAT32_BOUND


def with_value(value, dtype=torch.float32):
    (prompt,) = embedded(70, dtype=dtype)
    prompt["prompt_embeds"][40, 3] = value
    return prompt


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, tiny):
        with engine(tiny("llama"), num_gpu_blocks_override=12, **EMBEDS) as llm:
            yield llm

    def test_prompts_of_each_kind_share_steps_that_replay(self, llm, tiny):
        assert not any(host_work(worker_of(llm)).values())
        prompts = of_each_kind()
        assert_agrees(tiny("llama"), prompts, generate(llm, prompts))

    def test_a_cached_prefix_ends_where_the_embeddings_differ(self, llm, tiny):
        first, other = embedded(100, 100, seed=1)
        other["prompt_embeds"][:40] = first["prompt_embeds"][:40]
        prompts = [first, first, other, [0] * 100]
        outputs = [generate(llm, [prompt])[0] for prompt in prompts]
        assert [output.num_cached_tokens for output in outputs] == [0, 96, 32, 0]
        assert_agrees(tiny("llama"), prompts, outputs)

    def test_equal_bytes_of_another_dtype_or_mask_share_no_block(self, llm, tiny):
        (prompt,) = embedded(40, seed=2, dtype=torch.bfloat16)
        as_half = {"prompt_embeds": prompt["prompt_embeds"].view(torch.float16)}
        masked = [
            embedded(40, seed=3)[0]
            | {"prompt_token_ids": [0] * 40, "prompt_is_token_ids": [x < n for x in range(40)]}
            for n in (0, 20)
        ]
        prompts = [prompt, as_half, *masked]
        outputs = [generate(llm, [prompt])[0] for prompt in prompts]
        assert not any(output.num_cached_tokens for output in outputs)
        assert_agrees(tiny("llama"), prompts, outputs)
        assert not masked[1]["prompt_embeds"].isnan().any()

    def test_a_preempted_request_computes_its_embeddings_again(self, llm, tiny):
        prompts = [*embedded(90, 70, 60, seed=4), mixed(80, range(30, 70), seed=5)]
        outputs = generate(llm, prompts, max_tokens=70)
        assert preemptions(outputs)
        assert_agrees(tiny("llama"), prompts, outputs)

    def test_a_trainers_tensor_may_be_strided_and_need_gradients(self, llm, tiny):
        leaf = torch.randn(96, 70, dtype=torch.float64, requires_grad=True)
        prompts = [{"prompt_embeds": x} for x in (leaf.T / 10, (leaf.T / 9).float().contiguous())]
        assert_agrees(tiny("llama"), prompts, generate(llm, prompts))

    @pytest.mark.parametrize("positions", [range(70), range(10, 50)])
    def test_the_repetition_penalty_counts_only_real_tokens(self, llm, positions):
        prompt = mixed(70, positions, seed=6)
        if len(positions) == 70:
            prompt = {"prompt_embeds": prompt["prompt_embeds"]}
        first = random_prompts(70)[0][0]
        for token in (0, first):
            # Only the penalty can bring this token's logit below that of token 1.
            options = {"logit_bias": {token: 100, 1: 50}, "repetition_penalty": 10.0}
            is_penalized = token in prompt.get("prompt_token_ids", ())
            outputs = generate(llm, [prompt], max_tokens=1, **options)
            assert tokens_of(outputs) == [[1 if is_penalized else token]]

    @pytest.mark.parametrize(
        ("prompt", "options", "message"),
        [
            (embedded(70, width=48)[0], {}, "[70, 48], but this model takes [num_tokens, 96]"),
            (embedded(70, dtype=torch.int32)[0], {}, "has the dtype torch.int32"),
            (with_value(torch.nan), {}, "at position 40 that is NaN or infinite"),
            (with_value(-torch.inf), {}, "at position 40 that is NaN or infinite"),
            (with_value(1e300, torch.float64), {}, "infinite in the model's torch.float32"),
            (with_value(1), {"prompt_logprobs": 1}, "Leave out prompt_logprobs"),
            (with_value(1) | {"prompt_is_token_ids": [True] * 70}, {}, "needs prompt_token_ids"),
            (mixed(9, [3]) | {"prompt_is_token_ids": [True] * 9}, {}, "beyond the model's"),
        ],
    )
    def test_a_bad_request_fails_alone(self, llm, tiny, prompt, options, message):
        good = embedded(70)
        params = [SamplingParams(max_tokens=3, logprobs=2, **x) for x in (options, {})]
        failed, *outputs = generate(llm, [prompt, *good], params)
        assert failed.outputs[0].finish_reason == "error"
        assert message in failed.outputs[0].stop_reason
        assert_agrees(tiny("llama"), good, outputs)

    def test_prompt_logprobs_score_the_ids_that_come_with_embeddings(self, llm, tiny):
        oracle, (tokens,) = Oracle(tiny("llama")), random_prompts(70, seed=7)
        embeds = oracle.model.get_input_embeddings()(torch.tensor(tokens))
        prompt = {"prompt_embeds": embeds, "prompt_token_ids": tokens}
        assert oracle.worst_error(generate(llm, [prompt], prompt_logprobs=2)) < FLOAT32_BOUND


@pytest.mark.parametrize("family", ["deepseek_v3", pytest.param("bloom", marks=full)])
def test_embeddings_that_overflow_harm_no_other_request(tiny, family):
    huge = {"prompt_embeds": embedded(128)[0]["prompt_embeds"].sign() * 3e38}
    with engine(tiny(family), num_gpu_blocks_override=9, **EMBEDS) as llm:
        prompts = [*embedded(20), *random_prompts(33, 70, 41)]
        _, *outputs = generate(llm, [huge, prompts[0]])
        # These take the blocks that the first request has written.
        outputs += generate(llm, prompts[1:])
    assert_agrees(tiny(family), prompts, outputs)


@full
@pytest.mark.parametrize(
    ("family", "options"),
    [("gemma3", {}), ("qwen2_moe", {}), ("qwen3", {"enforce_eager": True})],
    ids=str,
)
def test_other_models(tiny, family, options):
    with engine(tiny(family), **EMBEDS | options) as llm:
        assert_agrees(tiny(family), prompts := of_each_kind(), generate(llm, prompts))


def gemma4_with_per_layer_embeddings():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "global_head_dim": 32}
    config = transformers.Gemma4TextConfig(
        vocab_size=VOCAB_SIZE,
        vocab_size_per_layer_input=VOCAB_SIZE,
        hidden_size_per_layer_input=32,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        **sizes,
    )
    return write_checkpoint(config, families.new_folder("gemma4"))


@pytest.mark.parametrize(
    "write",
    [
        gemma4_with_per_layer_embeddings,
        pytest.param(lambda: families.checkpoint("deepseek_v4"), marks=full, id="hash routing"),
    ],
)
def test_a_model_whose_layers_read_token_ids_is_refused(write):
    with pytest.raises(StartupError, match="also read the token ids"), engine(write(), **EMBEDS):
        pass


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {"pp": 2, "pcp": 2}),
        *(
            pytest.param(*case, marks=full)
            for case in (
                ("llama", {"tp": 2, "settings": {"enable_flashcomm1": True}}),
                ("deepseek_v3", {"tp": 2, "dcp": 2}),
                ("deepseek_v3", {"dp": 2, "ep": True}),
            )
        ),
    ],
    ids=str,
)
def test_on_several_ranks(tiny, family, layout):
    prompts = of_each_kind()
    with cluster(tiny(family), **EMBEDS | layout) as ranks:
        outputs = ranks.generate(prompts) + ranks.generate(prompts)
    assert outputs[-1].num_cached_tokens
    assert_agrees(tiny(family), prompts * 2, outputs)


@full
def test_an_adapter_of_the_embedding_changes_only_the_tokens(tiny):
    adapter = make_lora(Oracle(tiny("qwen3")), target_modules=["embed_tokens", "q_proj"])
    prompts, params = of_each_kind(), SamplingParams(temperature=0, logprobs=3, ignore_eos=True)
    with engine(tiny("qwen3"), enable_lora=True, **EMBEDS) as llm:
        outputs = llm.generate(prompts, params, lora_request=adapter.request, use_tqdm=False)
    assert_agrees(adapter.oracle.model, prompts, outputs)


@full
@pytest.mark.parametrize("kind", ["eagle3", "draft_model"])
def test_with_a_drafter(kind):
    oracle = Oracle(target_checkpoint("dense"))
    prompts = embedded(1, 31, 101, width=oracle.model.config.hidden_size)
    with spec_decode_cluster(trained_drafter(kind, "dense"), **EMBEDS) as ranks:
        outputs = ranks.generate(prompts, max_tokens=30)
        assert ranks.metric("spec_decode_num_accepted_tokens") > 0
    assert_agrees(oracle.model, prompts, outputs)


@full
def test_pooling(tiny, tmp_path):
    (prompt,), model = embedded(70), Oracle(tiny("qwen3")).model.model
    images.byte_tokenizer().save_pretrained(shutil.copytree(tiny("qwen3"), tmp_path / "model"))
    options = {"runner": "pooling", "skip_tokenizer_init": False}
    with engine(str(tmp_path / "model"), **options | EMBEDS) as llm:
        (output,) = llm.embed([prompt], pooling_params=PoolingParams(), use_tqdm=False)
    expected = model(inputs_embeds=prompt["prompt_embeds"][None]).last_hidden_state[0, -1]
    error = torch.tensor(output.outputs.embedding) - expected / expected.norm()
    assert error.abs().max() < 1e-4


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_next", marks=full)])
def test_a_decode_server_loads_only_the_kv_cache_of_the_same_embeddings(tiny, family):
    model = tiny(family) if family == "llama" else families.checkpoint(family)
    width = Oracle(model).model.config.hidden_size
    prompts = [*embedded(2, 70, 70, width=width), mixed(70, range(20, 50), width=width)]
    with (
        transport_setup("tcp") as setup,
        pd_pair(model, setup, policy="fail", **EMBEDS) as servers,
    ):
        outputs = servers.generate_concurrently(prompts)
        assert [output.num_cached_tokens for output in outputs] == [1, 69, 69, 69]

        sent, other = embedded(70, 70, width=width, seed=1)
        params = with_transfer_params({"do_remote_decode": True}, max_tokens=1)
        (prefilled,) = servers.prefill.generate([sent], [params])
        params = with_transfer_params(prefilled.kv_transfer_params)
        (refused,) = servers.decode.generate([other], [params])
        assert "KV cache did not arrive" in refused
    assert_agrees(model, prompts, outputs)


@pytest.mark.parametrize("family", ["qwen3_vl", pytest.param("gemma3", marks=full)])
def test_a_chat_has_embeddings_beside_an_image(family):
    """Embeddings that are those of some text must give that text's result."""
    image, text = images.random_image(120, 120), " and what these few words have to do with it"
    plain = images.image_prompt(family, f"See {{}}{text}?", image)
    template = (
        "{% for part in messages[0].content %}{% if part.type == 'image' %}"
        + images.image_prompt(family, "{}", image)["prompt"]
        + "{% else %}{{ part.text }}{% endif %}{% endfor %}"
    )
    params = SamplingParams(temperature=0, logprobs=3, ignore_eos=True, **images.TEXT_TOKENS_ONLY)

    def chat(embeds):
        torch.save(embeds, file := io.BytesIO())
        parts = [
            {"type": "text", "text": "See "},
            {"type": "image_pil", "image_pil": image},
            {"type": "prompt_embeds", "data": base64.b64encode(file.getvalue()).decode()},
            {"type": "text", "text": "?"},
        ]
        options = {"chat_template": template, "chat_template_content_format": "openai"}
        return llm.chat([{"role": "user", "content": parts}], params, False, **options)[0]

    with engine(images.checkpoint(family), **images.options_for(family) | EMBEDS) as llm:
        (expected,) = generate(llm, [plain], params)
        oracle = images.ImageOracle.of(family, [plain], [expected])
        ids = llm.get_tokenizer().encode(text, add_special_tokens=False)
        embeds = oracle.model.get_input_embeddings()(torch.tensor(ids)).detach()
        output, failed = chat(embeds), chat(embeds * torch.nan)
    assert output.prompt_token_ids != expected.prompt_token_ids
    assert tokens_of([output]) == tokens_of([expected])
    assert (reported(output) - oracle.expected(expected)).abs().max() < FLOAT32_BOUND
    assert "prompt_embeds: a value is NaN" in failed.outputs[0].stop_reason
