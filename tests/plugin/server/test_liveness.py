"""When an engine counts as frozen, and which messages count as reports."""

from types import SimpleNamespace

import msgspec
import zmq

from tests.support.server import wait_for
from vllm_piton.plugin.monitoring.report import Report
from vllm_piton.plugin.server.inbox import Inbox, host_for_workers
from vllm_piton.plugin.server.liveness import Liveness


def after(seconds, *, reporting=(0, 1), computing=(), answers=False):
    liveness = Liveness()
    liveness.note_report(0, False)
    liveness.note_report(1, False)
    for _ in range(seconds):
        liveness.tick(1)
        for rank in reporting:
            liveness.note_report(rank, rank in computing)
        if answers:
            liveness.note_answer()
    return liveness


def test_an_idle_engine_that_answers_and_one_in_a_long_step_are_alive():
    assert after(1000, answers=True).why_frozen() is None
    assert after(1000, computing=[1]).why_frozen() is None


def test_one_silent_rank_freezes_the_engine_whatever_the_others_do():
    options = {"reporting": [0], "computing": [0], "answers": True}
    assert after(15, **options).why_frozen() is None
    assert "rank 1" in after(25, **options).why_frozen()


def test_an_engine_that_neither_answers_nor_computes_is_frozen_until_it_does():
    assert after(15).why_frozen() is None
    liveness = after(25)
    assert "neither answered nor computed" in liveness.why_frozen()
    liveness.note_answer()
    assert liveness.why_frozen() is None


def test_a_pause_of_the_api_server_itself_is_not_held_against_the_engine():
    liveness = after(1)
    liveness.tick(600)
    assert liveness.why_frozen() is None


def test_an_engine_whose_reports_never_arrive_is_not_judged():
    liveness = Liveness()
    for _ in range(100):
        liveness.tick(1)
    assert liveness.why_frozen() is None


def test_a_tcp_port_is_opened_only_for_workers_that_can_be_on_other_hosts():
    def host(**changes):
        local = {"data_parallel_size": 2, "data_parallel_size_local": 2, "nnodes": 1}
        local |= {"local_engines_only": False, "use_ray": False, "data_parallel_backend": "mp"}
        local |= {"data_parallel_master_ip": "localhost"}
        return host_for_workers(SimpleNamespace(**local | changes))

    assert host() is host(data_parallel_size_local=1, local_engines_only=True) is None
    assert host(data_parallel_size_local=1) in ("127.0.0.1", "::1")
    assert host(nnodes=2) == host(use_ray=True) == "127.0.0.1"


def test_the_inbox_drops_what_is_no_report_or_lacks_the_token():
    inbox, received = Inbox("127.0.0.1"), []
    wrong, right = (Report(token, 0, 0, True, *[{}] * 6) for token in ("é", inbox.token))
    with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
        socket.connect(inbox.address)
        for message in (b"", b"\xc1", *map(msgspec.msgpack.encode, ({"rank": 1}, wrong, right))):
            socket.send(message)
        wait_for(lambda: received.extend(inbox.take()) or received)
    inbox.close()
    assert received == [right]
