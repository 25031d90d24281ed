"""DeepSeek V4's DSpark layers draft as plain torch does, and leave the output unchanged."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import EngineArgs

from tests.support.disaggregation import pd_pair, transport_setup
from tests.support.drafters.checks import (
    FIXED_DRAFT_LENGTH,
    GREEDY,
    PROMPTS,
    acceptance_rate,
    baseline_tokens,
    draft_records,
    drafter_errors,
    errors_of,
    greedy_and_seeded,
    spec_decode_cluster,
)
from tests.support.drafters.deepseek_v4 import NUM_DRAFTS, deepseek_v4_dspark
from tests.support.drafters.networks import DFlash
from tests.support.engines import SMALL, tokens_of
from tests.support.families import checkpoint
from tests.support.families.quantized import quantized_and_dequantized
from tests.support.oracle import FLOAT32_BOUND, Oracle
from vllm_piton.errors import StartupError

full = pytest.mark.full


def assert_drafts_well(ranks, dspark):
    assert list(map(tokens_of, greedy_and_seeded(ranks))) == baseline_tokens(dspark.model)
    assert max(drafter_errors(ranks, dspark)) < FLOAT32_BOUND
    assert 0.2 < acceptance_rate(ranks) < 0.95


def test_dspark_replays_as_a_graph_and_drafts_well():
    with spec_decode_cluster(dspark := deepseek_v4_dspark()) as ranks:
        assert_drafts_well(ranks, dspark)
        (work,) = ranks.ask("host_work")
    assert {"drafter's backbone", "drafter's Markov head"} <= set(work)
    assert not any(work.values())


@full
@pytest.mark.parametrize(
    "options",
    [
        {"tp": 2},
        {"pp": 2},
        {"pcp": 2},
        {"dp": 2, "ep": True},
        {
            "tp": 2,
            "settings": FIXED_DRAFT_LENGTH | {"enable_flashcomm1": True, "enable_dsa_cp": True},
        },
        {"changes": {"enforce_eager": True}, "async_scheduling": False},
    ],
    ids=["tp", "pp", "pcp", "dp-ep", "dsa-cp", "eager"],
)
def test_dspark_matches_the_baseline_in_another_setup(options):
    with spec_decode_cluster(dspark := deepseek_v4_dspark(), **options) as ranks:
        # Any other DP rank is idle, and must still join the drafter's collectives.
        alone = ranks.generate(PROMPTS[:1], [GREEDY], engines=[options.get("dp", 1) - 1])
        assert tokens_of(alone) == baseline_tokens(dspark.model)[0][:1]
        assert_drafts_well(ranks, dspark)


@full
def test_dspark_uses_its_own_embedding_and_lm_head_if_the_checkpoint_has_them():
    """ModelSlim writes them when it rotates the target's hidden states."""
    with spec_decode_cluster(dspark := deepseek_v4_dspark(own_vocab_layers=True)) as ranks:
        ranks.generate(PROMPTS[:3], max_tokens=5)
        assert max(drafter_errors(ranks, dspark)) < FLOAT32_BOUND


@full
def test_dspark_stops_drafting_at_its_max_model_len():
    with spec_decode_cluster(
        dspark := deepseek_v4_dspark(), changes={"max_model_len": 44}
    ) as ranks:
        assert list(map(tokens_of, greedy_and_seeded(ranks))) == baseline_tokens(dspark.model)
        records = draft_records(ranks)
    assert 44 - 2 * NUM_DRAFTS < max(len(tokens) for tokens, _, _ in records) <= 45 - NUM_DRAFTS
    assert max(errors_of(records, dspark)) < FLOAT32_BOUND


@full
def test_a_decode_server_drafts_from_the_transferred_window():
    dspark, decode = deepseek_v4_dspark(), {"settings": FIXED_DRAFT_LENGTH}
    common = {"speculative_config": dspark.config, "policy": "fail"}
    with (
        transport_setup("tcp") as setup,
        pd_pair(dspark.model, setup, {}, decode, **common) as servers,
    ):
        servers.decode.ask("record_draft_logits")
        outputs = servers.generate_concurrently(PROMPTS, max_tokens=24)
        assert max(drafter_errors(servers.decode, dspark)) < FLOAT32_BOUND
    assert tokens_of(outputs) == baseline_tokens(dspark.model)[0]


@full
def test_another_drafter_reads_the_mean_of_the_targets_streams(tmp_path):
    model = deepseek_v4_dspark().model
    target = Oracle(str(model)).model
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        dflash = DFlash(target).eval()
    dflash.config.save_pretrained(tmp_path)
    save_file(dflash.state_dict(), tmp_path / "model.safetensors")

    @torch.no_grad()
    def logits(tokens, drafts):
        tokens, drafts = torch.tensor([tokens]), torch.tensor([drafts], dtype=torch.int64)
        streams = target(tokens[:, :-1], output_hidden_states=True).hidden_states[:-1]
        return dflash(tokens, [x.mean(2) for x in streams], drafts)[0, -1]

    spec_config = {"method": "dflash", "model": str(tmp_path), "num_speculative_tokens": 3}
    drafter = SimpleNamespace(model=model, config=spec_config, logits=logits)
    with spec_decode_cluster(drafter) as ranks:
        outputs = ranks.generate(PROMPTS[1:3], max_tokens=6)
        assert max(drafter_errors(ranks, drafter)) < FLOAT32_BOUND
    assert Oracle(str(model)).worst_error(outputs) < FLOAT32_BOUND


def with_dspark_layers(folder):
    """Add, in place, three DSpark layers that repeat the model's tensors in their own format."""
    stored = load_file(file := Path(folder, "model.safetensors"))
    tensors = {name.removeprefix("model."): x for name, x in stored.items()}
    added = {}
    for name, tensor in tensors.items():
        # The first layer has no compressor, and the second no hash routing.
        if match := re.fullmatch(r"layers\.(?:0\.(?!ffn\.)|1\.(?=ffn\.))(.+)", name):
            added |= {f"mtp.{index}.{match[1]}": tensor for index in range(3)}
        elif name.startswith(("norm.", "hc_head")):
            added[f"mtp.2.{name}"] = tensor
        # It is [hidden_size, hidden_size].
        if name.startswith("layers.2.attn.wkv."):
            added[name.replace("layers.2.attn.wkv", "mtp.0.main_proj")] = tensor
    added["mtp.0.main_norm.weight"] = tensors["norm.weight"]
    added |= {f"mtp.2.markov_head.markov_w{n}.weight": tensors["head.weight"] for n in (1, 2)}
    save_file({name: x.clone() for name, x in (stored | added).items()}, file, {"format": "pt"})
    settings = {"dspark_target_layer_ids": [3], "dspark_noise_token_id": 7}
    settings["dspark_markov_rank"] = tensors["head.weight"].shape[1]
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder


@full
def test_dspark_is_loaded_in_the_published_fp8_and_fp4_format():
    spec_config, logits = {"method": "dspark", "num_speculative_tokens": 7}, []
    for folder in quantized_and_dequantized("deepseek_v4"):
        dspark = SimpleNamespace(model=with_dspark_layers(folder), config=spec_config)
        with spec_decode_cluster(dspark) as ranks:
            ranks.generate(PROMPTS[2:3], max_tokens=10)
            logits.append(torch.stack([record[2] for record in draft_records(ranks)]))
    assert (logits[0].log_softmax(1) - logits[1].log_softmax(1)).abs().max() < FLOAT32_BOUND


def test_a_checkpoint_without_dspark_layers_is_refused():
    spec_config = {"method": "dspark", "num_speculative_tokens": 5}
    arguments = EngineArgs(str(checkpoint("deepseek_v4")), speculative_config=spec_config, **SMALL)
    with pytest.raises(StartupError, match=r"has no DSpark layers.*dspark_target_layer_ids"):
        arguments.create_engine_config()
