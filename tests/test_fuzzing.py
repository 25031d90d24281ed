"""Fuzzes Piton's parsers: each accepts its input or raises its own error, within limits."""

import asyncio
import json
import re
from copy import deepcopy
from pathlib import Path
from typing import get_args

import msgspec
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import save
from vllm import EngineArgs
from vllm.config import KVTransferConfig

from tests.support import fuzzing
from tests.support.faults import encrypt_frame
from tests.support.formats import quantized_checkpoint
from tests.support.fuzzing import capped, many, spoiled, spoiled_bytes, values
from vllm_piton.errors import StartupError, TransferError
from vllm_piton.kv_transfer import messages as m
from vllm_piton.kv_transfer import wire
from vllm_piton.kv_transfer.auth import Secret
from vllm_piton.kv_transfer.settings import TransferSettings, parse_transfer_settings
from vllm_piton.plugin.kv_connector.config import configure_kv_transfer, remove_ignored_connectors
from vllm_piton.plugin.spec_decode.hidden_states import (
    ExtractionSettings,
    parse_extraction_settings,
)
from vllm_piton.proxy.apis import Api, RequestError
from vllm_piton.proxy.disaggregation import Generation
from vllm_piton.proxy.json_fields import find_fields
from vllm_piton.quant.checkpoint import Checkpoint, parse_json
from vllm_piton.quant.methods import format_from_config
from vllm_piton.quant.modelslim import DESCRIPTION_FILE, ModelSlim
from vllm_piton.settings import Settings, parse_settings


def test_the_memory_and_time_limits_work(monkeypatch):
    with pytest.raises(MemoryError), capped():
        bytes(2 * fuzzing.BYTES)
    monkeypatch.setattr(fuzzing, "SECONDS", 0.05)
    with pytest.raises(fuzzing.OutOfTimeError), capped():
        re.match("(.|.)*!", "a" * 60)


KEY, PART, WHOLE = bytes(32), m.KVSlice(3, 0, 1, 32, 34), (0, 1, 1)
DIRECTORY = m.Directory(m.Fingerprint("a", "b", "c"), [m.RankInfo(WHOLE, {0: (0, 1)})])
STANDING = m.ProducerStatus(1, 1, True, frozenset([KEY]))
MESSAGES = [
    *(
        m.EngineToken("tcp", ("127.0.0.1", 1)),
        m.Challenge(KEY),
        m.Hello(KEY, DIRECTORY.fingerprint),
    ),
    *(
        DIRECTORY,
        m.ReadRequest(KEY, [PART], WHOLE, True),
        m.Release(KEY, False),
        m.LeaseRenewal([KEY]),
    ),
    *(
        m.KVChunk(PART, [WHOLE]),
        m.BufferedChunk("a", 1, 2, KEY),
        m.ChunkAck(),
        m.Pending(),
        m.End(),
    ),
    *(m.Refusal("a"), STANDING, m.Heartbeat(1, DIRECTORY, STANDING)),
]
BODIES = [msgspec.msgpack.encode(message) for message in MESSAGES]


def test_every_kind_of_message_is_fuzzed():
    assert set(map(type, MESSAGES)) >= set(get_args(m.Message))


@many
@given(st.sampled_from(BODIES).flatmap(spoiled_bytes))
@example(b"\xdd\xff\xff\xff\xff")
@example(b"\x82\xa4type\xa7Renewal\xa4keys\xdd\x7f\xff\xff\xff")
@example(b"\x82\xa4type\xa3End\xa1x" + b"\x91" * 1_000_000)
def test_corrupt_kv_transfer_messages_under_a_valid_key(body):
    data = encrypt_frame(KEY, body)
    with capped(TransferError):
        frame = wire.decode(KEY, data)
        assert wire.decode(KEY, wire.encode(KEY, frame)) == frame


FRAME, ENGINE_TOKEN = (
    wire.encode(KEY, wire.Frame(MESSAGES[7], b"payload")),
    Secret(KEY).seal_engine_token(MESSAGES[0]),
)


@many
@given(spoiled_bytes(FRAME), spoiled_bytes(ENGINE_TOKEN.encode()))
def test_corrupt_frames_and_engine_tokens(frame, engine_token):
    with capped(TransferError):
        wire.decode(KEY, frame)
        assert frame == FRAME
    with capped(TransferError):
        assert Secret(KEY).open_engine_token(engine_token.decode("latin-1"), "tcp") == MESSAGES[0]


SETTINGS = Settings(layer_sharding=["o_proj"], hccl_buffer_megabytes={"tensor": 1}).model_dump()


@many
@given(spoiled(SETTINGS) | values, spoiled(TransferSettings().model_dump()))
def test_corrupt_settings(options, transfer_options):
    with capped(StartupError):
        parse_settings(options)
    with capped(StartupError):
        parse_transfer_settings(transfer_options)


@many
@given(spoiled(ExtractionSettings().model_dump()))
def test_corrupt_hidden_states_connector_settings(extra):
    with capped(StartupError):
        parse_extraction_settings(extra)


def test_corrupt_multi_connector_settings(tiny):
    config = EngineArgs(tiny("llama")).create_engine_config()
    part = {"kv_connector": "PitonConnector", "kv_role": "kv_both"}
    extra = {"transport": "tcp", "prefill": {"tp_size": 1}}

    @many
    @given(spoiled({"connectors": [part | {"kv_connector_extra_config": extra}]}))
    @example({"connectors": [part | {"kv_connector_extra_config": 5}]})
    def check(options):
        config.kv_transfer_config = KVTransferConfig("MultiConnector", kv_role="kv_both")
        config.kv_transfer_config.kv_connector_extra_config = deepcopy(options)
        with capped(StartupError):
            configure_kv_transfer(config, remove_ignored_connectors(config))

    check()


@given(st.text(st.characters(codec="utf-8", min_codepoint=1)))
@example("9" * 5000)
def test_arbitrary_environment_variable_values(value):
    with pytest.MonkeyPatch.context() as patch, capped(StartupError):
        patch.setenv("VLLM_ASCEND_ENABLE_NZ", value)
        parse_settings({})


@many
@given(spoiled_bytes(b'{"prompt": ["a", 1e3], "echo": true, "kv_transfer_params": {"a": null}}'))
@example(b"[" * 1_000_000)
@example(b'{"a": ' + b"9" * 100_000 + b"}")
def test_corrupt_json(content):
    with capped(StartupError):
        parse_json(content, "file")
    with capped(RequestError):
        generation = Generation(Api.OPENAI, asyncio.run(find_fields(bytearray(content))))
        generation.benefits_from_prefill()
        generation.split("token", "tag")


@pytest.mark.parametrize(
    "case",
    [
        "modelslim-w4a8-qwen2",
        "ct-w4a16-asym-qwen2",
        "ct-w8a8-static-asym-qwen2",
        "ct-fp8-block-qwen2",
        "fp8-block-llama",
        "awq-w4-llama",
        "gptq-w4-asym-actorder-qwen2",
    ],
)
def test_corrupt_quantization_configs(case):
    folder = Path(quantized_checkpoint(case))
    name = "model.layers.0.mlp.down_proj"
    module = Checkpoint(folder.glob("*.safetensors")).modules[name]
    if case.startswith("modelslim"):
        whole, read = json.loads((folder / DESCRIPTION_FILE).read_text()), ModelSlim
        valid = {key: x for key, x in whole.items() if key.startswith(name) or "." not in key}
    else:
        valid = json.loads((folder / "config.json").read_text())["quantization_config"]
        valid, read = valid | {"dynamic": {"+:.*mlp": {"bits": 4}}}, format_from_config
    shape = read(valid, "file").decode(module).qweight.shape

    @many
    @given(spoiled(valid))
    def check(description):
        with capped(StartupError):
            format = read(description, "file")
            if format.is_quantized(module):
                assert format.decode(module).dequantized().shape == shape
                format.bias(module, shape[0])

    check()


_FILE = save({"a.weight": torch.ones(2, 3), "a.scale": torch.ones(2, dtype=torch.int8)})
_END = 8 + int.from_bytes(_FILE[:8], "little")


def _with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + _FILE[_END:]


@many
@given(spoiled(json.loads(_FILE[8:_END])).map(_with_header) | spoiled_bytes(_FILE))
@example(_with_header({"a.b": {"dtype": "I8", "shape": ["a", 10**9], "data_offsets": [0, 1]}}))
@example(_with_header({"a.b": {"dtype": "I8", "shape": [999], "data_offsets": [-999, 0]}}))
def test_corrupt_safetensors_headers(tmp_path, content):
    (file := tmp_path / "model.safetensors").write_bytes(content)
    with capped(StartupError):
        for module in Checkpoint([file]).modules.values():
            for part, info in module.parts.items():
                module.read_floats(part, info.shape)
