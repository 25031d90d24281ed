"""With `kv_store_dir`, a server finds the prompts and answers of earlier ones, and is as right."""

import os
import random
import signal
from contextlib import suppress
from copy import copy, deepcopy
from itertools import chain

import pytest
from vllm import EngineArgs
from vllm.config import KVTransferConfig

from tests.plugin.forward.test_independence import scaled_rope_model
from tests.plugin.models.test_streamed_input import greedy, worst_error
from tests.support import families
from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.disaggregation import pd_pair, transport_setup
from tests.support.disks import bytes_on_disk, packs_in, small_disk
from tests.support.drafters.checks import ACCEPTED, FIXED_DRAFT_LENGTH
from tests.support.families import images
from tests.support.families.adapters import make_lora
from tests.support.families.draft import with_mtp_layer
from tests.support.oracle import FLOAT32_BOUND, Oracle, all_tokens
from tests.support.server import wait_for
from tests.support.stores import (
    OPTIONS,
    cached,
    counted,
    drain,
    from_store,
    server,
)
from vllm_piton.errors import StartupError
from vllm_piton.kv_transfer.auth import Secret
from vllm_piton.kv_transfer.settings import parse_transfer_settings
from vllm_piton.plugin.engine.configure import configure
from vllm_piton.plugin.kv_connector import local_store
from vllm_piton.settings import NOTES

full = pytest.mark.full


def test_after_a_restart_a_prompt_and_the_next_turn_of_its_chat_are_loaded(tiny, tmp_path):
    model, (prompt, question) = tiny("llama"), random_prompts(300, 30)
    with server(model, tmp_path) as first:
        (answer,) = first.generate([prompt], max_tokens=60)
        assert [counted(first, "hits"), counted(first, "misses")] == [0, 1]
        assert counted(first, "written_bytes") == sum(x.stat().st_size for x in packs_in(tmp_path))
        assert not first.ask("facts")[0].on_host
        assert first.ask("fetch_engine_token") == [None]
    with server(model, tmp_path) as second:
        (again,) = second.generate([prompt], max_tokens=60)
        # Two layers of two KV heads, each with a key and a value of 16 floats.
        assert 1 < counted(second, "read_bytes") / (299 * 2 * 2 * 2 * 16 * 4) < 1.01
        assert [counted(second, "hits"), counted(second, "written_bytes")] == [1, 0]
        assert second.metric("prompt_tokens_by_source", ("source", "local_compute")) == 1
        assert second.metric("piton_transfer_received_bytes") == 0
        outputs = [again, *from_store(second, [all_tokens(answer) + question])]
        outputs += from_store(second, [prompt[:280] + question])
        outputs += from_store(second, [{"prompt_token_ids": prompt, "cache_salt": "other"}])
        outputs += from_store(second, [prompt], prompt_logprobs=1)
    assert cached(outputs) == [299, 352, 256, 0, 0]
    assert all_tokens(again) == all_tokens(answer)
    assert Oracle(model).worst_error(outputs) < FLOAT32_BOUND


MTP = {"method": "mtp", "num_speculative_tokens": 2}
SUFFIX = {"method": "suffix", "num_speculative_tokens": 3}
# The family, the options of the writer and of the reader, and how much of a chat may be missed.
KINDS = {
    "sliding-window": ("gemma3", {}, {}, 0),
    "ssm": ("qwen3_next", {}, {}, None),
    "mla": ("deepseek_v3", {}, {"async_scheduling": False}, 15),
    "int8": ("llama", *[{"kv_cache_dtype": "int8_per_token_head"}] * 2, 15),
    "dsa": ("deepseek_v32", {}, {}, 15),
    "deepseek-v4": ("deepseek_v4", {}, {}, 0),
    "no-prefix-cache": ("llama", *[{"enable_prefix_caching": False}] * 2, 15),
    "tp": ("llama", *[{"tp": 2}] * 2, 15),
    "to-pp": ("llama", {}, {"pp": 2}, 15),
    "dcp": ("deepseek_v3", *[{"tp": 2, "dcp": 2}] * 2, 15),
    "dp": ("llama", {"dp": 2}, {}, 15),
    "suffix": ("llama", *[{"speculative_config": SUFFIX}] * 2, 15),
    "ssm-suffix": ("qwen3_next", *[{"speculative_config": SUFFIX, "tp": 2}] * 2, None),
    "mamba": ("nemotron_h", {}, {}, None),
}


@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=() if x in ("sliding-window", "ssm") else full) for x in KINDS]
)
def test_each_kind_of_kv_cache_is_stored_with_its_answers(tiny, tmp_path, kind):
    family, writer, reader, slack = KINDS[kind]
    is_plain = family in ("llama", "gemma3", "deepseek_v3")
    model = tiny(family) if is_plain else families.checkpoint(family)
    prompts, (question,) = random_prompts(300, 129, 100), random_prompts(20, seed=1)
    with server(model, tmp_path, **writer) as first:
        answers = first.generate(prompts, max_tokens=150)
        chats = [all_tokens(answer) + question for answer in answers]
        # The SSM state of an answer is published a step after its end.
        first.generate([[1]], max_tokens=1)
    with server(model, tmp_path, **reader) as second:
        outputs = second.generate(prompts) + from_store(second, chats)
        assert counted(second, "failed_loads") == 0
        # An SSM state is kept once in a block.
        block = second.ask("block_size")[0] if slack is None else 1
    assert cached(outputs[:3]) == [(len(prompt) - 1) // block * block for prompt in prompts]
    for answer, hit in zip(answers, cached(outputs[3:]), strict=True):
        assert 0 <= len(all_tokens(answer)) - 1 - hit <= (slack or block - 1)
    if kind == "int8":
        assert [all_tokens(x) for x in outputs[:3]] == [all_tokens(x)[:-138] for x in answers]
    else:
        oracle = Oracle(model) if is_plain else families.oracle(family)
        assert oracle.worst_error(outputs) < FLOAT32_BOUND


@full
def test_servers_with_different_tp_sizes_share_a_folder_but_no_entry(tiny, tmp_path):
    outputs = []
    for tp in (2, 1, 2):
        with server(tiny("llama"), tmp_path, tp=tp) as ranks:
            outputs += ranks.generate(random_prompts(300))
            assert counted(ranks, "failed_loads") == 0
    assert cached(outputs) == [0, 0, 299]
    assert Oracle(tiny("llama")).worst_error(outputs) < FLOAT32_BOUND


@full
def test_more_requests_than_may_load_at_a_time_all_hit(tiny, tmp_path):
    prompts = random_prompts(*[40] * 30)
    with server(tiny("llama"), tmp_path) as ranks:
        ranks.generate(prompts, max_tokens=1)
        outputs = from_store(ranks, prompts, max_tokens=2)
    assert cached(outputs) == [39] * 30
    assert Oracle(tiny("llama")).worst_error(outputs) < FLOAT32_BOUND


@full
def test_a_drafter_gets_its_kv_cache_from_the_store_too(tmp_path):
    model, prompts = (
        with_mtp_layer("deepseek_v32", families.checkpoint("deepseek_v32")),
        random_prompts(200),
    )
    sampling, accepted = {"temperature": 2, "seed": 1, "max_tokens": 60}, []
    for num_cached in (0, 199):
        with server(model, tmp_path, FIXED_DRAFT_LENGTH, speculative_config=dict(MTP)) as ranks:
            outputs = ranks.generate(prompts, **sampling)
            accepted.append(ranks.metric(ACCEPTED))
        assert cached(outputs) == [num_cached]
    assert accepted[0] == accepted[1] > 0


@full
@pytest.mark.parametrize(
    ("kind", "expected"), [("dynamic", [299, 0, 0, 119, 0]), ("longrope", [299, 256, 0, 119, 144])]
)
def test_a_scaled_rope_finds_only_what_was_computed_with_its_scale(tmp_path, kind, expected):
    environment = OPTIONS["environment"] | {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    (model, oracle), (long, crossing) = scaled_rope_model("qwen3", kind), random_prompts(300, 120)
    with server(model, tmp_path, environment=environment) as ranks:
        outputs = ranks.generate([long, crossing], max_tokens=30)
        for prompt in long, long[:280], long[:100], crossing, all_tokens(outputs[1]):
            outputs += from_store(ranks, [prompt], max_tokens=12)
    assert cached(outputs[2:]) == expected
    assert oracle.worst_error(outputs) < FLOAT32_BOUND


@full
@pytest.mark.parametrize("family", ["llama", "qwen3_next", "deepseek_v4"])
def test_streamed_input_is_stored_and_loaded(tiny, tmp_path, family):
    model = tiny(family) if family == "llama" else families.checkpoint(family)
    oracle = Oracle(model) if family == "llama" else families.oracle(family)
    with server(model, tmp_path) as ranks:
        ends = greedy(max_tokens=20), greedy(max_tokens=40)
        turns = [(x, end, False) for x, end in zip(random_prompts(200, 90), ends, strict=True)]
        for num_hits in range(2):
            answers = ranks.turns(*turns)
            assert worst_error(oracle, turns, answers) < FLOAT32_BOUND
            assert counted(ranks, "hits") == num_hits
            assert ranks.engine("reset_prefix_cache")
        # A turn omits the last token of the answer before it.
        pieces = (
            [*x, *(token for token, _ in y[:-1])] for (x, *_), y in zip(turns, answers, strict=True)
        )
        outputs = from_store(ranks, [[*chain(*pieces), 1, 2, 3]])
    assert cached(outputs)[0] > 200
    assert oracle.worst_error(outputs) < FLOAT32_BOUND


@full
def test_a_load_is_skipped_once_the_store_has_proved_slower_than_computing(tiny, tmp_path):
    prompts = random_prompts(200)
    with server(tiny("llama"), tmp_path) as ranks:
        outputs = ranks.generate(prompts)
        ranks.ask("slow_down_store", 2)
        outputs += from_store(ranks, prompts) + from_store(ranks, prompts)
        assert [counted(ranks, "hits"), counted(ranks, "skipped_loads")] == [1, 1]
    assert cached(outputs) == [0, 199, 0]
    assert Oracle(tiny("llama")).worst_error(outputs) < FLOAT32_BOUND


@full
def test_an_adapter_finds_only_its_own_prefix(tiny, tmp_path):
    base, (prompt,) = Oracle(tiny("llama")), random_prompts(100)
    with server(tiny("llama"), tmp_path, enable_lora=True, max_lora_rank=8) as ranks:
        ranks.generate([prompt])
        for seed in (1, 2):
            request, adapted = make_lora(base, seed=seed)
            inputs = [{"prompt_token_ids": prompt, "adapter": request}]
            outputs = from_store(ranks, inputs) + from_store(ranks, inputs)
            (oracle := copy(base)).model = adapted.model
            assert cached(outputs) == [0, 99]
            assert oracle.worst_error(outputs) < FLOAT32_BOUND


@full
def test_an_image_finds_only_its_own_prefix(tmp_path):
    family, text = "qwen3_vl", "{} What is in this picture?"
    one, other = (images.image_prompt(family, text, images.random_image(96, 96, x)) for x in (0, 1))
    prompts = [one, one, other]
    with server(images.checkpoint(family), tmp_path, **images.OPTIONS) as ranks:
        outputs = [from_store(ranks, [x], **images.TEXT_TOKENS_ONLY)[0] for x in prompts]
    assert cached(outputs) == [0, len(outputs[0].prompt_token_ids) - 1, 0]
    assert images.ImageOracle.of(family, prompts, outputs).worst_error(outputs) < FLOAT32_BOUND


@full
def test_a_prompt_with_another_image_finds_the_text_before_it(tmp_path):
    family, text = "qwen3_vl", "one two three " * 22 + "{} What is in this picture?"
    prompts = [images.image_prompt(family, text, images.random_image(96, 96, x)) for x in (0, 1)]
    with server(images.checkpoint(family), tmp_path, **images.OPTIONS) as ranks:
        outputs = [from_store(ranks, [x], **images.TEXT_TOKENS_ONLY)[0] for x in prompts]
    assert cached(outputs) == [0, 256]
    assert images.ImageOracle.of(family, prompts, outputs).worst_error(outputs) < FLOAT32_BOUND


@full
def test_images_that_vllm_only_numbers_are_not_mistaken_after_a_restart(tmp_path):
    family, outputs = "qwen3_vl", []
    options = images.OPTIONS | {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
    pictures = (images.random_image(96, 96, seed) for seed in (0, 1))
    prompts = [images.image_prompt(family, "{} What is in this picture?", x) for x in pictures]
    for prompt in prompts:
        with server(images.checkpoint(family), tmp_path, **options) as ranks:
            outputs += ranks.generate([prompt], **images.TEXT_TOKENS_ONLY)
    assert images.ImageOracle.of(family, prompts, outputs).worst_error(outputs) < FLOAT32_BOUND


@full
def test_a_cancelled_request_is_stored_and_equal_prompts_are_written_once(tiny, tmp_path):
    (prompt,), token_bytes = random_prompts(257), 2 * 2 * 2 * 16 * 4
    with server(tiny("llama"), tmp_path) as ranks:
        ranks.generate([prompt], n=4, temperature=1, max_tokens=1)
        assert 256 * token_bytes < counted(ranks, "written_bytes") < 260 * token_bytes
        ranks.ask("slow_down", 0.05)
        prompts = random_prompts(40, seed=1)
        assert ranks.generate(prompts, max_tokens=400, cancel_after=[3]) == ["cancelled"]
        assert cached(from_store(ranks, prompts, max_tokens=1)) == [39]


@full
def test_both_sides_of_a_pd_pair_use_their_stores(tiny, tmp_path):
    sides = [{"settings": {"kv_store_dir": str(tmp_path / name)}} for name in ("prefill", "decode")]
    prompts, outputs = random_prompts(150), []
    with transport_setup("tcp") as setup, pd_pair(tiny("llama"), setup, *sides, "fail") as pd:
        for _ in range(2):
            outputs += pd.generate_concurrently(prompts, max_tokens=40)
            pd.wait_until_drained()
            assert all(x.engine("reset_prefix_cache") for x in (pd.prefill, pd.decode))
        assert counted(pd.prefill, "hits") == 1
        outputs += pd.decode.generate([all_tokens(outputs[0])])
    assert cached(outputs) == [149, 149, 176]
    assert Oracle(tiny("llama")).worst_error(outputs) < FLOAT32_BOUND


def test_a_reset_and_a_pause_work_beside_writes_and_a_short_answer_is_found(tiny, tmp_path):
    model, (prompt, question, long_prompt) = tiny("llama"), random_prompts(290, 30, 500)
    with server(model, tmp_path, max_num_batched_tokens=32) as ranks:
        (answer,) = ranks.generate([prompt], max_tokens=5)
        outputs = from_store(ranks, [all_tokens(answer) + question])
        assert ranks.engine("reset_prefix_cache", True)
        ranks.ask("slow_down", 0.1)
        waiting = ranks.generate([long_prompt], max_tokens=2, wait=False)
        wait_for(lambda: ranks.metric("kv_cache_usage_perc") > 0, interval=0.02)
        assert ranks.engine("reset_prefix_cache", True)
        ranks.engine("pause_generation", mode="keep")
        ranks.engine("resume_generation")
        outputs += waiting() + from_store(ranks, [long_prompt], max_tokens=2)
    assert cached(outputs) == [288, 0, 499]
    assert Oracle(model).worst_error(outputs) < FLOAT32_BOUND


@full
def test_only_one_request_waits_for_a_disk_that_hangs(tiny, tmp_path):
    model, (system, *questions) = tiny("llama"), random_prompts(300, 20, 21, 22)
    with server(model, tmp_path) as ranks:
        ranks.generate([system])
        drain(ranks)
        for file in packs_in(tmp_path):
            # Opening a named pipe blocks until it has a writer.
            file.unlink()
            os.mkfifo(file)
        outputs = from_store(ranks, [system + question for question in questions])
        assert [counted(ranks, "failed_loads"), counted(ranks, "hits")] == [1, 0]
    assert Oracle(model).worst_error(outputs) < FLOAT32_BOUND


def _alter(file, rng):
    with file.open("r+b") as opened:
        opened.seek(at := rng.randrange(file.stat().st_size))
        byte = opened.read(1)[0]
        opened.seek(at)
        opened.write(bytes([byte ^ 1]))


def _truncate(file, rng):
    os.truncate(file, rng.randrange(file.stat().st_size))


def _delete(file, rng):
    file.unlink()


def test_damage_is_a_miss_that_heals(tiny, tmp_path):
    rng, outputs = random.Random(0), []
    with server(tiny("llama"), tmp_path) as ranks:
        for seed, damage in enumerate((_alter, _truncate, _delete)):
            before, prompts = set(packs_in(tmp_path)), random_prompts(40, seed=seed)
            from_store(ranks, prompts, max_tokens=1)
            drain(ranks)
            damage(min(set(packs_in(tmp_path)) - before), rng)
            outputs += from_store(ranks, prompts, max_tokens=1) + from_store(ranks, prompts)
            assert counted(ranks, "failed_loads") == seed + 1
        assert cached(outputs) == [0, 39] * 3
    assert Oracle(tiny("llama")).worst_error(outputs) < FLOAT32_BOUND


@full
def test_500_requests_on_two_servers_under_kills_damage_and_a_disk_that_fills(tiny, tmp_path):
    rng, model, limit = random.Random(0), tiny("llama"), 3 << 20
    chats, outputs, hits = random_prompts(*rng.choices(range(20, 400), k=20)), [], 0
    options = {"settings": {"kv_store_gib": limit / 2**30}, "num_gpu_blocks_override": 40}
    filler, folder = tmp_path / "filler", tmp_path / "kv"

    def disturb():
        for file in (x for x in packs_in(folder) if rng.random() < 0.03):
            with suppress(OSError, ValueError, IndexError):
                rng.choice((_alter, _truncate, _delete))(file, rng)
        filler.unlink(missing_ok=True)
        if rng.random() < 0.2:
            with suppress(OSError):
                filler.write_bytes(bytes(8 << 20))
        if rng.random() < 0.1:
            with suppress(OSError, ValueError, IndexError):
                rng.choice((_alter, _truncate))(folder / "piton-kv-v1/index.sqlite", rng)

    with small_disk(tmp_path, 5), server(model, folder, **options) as lasting:
        for _ in range(5):
            settings = options["settings"] | {"kv_store_dir": str(folder)}
            with cluster(model, **OPTIONS | options | {"settings": settings}) as killed:
                for _ in range(10):
                    picks = rng.sample(range(len(chats)), 10)
                    waiting = killed.generate([chats[i] for i in picks[:5]], wait=False)
                    answers = lasting.generate([chats[i] for i in picks[5:]])
                    disturb()
                    for index, answer in zip(picks, waiting() + answers, strict=True):
                        outputs.append(answer)
                        chats[index] = all_tokens(answer)[: 450 if rng.random() < 0.7 else 300]
                    drain(killed), drain(lasting)
                    assert bytes_on_disk(folder) <= limit
                hits += counted(killed, "hits")
                filler.unlink(missing_ok=True)
                before = set(packs_in(folder))
                killed.generate(random_prompts(*[450] * 8, seed=len(outputs)), wait=False)
                wait_for(lambda before=before: set(packs_in(folder)) - before, interval=0.001)
                killed.signal(signal.SIGKILL)
        assert hits > 20
        assert counted(lasting, "failed_loads") > 0
    assert len(outputs) == 500
    assert Oracle(model).worst_error(outputs) < FLOAT32_BOUND


def configured(model, settings, **options):
    return EngineArgs(str(model), additional_config=settings, **options).create_engine_config()


def test_a_folder_that_can_never_hold_a_store_is_refused(tiny, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "piton-kv-v1").symlink_to(tmp_path)
    for settings, message in [
        ({"kv_store_dir": str(tmp_path / "file/kv")}, "needs a folder, but '.*/file' is not one"),
        ({"kv_store_dir": str(tmp_path)}, "is a link, or belongs to another user"),
        ({"kv_store_dir": ""}, "sets kv_store_dir to ''"),
        ({"kv_store_dir": "kv", "kv_store_gib": 0}, "sets kv_store_gib to 0"),
    ]:
        with pytest.raises(StartupError, match=message):
            configured(tiny("llama"), settings)


def test_a_store_joins_the_users_connector_and_opens_no_new_input(tiny, tmp_path):
    settings = {"kv_store_dir": str(tmp_path)}
    given = KVTransferConfig(kv_connector="PitonConnector", kv_role="kv_consumer")
    transfer = configured(tiny("llama"), settings, kv_transfer_config=given).kv_transfer_config
    assert (transfer.kv_connector, transfer.kv_role) == ("MultiConnector", "kv_consumer")
    assert given.kv_connector == "PitonConnector"
    model = configured(images.checkpoint("qwen3_vl"), settings).model_config
    assert not model.multimodal_config.enable_mm_embeds
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("role", [None, "kv_consumer"])
def test_a_config_that_is_validated_again_keeps_one_store(tiny, tmp_path, role):
    given = role and KVTransferConfig(kv_connector="PitonConnector", kv_role=role)
    options = {"kv_transfer_config": given, "worker_cls": "a.CustomWorker"}
    config = configured(tiny("llama"), {"kv_store_dir": str(tmp_path)}, **options)
    first = deepcopy(config.kv_transfer_config.kv_connector_extra_config)
    configure(config)
    assert config.kv_transfer_config.kv_connector_extra_config == first


def test_another_release_or_token_finds_other_entries(tiny, tmp_path, monkeypatch):
    def key():
        transfer = configured(tiny("llama"), {"kv_store_dir": str(tmp_path)}).kv_transfer_config
        return Secret.from_settings(parse_transfer_settings(transfer.kv_connector_extra_config))

    keys = [key(), key()]
    monkeypatch.delenv("PITON_TRANSFER_TOKEN")
    keys.append(key())
    monkeypatch.setattr(local_store, "version", lambda _: "99")
    assert len({*keys, key()}) == 3


def test_a_store_that_cannot_work_is_left_out_with_a_note(tmp_path):
    settings = {"kv_store_dir": str(tmp_path)}
    config = configured(families.checkpoint("qwen3_next"), settings, enable_prefix_caching=False)
    assert config.kv_transfer_config is None
    assert config.additional_config[NOTES] == [
        "kv_store_dir has no effect with SSM layers without prefix caching. Only the prefix cache "
        "keeps the SSM state of a prefix."
    ]


def test_a_size_without_a_folder_gets_a_note(tiny):
    assert configured(tiny("llama"), {"kv_store_gib": 5}).additional_config[NOTES] == [
        "kv_store_gib has no effect: there is no store without kv_store_dir."
    ]
