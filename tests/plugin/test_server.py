"""`vllm serve`, driven by the `openai` client."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from tests.support.checkpoints import random_prompts
from tests.support.engines import SMOL
from tests.support.server import serve, wait_for

KV_CACHE_FLAG = "--kv-cache-memory-bytes=200M"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    with serve(
        SMOL,
        KV_CACHE_FLAG,
        "--max-model-len=4096",
        '--additional-config={"cpu_threads": 2}',
        log=log,
    ) as server:
        yield server


def complete(server, prompt="The capital of France is", **options):
    options = {"model": SMOL, "temperature": 0, "max_tokens": 16} | options
    return server.client.completions.create(prompt=prompt, **options)


def chat(server, question, **options):
    options = {"model": SMOL, "temperature": 0, "max_tokens": 48} | options
    return server.client.chat.completions.create(
        messages=[{"role": "user", "content": question}], **options
    )


def test_completion(server):
    (choice,) = complete(server, logprobs=2, echo=True).choices
    assert choice.text.startswith("The capital of France is Paris")
    assert len(choice.logprobs.token_logprobs) == 5 + 16


def test_chat_and_its_stream(server):
    # A chunk may hold all the drafts of a step, so the answer must be longer than a few steps' are.
    question = "Tell me about the capital of France."
    answer = chat(server, question).choices[0].message.content
    assert "Paris" in answer
    chunks = list(chat(server, question, stream=True))
    assert len(chunks) > 3
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"extra_body": {"structured_outputs": {"choice": ["🦙 naïve 日本語"]}}},
            "🦙 naïve 日本語",
        ),
        ({"prompt": "a b c d e f g", "stop": ["j k l"]}, " h i "),
    ],
    ids=["characters across tokens", "a stop string across tokens"],
)
def test_streamed_text_equals_unstreamed_text(server, options, expected):
    options = {"max_tokens": 40} | options
    assert complete(server, **options).choices[0].text == expected
    assert (
        "".join(part.choices[0].text for part in complete(server, stream=True, **options))
        == expected
    )


def test_json_schema(server):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}, "large": {"type": "boolean"}},
        "required": ["city", "large"],
        "additionalProperties": False,
    }
    response_format = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
    answer = json.loads(
        chat(server, "Describe Paris in JSON.", response_format=response_format)
        .choices[0]
        .message.content
    )
    assert answer.keys() == {"city", "large"}
    assert answer["city"] in ("Paris", "Rome")
    assert isinstance(answer["large"], bool)


def test_seeded_requests_give_the_same_text_together_and_alone(server):
    def story(seed):
        prompt = "Once upon a time, " * (1 + 9 * seed)
        return (
            complete(server, prompt, temperature=1, seed=seed, presence_penalty=0.5).choices[0].text
        )

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(story, range(6)))
    assert len(set(together)) > 1
    assert together == [story(seed) for seed in range(6)]


def test_bad_requests_fail_alone(server):
    refused = [
        {"prompt": [49152]},
        {"prompt": [-1]},
        {"prompt": [1] * 5000},
        {"seed": 2**64},
        {"temperature": 1e30},
        {"logit_bias": {"99999": 1}},
        {"temperature": 1, "extra_body": {"top_k": 10**30}},
        {"extra_body": {"allowed_token_ids": [10**9]}},
    ]
    long = {"max_tokens": 100, "extra_body": {"ignore_eos": True}}
    expected = complete(server, **long).choices[0].text
    neighbour = complete(server, stream=True, **long)
    for options in refused:
        with pytest.raises(openai.BadRequestError):
            complete(server, **options)
    impossible = {"allowed_token_ids": [2], "min_tokens": 3}
    with pytest.raises(openai.BadRequestError, match="constraints rule out every one"):
        complete(server, extra_body=impossible)
    for options in ({"seed": -(2**63)}, {"seed": 2**63 - 1}, {"temperature": 1e-38}):
        assert complete(server, **{"temperature": 2} | options).choices
    assert "".join(part.choices[0].text for part in neighbour) == expected


def test_a_client_that_disconnects_frees_its_blocks(server):
    before = server.metric("vllm:generation_tokens_total")
    with complete(server, max_tokens=4000, stream=True, extra_body={"ignore_eos": True}) as stream:
        next(stream)
        wait_for(lambda: server.metric("vllm:kv_cache_usage_perc") > 0)
    wait_for(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
    assert server.metric("vllm:num_requests_running") == 0
    assert server.metric("vllm:generation_tokens_total") - before < 2000


def test_kernel_threads_sleep_while_the_server_is_idle(server):
    complete(server)
    tasks = Path(f"/proc/{server.engine().pid}/task").iterdir()
    workers = [task for task in tasks if (task / "comm").read_text().strip() == "piton-kernels"]
    assert len(workers) == 1
    time.sleep(0.5)
    schedules = [(task / "schedstat").read_text() for task in workers]
    time.sleep(0.5)
    assert [(task / "schedstat").read_text() for task in workers] == schedules


def test_the_deep_health_check_passes(server):
    assert httpx.get(f"{server.url}/health_generate").status_code == 200


@pytest.mark.full
def test_the_multiprocess_executor_serves_and_reports_errors(tmp_path):
    with serve(
        SMOL, KV_CACHE_FLAG, "--distributed-executor-backend=mp", log=tmp_path / "log"
    ) as server:
        with pytest.raises(openai.BadRequestError, match="constraints rule out every one"):
            complete(server, extra_body={"allowed_token_ids": [2], "min_tokens": 3})
        assert complete(server).choices[0].text.startswith(" Paris")


def anonymous_bytes(process):
    return (
        int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
        * 1024
    )


def interrupt_a_stream(server):
    processes = server.processes()
    stream = complete(server, max_tokens=2000, stream=True, extra_body={"ignore_eos": True})
    next(stream)
    # As in a long step, the engine cannot end the request before vLLM kills it.
    server.engine().suspend()
    server.interrupt()
    _, alive = psutil.wait_procs(processes, timeout=60)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    with pytest.raises(openai.APIError, match="The server had an error"):
        list(stream)


@pytest.mark.full
def test_the_worst_step_stays_within_its_budget_and_ctrl_c_leaves_no_process(tmp_path):
    flags = KV_CACHE_FLAG, "--max-model-len=2048", "--max-num-seqs=64"
    with serve(SMOL, *flags, log=tmp_path / "log") as server, ThreadPoolExecutor() as pool:
        budget = float(re.search(r"largest step ([\d.]+) MiB", server.log.read_text())[1]) * 2**20
        engine = server.engine()
        idle = peak = anonymous_bytes(engine)
        costly = {
            "temperature": 1,
            "top_p": 0.9,
            "logprobs": 20,
            "frequency_penalty": 1,
            "max_tokens": 4,
        }
        for prompts in (random_prompts(2040), random_prompts(*[32] * 64)):
            answer = pool.submit(
                complete, server, prompts, extra_body={"prompt_logprobs": 5}, **costly
            )
            while not answer.done():
                peak = max(peak, anonymous_bytes(engine))
                time.sleep(0.002)
            assert len(answer.result().choices) == len(prompts)
        assert budget / 20 < peak - idle < budget
        interrupt_a_stream(server)


@pytest.mark.full
def test_ctrl_c_leaves_no_process_of_a_quiet_server(tmp_path):
    """With more logging, a well-timed log line can let vLLM end the stream without Piton."""
    with serve(SMOL, KV_CACHE_FLAG, log=tmp_path / "log", VLLM_LOGGING_LEVEL="WARNING") as server:
        interrupt_a_stream(server)
