"""Measure online serving with one run of `vllm bench serve` against `vllm serve`."""

import json
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress

from benchmarks.engines import BUILD_DIR, NO_DRAFTS, PITON, download, installation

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
        time.sleep(1)
    raise RuntimeError("The server stopped. See build/bench/serving.log.")


def measure(name: str, model: str) -> dict[str, float]:
    """Serve `model` on the engine `name`, and return its median latencies and its throughput."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folder, url, result = (
        download(model),
        f"http://127.0.0.1:{port}",
        BUILD_DIR / "bench/serve.json",
    )
    (server_bin, server_env), (client_bin, client_env) = map(installation, (name, PITON))
    serve = [
        server_bin / "vllm",
        "serve",
        folder,
        "--dtype=bfloat16",
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    serve += [f"--additional-config={json.dumps(NO_DRAFTS)}"] * (name == PITON)
    bench = [client_bin / "vllm", "bench", "serve", f"--model={folder}", f"--base-url={url}"]
    bench += [f"--{flag}={value}" for flag, value in LOAD.items()]
    bench += ["--ignore-eos", "--temperature=0", "--save-result", f"--result-filename={result}"]

    with (BUILD_DIR / "bench/serving.log").open("w") as log:
        server = subprocess.Popen(serve, stdout=log, stderr=log, env=server_env)
        try:
            _wait_until_up(server, url)
            subprocess.run(bench, stdout=log, stderr=log, env=client_env, check=True)
        finally:
            server.send_signal(signal.SIGTERM)
            server.wait()
    figures = json.loads(result.read_text())
    assert figures["completed"] == LOAD["num-prompts"]
    return {key: figures[key] for key in ("median_ttft_ms", "median_tpot_ms", "output_throughput")}
