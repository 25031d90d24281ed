"""`vllm serve` on the emulated NPU, with flags and variables as vllm-ascend's users write them."""

import json
from contextlib import ExitStack

import pytest

from tests.support.checkpoints import random_prompts, write_checkpoint
from tests.support.hosts import two_hosts
from tests.support.oracle import Oracle
from tests.support.server import serve
from vllm_piton.selftest import checkpoints

pytestmark = [pytest.mark.ascend, pytest.mark.full]
VARIABLES = {
    "EMULATED_CHIP": "A3",
    "HCCL_IF_IP": "127.0.0.1",
    "VLLM_ASCEND_ENABLE_MLAPO": "1",
    "VLLM_ASCEND_ENABLE_FLASHCOMM1": "1",
}
SETTINGS = {
    "recompute_scheduler_enable": True,
    "enable_cpu_binding": "True",
    "ascend_compilation_config": {"enable_static_kernel": False},
}
SIZES = "--max-model-len=256", "--max-num-seqs=2", "--kv-cache-memory-bytes=32M"


def flags_of(role, port):
    transfer = {
        "kv_connector": "MooncakeHybridConnector",
        "kv_role": role,
        "kv_port": str(port),
        "kv_connector_extra_config": {"use_ascend_direct": True, "decode": {"tp_size": 1}},
    }
    configs = {"additional": SETTINGS, "kv-transfer": transfer}
    as_flags = (f"--{name}-config={json.dumps(x)}" for name, x in configs.items())
    return *SIZES, "--block-size=32", "--skip-tokenizer-init", *as_flags


def complete(server, model, prompt, transfer_params):
    request = {"model": model, "prompt": prompt, "temperature": 0, "max_tokens": 1}
    extras = {"return_token_ids": True, "kv_transfer_params": transfer_params}
    return server.http.post(f"{server.url}/v1/completions", json=request | extras).json()


def test_a_pd_pair_serves_and_notes_what_has_no_effect(tmp_path):
    model, (prompt,) = write_checkpoint(checkpoints.deepseek(), tmp_path), random_prompts(150)
    with ExitStack() as stack:
        # Mooncake listens on all interfaces.
        within = stack.enter_context(two_hosts())[0].within
        prefill, decode = (
            stack.enter_context(
                serve(model, *flags_of(role, port), log=tmp_path / role, within=within, **VARIABLES)
            )
            for role, port in (("kv_producer", 30000), ("kv_consumer", 30100))
        )
        params = complete(prefill, model, prompt, {"do_remote_decode": True})["kv_transfer_params"]
        # The default policy fails a request whose KV cache does not arrive.
        (token,) = complete(decode, model, prompt, params)["choices"][0]["token_ids"]
    assert params["do_remote_prefill"] and token == Oracle(model).logits(prompt)[-1].argmax()
    for server in (prefill, decode):
        log = server.log.read_text()
        for name in ("ENABLE_MLAPO", "(enable_flashcomm1)", "use_ascend_direct"):
            assert f"{name} has no effect" in log
        assert ("It is for a decode server" in log) == (server is prefill)
