"""Measure online serving with one run of `vllm bench serve` against `vllm serve`."""

import json
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from benchmarks.engines import BUILD_DIR, NO_DRAFTS, PITON, download, installation

_LOG = BUILD_DIR / "bench/serving.log"
LOAD = {
    "dataset-name": "random",
    "random-input-len": 256,
    "random-output-len": 64,
    "num-prompts": 16,
    "max-concurrency": 4,
    "num-warmups": 2,
}


def _wait_until_up(server: subprocess.Popen[bytes], url: str) -> None:
    while server.poll() is None:
        with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
            return
        time.sleep(0.1)
    raise RuntimeError("The server stopped. See build/bench/serving.log.")


@contextmanager
def vllm_server(name: str, model: str, settings: Mapping, *flags: str) -> Iterator[str]:
    """Run `vllm serve` of the engine `name`, and yield its URL. `settings` are for Piton."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (bin_dir, environment), url = installation(name), f"http://127.0.0.1:{port}"
    serve = [bin_dir / "vllm", "serve", download(model), "--dtype=bfloat16", *flags]
    serve += "--host=127.0.0.1", f"--port={port}"
    serve += [f"--additional-config={json.dumps(settings)}"] * (name == PITON)
    with _LOG.open("a") as log:
        server = subprocess.Popen(serve, stdout=log, stderr=log, env=environment)
        try:
            _wait_until_up(server, url)
            yield url
        finally:
            server.send_signal(signal.SIGTERM)
            server.wait()


def measure(name: str, model: str) -> dict[str, float]:
    """Serve `model` on the engine `name`, and return its median latencies and its throughput."""
    (client_bin, client_env), result = installation(PITON), BUILD_DIR / "bench/serve.json"
    bench = [client_bin / "vllm", "bench", "serve", f"--model={download(model)}"]
    bench += [f"--{flag}={value}" for flag, value in LOAD.items()]
    bench += ["--ignore-eos", "--temperature=0", "--save-result", f"--result-filename={result}"]
    with vllm_server(name, model, NO_DRAFTS) as url, _LOG.open("a") as log:
        bench.append(f"--base-url={url}")
        subprocess.run(bench, stdout=log, stderr=log, env=client_env, check=True)
    figures = json.loads(result.read_text())
    assert figures["completed"] == LOAD["num-prompts"]
    return {key: figures[key] for key in ("median_ttft_ms", "median_tpot_ms", "output_throughput")}
