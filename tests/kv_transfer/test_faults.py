"""Whatever befalls a transfer, the text is right or the error clear, and all blocks return."""

import os
import random
import shutil
import signal
import socket
import time
from contextlib import suppress
from itertools import count

import pytest
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import CONFIGS, random_prompts, write_checkpoint
from tests.support.cluster import cluster
from tests.support.disaggregation import (
    LEASE,
    TIMEOUT,
    PDPair,
    pd_pair,
    transport_setup,
    with_transfer_params,
)
from tests.support.oracle import FLOAT32_BOUND, Oracle
from tests.support.server import wait_for
from vllm_piton.kv_transfer import wire
from vllm_piton.kv_transfer.auth import Secret
from vllm_piton.kv_transfer.messages import Card
from vllm_piton.kv_transfer.settings import TransferSettings

full = pytest.mark.full
TRANSPORTS = ["tcp", pytest.param("mooncake", marks=full), pytest.param("datasystem", marks=full)]
FAILURES, RECEIVED = "piton_transfer_failures", "piton_transfer_received_bytes"
seeds = count()


def fresh(*lengths):
    """That no cache has seen."""
    return random_prompts(*lengths, seed=next(seeds))


@pytest.fixture(scope="module")
def model(tiny):
    """It has two cache groups, which share their storage."""
    return tiny("gemma3")


@pytest.fixture(scope="module")
def assert_right(model):
    oracle = Oracle(model)

    def check(outputs):
        assert oracle.worst_error(outputs) < FLOAT32_BOUND

    return check


def freeze_for_a_while(side):
    side.signal(signal.SIGSTOP)
    time.sleep(LEASE + 1)
    side.signal(signal.SIGCONT)


def in_mid_transfer(own):
    """Starts a slow one. Returns the calls that give each side's answer."""
    own.prefill.ask("spoil", ["delay"], 1.0, 0.4)
    before = own.decode.metric(RECEIVED)
    answers = [call(wait=False) for call in own.calls(fresh(150))]
    wait_for(lambda: own.decode.metric(RECEIVED) > before)
    return answers


@pytest.mark.parametrize("transport", TRANSPORTS, scope="class")
class TestUnderTheRecomputePolicy:
    @pytest.fixture(scope="class")
    def over(self, transport):
        with transport_setup(transport) as over:
            yield over

    @pytest.fixture(scope="class")
    def own(self, model, over):
        with pd_pair(model, over) as own:
            yield own

    @pytest.fixture(autouse=True)
    def drains(self, own):
        yield
        own.prefill.ask("spoil")
        own.wait_until_drained()

    @pytest.mark.parametrize(
        ("fault", "fails"),
        [
            ((["corrupt"],), True),
            ((["drop"],), True),
            ((["delay"], 1.0, 0.05), False),
            pytest.param((["delay"], 1.0, TIMEOUT + 1), True, marks=full),
        ],
    )
    def test_a_spoiled_piece(self, own, assert_right, fault, fails):
        own.prefill.ask("spoil", *fault)
        before = own.decode.metric(FAILURES)
        assert_right(own.generate_concurrently(fresh(101)))
        assert own.decode.metric(FAILURES) - before == fails

    def test_a_frozen_prefill_server_whose_parcels_come_too_late(self, own, assert_right):
        _, decoded = in_mid_transfer(own)
        own.prefill.signal(signal.SIGSTOP)
        try:
            assert_right(decoded(TIMEOUT + 5))
            # These take over its blocks.
            others = own.decode.generate(fresh(*[100] * 6), max_tokens=100, wait=False)
        finally:
            own.prefill.signal(signal.SIGCONT)
        assert_right(others())

    @full
    def test_a_frozen_decode_server_holds_no_block_beyond_the_lease(self, own, assert_right):
        _, decoded = in_mid_transfer(own)
        own.decode.signal(signal.SIGSTOP)
        try:
            wait_for(lambda: own.prefill.metric("kv_cache_usage_perc") == 0, LEASE + 5)
        finally:
            own.decode.signal(signal.SIGCONT)
        assert_right(decoded(TIMEOUT + 5))

    @full
    def test_a_prompt_that_prefill_never_gets(self, own, assert_right):
        _, decode = own.calls(fresh(70))
        assert_right(decode(wait=False)(TIMEOUT + 5))

    @pytest.mark.parametrize("requests", [60, pytest.param(500, marks=full)])
    def test_many_requests_with_faults_and_cancellations(self, own, assert_right, requests):
        own.prefill.ask("spoil", ["corrupt", "drop", "delay"], 0.01, 0.1)
        dice, outputs, before = random.Random(1), [], own.decode.metric(FAILURES)
        for nth in range(requests // 20):
            prompts = fresh(*(dice.randint(1, 150) for _ in range(20)))
            # On each side: before it is scheduled, while it computes or loads, and after that.
            moments = [None] * 12 + [0, 0.01, 0.05, 0.15, 0.4]
            calls = [
                call(wait=False, cancel_after=dice.choices(moments, k=20))
                for call in own.calls(prompts)
            ]
            if nth % 8 == 7:
                freeze_for_a_while(dice.choice([own.prefill, own.decode]))
            _, decoded = (call() for call in calls)
            outputs += [each for each in decoded if each != "cancelled"]
        assert_right(outputs)
        failures = own.decode.metric(FAILURES) - before
        assert requests / 2 < len(outputs) < requests and 0 < failures < len(outputs)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_under_the_fail_policy_the_error_names_the_cause(model, assert_right, transport):
    with transport_setup(transport) as over, pd_pair(model, over, policy="fail") as own:
        own.prefill.ask("spoil", ["corrupt"])
        assert (
            "cache did not arrive: a frame cannot be decrypted"
            in own.generate_concurrently(fresh(70))[0]
        )
        own.prefill.ask("spoil")
        assert_right(own.generate_concurrently(fresh(70)))

        _, decoded = in_mid_transfer(own)
        own.prefill.signal(signal.SIGKILL)
        assert "The prompt's cache did not arrive: " in decoded(TIMEOUT + 5)[0]
        assert_right(own.decode.generate(fresh(70)))
        wait_for(lambda: own.decode.metric("kv_cache_usage_perc") == 0, 5)


@full
@pytest.mark.parametrize("transport", ["tcp", "mooncake", "datasystem"])
@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_a_server_is_killed(model, assert_right, transport, victim):
    with transport_setup(transport) as over, pd_pair(model, over, {"tp": 2}, {"tp": 2}) as own:
        prefilled, decoded = in_mid_transfer(own)
        getattr(own, victim).signal(signal.SIGKILL)
        assert_right((decoded if victim == "prefill" else prefilled)(TIMEOUT + 5))
        survivor = own.decode if victim == "prefill" else own.prefill
        wait_for(lambda: survivor.metric("kv_cache_usage_perc") == 0, LEASE + TIMEOUT + 5)


@full
def test_loads_that_fail_in_a_full_pool_are_all_computed(model, assert_right):
    """A load holds only its window, and computing it takes more."""
    with (
        transport_setup("tcp") as over,
        pd_pair(model, over, decode={"num_gpu_blocks_override": 34}) as own,
    ):
        own.prefill.ask("spoil", ["corrupt"], 0.1)
        assert_right(own.generate_concurrently(fresh(*[230] * 16)))
        own.prefill.signal(signal.SIGKILL)
        assert_right(own.calls(fresh(*[230] * 16))[1](wait=False)(30))


@full
def test_pools_that_wait_for_each_other_get_free(model, assert_right):
    small = {"num_gpu_blocks_override": 18, "max_model_len": 220}
    with transport_setup("tcp") as over, pd_pair(model, over, **small) as own:
        (first, early), (late, second) = (own.calls([each]) for each in fresh(200, 200))
        first()
        answers = [call(wait=False) for call in (second, early, late)]
        assert_right(answers[0](3 * TIMEOUT) + answers[1](3 * TIMEOUT))
        own.wait_until_drained()


@full
def test_a_lease_is_renewed_from_decodes_queue_and_spoils_nothing_once_it_is_over(
    model, assert_right
):
    with (
        transport_setup("tcp") as over,
        pd_pair(model, over, decode={"max_num_seqs": 1}, policy="fail") as own,
    ):
        own.decode.ask("slow_down", 0.05)
        running = own.decode.generate(fresh(5), max_tokens=30 * LEASE, wait=False)
        assert_right(own.generate_sequentially(fresh(70)) + running())

        asked = [with_transfer_params({"do_remote_decode": True}, max_tokens=1)]
        (answer,) = own.prefill.generate(prompts := fresh(70), asked)
        wait_for(lambda: own.prefill.metric("piton_transfer_expired_leases") == 1, LEASE + 5)
        (error,) = own.decode.generate(prompts, [with_transfer_params(answer.kv_transfer_params)])
        assert "its lease has run out" in error
        time.sleep(0.5)
        assert_right(own.generate_sequentially(prompts))


@full
@pytest.mark.parametrize("transport", ["tcp", "datasystem"])
def test_servers_that_play_both_parts_also_for_themselves(model, assert_right, transport):
    with (
        transport_setup(transport) as over,
        cluster(model, **over.role("kv_both", "fail")) as first,
        cluster(model, **over.role("kv_both", "fail")) as second,
    ):
        pairs = [PDPair(a, b) for a in (first, second) for b in (first, second)]
        calls = [call(wait=False) for own in pairs for call in own.calls(fresh(70, 150))[::-1]]
        assert_right([output for call in calls for output in call(20)])
        assert first.metric(RECEIVED) > 0 < second.metric(RECEIVED)
        pairs[1].wait_until_drained()


@full
@pytest.mark.parametrize("transport", ["mooncake", "datasystem"])
def test_the_other_transports_name_a_difference_too(model, transport):
    with (
        transport_setup(transport) as over,
        pd_pair(model, over, {"dtype": "bfloat16"}, policy="fail") as own,
    ):
        assert (
            "differ in their type: this one has 'float32'"
            in own.generate_concurrently(fresh(70))[0]
        )


@full
def test_longrope_goes_by_the_prompt_and_not_by_a_servers_length(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "rope_type": "longrope"}
    config = CONFIGS["llama"]()
    config.rope_parameters |= factors | {"original_max_position_embeddings": 128, "factor": 4.0}
    model = write_checkpoint(config, tmp_path)
    with (
        transport_setup("tcp") as over,
        pd_pair(model, over, {"max_model_len": 128}, policy="fail") as own,
    ):
        assert Oracle(model).worst_error(own.generate_concurrently(fresh(70))) < FLOAT32_BOUND


@full
def test_the_store_freezes_comes_back_and_dies(model, assert_right):
    with transport_setup("datasystem") as over, pd_pair(model, over) as own:
        _, decoded = in_mid_transfer(own)
        os.kill(over.store.pid, signal.SIGSTOP)
        assert_right(own.decode.generate(fresh(9), wait=False)(5) + decoded(TIMEOUT + 5))
        own.wait_until_drained()
        os.kill(over.store.pid, signal.SIGCONT)
        own.prefill.ask("spoil")

        def is_transferred():
            before = own.decode.metric(FAILURES)
            assert_right(own.generate_concurrently(fresh(70)))
            return own.decode.metric(FAILURES) == before

        wait_for(is_transferred, 30)
        _, decoded = in_mid_transfer(own)
        os.kill(over.store.pid, signal.SIGKILL)
        assert_right(decoded(TIMEOUT + 5))
        own.wait_until_drained()


class TestStrangers:
    @pytest.fixture(scope="class")
    def own(self, model):
        with transport_setup("tcp") as over, pd_pair(model, over, policy="fail") as own:
            yield own

    def test_garbage_on_the_port_harms_nothing(self, own, assert_right):
        address = (
            Secret.from_settings(TransferSettings()).open_engine_token(own.card, "tcp").address
        )
        assert address[0] == "127.0.0.1"
        huge = wire.HEADER.pack(b"PITN", wire.VERSION, 2**32 - 1, 2**32 - 1, bytes(16))
        unsigned = wire.encode(bytes(32), wire.Frame(Card("tcp", address)))
        for garbage in (b"GET / HTTP/1.1\r\n" * 9, random.randbytes(5000), huge, unsigned):
            with socket.create_connection(address, 2) as stranger, suppress(ConnectionResetError):
                stranger.sendall(garbage)
                # It gets the challenge, and no more.
                got = stranger.makefile("rb").read()
                assert len(got) == wire.frame_size(got, 128)
        with socket.create_connection(address):
            assert_right(own.generate_concurrently(fresh(70)))

    def test_a_client_cannot_choose_an_address(self, own):
        with socket.create_server(("127.0.0.1", 0)) as trap:
            host, port = trap.getsockname()
            forged = Secret(bytes(32)).seal_engine_token(Card("tcp", (host, port)))
            for card in (forged, f"{host}:{port}", "é", None, {"a": 1}):
                params = {"remote_engine_id": card, "remote_host": host, "remote_port": port}
                (error,) = own.decode.generate(
                    fresh(40), [with_transfer_params(params | {"do_remote_prefill": 1})]
                )
                assert "remote_engine_id is not that of a prefill server" in error
            trap.setblocking(False)
            with pytest.raises(BlockingIOError):
                trap.accept()

    def test_a_client_cannot_read_the_cache_of_another_prompt(self, own, assert_right):
        secret, guess = fresh(70, 70)
        (answer,) = own.prefill.generate(
            [secret], [with_transfer_params({"do_remote_decode": True}, max_tokens=1)]
        )
        (error,) = own.decode.generate([guess], [with_transfer_params(answer.kv_transfer_params)])
        assert "it does not hold this prompt" in error
        assert_right(
            own.decode.generate([secret], [with_transfer_params(answer.kv_transfer_params)])
        )

    @pytest.mark.parametrize(
        ("trait", "options"),
        [
            ("model", {}),
            pytest.param("type", {"dtype": "bfloat16"}, marks=full),
            pytest.param("layout", {"kv_cache_dtype": "int8_per_token_head"}, marks=full),
            pytest.param("layout", {"block_size": 64}, marks=full),
        ],
    )
    def test_servers_that_differ_refuse_each_other(
        self, own, model, tmp_path, capsys, trait, options
    ):
        if trait == "model":
            # The same but for one layer's weights.
            model = shutil.copytree(model, tmp_path / "tuned")
            weights = load_file(file := model / "model.safetensors")
            weights["model.layers.1.mlp.up_proj.weight"] *= 1.01
            save_file(weights, file, {"format": "pt"})
        with (
            transport_setup("tcp") as over,
            cluster(model, **over.role("kv_producer"), **options) as other,
        ):
            (error,) = PDPair(other, own.decode).generate_concurrently(fresh(70))
        assert f"the servers differ in their {trait}: this one has" in error
        assert (
            f"refuses a decode server: the servers differ in their {trait}"
            in capsys.readouterr().out
        )
