"""After any KV transfer fault, the output is right or the error clear, and all blocks are freed."""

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
from vllm_piton.kv_transfer.messages import EngineToken
from vllm_piton.kv_transfer.settings import TransferSettings

full = pytest.mark.full
TRANSPORTS = ["tcp", pytest.param("mooncake", marks=full), pytest.param("datasystem", marks=full)]
FAILURES, RECEIVED = "piton_transfer_failures", "piton_transfer_received_bytes"
seeds = count()


def new_prompts(*lengths):
    """Return random prompts that are in no prefix cache."""
    return random_prompts(*lengths, seed=next(seeds))


@pytest.fixture(scope="module")
def model(tiny):
    """A model with two KV cache groups, which share their storage."""
    return tiny("gemma3")


@pytest.fixture(scope="module")
def assert_correct(model):
    oracle = Oracle(model)

    def check(outputs):
        assert oracle.worst_error(outputs) < FLOAT32_BOUND

    return check


def freeze_for_a_while(side):
    side.signal(signal.SIGSTOP)
    time.sleep(LEASE + 1)
    side.signal(signal.SIGCONT)


def start_slow_transfer(pd):
    """Start a delayed KV transfer. Return the calls that wait for each side's output."""
    pd.prefill.ask("spoil", ["delay"], 1.0, 0.4)
    before = pd.decode.metric(RECEIVED)
    results = [call(wait=False) for call in pd.calls(new_prompts(150))]
    wait_for(lambda: pd.decode.metric(RECEIVED) > before)
    return results


@pytest.mark.parametrize("transport", TRANSPORTS, scope="class")
class TestUnderTheRecomputePolicy:
    @pytest.fixture(scope="class")
    def setup(self, transport):
        with transport_setup(transport) as setup:
            yield setup

    @pytest.fixture(scope="class")
    def pd(self, model, setup):
        with pd_pair(model, setup) as pd:
            yield pd

    @pytest.fixture(autouse=True)
    def drains(self, pd):
        yield
        pd.prefill.ask("spoil")
        pd.wait_until_drained()

    @pytest.mark.parametrize(
        ("fault", "fails"),
        [
            ((["corrupt"],), True),
            ((["drop"],), True),
            ((["delay"], 1.0, 0.05), False),
            pytest.param((["delay"], 1.0, TIMEOUT + 1), True, marks=full),
        ],
    )
    def test_a_corrupt_dropped_or_late_chunk_gives_the_correct_output(
        self, pd, assert_correct, fault, fails
    ):
        pd.prefill.ask("spoil", *fault)
        before = pd.decode.metric(FAILURES)
        assert_correct(pd.generate_concurrently(new_prompts(101)))
        assert pd.decode.metric(FAILURES) - before == fails

    def test_late_chunks_from_a_frozen_prefill_server_corrupt_no_block(self, pd, assert_correct):
        _, decoded = start_slow_transfer(pd)
        pd.prefill.signal(signal.SIGSTOP)
        try:
            assert_correct(decoded(TIMEOUT + 5))
            # These requests reuse the failed load's blocks.
            others = pd.decode.generate(new_prompts(*[100] * 6), max_tokens=100, wait=False)
        finally:
            pd.prefill.signal(signal.SIGCONT)
        assert_correct(others())

    @full
    def test_a_frozen_decode_server_holds_no_block_beyond_the_lease(self, pd, assert_correct):
        _, decoded = start_slow_transfer(pd)
        pd.decode.signal(signal.SIGSTOP)
        try:
            wait_for(lambda: pd.prefill.metric("kv_cache_usage_perc") == 0, LEASE + 5)
        finally:
            pd.decode.signal(signal.SIGCONT)
        assert_correct(decoded(TIMEOUT + 5))

    @full
    def test_a_prompt_that_never_reaches_prefill_is_recomputed(self, pd, assert_correct):
        _, decode = pd.calls(new_prompts(70))
        assert_correct(decode(wait=False)(TIMEOUT + 5))

    @pytest.mark.parametrize("requests", [60, pytest.param(500, marks=full)])
    def test_many_requests_with_faults_and_cancellations(self, pd, assert_correct, requests):
        pd.prefill.ask("spoil", ["corrupt", "drop", "delay"], 0.01, 0.1)
        rng, outputs, before = random.Random(1), [], pd.decode.metric(FAILURES)
        for round_index in range(requests // 20):
            prompts = new_prompts(*(rng.randint(1, 150) for _ in range(20)))
            # Cancel on each side: before scheduling, during the prefill or load, and after it.
            cancel_times = [None] * 12 + [0, 0.01, 0.05, 0.15, 0.4]
            calls = [
                call(wait=False, cancel_after=rng.choices(cancel_times, k=20))
                for call in pd.calls(prompts)
            ]
            if round_index % 8 == 7:
                freeze_for_a_while(rng.choice([pd.prefill, pd.decode]))
            _, decoded = (call() for call in calls)
            outputs += [x for x in decoded if x != "cancelled"]
        assert_correct(outputs)
        failures = pd.decode.metric(FAILURES) - before
        assert requests / 2 < len(outputs) < requests and 0 < failures < len(outputs)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_under_the_fail_policy_the_error_names_the_cause(model, assert_correct, transport):
    with transport_setup(transport) as setup, pd_pair(model, setup, policy="fail") as pd:
        pd.prefill.ask("spoil", ["corrupt"])
        assert (
            "cache did not arrive: a frame cannot be decrypted"
            in pd.generate_concurrently(new_prompts(70))[0]
        )
        pd.prefill.ask("spoil")
        assert_correct(pd.generate_concurrently(new_prompts(70)))

        _, decoded = start_slow_transfer(pd)
        pd.prefill.signal(signal.SIGKILL)
        assert "The prompt's KV cache did not arrive: " in decoded(TIMEOUT + 5)[0]
        assert_correct(pd.decode.generate(new_prompts(70)))
        wait_for(lambda: pd.decode.metric("kv_cache_usage_perc") == 0, 5)


@full
@pytest.mark.parametrize("transport", ["tcp", "mooncake", "datasystem"])
@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_one_server_survives_when_the_other_is_killed(model, assert_correct, transport, victim):
    with transport_setup(transport) as setup, pd_pair(model, setup, {"tp": 2}, {"tp": 2}) as pd:
        prefilled, decoded = start_slow_transfer(pd)
        getattr(pd, victim).signal(signal.SIGKILL)
        assert_correct((decoded if victim == "prefill" else prefilled)(TIMEOUT + 5))
        survivor = pd.decode if victim == "prefill" else pd.prefill
        wait_for(lambda: survivor.metric("kv_cache_usage_perc") == 0, LEASE + TIMEOUT + 5)


@full
def test_failed_loads_in_a_full_kv_cache_are_all_recomputed(model, assert_correct):
    """A load holds only its sliding window's blocks, but recomputing the prompt needs more."""
    with (
        transport_setup("tcp") as setup,
        pd_pair(model, setup, decode={"num_gpu_blocks_override": 34}) as pd,
    ):
        pd.prefill.ask("spoil", ["corrupt"], 0.1)
        assert_correct(pd.generate_concurrently(new_prompts(*[230] * 16)))
        pd.prefill.signal(signal.SIGKILL)
        assert_correct(pd.calls(new_prompts(*[230] * 16))[1](wait=False)(30))


@full
def test_servers_that_wait_for_each_others_blocks_do_not_deadlock(model, assert_correct):
    small = {"num_gpu_blocks_override": 18, "max_model_len": 220}
    with transport_setup("tcp") as setup, pd_pair(model, setup, **small) as pd:
        (first, early), (late, second) = (pd.calls([x]) for x in new_prompts(200, 200))
        first()
        results = [call(wait=False) for call in (second, early, late)]
        assert_correct(results[0](3 * TIMEOUT) + results[1](3 * TIMEOUT))
        pd.wait_until_drained()


@full
def test_a_queued_request_renews_its_lease_and_an_expired_lease_harms_no_retry(
    model, assert_correct
):
    with (
        transport_setup("tcp") as setup,
        pd_pair(model, setup, decode={"max_num_seqs": 1}, policy="fail") as pd,
    ):
        pd.decode.ask("slow_down", 0.05)
        running = pd.decode.generate(new_prompts(5), max_tokens=30 * LEASE, wait=False)
        assert_correct(pd.generate_sequentially(new_prompts(70)) + running())

        params = [with_transfer_params({"do_remote_decode": True}, max_tokens=1)]
        (output,) = pd.prefill.generate(prompts := new_prompts(70), params)
        wait_for(lambda: pd.prefill.metric("piton_transfer_expired_leases") == 1, LEASE + 5)
        (error,) = pd.decode.generate(prompts, [with_transfer_params(output.kv_transfer_params)])
        assert "its lease has run out" in error
        time.sleep(0.5)
        assert_correct(pd.generate_sequentially(prompts))


@full
@pytest.mark.parametrize("transport", ["tcp", "datasystem"])
def test_kv_both_servers_prefill_for_each_other_and_for_themselves(
    model, assert_correct, transport
):
    with (
        transport_setup(transport) as setup,
        cluster(model, **setup.role("kv_both", "fail")) as first,
        cluster(model, **setup.role("kv_both", "fail")) as second,
    ):
        pairs = [PDPair(a, b) for a in (first, second) for b in (first, second)]
        calls = [call(wait=False) for pd in pairs for call in pd.calls(new_prompts(70, 150))[::-1]]
        assert_correct([output for call in calls for output in call(20)])
        assert first.metric(RECEIVED) > 0 < second.metric(RECEIVED)
        pairs[1].wait_until_drained()


@full
@pytest.mark.parametrize("transport", ["mooncake", "datasystem"])
def test_mooncake_and_datasystem_report_a_fingerprint_mismatch(model, transport):
    with (
        transport_setup(transport) as setup,
        pd_pair(model, setup, {"dtype": "bfloat16"}, policy="fail") as pd,
    ):
        assert (
            "differ in their dtype: this one has 'float32'"
            in pd.generate_concurrently(new_prompts(70))[0]
        )


@full
def test_longrope_depends_on_the_prompt_and_not_on_max_model_len(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "rope_type": "longrope"}
    config = CONFIGS["llama"]()
    config.rope_parameters |= factors | {"original_max_position_embeddings": 128, "factor": 4.0}
    model = write_checkpoint(config, tmp_path)
    with (
        transport_setup("tcp") as setup,
        pd_pair(model, setup, {"max_model_len": 128}, policy="fail") as pd,
    ):
        assert Oracle(model).worst_error(pd.generate_concurrently(new_prompts(70))) < FLOAT32_BOUND


@full
def test_output_stays_correct_when_the_store_freezes_recovers_and_dies(model, assert_correct):
    with transport_setup("datasystem") as setup, pd_pair(model, setup) as pd:
        _, decoded = start_slow_transfer(pd)
        os.kill(setup.store.pid, signal.SIGSTOP)
        assert_correct(pd.decode.generate(new_prompts(9), wait=False)(5) + decoded(TIMEOUT + 5))
        pd.wait_until_drained()
        os.kill(setup.store.pid, signal.SIGCONT)
        pd.prefill.ask("spoil")

        def is_transferred():
            before = pd.decode.metric(FAILURES)
            assert_correct(pd.generate_concurrently(new_prompts(70)))
            return pd.decode.metric(FAILURES) == before

        wait_for(is_transferred, 30)
        _, decoded = start_slow_transfer(pd)
        os.kill(setup.store.pid, signal.SIGKILL)
        assert_correct(decoded(TIMEOUT + 5))
        pd.wait_until_drained()


class TestUntrustedInput:
    @pytest.fixture(scope="class")
    def pd(self, model):
        with transport_setup("tcp") as setup, pd_pair(model, setup, policy="fail") as pd:
            yield pd

    def test_garbage_on_the_port_harms_nothing(self, pd, assert_correct):
        address = (
            Secret.from_settings(TransferSettings())
            .open_engine_token(pd.engine_token, "tcp")
            .address
        )
        assert address[0] == "127.0.0.1"
        huge = wire.HEADER.pack(b"PITN", wire.VERSION, 2**32 - 1, 2**32 - 1, bytes(16))
        wrong_key = wire.encode(bytes(32), wire.Frame(EngineToken("tcp", address)))
        for garbage in (b"GET / HTTP/1.1\r\n" * 9, random.randbytes(5000), huge, wrong_key):
            with socket.create_connection(address, 2) as client, suppress(ConnectionResetError):
                client.sendall(garbage)
                # The client receives the challenge, and nothing else.
                received = client.makefile("rb").read()
                assert len(received) == wire.frame_size(received, 128)
        with socket.create_connection(address):
            assert_correct(pd.generate_concurrently(new_prompts(70)))

    def test_a_client_cannot_choose_an_address(self, pd):
        with socket.create_server(("127.0.0.1", 0)) as trap:
            host, port = trap.getsockname()
            forged = Secret(bytes(32)).seal_engine_token(EngineToken("tcp", (host, port)))
            for engine_token in (forged, f"{host}:{port}", "é", None, {"a": 1}):
                params = {
                    "remote_engine_id": engine_token,
                    "remote_host": host,
                    "remote_port": port,
                }
                (error,) = pd.decode.generate(
                    new_prompts(40), [with_transfer_params(params | {"do_remote_prefill": 1})]
                )
                assert "remote_engine_id is not that of a prefill server" in error
            trap.setblocking(False)
            with pytest.raises(BlockingIOError):
                trap.accept()

    def test_a_client_cannot_read_the_kv_cache_of_another_prompt(self, pd, assert_correct):
        secret, guess = new_prompts(70, 70)
        (output,) = pd.prefill.generate(
            [secret], [with_transfer_params({"do_remote_decode": True}, max_tokens=1)]
        )
        (error,) = pd.decode.generate([guess], [with_transfer_params(output.kv_transfer_params)])
        assert "it does not hold this prompt" in error
        assert_correct(
            pd.decode.generate([secret], [with_transfer_params(output.kv_transfer_params)])
        )

    @pytest.mark.parametrize(
        ("field", "options"),
        [
            ("model", {}),
            pytest.param("dtype", {"dtype": "bfloat16"}, marks=full),
            pytest.param("layout", {"kv_cache_dtype": "int8_per_token_head"}, marks=full),
            pytest.param("layout", {"block_size": 64}, marks=full),
        ],
    )
    def test_servers_that_differ_refuse_each_other(
        self, pd, model, tmp_path, capsys, field, options
    ):
        if field == "model":
            # The same model, except for one layer's weights.
            model = shutil.copytree(model, tmp_path / "tuned")
            weights = load_file(file := model / "model.safetensors")
            weights["model.layers.1.mlp.up_proj.weight"] *= 1.01
            save_file(weights, file, {"format": "pt"})
        with (
            transport_setup("tcp") as setup,
            cluster(model, **setup.role("kv_producer"), **options) as other,
        ):
            (error,) = PDPair(other, pd.decode).generate_concurrently(new_prompts(70))
        assert f"the servers differ in their {field}: this one has" in error
        assert (
            f"refuses a decode server: the servers differ in their {field}"
            in capsys.readouterr().out
        )
