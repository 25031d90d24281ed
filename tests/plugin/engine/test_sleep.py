"""Sleep mode frees the weights and the KV cache, and the output after waking is the same."""

import shutil

import psutil
import pytest
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.engines import SMOL, engine, generate, tokens_of, worker_of
from tests.support.families import checkpoint, images
from tests.support.families.adapters import make_lora
from tests.support.inspection import host_work
from tests.support.oracle import FLOAT32_BOUND, Oracle, reported

full = pytest.mark.full
PROMPTS = random_prompts(1, 31, 101)


def resident_bytes():
    return psutil.Process().memory_info().rss


@pytest.fixture(autouse=True)
def temporary_cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))


def test_both_levels_free_the_memory_and_keep_logprobs_bit_identical():
    options = {"dtype": "bfloat16", "kv_cache_memory_bytes": 400 << 20}
    with engine(SMOL, enable_sleep_mode=True, **options) as llm:
        before, weights = generate(llm, PROMPTS), worker_of(llm).demand.weights
        # A KV cache has memory only where it was written.
        (kv_cache,) = worker_of(llm).runner.kv_cache.allocations
        for level in (1, 2):
            kv_cache.zero_()
            awake = resident_bytes()
            llm.sleep(level)
            asleep = resident_bytes()
            assert awake - asleep > 0.95 * (weights + (400 << 20))

            llm.wake_up(["weights"])
            if level == 2:
                llm.collective_rpc("reload_weights")
            assert awake - resident_bytes() > 0.8 * (400 << 20)
            llm.wake_up(["kv_cache"])
            assert awake - resident_bytes() > 0.8 * (400 << 20)
            kv_cache.zero_()
            assert resident_bytes() < awake + (100 << 20)

            after = generate(llm, PROMPTS)
            assert all(reported(a).equal(reported(b)) for a, b in zip(before, after, strict=True))
            assert host_work(worker_of(llm)) == {"model's backbone": [], "model's lm_head": []}


def assert_asks_for_weights(llm, cause):
    for (output,) in (result.outputs for result in generate(llm, PROMPTS)):
        assert output.finish_reason == "error" and not output.token_ids
        assert cause in output.stop_reason and "reload_weights" in output.stop_reason


def test_weights_reload_from_tensors_or_a_path_and_after_a_level_2_sleep(tiny, tmp_path):
    trained = Oracle(tiny("qwen3_moe"))
    for parameter in trained.model.parameters():
        parameter.data.mul_(1.25)
    trained.model.save_pretrained(tmp_path)
    tensors = list(load_file(tmp_path / "model.safetensors").items())

    with engine(tiny("qwen3_moe"), enable_sleep_mode=True) as llm:
        first = tokens_of(generate(llm, PROMPTS))
        with pytest.raises(Exception, match="lm_head"):
            llm.collective_rpc(
                "reload_weights", args=([x for x in tensors if "lm_head" not in x[0]],)
            )
        with pytest.raises(TypeError, match="VLLM_ENABLE_V1_MULTIPROCESSING=0"):
            llm.collective_rpc("reload_weights", args=([("lm_head.weight", ["float32", [2], 1])],))
        with pytest.raises(ValueError, match="no such folder"):
            llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path / "absent")})
        assert tokens_of(generate(llm, PROMPTS)) == first

        llm.sleep(2)
        llm.wake_up()
        llm.collective_rpc("reload_weights", args=(iter(tensors),))
        assert trained.worst_error(generate(llm, PROMPTS)) < FLOAT32_BOUND

        llm.sleep(2)
        llm.wake_up()
        assert_asks_for_weights(llm, "given as tensors")

        llm.collective_rpc("reload_weights")
        assert tokens_of(generate(llm, PROMPTS)) == first

        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path)})
        llm.sleep(2)
        llm.wake_up()
        assert trained.worst_error(generate(llm, PROMPTS)) < FLOAT32_BOUND

        save_file({name: 2 * tensor for name, tensor in tensors}, tmp_path / "model.safetensors")
        llm.sleep(2)
        llm.wake_up()
        assert_asks_for_weights(llm, "model.safetensors has changed")


@full
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_next", {"tp": 2}),
        ("deepseek_v4", {}),
        ("deepseek_v32", {"quantization": "int8", "pp": 2}),
        (
            "qwen3_5",
            {
                "enable_lora": True,
                "speculative_config": {"method": "suffix", "num_speculative_tokens": 3},
            },
        ),
    ],
    ids=str,
)
def test_sleep_keeps_the_tokens_with_other_features(family, options):
    model, prompts = checkpoint(family), PROMPTS
    if "enable_lora" in options:
        prompts = list(map(make_lora(Oracle(model), target_modules=["up_proj"]).asking, PROMPTS))
    with cluster(model, enable_sleep_mode=True, **options) as ranks:
        texts = [tokens_of(ranks.generate(prompts))]
        for level in (1, 2):
            ranks.engine("sleep", level)
            ranks.engine("wake_up")
            texts.append(tokens_of(ranks.generate(prompts)))
    assert texts == texts[:1] * 3


@full
def test_all_pp_stages_keep_their_weights_if_one_cannot_reload(tiny, tmp_path):
    other = shutil.copytree(tiny("qwen3"), tmp_path / "other")
    tensors = load_file(file := other / "model.safetensors")
    save_file({name: 2 * x for name, x in tensors.items() if "layers.0.mlp.up" not in name}, file)
    with cluster(tiny("qwen3"), pp=2, enable_sleep_mode=True) as ranks:
        with pytest.raises(Exception, match="up_proj"):
            ranks.engine("collective_rpc", "reload_weights", None, (None, str(other)))
        ranks.engine("sleep", 1)
        ranks.engine("wake_up")
        assert Oracle(tiny("qwen3")).worst_error(ranks.generate(PROMPTS)) < FLOAT32_BOUND


@full
def test_an_image_that_was_seen_before_a_reload_or_a_release_is_encoded_again():
    prompts = images.prompts("qwen3_vl")[:1]
    with cluster(images.checkpoint("qwen3_vl"), enable_sleep_mode=True, **images.OPTIONS) as ranks:
        first = tokens_of(ranks.generate(prompts, **images.TEXT_TOKENS_ONLY))
        ranks.engine("collective_rpc", "reload_weights")
        assert tokens_of(ranks.generate(prompts, **images.TEXT_TOKENS_ONLY)) == first

        ranks.engine("sleep", 0)
        ranks.engine("release_kv_cache_memory")
        ranks.engine("wake_up")
        assert tokens_of(ranks.generate(prompts, **images.TEXT_TOKENS_ONLY)) == first
