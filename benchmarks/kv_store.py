"""Measure what a KV store on disk saves after a restart and in many chats, and what it costs."""

import json
import os
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from itertools import chain, cycle, islice
from math import ceil
from pathlib import Path
from statistics import harmonic_mean, mean
from tempfile import TemporaryDirectory

import requests

from benchmarks.engines import BUILD_DIR, LLAMA_CPP, MODELS, PITON, Workload, download, vllm_engine
from benchmarks.llama_cpp import gguf
from benchmarks.llama_server import llama_server
from benchmarks.serving import vllm_server
from benchmarks.speed import new_samples, warm_up
from benchmarks.tables import median_and_range, ratio, table
from vllm_piton.kv_transfer.auth import Secret, TokenChain
from vllm_piton.kv_transfer.messages import UNSHARDED, Directory, Fingerprint, RankInfo
from vllm_piton.kv_transfer.store.disk import DiskStore
from vllm_piton.kv_transfer.store.interface import EntryNames
from vllm_piton.kv_transfer.store.lookup import StoreGeometry, StoreLookup
from vllm_piton.kv_transfer.store.tiers import TieredStore

MODEL, PROMPT_LEN = MODELS["360M"], 7000
NUM_CHATS, NUM_TURNS, KV_CACHE_TOKENS, QUESTION_LEN, ANSWER_LEN = 20, 2, 4096, 40, 24
# Each workload, and how often it runs without a pause, so that one's writes meet the next.
NO_HITS = {
    "Prefill of 512": (Workload(1, 512, 0), 6),
    "Prefill of 4,096": (Workload(1, 4096, 0), 1),
    "Decode of 64": (Workload(1, 0, 64), 3),
    "Batch of 16": (Workload(16, 128, 64), 2),
}
ENTRY_COUNTS = 1000, 100_000
# As that model stores a prompt.
NUM_LAYERS, SEGMENT_SIZE, ENTRIES_PER_PACK = 32, 256, 28
# A store's last writes must not slow the other engine.
PAUSE_SECONDS = 0.3
WITHOUT, WITH = "without", "with"


@contextmanager
def _new_folder() -> Iterator[Path]:
    # The system's temporary folder may be in memory.
    with TemporaryDirectory(dir=BUILD_DIR / "bench") as folder:
        yield Path(folder)


def _drop_page_cache(folder: Path) -> None:
    os.sync()
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@cache
def _story_tokens() -> list[int]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(download(MODEL))
    return tokenizer.encode(Path(__file__).with_name("alice.txt").read_text(), verbose=False)


def _text_tokens(length: int, rng: random.Random) -> list[int]:
    """Return `length` tokens of a story, after a few that no other prompt begins with."""
    return list(islice(chain(_random_tokens(4, rng), cycle(_story_tokens())), length))


def _random_tokens(length: int, rng: random.Random) -> list[int]:
    return rng.choices(range(100, 49000), k=length)


def _complete(url: str, prompt: list[int], max_tokens: int) -> tuple[float, list[int]]:
    """Return the seconds until the first token, and the greedy answer."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "return_token_ids": True}
    began, seconds, tokens = time.perf_counter(), 0.0, list[int]()
    with requests.post(f"{url}/v1/completions", json=body, stream=True) as reply:
        reply.raise_for_status()
        for line in filter(lambda x: x.startswith(b"data: {"), reply.iter_lines(None)):
            seconds = seconds or time.perf_counter() - began
            tokens += json.loads(line[6:])["choices"][0]["token_ids"]
    return seconds, tokens


@contextmanager
def _piton(folder: Path | None, *flags: str) -> Iterator[str]:
    """Serve with a store in `folder`, or without one, and answer a first request."""
    settings = {"kv_store_dir": str(folder)} if folder else {}
    with vllm_server(PITON, MODEL, settings, *flags) as url:
        _complete(url, _random_tokens(64, random.Random()), 2)
        yield url


def _restored_slot_seconds(prompt: list[int]) -> float:
    """Save a prompt's slot in llama-server, and time a new server's restore and first token."""

    def post(path: str, **body: object) -> dict:
        (reply := requests.post(server.url + path, json=body)).raise_for_status()
        return reply.json()

    with _new_folder() as folder:
        arguments = LLAMA_CPP, gguf(MODEL), "-c", 8192, "--slot-save-path", folder
        with llama_server(*arguments) as server:
            post("/completion", prompt=prompt, n_predict=1)
            post("/slots/0?action=save", filename="slot")
        with llama_server(*arguments) as server:
            post("/completion", prompt=prompt[-64:], n_predict=2)
            _drop_page_cache(folder)
            began = time.perf_counter()
            post("/slots/0?action=restore", filename="slot")
            timings = post("/completion", prompt=prompt, n_predict=1)["timings"]
            assert timings["prompt_n"] == 1, timings
            return time.perf_counter() - began


def _restart(rounds: int) -> dict:
    samples, rng = new_samples()["seconds"], random.Random(0)
    prompts = [_text_tokens(PROMPT_LEN, rng) for _ in range(rounds)]
    with _new_folder() as folder:
        with _piton(None) as plain, _piton(folder) as first:
            answers = []
            for prompt in prompts:
                seconds, answer = _complete(plain, prompt, ANSWER_LEN)
                samples[WITHOUT].append(seconds)
                samples["first"].append(_complete(first, prompt, ANSWER_LEN)[0])
                time.sleep(PAUSE_SECONDS)
                answers.append(answer)
        for prompt, answer in zip(prompts, answers, strict=True):
            with _piton(folder) as restarted:
                _drop_page_cache(folder)
                seconds, again = _complete(restarted, prompt, ANSWER_LEN)
            assert again == answer
            samples[WITH].append(seconds)
            samples[LLAMA_CPP].append(_restored_slot_seconds(prompt))
    return samples


def _chats() -> dict:
    """Return each turn's seconds until its first token. The first turns only make the histories."""
    samples, rng = new_samples()["seconds"], random.Random(1)
    history_len, block_size = 5 * KV_CACHE_TOKENS // NUM_CHATS, 32
    flags = f"--max-model-len={KV_CACHE_TOKENS // 2}", f"--block-size={block_size}"
    flags += (f"--num-gpu-blocks-override={KV_CACHE_TOKENS // block_size}",)
    chats = [_text_tokens(history_len, rng) for _ in range(NUM_CHATS)]
    with _new_folder() as folder, _piton(None, *flags) as plain, _piton(folder, *flags) as stored:
        for chat in chats:
            chat += _complete(stored, chat, ANSWER_LEN)[1]
        for chat in chats * NUM_TURNS:
            chat += _text_tokens(QUESTION_LEN, rng)
            answers = []
            for name, url in (WITHOUT, plain), (WITH, stored):
                seconds, answer = _complete(url, chat, ANSWER_LEN)
                samples[name].append(seconds)
                answers.append(answer)
            assert answers[0] == answers[1]
            time.sleep(PAUSE_SECONDS)
            chat += answers[0]
    return samples


def _no_hits(rounds: int) -> dict:
    samples = new_samples()
    with ExitStack() as stack:
        store = {"kv_store_dir": str(stack.enter_context(_new_folder()))}
        engines = {}
        for name, settings in (WITHOUT, {}), (WITH, store):
            options = {"additional_config": settings, "kv_cache_memory_bytes": 2 << 30}
            started = vllm_engine(
                PITON, MODEL, None, options, VLLM_ALLOW_INSECURE_SERIALIZATION="1"
            )
            engines[name] = stack.enter_context(started)
            # Otherwise the engine with a store would have fewer page faults.
            engines[name].touch_kv_cache()
            warm_up(engines[name])
        for title, (workload, count) in list(NO_HITS.items()) * rounds:
            for name, engine in engines.items():
                samples[title][name].append(
                    harmonic_mean(engine.rate(workload) for _ in range(count))
                )
                time.sleep(PAUSE_SECONDS)
    return samples


def _by_size(rounds: int) -> dict:
    """Time a server's start, and the lookups of a stored and of a new prompt, by a store's size."""
    samples, rng, secret = new_samples(), random.Random(2), Secret(bytes(32))
    fingerprint, layers = Fingerprint("model", "dtype", "layout"), range(NUM_LAYERS)
    names = EntryNames.for_model(secret, fingerprint)
    directory = Directory(fingerprint, [RankInfo(UNSHARDED, dict.fromkeys(layers, (0, 0)))])
    geometry = StoreGeometry([0] * NUM_LAYERS, SEGMENT_SIZE)

    def new_prompt() -> TokenChain:
        return secret.token_chain(_random_tokens(4 * SEGMENT_SIZE, rng), SEGMENT_SIZE, b"")

    with ExitStack() as stack:
        stores = {}
        for count in ENTRY_COUNTS:
            store = DiskStore(folder := stack.enter_context(_new_folder()), 50 << 30)
            prompts = [new_prompt() for _ in range(ceil(count / (4 * NUM_LAYERS)))]
            for prompt in prompts:
                by_layer = (
                    names.entry_names(prompt.hashes, x, [range(1)], UNSHARDED) for x in layers
                )
                entries = [name for segments in by_layer for (name,) in segments]
                for at in range(0, len(entries), ENTRIES_PER_PACK):
                    store.put(dict.fromkeys(entries[at : at + ENTRIES_PER_PACK], bytes(100)))
            lookup = StoreLookup(TieredStore({"disk": store}), names, directory, geometry)
            stores[f"{count:,}"] = folder, stack.enter_context(closing(lookup)), prompts
        for title, (folder, lookup, prompts) in list(stores.items()) * rounds:
            _drop_page_cache(folder)
            began = time.perf_counter()
            assert lookup.find(rng.choice(prompts), 0).num_tokens
            samples["cold"][title].append(time.perf_counter() - began)
            _drop_page_cache(folder)
            began = time.perf_counter()
            with _piton(folder):
                samples["start"][title].append(time.perf_counter() - began)
            asked = {"hit": rng.choices(prompts, k=200), "miss": [new_prompt() for _ in range(200)]}
            for kind, chains in asked.items():
                began = time.perf_counter()
                assert {bool(lookup.find(x, 0).num_tokens) for x in chains} == {kind == "hit"}
                samples[kind][title].append((time.perf_counter() - began) / len(chains))
    return samples


def measure(rounds: int) -> dict:
    """Return the samples of each of the four measurements."""
    return {
        "restart": _restart(2 * rounds),
        "chats": _chats(),
        "no_hits": _no_hits(2 * rounds),
        "by_size": _by_size(rounds),
    }


def tabulate(results: dict) -> str:
    """Tabulate the times to the first token, the cost without hits, and the effect of size."""
    restart, chats, no_hits, by_size = results["store"].values()
    rows = [
        [title, median_and_range(restart[name], 1e3), f"{ratio(restart[name], restart[WITH]):.2f}x"]
        for name, title in {
            WITH: "Piton after a restart, with the store",
            LLAMA_CPP: "`llama-server` after a restart, with its restored slot",
            WITHOUT: "Piton without a store",
            "first": "Piton while it fills the store",
        }.items()
    ]
    without, stored = mean(chats[WITHOUT]), mean(chats[WITH])
    costs = [
        [title, *map(median_and_range, x.values()), f"{ratio(x[WITH], x[WITHOUT]):.3f}x"]
        for title, x in no_hits.items()
    ]
    sizes = [
        [
            count,
            median_and_range(starts),
            *(median_and_range(by_size[x][count], 1e3) for x in ("hit", "miss", "cold")),
        ]
        for count, starts in by_size["start"].items()
    ]
    parts = (
        table([f"A prompt of {PROMPT_LEN:,} tokens", "First token, ms", "Relative"], rows),
        f"In the chats, the mean time to the first token is {1e3 * without:,.0f} ms without a "
        f"store, and {1e3 * stored:,.0f} ms with one: **{without / stored:.1f}x**.",
        table(["Tokens/s with no hits", "Without a store", "With one", "Relative"], costs),
        table(
            [
                "Entries in the store",
                "Start and first answer, s",
                "Hit, ms",
                "Miss, ms",
                "Cold hit, ms",
            ],
            sizes,
        ),
    )
    return "\n\n".join(parts)
