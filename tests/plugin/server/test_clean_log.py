"""A sound launch line starts and stops with no warning."""

import json
import logging
import sys

import pytest

from tests.plugin.server.support import exit_status, warnings_in
from tests.support.engines import SMOL
from tests.support.server import running, serve
from vllm_piton.plugin.compat.log_filter import drop_false_alarms

TRANSFER = {"kv_connector": "PitonConnector", "kv_role": "kv_producer", "kv_port": 0}
CASES = {
    "text": (SMOL, {}),
    "embeddings": ("intfloat/e5-small-v2", {}),
    "MoE": ("ibm-granite/granite-3.1-1b-a400m-instruct", {}),
    "vision": ("HuggingFaceTB/SmolVLM-256M-Instruct", {"max_model_len": 2048}),
    "speech": ("openai/whisper-tiny", {"max_model_len": 448}),
    "TP": ("llama", {"tensor_parallel_size": 2, "tokenizer": SMOL}),
    "P/D": (SMOL, {"kv_transfer_config": TRANSFER}),
}
PROGRAM = """
import json, sys
from vllm import LLM

if __name__ == "__main__":
    llm = LLM(sys.argv[1], **json.loads(sys.argv[2]))
"""


@pytest.fixture(params=CASES)
def case(request, tiny):
    model, options = CASES[request.param]
    small = {"kv_cache_memory_bytes": 200 << 20, "max_model_len": 256, "max_num_seqs": 4}
    return model if "/" in model else tiny(model), small | options


@pytest.mark.full
def test_a_server_logs_no_warning(case, tmp_path):
    model, options = case
    flags = [
        f"--{name.replace('_', '-')}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in options.items()
    ]
    with serve(model, *flags, log=tmp_path / "log") as server:
        processes = server.processes()
        server.process.terminate()
        assert exit_status(server, processes) == 0
    assert warnings_in(server.log) == []


@pytest.mark.full
def test_a_program_logs_no_warning(case, tmp_path):
    (model, options), log, program = case, tmp_path / "log", tmp_path / "program.py"
    program.write_text(PROGRAM)
    with running([sys.executable, program, model, json.dumps(options)], log) as process:
        assert process.wait(600) == 0, log.read_text()[-4000:]
    assert warnings_in(log) == []


CAST = "Attempted to load weight w with dtype torch.{} into parameter with dtype torch.float16"


@pytest.mark.parametrize(
    ("name", "message", "is_kept"),
    [
        ("config.scheduler", "Using custom scheduler class users.Scheduler.", True),
        ("config.scheduler", "Using custom scheduler class vllm_piton.plugin.scheduler.A", False),
        ("model_executor.models.utils", CAST.format("int8"), True),
        ("model_executor.models.utils", CAST.format("float32"), False),
        ("v1.engine.core_client", "[shutdown] MPClient: engine core exited unexpectedly", True),
    ],
)
def test_the_filter_keeps_the_warnings_that_mean_something(name, message, is_kept):
    drop_false_alarms()
    record = logging.LogRecord(f"vllm.{name}", logging.WARNING, "", 0, message, None, None)
    assert bool(logging.getLogger(record.name).filter(record)) == is_kept
