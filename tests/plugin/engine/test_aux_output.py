"""`--enable-return-routed-experts` returns the top-k ids of transformers' routers."""

from functools import partial
from itertools import count
from unittest import mock

import numpy as np
import pytest
from packaging.version import Version
from vllm import SamplingParams
from vllm.model_executor.models.transformers.fusers.moe import MoEBlockFuser
from vllm.model_executor.models.transformers.moe import TransformersMoERunner

from tests.plugin.engine.test_reload_weights import retrained
from tests.support import families
from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.disaggregation import pd_pair, transport_setup
from tests.support.drafters.checks import FIXED_DRAFT_LENGTH, spec_decode_cluster
from tests.support.drafters.training import target_checkpoint, trained_drafter
from tests.support.engines import engine, generate, preemptions, tokens_of, worker_of
from tests.support.families import images
from tests.support.families.adapters import make_lora
from tests.support.inspection import host_work
from tests.support.oracle import FLOAT32_BOUND, Oracle
from tests.support.training import (
    EMBEDS,
    ROUTED,
    FolderStore,
    TrainingOracle,
    chosen_experts,
    experts_of,
    of_each_kind,
)
from vllm_piton.errors import StartupError
from vllm_piton.plugin.compat.versions import vllm_release

full = pytest.mark.full
PROMPTS = random_prompts(1, 2, 31, 101, 150)
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}
# So few tokens repeat, and some drafts are accepted.
REPEATING = {"allowed_token_ids": [7, 8, 9], "max_tokens": 40}
IS_SINCE_0_36 = vllm_release() >= Version("0.36.0")
_ids = count()


def assert_agrees(model, prompts, outputs, **options):
    oracle = TrainingOracle(model, prompts, outputs)
    assert oracle.worst_error(outputs) < FLOAT32_BOUND
    oracle.assert_same_experts(outputs, **options)


def interrupted(llm, prompts, num_steps, interrupt):
    """Call `interrupt` after some steps, with the next in flight, and return the outputs."""
    names = [f"routed {next(_ids)}" for _ in prompts]
    params = SamplingParams(temperature=0, logprobs=3, max_tokens=40, ignore_eos=True)
    for name, prompt in zip(names, prompts, strict=True):
        llm.llm_engine.add_request(name, {"prompt_token_ids": prompt}, params)
    outputs = [output for _ in range(num_steps) for output in llm.llm_engine.step()]
    interrupt(names)
    while llm.llm_engine.has_unfinished_requests():
        outputs += llm.llm_engine.step()
    finished = {output.request_id: output for output in outputs if output.finished}
    return [finished.get(name) for name in names]


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tiny):
        return tiny("deepseek_v3")

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, model):
        with engine(model, num_gpu_blocks_override=12, **ROUTED | EMBEDS) as llm:
            yield llm

    def test_each_token_but_the_last_has_a_row_and_the_graph_replays(self, llm, model):
        assert not any(host_work(worker_of(llm)).values())
        outputs = generate(llm, prompts := of_each_kind())
        routed = outputs[2].outputs[0].routed_experts
        assert (routed.shape, routed.dtype) == ((31 + 12 - 1, 3, 3), np.uint8)
        assert_agrees(model, prompts, outputs)

    def test_a_cached_prefix_has_its_rows(self, llm, model):
        (prompt,) = random_prompts(70, seed=1)
        # The second finds blocks that the same step computes.
        outputs = generate(llm, [prompt, prompt], max_tokens=40)
        longer = [*prompt, *outputs[0].outputs[0].token_ids, 5]
        outputs += generate(llm, [longer])
        assert [output.num_cached_tokens for output in outputs] == [0, 64, 96]
        assert_agrees(model, [prompt, prompt, longer], outputs)

    @pytest.mark.parametrize("start", [40, 70])
    def test_the_rows_begin_at_routed_experts_prompt_start(self, llm, model, start):
        prompts = random_prompts(70, seed=2)
        outputs = generate(llm, prompts, routed_experts_prompt_start=start)
        assert_agrees(model, prompts, outputs, start=start)

    def test_preemption(self, llm, model):
        outputs = generate(llm, prompts := random_prompts(90, 70, 60, 80, seed=3), max_tokens=70)
        assert preemptions(outputs)
        assert_agrees(model, prompts, outputs)

    def test_requests_that_fail_or_are_aborted_leave_the_others_their_rows(self, llm, model):
        (prompt,) = random_prompts(120, seed=4)
        cornered = SamplingParams(allowed_token_ids=[50], _bad_words_token_ids=[[50, 50, 50]])
        assert generate(llm, [prompt[:40]], cornered)[0].outputs[0].finish_reason == "error"
        abort_first = lambda names: llm.llm_engine.abort_request(names[:1])  # noqa: E731
        _, output = interrupted(llm, [prompt, prompt], 1, abort_first)
        assert output.num_cached_tokens >= 64
        assert_agrees(model, [prompt], [output])

    def test_a_reset_of_the_prefix_cache_with_a_step_in_flight(self, llm, model):
        prompts = random_prompts(40, 70, seed=5)
        outputs = interrupted(llm, prompts, 6, lambda _: llm.reset_prefix_cache(True))
        assert_agrees(model, prompts, outputs)

    def test_new_weights_find_no_rows_of_the_old(self, llm, model):
        def reload(path):
            llm.collective_rpc("reload_weights", kwargs={"weights_path": path})

        prompts, trained = random_prompts(70, 150, seed=6), retrained(model)
        generate(llm, prompts[:1])
        try:
            outputs = interrupted(llm, prompts[1:], 2, lambda _: reload(trained))
            outputs += [generate(llm, prompts[:1])[0] for _ in range(2)]
        finally:
            reload(model)
        assert outputs[-1].num_cached_tokens == 64
        assert_agrees(trained, [prompts[1], prompts[0], prompts[0]], outputs)


def test_rejected_drafts_have_no_rows(tiny):
    with cluster(tiny("mixtral"), settings=FIXED_DRAFT_LENGTH, **ROUTED | NGRAM) as ranks:
        outputs = ranks.generate(PROMPTS, **REPEATING)
        longer = [[*x.prompt_token_ids, *x.outputs[0].token_ids] for x in outputs]
        outputs += ranks.generate(longer)
        accepted, drafted = (
            ranks.metric(f"spec_decode_num_{x}_tokens") for x in ("accepted", "draft")
        )
    assert 0 < accepted < drafted
    assert_agrees(tiny("mixtral"), PROMPTS + longer, outputs)


@full
def test_an_mtp_layer_adds_no_rows():
    with spec_decode_cluster(trained_drafter("mtp", "deepseek"), **ROUTED) as ranks:
        outputs = ranks.generate(prompts := [[3, 4, 5], [*range(3, 60)]], max_tokens=30)
        assert ranks.metric("spec_decode_num_accepted_tokens") > 0
    assert_agrees(target_checkpoint("deepseek"), prompts, outputs)


@full
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt_oss", {}),
        ("glm4_moe", {}),
        ("qwen2_moe", {}),
        ("qwen3_moe", {"enforce_eager": True, "async_scheduling": False}),
        ("qwen3_next", {"enable_prefix_caching": True}),
        ("deepseek_v4", {}),
    ],
    ids=str,
)
def test_other_models(tiny, family, options):
    model = families.checkpoint(family) if family in families.CONFIGS else tiny(family)
    with engine(model, **ROUTED | options) as llm:
        outputs = generate(llm, PROMPTS) + generate(llm, PROMPTS)
    assert_agrees(model, PROMPTS * 2, outputs)


@full
def test_a_router_that_stays_in_transformers(tiny):
    unfused = mock.patch.object(MoEBlockFuser, "match", return_value=None)
    with unfused, engine(tiny("qwen2_moe"), **ROUTED) as llm:
        assert any(isinstance(x, TransformersMoERunner) for x in worker_of(llm).model.modules())
        assert_agrees(tiny("qwen2_moe"), PROMPTS, generate(llm, PROMPTS))


@full
def test_experts_that_vllm_does_not_run_are_refused(tiny):
    refused = pytest.raises(StartupError, match="its code does not use vLLM's MoE layer")
    with refused, engine(tiny("gpt_oss"), model_impl="transformers", **ROUTED):
        pass


@full
def test_an_image_that_once_failed_leaves_no_wrong_rows():
    prompts = [
        images.image_prompt("gemma4", "{}" + " and so on" * 9, images.random_image(300, 200))
    ] * 3
    with engine(images.checkpoint("gemma4"), **images.options_for("gemma4") | ROUTED) as llm:
        with mock.patch.object(worker_of(llm).model, "embed_multimodal", side_effect=MemoryError):
            assert generate(llm, prompts[:1])[0].outputs[0].finish_reason == "error"
        outputs = [generate(llm, [x], **images.TEXT_TOKENS_ONLY)[0] for x in prompts]
    assert outputs[-1].num_cached_tokens
    oracle = images.ImageOracle.of("gemma4", prompts, outputs)
    for output in outputs:
        expected = chosen_experts(oracle.model, partial(oracle.expected, output))
        np.testing.assert_array_equal(experts_of(output), expected)


SP = {"enable_flashcomm1": True}
EPLB = {"num_redundant_experts": 4, "step_interval": 10, "window_size": 8}


@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 2, "ep": True, "settings": SP, "enable_eplb": True, "eplb_config": EPLB},
        pytest.param({"tp": 2}, marks=full),
        pytest.param({"dp": 2, "ep": True}, marks=full),
        *[pytest.param({"tp": 2, "dcp": 2}, marks=full)] * IS_SINCE_0_36,
    ],
    ids=lambda layout: " ".join(layout),
)
def test_several_ranks_return_logical_ids(tiny, layout):
    with cluster(tiny("deepseek_v3"), **ROUTED | layout) as ranks:
        outputs = ranks.generate(PROMPTS[:1], engines=[0])
        outputs += ranks.generate(PROMPTS) + ranks.generate(PROMPTS)
        assert not any(facts.on_host for facts in ranks.ask("facts"))
    assert_agrees(tiny("deepseek_v3"), PROMPTS[:1] + PROMPTS * 2, outputs)


@full
def test_routers_that_see_a_shard_of_the_tokens_add_one_all_gather(tiny):
    with cluster(model := tiny("qwen3_moe"), tp=2, ep=True, settings=SP, **ROUTED) as ranks:
        assert_agrees(model, PROMPTS, ranks.generate(PROMPTS))
        calls = ranks.ask("facts")[0].collectives["backbone by all-to-all"]
    # The others come before each of the two attention layers, and at the end.
    assert calls["all_gather tensor"] == 1 + 3


@full
def test_an_adapter_has_its_own_rows(tiny):
    adapter = make_lora(Oracle(model := tiny("qwen3_moe")), target_modules=["q_proj", "o_proj"])
    with cluster(model, enable_lora=True, **ROUTED) as ranks:
        plain = ranks.generate(PROMPTS[-1:])
        adapted = [ranks.generate([adapter.asking(PROMPTS[-1])])[0] for _ in range(2)]
    assert not np.array_equal(experts_of(plain[0])[:150], experts_of(adapted[0])[:150])
    assert_agrees(adapter.oracle.model, PROMPTS[-1:] * 2, adapted)


@full
def test_a_decode_server_loads_a_prompt_whose_rows_the_client_has(tiny):
    model, prompts = tiny("deepseek_v3"), random_prompts(70, 70, seed=7)
    with transport_setup("tcp") as setup, pd_pair(model, setup, policy="fail", **ROUTED) as servers:
        prefill, _ = calls = servers.calls(prompts[:1])
        (prefilled,) = prefill()
        (params,) = calls[1].args[1]
        params.routed_experts_prompt_start = 70
        (decoded,) = calls[1]()
        # Asked for every row, it must compute the prompt, whatever it has loaded before.
        whole = servers.generate_concurrently(prompts)
        servers.wait_until_drained()
    assert [output.num_cached_tokens for output in (decoded, *whole)] == [69, 0, 0]
    assert_agrees(model, prompts[:1], [prefilled])
    assert_agrees(model, prompts[:1], [decoded], start=70)
    assert_agrees(model, prompts, whole)


@full
def test_streamed_input_has_one_row_for_each_token(tiny):
    (first, second), model = random_prompts(45, 30), tiny("deepseek_v3")
    greedy = partial(SamplingParams, temperature=0, ignore_eos=True)
    with cluster(model, **ROUTED) as ranks:
        (plain,) = tokens_of(ranks.generate([first], max_tokens=4))
        # The next turn leaves out a turn's last token.
        prompt = first + plain[: plain.index(plain[-1])] + second
        (whole,) = ranks.generate([prompt], max_tokens=5)
        assert_agrees(model, [prompt], [whole])
        for is_early in (False, True):
            # A stop token ends the turn while the next step is in flight.
            stopping = first, greedy(stop_token_ids=plain[-1:]), is_early
            _, deltas = ranks.deltas(stopping, (second, greedy(max_tokens=5), False))
            np.testing.assert_array_equal(np.sort(deltas[-1].routed_experts), experts_of(whole))


if IS_SINCE_0_36:

    def test_compact_layers_in_an_object_store(tiny, tmp_path):
        from vllm.distributed.aux_output_connector.object_store import read_aux_rows

        config = ROUTED | {
            "compact_layers": True,
            "object_key_prefix": "run",
            "object_store": "tests.support.training.FolderStore",
            "object_store_extra_config": {"folder": str(tmp_path)},
        }
        with cluster(model := tiny("deepseek_v3"), aux_output_config=config) as ranks:
            outputs = ranks.generate(PROMPTS) + ranks.generate(PROMPTS)
            ranks.engine("pause_generation")
            for answer in (output.outputs[0] for output in outputs):
                assert answer.routed_experts is None
                keys = [key for key, _, _ in answer.aux_objects]
                rows = read_aux_rows(FolderStore(tmp_path), keys, "routed_experts", timeout_s=30)
                answer.routed_experts = rows
        assert_agrees(model, PROMPTS * 2, outputs, compact=True)
