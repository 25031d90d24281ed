"""Time the host from the start of a decode step to the launch of its ACL graph.

Qwen3-8B runs on the real torch-npu wheel and the tests' null CANN, whose calls return at once. So
this is the time of Piton and the wheel alone, and says nothing of an NPU's speed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from typing import Any

_RESULT = "seconds "
_NUM_STEPS = 24


def _start_timing(worker: Any) -> list[float]:
    """Return a list that gets the seconds before the first replay of each step."""
    import torch_npu

    runner, graph_class = worker.runner, torch_npu.npu.NPUGraph
    step, replay, starts, seconds = runner.step, graph_class.replay, list[float](), list[float]()

    def timed_step(*arguments: Any) -> Any:
        starts[:] = [time.perf_counter()]
        return step(*arguments)

    def timed_replay(graph: Any) -> None:
        if starts:
            seconds.append(time.perf_counter() - starts.pop())
        replay(graph)

    runner.step, graph_class.replay = timed_step, timed_replay
    return seconds


def _serve(model: str) -> None:
    """For each batch size on stdin, decode that many requests and print the median time."""
    from vllm import LLM, SamplingParams

    llm = LLM(
        model,
        skip_tokenizer_init=True,
        max_model_len=4096,
        max_num_seqs=256,
        max_num_batched_tokens=4096,
        enable_prefix_caching=False,
        additional_config={"enable_cpu_binding": False},
    )
    (seconds,) = llm.collective_rpc(_start_timing)
    params = SamplingParams(temperature=0, max_tokens=_NUM_STEPS, ignore_eos=True)
    for line in sys.stdin:
        seconds.clear()
        llm.generate([{"prompt_token_ids": [5] * 8}] * int(line), params, use_tqdm=False)
        print(f"\n{_RESULT}{statistics.median(seconds[2:-2])}", flush=True)


def _measure(server: subprocess.Popen[str], batch: int) -> float:
    assert server.stdin and server.stdout
    print(batch, file=server.stdin, flush=True)
    for line in server.stdout:
        if line.startswith(_RESULT):
            return float(line.removeprefix(_RESULT))
    raise SystemExit(f"The engine has ended with status {server.wait()}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", help="the Python of an environment with another Piton")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return _serve(args.serve)
    from tests.support.null_cann import build, models

    variables = os.environ | build.environment("A2") | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        model = models.write_qwen3(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = []
        for python in filter(None, (sys.executable, args.baseline)):
            command = [python, "-m", "benchmarks.replay_launch", "--serve", model]
            servers.append(stack.enter_context(subprocess.Popen(command, env=variables, **pipes)))
            _measure(servers[-1], max(args.batches))
        for batch in args.batches:
            rounds = [[_measure(server, batch) for server in servers] for _ in range(args.rounds)]
            ours, *baseline = map(statistics.median, zip(*rounds, strict=True))
            against = "".join(
                f", baseline {x * 1e3:.2f} ms, ratio {ours / x:.2f}" for x in baseline
            )
            print(f"batch {batch}: {ours * 1e3:.2f} ms{against}")
    return None


if __name__ == "__main__":
    main()
