"""Nothing that was cached under old weights, or for another tenant, is used."""

import shutil
from copy import deepcopy

import pytest
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from vllm import SamplingParams

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.disaggregation import pd_pair, transport_setup
from tests.support.engines import engine, generate, tokens_of, worker_of
from tests.support.families import checkpoint, images, new_folder
from tests.support.families.adapters import LoraCase, make_lora
from tests.support.oracle import FLOAT32_BOUND, Oracle, reported

full = pytest.mark.full
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 16}
SUFFIX = {"method": "suffix", "num_speculative_tokens": 3}
PROMPT, OTHER = random_prompts(200, 70)
GREEDY = {"temperature": 0, "logprobs": 3, "ignore_eos": True}


def trained(model, factor=1.25):
    """A copy of the checkpoint with other weights."""
    folder = shutil.copytree(model, new_folder("trained"), dirs_exist_ok=True)
    tensors = load_file(file := folder / "model.safetensors")
    save_file({name: factor * x for name, x in tensors.items()}, file, {"format": "pt"})
    return str(folder)


def saved_over(first, second):
    """The adapter `second`, in the folder and under the name of `first`."""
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

    def test_an_adapter_that_is_saved_anew_gets_no_old_blocks(self, llm, base):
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

        # A request that was planned for it, and then skipped, has left no block under its name.
        version = saved_over(first, newest := make_lora(base))
        self.answer(llm, in_place(first))
        saved_over(first, original)
        llm.llm_engine.add_lora(in_place(first))
        params = SamplingParams(**GREEDY, max_tokens=4)
        asked = {"prompt_token_ids": OTHER}
        outputs = llm.generate(asked, params, lora_request=first.request, use_tqdm=False)
        assert original.oracle.worst_error(outputs) < FLOAT32_BOUND
        saved_over(first, newest)
        outputs = llm.generate(asked, params, lora_request=in_place(first), use_tqdm=False)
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

    def test_a_reload_leaves_no_block_also_to_a_running_request(self, llm, tiny):
        generate(llm, [PROMPT])
        llm.enqueue({"prompt_token_ids": OTHER}, SamplingParams(**GREEDY, max_tokens=40))
        for _ in range(6):
            llm.llm_engine.step()
        llm.collective_rpc(
            "reload_weights", kwargs={"weights_path": (new := trained(tiny("llama")))}
        )
        running, repeated = generate(llm, [PROMPT])

        assert Oracle(new).worst_error([repeated]) < FLOAT32_BOUND
        errors = (reported(running) - Oracle(new).expected(running)).abs()
        assert errors[:3].max() > 0.05 and errors[-60:].max() < FLOAT32_BOUND
        assert generate(llm, [PROMPT])[0].num_cached_tokens == 192

    def test_suffix_drafts_stay_within_a_salt_and_the_weights(self, llm):
        def accepted(salt):
            def total():
                name = "vllm:spec_decode_num_accepted_tokens"
                return sum(each.value for each in llm.get_metrics() if each.name == name)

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
def test_on_several_ranks_and_with_states(family, layout):
    model, new = checkpoint(family), trained(checkpoint(family), 1.1)
    first, second = (make_lora(Oracle(model), target_modules=["q_proj", "o_proj"]) for _ in "12")
    with cluster(model, enable_prefix_caching=True, **LORA | layout) as ranks:
        ranks.generate([first.asking(PROMPT), first.asking(PROMPT), PROMPT, PROMPT])
        second = saved_over(first, second)
        ranks.engine("add_lora", in_place(first))
        outputs = ranks.generate([second.asking(PROMPT)] * 2)
        assert second.oracle.worst_error(outputs) < FLOAT32_BOUND

        ranks.engine("collective_rpc", "reload_weights", None, (None, new))
        assert Oracle(new).worst_error(ranks.generate([PROMPT] * 2)) < FLOAT32_BOUND


@full
@pytest.mark.parametrize("transport", ["tcp", "datasystem"])
def test_servers_know_an_adapter_by_its_content(tiny, base, transport):
    first = make_lora(base)
    with (
        transport_setup(transport) as over,
        pd_pair(tiny("llama"), over, policy="fail", **LORA) as own,
    ):
        assert (
            first.oracle.worst_error(own.generate_concurrently([first.asking(PROMPT)]))
            < FLOAT32_BOUND
        )

        second = saved_over(first, make_lora(base))
        for side in (own.prefill, own.decode):
            side.engine("add_lora", in_place(first))
        received = own.decode.metric("piton_transfer_received_bytes")
        assert (
            second.oracle.worst_error(own.generate_concurrently([second.asking(PROMPT)]))
            < FLOAT32_BOUND
        )
        assert own.decode.metric("piton_transfer_received_bytes") > received

        # Only the decode server loads this one.
        third = saved_over(first, make_lora(base))
        own.decode.engine("add_lora", in_place(first))
        (refused,) = own.generate_concurrently([third.asking(PROMPT)])
        assert "did not arrive" in refused


@full
def test_an_images_encoding_stays_within_a_salt_and_the_weights():
    model, (asked, *_) = images.checkpoint("qwen3_vl"), images.prompts("qwen3_vl")
    new = trained(model)
    with engine(model, **images.OPTIONS) as llm:
        names = []
        for salt in "aab":
            generate(llm, [deepcopy(asked) | {"cache_salt": salt}], **images.TEXT_TOKENS_ONLY)
            names.append(list(worker_of(llm).runner.encoder.cache)[-1])
        assert names[0] == names[1] != names[2]

        llm.collective_rpc("reload_weights", kwargs={"weights_path": new})
        outputs = generate(llm, [asked | {"cache_salt": "b"}], **images.TEXT_TOKENS_ONLY)
    with engine(new, **images.OPTIONS) as llm:
        fresh = generate(llm, [asked], **images.TEXT_TOKENS_ONLY)
    assert tokens_of(outputs) == tokens_of(fresh) and reported(*outputs).equal(reported(*fresh))
