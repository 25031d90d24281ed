"""P/D disaggregation on the emulation of Ascend."""

import json
import os
from unittest import mock

import pytest

from tests.support.checkpoints import random_prompts, write_checkpoint
from tests.support.disaggregation import pd_pair, transport_setup
from tests.support.npu import DTYPES, fresh_npu, npu, on_npus  # noqa: F401
from tests.support.oracle import Oracle, assert_within_twice_its_own_error
from vllm_piton.errors import StartupError
from vllm_piton.selftest import checkpoints

pytestmark = pytest.mark.ascend
full = pytest.mark.full


@pytest.mark.parametrize(
    ("family", "chip", "transport", "options"),
    [
        ("deepseek", "A3", "tcp", {}),
        pytest.param("dense", "A2", "tcp", {"kv_cache_dtype": "int8_per_token_head"}, marks=full),
        pytest.param("windowed", "A2", "tcp", {}, marks=full),
        pytest.param("dense", "310P", "tcp", {}, marks=full),
        pytest.param("dense", "A2", "datasystem", {}, marks=full),
    ],
)
def test_a_tp2_prefill_server_feeds_a_tp1_decode_server(tmp_path, family, chip, transport, options):
    model = write_checkpoint(getattr(checkpoints, family)(), tmp_path)
    prompts, common = random_prompts(1, 2, 128, 129, 130, 150), {"chip": chip, "start": on_npus}
    with (
        transport_setup(transport) as setup,
        pd_pair(model, setup, {"tp": 2}, policy="fail", **common | options) as pd,
    ):
        outputs = pd.generate_concurrently(prompts, max_tokens=12)
        pd.wait_until_drained()
        assert pd.decode.ask("emulated_npu")[0].replays >= 10
    assert [x.num_cached_tokens for x in outputs] == [len(x) - 1 for x in prompts]
    assert_within_twice_its_own_error(outputs, Oracle(model), Oracle(model, DTYPES[chip]))


def test_an_a5_picks_its_mooncake_endpoint_file_by_physical_npu_id(tmp_path):
    (tmp_path / "ub_endpoint_npu_5.json").write_text('{"version": "1.3"}\r\n', "utf-8-sig")
    device = npu("A5")
    with mock.patch.dict(os.environ, ASCEND_RT_VISIBLE_DEVICES="5,6"):
        assert device.kv_transfer.prepare_mooncake(str(tmp_path)) == "ascend"
        assert json.loads(os.environ["ASCEND_LOCAL_COMM_RES"]) == {"version": "1.3"}
    with pytest.raises(StartupError, match=r"must have ub_endpoint_npu_0\.json"):
        device.kv_transfer.prepare_mooncake(str(tmp_path))
    with pytest.raises(StartupError, match="A2 cannot run with ascend_local_comm_res_path"):
        npu("A2").kv_transfer.prepare_mooncake(str(tmp_path))
