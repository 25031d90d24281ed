"""Nothing that was cached under old weights, or under another `cache_salt`, is reused."""

import shutil
from copy import deepcopy

import pytest
from msgspec.structs import replace
from packaging.version import Version
from safetensors.torch import load_file, save_file
from vllm import SamplingParams

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.disaggregation import pd_pair, transport_setup
from tests.support.engines import engine, generate, tokens_of, worker_of
from tests.support.families import checkpoint, images, new_folder
from tests.support.families.adapters import LoraCase, make_lora
from tests.support.oracle import FLOAT32_BOUND, Oracle, reported
from vllm_piton.plugin.compat.versions import vllm_release

full = pytest.mark.full
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 16}
SUFFIX = {"method": "suffix", "num_speculative_tokens": 3}
PROMPT, OTHER = random_prompts(200, 70)
GREEDY = {"temperature": 0, "logprobs": 3, "ignore_eos": True}


def retrained(model, factor=1.25):
    """Return the folder of a copy of the checkpoint, with its weights multiplied by `factor`."""
    folder = shutil.copytree(model, new_folder("trained"), dirs_exist_ok=True)
    tensors = load_file(file := folder / "model.safetensors")
    save_file({name: factor * x for name, x in tensors.items()}, file, {"format": "pt"})
    return str(folder)


def saved_over(first, second):
    """Write the adapter `second` over the files of `first`, and return it under that name."""
    shutil.copytree(second.request.lora_path, first.request.lora_path, dirs_exist_ok=True)
    return LoraCase(first.request, second.oracle)


def in_place(adapter):
    return replace(adapter.request, load_inplace=True)


@pytest.fixture(scope="module")
def base(tiny):
    return Oracle(tiny("llama"))


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def shared(cls, tiny):
        settings = {"fixed_draft_length": True}
        options = LORA | {"speculative_config": SUFFIX, "additional_config": settings}
        with engine(tiny("llama"), **options) as llm:
            yield llm

    @pytest.fixture
    def llm(self, shared, tiny):
        yield shared
        shared.collective_rpc("reload_weights", kwargs={"weights_path": tiny("llama")})

    def answer(self, llm, adapter):
        params = SamplingParams(**GREEDY, max_tokens=4)
        prompt = {"prompt_token_ids": PROMPT}
        return llm.generate(prompt, params, lora_request=adapter, use_tqdm=False)[0]

    def test_an_adapter_with_new_weights_reuses_no_cached_block(self, llm, base):
        first = make_lora(base)
        original = make_lora(base)
        version = saved_over(first, original)
        assert self.answer(llm, version.request).num_cached_tokens == 0

        def load_in_place():
            llm.llm_engine.add_lora(in_place(first))
            return first.request

        def unload():
            llm.llm_engine.remove_lora(first.request.lora_int_id)
            return first.request

        for load in (load_in_place, unload, lambda: in_place(first)):
            version = saved_over(first, make_lora(base))
            outputs = [self.answer(llm, load()), self.answer(llm, first.request)]
            assert version.oracle.worst_error(outputs) < FLOAT32_BOUND
            assert outputs[-1].num_cached_tokens == 192

        # A request that was scheduled for an adapter and then skipped caches nothing for it.
        version = saved_over(first, newest := make_lora(base))
        self.answer(llm, in_place(first))
        saved_over(first, original)
        llm.llm_engine.add_lora(in_place(first))
        params = SamplingParams(**GREEDY, max_tokens=4)
        prompt = {"prompt_token_ids": OTHER}
        outputs = llm.generate(prompt, params, lora_request=first.request, use_tqdm=False)
        assert original.oracle.worst_error(outputs) < FLOAT32_BOUND
        saved_over(first, newest)
        outputs = llm.generate(prompt, params, lora_request=in_place(first), use_tqdm=False)
        assert newest.oracle.worst_error(outputs) < FLOAT32_BOUND

    def test_a_running_request_keeps_the_adapter_that_it_began_with(self, llm, base):
        first, params = make_lora(base), SamplingParams(**GREEDY, max_tokens=30)
        llm.enqueue({"prompt_token_ids": PROMPT}, params, lora_request=first.request)
        for _ in range(10):
            llm.llm_engine.step()
        second = saved_over(first, make_lora(base))
        llm.llm_engine.add_lora(in_place(first))
        llm.enqueue({"prompt_token_ids": PROMPT}, params, lora_request=first.request)
        old, new = llm.wait_for_completion(use_tqdm=False)
        assert first.oracle.worst_error([old]) < FLOAT32_BOUND
        assert second.oracle.worst_error([new]) < FLOAT32_BOUND

    def test_a_reload_drops_the_prefix_cache_and_a_running_requests_kv_cache(self, llm, tiny):
        generate(llm, [PROMPT])
        llm.enqueue({"prompt_token_ids": OTHER}, SamplingParams(**GREEDY, max_tokens=40))
        for _ in range(6):
            llm.llm_engine.step()
        llm.collective_rpc(
            "reload_weights", kwargs={"weights_path": (new := retrained(tiny("llama")))}
        )
        running, repeated = generate(llm, [PROMPT])

        assert Oracle(new).worst_error([repeated]) < FLOAT32_BOUND
        errors = (reported(running) - Oracle(new).expected(running)).abs()
        assert errors[:3].max() > 0.05 and errors[-60:].max() < FLOAT32_BOUND
        assert generate(llm, [PROMPT])[0].num_cached_tokens == 192

    def test_suffix_drafts_are_isolated_by_cache_salt_and_by_reloads(self, llm):
        def accepted(salt):
            def total():
                name = "vllm:spec_decode_num_accepted_tokens"
                return sum(metric.value for metric in llm.get_metrics() if metric.name == name)

            before = total()
            generate(llm, [{"prompt_token_ids": OTHER, "cache_salt": salt}], max_tokens=40)
            return total() - before

        alone = accepted("a")
        assert accepted("a") > alone + 15
        assert accepted("b") == alone
        llm.collective_rpc("reload_weights")
        assert accepted("b") == alone

    def test_a_refused_adapter_gives_its_cause_offline(self, llm, base):
        adapters = [make_lora(base, r=32).request, (good := make_lora(base)).request]
        prompts, params = [{"prompt_token_ids": OTHER}] * 2, SamplingParams(**GREEDY)
        failed, served = llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
        assert failed.outputs[0].finish_reason == "error"
        assert "max_lora_rank" in failed.outputs[0].stop_reason
        assert good.oracle.worst_error([served]) < FLOAT32_BOUND


@full
@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen3_5", {"pp": 2}), ("qwen3_next", {"dp": 2, "ep": True}), ("qwen3_5", {})],
    ids=str,
)
def test_reloads_on_several_ranks_and_with_ssm_layers(family, layout):
    model, new = checkpoint(family), retrained(checkpoint(family), 1.1)
    first, second = (make_lora(Oracle(model), target_modules=["q_proj", "o_proj"]) for _ in "12")
    with cluster(model, enable_prefix_caching=True, **LORA | layout) as ranks:
        ranks.generate([first.asking(PROMPT), first.asking(PROMPT), PROMPT, PROMPT])
        second = saved_over(first, second)
        if "dp" in layout and vllm_release() >= Version("0.36.0"):
            with pytest.raises(RuntimeError, match="does not support load_inplace"):
                ranks.engine("add_lora", in_place(first))
            served = first
        else:
            ranks.engine("add_lora", in_place(first))
            served = second
        outputs = ranks.generate([served.asking(PROMPT)] * 2)
        assert served.oracle.worst_error(outputs) < FLOAT32_BOUND

        ranks.engine("collective_rpc", "reload_weights", None, (None, new))
        assert Oracle(new).worst_error(ranks.generate([PROMPT] * 2)) < FLOAT32_BOUND


@full
@pytest.mark.parametrize("transport", ["tcp", "datasystem"])
def test_pd_servers_identify_an_adapter_by_its_content(tiny, base, transport):
    first = make_lora(base)
    with (
        transport_setup(transport) as setup,
        pd_pair(tiny("llama"), setup, policy="fail", **LORA) as servers,
    ):
        assert (
            first.oracle.worst_error(servers.generate_concurrently([first.asking(PROMPT)]))
            < FLOAT32_BOUND
        )

        second = saved_over(first, make_lora(base))
        for side in (servers.prefill, servers.decode):
            side.engine("add_lora", in_place(first))
        received = servers.decode.metric("piton_transfer_received_bytes")
        assert (
            second.oracle.worst_error(servers.generate_concurrently([second.asking(PROMPT)]))
            < FLOAT32_BOUND
        )
        assert servers.decode.metric("piton_transfer_received_bytes") > received

        # Only the decode server loads this one.
        third = saved_over(first, make_lora(base))
        servers.decode.engine("add_lora", in_place(first))
        (refused,) = servers.generate_concurrently([third.asking(PROMPT)])
        assert "did not arrive" in refused


@full
def test_the_encoder_cache_is_isolated_by_cache_salt_and_by_reloads():
    model, (prompt, *_) = images.checkpoint("qwen3_vl"), images.prompts("qwen3_vl")
    new = retrained(model)
    with engine(model, **images.OPTIONS) as llm:
        identifiers = []
        for salt in "aab":
            generate(llm, [deepcopy(prompt) | {"cache_salt": salt}], **images.TEXT_TOKENS_ONLY)
            identifiers.append(list(worker_of(llm).runner.encoder.cache)[-1])
        assert identifiers[0] == identifiers[1] != identifiers[2]

        llm.collective_rpc("reload_weights", kwargs={"weights_path": new})
        outputs = generate(llm, [prompt | {"cache_salt": "b"}], **images.TEXT_TOKENS_ONLY)
    with engine(new, **images.OPTIONS) as llm:
        fresh = generate(llm, [prompt], **images.TEXT_TOKENS_ONLY)
    assert tokens_of(outputs) == tokens_of(fresh) and reported(*outputs).equal(reported(*fresh))
