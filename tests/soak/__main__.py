import argparse
import asyncio
import os
import secrets
from pathlib import Path

from tests import soak
from tests.soak import catalog, clients
from tests.soak.levels import LEAST_MINUTES, Deployment, assert_level
from tests.support.server import serve, serve_split

# The cache is too small for the clients, so that they are preempted.
FLAGS = (
    "--dtype=float32 --max-model-len=512 --max-num-seqs=12 --max-num-batched-tokens=128 "
    "--block-size=32 --kv-cache-memory-bytes=48M"
)
LOGS = Path("build/soak")
USUAL, MOST_SLOWDOWN = 2 * clients.CLIENTS, 1.5


async def _load_all(deployments, cases, minute):
    return await asyncio.gather(
        *(clients.load(x.front.url, cases, 60, minute) for x in deployments)
    )


def endure(deployments, cases, minutes):
    levels = {each.name: [] for each in deployments}
    for minute in range(1, minutes + 1):
        tallies = asyncio.run(_load_all(deployments, cases, minute))
        for each, tally in zip(deployments, tallies, strict=True):
            levels[each.name].append(level := each.level())
            print(f"Minute {minute}, {each.name}: {dict(tally)}, {level}", flush=True)
    for each in deployments:
        print(f"{each.name}: {(preempted := each.total('num_preemptions_total')):g} preemptions")
        assert preempted
        assert_level(levels[each.name])


def drain(deployment, cases):
    case = min(cases, key=lambda x: (x.body["max_tokens"], len(str(x.body))))
    before, tenfold, after = (
        asyncio.run(clients.seconds_to_drain(deployment.front.url, case, count * USUAL))
        for count in (1, 10, 1)
    )
    ratio = tenfold / ((before + after) / 2)
    print(f"{deployment.name}: {10 * USUAL} requests take {ratio:.1f} times as long as {USUAL}")
    assert ratio < 10 * MOST_SLOWDOWN
    deployment.level()


def main():
    parser = argparse.ArgumentParser(prog="make soak", description=soak.__doc__)
    parser.add_argument("--minutes", type=int, default=20)
    if (minutes := parser.parse_args().minutes) < LEAST_MINUTES:
        parser.error(f"--minutes must be {LEAST_MINUTES} or more, to tell a warm-up from a leak")
    LOGS.mkdir(parents=True, exist_ok=True)
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        PITON_TRANSFER_TOKEN=secrets.token_hex(16),
    )
    given = catalog.SMOL, *FLAGS.split()
    with (
        serve(*given, log=LOGS / "one.log") as one,
        serve_split(*given, log=LOGS / "split.log") as own,
    ):
        split = Deployment("split pair", own.proxy, [own.prefill, own.decode])
        deployments, cases = [Deployment("one server", one, [one]), split], catalog.cases_from(one)
        endure(deployments, cases, minutes)
        for each in deployments:
            drain(each, cases)
        moved, failed = (
            split.total(f"piton_transfer_{x}") for x in ("seconds_count", "failures_total")
        )
        print(f"{moved:g} caches have moved, and {failed:g} have been computed again")
        assert failed < moved / 100


main()
