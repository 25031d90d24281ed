"""Rank checks in which rank 1 goes wrong. A rank's process imports them from here."""

import os
import time

from vllm_piton.selftest import collectives
from vllm_piton.selftest.compare import Outcome


def is_wrong(bench, ranks):
    return Outcome(ranks.tp_group.rank, 0)


def raises_everywhere(bench, ranks):
    raise RuntimeError("the operator is missing")


def hangs(bench, ranks):
    time.sleep(3600 * ranks.tp_group.rank)
    return collectives.all_reduce(bench, ranks)


def dies(bench, ranks):
    if ranks.tp_group.rank:
        os._exit(7)
    return collectives.all_reduce(bench, ranks)


def raises_alone(bench, ranks):
    if ranks.tp_group.rank:
        raise RuntimeError("the link is down")
    return collectives.all_reduce(bench, ranks)
