"""The transfer on the emulation of Ascend."""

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
    ("family", "chip", "options"),
    [
        ("deepseek", "A3", {}),
        pytest.param("dense", "A2", {"kv_cache_dtype": "int8_per_token_head"}, marks=full),
        pytest.param("windowed", "A2", {}, marks=full),
        pytest.param("dense", "310P", {}, marks=full),
    ],
)
def test_two_cards_prefill_for_one(tmp_path, family, chip, options):
    model = write_checkpoint(getattr(checkpoints, family)(), tmp_path)
    prompts, both = random_prompts(1, 2, 128, 129, 130, 150), {"chip": chip, "start": on_npus}
    with (
        transport_setup("tcp") as over,
        pd_pair(model, over, {"tp": 2}, policy="fail", **both | options) as own,
    ):
        outputs = own.generate_concurrently(prompts, max_tokens=12)
        own.wait_until_drained()
        assert own.decode.ask("emulated_npu")[0].replays >= 10
    assert [each.num_cached_tokens for each in outputs] == [len(each) - 1 for each in prompts]
    assert_within_twice_its_own_error(outputs, Oracle(model), Oracle(model, DTYPES[chip]))


def test_an_a5_names_its_endpoint_to_mooncake_by_the_hosts_number_of_its_card(tmp_path):
    (tmp_path / "ub_endpoint_npu_5.json").write_text('{"version": "1.3"}\r\n', "utf-8-sig")
    device = npu("A5")
    with mock.patch.dict(os.environ, ASCEND_RT_VISIBLE_DEVICES="5,6"):
        assert device.kv_transfer.prepare_mooncake(str(tmp_path)) == "ascend"
        assert json.loads(os.environ["ASCEND_LOCAL_COMM_RES"]) == {"version": "1.3"}
    with pytest.raises(StartupError, match=r"must have ub_endpoint_npu_0\.json"):
        device.kv_transfer.prepare_mooncake(str(tmp_path))
    with pytest.raises(StartupError, match="A2 cannot run with ascend_local_comm_res_path"):
        npu("A2").kv_transfer.prepare_mooncake(str(tmp_path))
