"""Run the soak tests.

`load` is mixed load with no leak, and then a queue of ten times the usual length. `fleet` restarts,
kills and freezes the servers behind the proxy.
"""

import argparse
import asyncio
import os
import secrets
from pathlib import Path

from tests import soak
from tests.soak import catalog, clients, fleet
from tests.soak.levels import MIN_MINUTES, Deployment, assert_level
from tests.support.server import serve, serve_split

# The KV cache is too small for all clients, so that requests are preempted.
FLAGS = (
    "--dtype=float32 --max-model-len=512 --max-num-seqs=12 --max-num-batched-tokens=128 "
    "--block-size=32 --kv-cache-memory-bytes=48M"
)
LOGS = Path("build/soak")
USUAL_QUEUE, MAX_SLOWDOWN = 2 * clients.CLIENTS, 1.5


async def _load_all(deployments, cases, minute):
    return await asyncio.gather(
        *(clients.load(x.frontend.url, cases, 60, minute) for x in deployments)
    )


def run_mixed_load(deployments, cases, minutes):
    levels = {deployment.name: [] for deployment in deployments}
    for minute in range(1, minutes + 1):
        tallies = asyncio.run(_load_all(deployments, cases, minute))
        for deployment, tally in zip(deployments, tallies, strict=True):
            levels[deployment.name].append(level := deployment.level())
            print(f"Minute {minute}, {deployment.name}: {dict(tally)}, {level}", flush=True)
    for deployment in deployments:
        preempted = deployment.total("num_preemptions_total")
        print(f"{deployment.name}: {preempted:g} preemptions")
        assert preempted
        assert_level(levels[deployment.name])


def check_queue_scaling(deployment, cases):
    case = min(cases, key=lambda x: (x.body["max_tokens"], len(str(x.body))))
    before, tenfold, after = (
        asyncio.run(clients.seconds_to_drain(deployment.frontend.url, case, count * USUAL_QUEUE))
        for count in (1, 10, 1)
    )
    ratio = tenfold / ((before + after) / 2)
    print(f"{deployment.name}: ten times the queue takes {ratio:.1f} times as long")
    assert ratio < 10 * MAX_SLOWDOWN
    deployment.level()


def soak_under_load(minutes):
    arguments = catalog.SMOL, *FLAGS.split()
    with (
        serve(*arguments, log=LOGS / "one.log") as one,
        serve_split(*arguments, log=LOGS / "split.log") as pd_servers,
    ):
        pd_pair = Deployment("P/D pair", pd_servers.proxy, [pd_servers.prefill, pd_servers.decode])
        deployments, cases = (
            [Deployment("one server", one, [one]), pd_pair],
            catalog.cases_from(one),
        )
        run_mixed_load(deployments, cases, minutes)
        for deployment in deployments:
            check_queue_scaling(deployment, cases)
        transferred, failed = (
            pd_pair.total(f"piton_transfer_{x}") for x in ("seconds_count", "failures_total")
        )
        print(f"{transferred:g} KV transfers, of which {failed:g} failed and were recomputed")
        assert failed < transferred / 100


def main():
    parser = argparse.ArgumentParser(prog="make soak", description=soak.__doc__)
    parser.add_argument("--only", choices=["load", "fleet"])
    parser.add_argument("--minutes", type=int, default=20, help="of mixed load")
    parser.add_argument(
        "--fleet-minutes", type=float, default=10, help="at least: every fault runs once"
    )
    if (args := parser.parse_args()).minutes < MIN_MINUTES:
        parser.error(f"--minutes must be {MIN_MINUTES} or more, to tell a warm-up from a leak")
    LOGS.mkdir(parents=True, exist_ok=True)
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        PITON_TRANSFER_TOKEN=secrets.token_hex(16),
    )
    if args.only != "fleet":
        soak_under_load(args.minutes)
    if args.only != "load":
        fleet.run(LOGS / "fleet", args.fleet_minutes)


main()
