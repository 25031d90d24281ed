"""Each model family agrees with its oracle on the emulated NPU, replayed as a graph.

No operator may fall back to its reference.
"""

import pytest
import torch
from vllm import PoolingParams

from tests.support.checkpoints import random_prompts
from tests.support.disaggregation import pd_pair, transport_setup
from tests.support.drafters.checks import ACCEPTED, FIXED_DRAFT_LENGTH
from tests.support.engines import tokens_of
from tests.support.families import (
    DSA_FAMILIES,
    SSM_FAMILIES,
    assert_rounds_within_bound,
    checkpoint,
    encoders,
    images,
    speech,
    spellings,
)
from tests.support.families.adapters import make_lora
from tests.support.families.images import ImageOracle
from tests.support.npu import DTYPES, on_npus
from tests.support.oracle import (
    Oracle,
    assert_within_twice_its_own_error,
    errors_of_a_wrong_state,
    reported,
)

pytestmark = pytest.mark.ascend
full = pytest.mark.full
PROMPTS = random_prompts(1, 2, 31, 123, 150)
OPTIONS = {
    "trust_remote_code": True,
    "enable_prefix_caching": True,
    "kv_cache_memory_bytes": 32 << 20,
}
GDN_OPS, DSA_OPS = {"recurrent_gated_delta_rule"}, {"lightning_indexer", "sparse_flash_attention"}
INT8_DSA_OPS = {"quant_lightning_indexer", "kv_quant_sparse_flash_attention"}
MHC_OPS = {"mhc_pre", "mhc_sinkhorn", "mhc_post"}
FUSED = {
    ("qwen3_next", "A2"): GDN_OPS,
    ("qwen3_5", "A3"): GDN_OPS,
    ("qwen3_next", "A5"): set(),
    ("qwen3_5", "310P"): set(),
    ("mamba2", "A2"): set(),
    ("nemotron_h", "A2"): set(),
    ("nemotron_3", "A2"): set(),
    ("bailing", "A2"): set(),
    ("kimi_linear", "A2"): set(),
    ("kimi_k3", "A3"): set(),
    ("glm5_next", "A2"): {"lightning_indexer"},
    ("glm5_next", "A5"): {"lightning_indexer", *MHC_OPS},
    ("glm5_next", "310P"): set(),
    ("deepseek_v32", "A2"): DSA_OPS,
    ("deepseek_v32", "310P"): set(),
    ("glm_dsa", "A3"): DSA_OPS,
    ("deepseek_v4", "A2"): {"lightning_indexer"},
    ("deepseek_v4", "A5"): {"lightning_indexer", *MHC_OPS},
}
QUICK = ("qwen3_next", "A2"), ("deepseek_v32", "A2")
assert {family for family, _ in FUSED} == {*SSM_FAMILIES, *DSA_FAMILIES}


def replayed_calls(ranks):
    """Assert that graphs were replayed, and return the family-specific fused operators called."""
    npu = ranks.ask("emulated_npu")[0]
    assert npu.replays > 0 and not any(ranks.ask("host_work")[0].values())
    return {name.removeprefix("npu_") for name in npu.calls} & (
        GDN_OPS | DSA_OPS | INT8_DSA_OPS | MHC_OPS
    )


def assert_agrees(outputs, family, chip="A2"):
    assert_rounds_within_bound(outputs, family, DTYPES[chip])


@pytest.mark.parametrize(
    ("family", "chip"), [pytest.param(*x, marks=() if x in QUICK else full) for x in FUSED]
)
def test_a_family_agrees(family, chip):
    with on_npus(checkpoint(family), chip, **OPTIONS) as ranks:
        outputs = ranks.generate(PROMPTS, prompt_logprobs=2) + ranks.generate(PROMPTS[-1:])
        assert replayed_calls(ranks) == FUSED[family, chip]

    assert outputs[-1].num_cached_tokens == 128
    assert_agrees(outputs, family, chip)


@full
def test_dsa_agrees_on_int8_caches():
    with on_npus(checkpoint("deepseek_v32"), kv_cache_dtype="int8_per_token_head") as ranks:
        outputs = ranks.generate(PROMPTS, prompt_logprobs=2)
        assert replayed_calls(ranks) == INT8_DSA_OPS
    assert_agrees(outputs, "deepseek_v32")


@full
@pytest.mark.parametrize("family", ["qwen3_5", "deepseek_v4", "glm5_next"])
def test_pd_disaggregation_agrees_with_speculative_decoding(family):
    decode = {
        "speculative_config": {"method": "suffix", "num_speculative_tokens": 3},
        "settings": FIXED_DRAFT_LENGTH,
    }
    with transport_setup("tcp") as transport:
        transport = transport._replace(extra=transport.extra | {"timeout": 60, "lease": 60})
        with pd_pair(
            checkpoint(family), transport, (), decode, "fail", on_npus, **OPTIONS
        ) as servers:
            outputs = servers.generate_concurrently(PROMPTS) + servers.generate_concurrently(
                PROMPTS
            )
            assert servers.decode.metric(ACCEPTED) > 0
    assert_agrees(outputs, family)


@full
@pytest.mark.parametrize(
    "layout",
    [{"settings": {"enable_flashcomm1": True, "enable_dsa_cp": True}}, {"dcp": 2}],
    ids=str,
)
def test_dsa_agrees_on_two_npus(layout):
    with on_npus(checkpoint("deepseek_v32"), tp=2, **layout) as ranks:
        outputs = ranks.generate(PROMPTS, prompt_logprobs=2)
        assert "lightning_indexer" in replayed_calls(ranks)
    assert_agrees(outputs, "deepseek_v32")


@pytest.mark.parametrize(
    "family", [pytest.param(x, marks=() if x == "qwen3_vl" else full) for x in images.FAMILIES]
)
def test_a_model_that_takes_images_agrees(family):
    prompts = images.prompts(family)
    with on_npus(images.checkpoint(family), **images.options_for(family)) as ranks:
        outputs = ranks.generate(prompts, **images.TEXT_TOKENS_ONLY)
        replayed_calls(ranks)

    assert not [x for x in outputs if isinstance(x, str)]
    exact, rounded = (
        ImageOracle.of(family, prompts, outputs, x) for x in (torch.float32, torch.bfloat16)
    )
    truth = torch.cat(list(map(exact.expected, outputs)))
    ours, theirs = (torch.cat(list(map(x, outputs))) - truth for x in (reported, rounded.expected))
    assert ours.abs().mean() < 2 * theirs.abs().mean()


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        pytest.param(name, chip, marks=() if (name, chip) == ("gpt_oss", "A5") else full)
        for name in spellings.SPELLINGS
        for chip in ("A2", "A5")
    ],
)
def test_a_published_fp8_or_fp4_layout_agrees(tmp_path, name, chip):
    folder, oracle, _ = spellings.write(name, tmp_path)
    faults = errors_of_a_wrong_state if name in SSM_FAMILIES else None
    with on_npus(folder, chip, language_model_only=True, **OPTIONS) as ranks:
        outputs = ranks.generate(PROMPTS, prompt_logprobs=2)
        replayed_calls(ranks)
    rounded = oracle(torch.bfloat16)
    # On an A5, linear layers with MX weights get their inputs in MXFP8.
    if chip == "A5" and (suffix := {"mxfp8": "", "modelslim": ".self_attn"}.get(name)) is not None:
        for path, layer in rounded.model.model.named_modules():
            if isinstance(layer, torch.nn.Linear) and suffix in path:
                layer.register_forward_pre_hook(lambda _, inputs: round_to_mxfp8(inputs[0]))
    assert_within_twice_its_own_error(outputs, oracle(), rounded, faults)


def round_to_mxfp8(x):
    groups = x.float().unflatten(-1, (-1, 32))
    scales = (groups.abs().amax(-1, keepdim=True).log2().floor() - 8).exp2()
    values = (groups / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    return (values * scales).flatten(-2).to(x.dtype)


@full
def test_whisper_agrees():
    prompts = [speech.audio_prompt(seconds, seed) for seed, seconds in enumerate((3, 30))]
    with on_npus(
        speech.checkpoint(), **speech.OPTIONS | {"kv_cache_memory_bytes": 32 << 20}
    ) as ranks:
        outputs = ranks.generate(prompts)
        replayed_calls(ranks)
    assert not [x for x in outputs if isinstance(x, str)]
    exact, rounded = (
        speech.SpeechOracle(speech.checkpoint(), prompts, outputs, dtype)
        for dtype in (torch.float32, torch.bfloat16)
    )
    other_audio = speech.SpeechOracle(speech.checkpoint(), prompts[::-1], outputs)
    assert_within_twice_its_own_error(
        outputs, exact, rounded, lambda _, x: [(other_audio.expected(x) - reported(x)).abs()]
    )


@full
def test_lora_on_the_vocabulary_layers_and_the_experts_agrees(tiny):
    targets = {
        "target_modules": ["embed_tokens", "lm_head"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    }
    lora = make_lora(Oracle(tiny("qwen3_moe")), lora_alpha=4, **targets)
    with on_npus(tiny("qwen3_moe"), enable_lora=True) as ranks:
        outputs = ranks.generate([lora.asking(prompt) for prompt in PROMPTS])
        replayed_calls(ranks)
    assert_within_twice_its_own_error(outputs, lora.oracle, lora.oracle.rounded())


@pytest.mark.parametrize("chip", ["A2", pytest.param("310P", marks=full)])
def test_an_encoder_agrees(chip):
    model = encoders.checkpoint("bert")
    options = {"runner": "pooling", "max_num_batched_tokens": 256}
    with on_npus(model, chip, pooler_config={"task": "token_embed"}, **options) as ranks:
        outputs = ranks.generate(PROMPTS, [PoolingParams(task="token_embed", use_activation=False)])
        assert ranks.ask("emulated_npu")[0].replays > 0

    exact, rounded = (
        torch.cat([encoders.hidden_states_of(model, prompt, dtype) for prompt in PROMPTS])
        for dtype in (torch.float32, DTYPES[chip])
    )
    ours = torch.cat([x.outputs.data for x in outputs])
    assert (ours - exact).abs().mean() < 2 * (rounded - exact).abs().mean()


def test_lora_adapters_agree_and_outlast_a_sleep():
    model = checkpoint("qwen3_5")
    loras = [
        make_lora(Oracle(model), r=rank, target_modules=["q_proj", "down_proj"]) for rank in (4, 8)
    ]
    prompts = [lora.asking(prompt) for lora in loras for prompt in PROMPTS[2:]]
    with on_npus(model, enable_lora=True, max_loras=2, enable_sleep_mode=True) as ranks:
        # The adapters' first use rounds differently from later ones, with or without a sleep.
        ranks.generate(prompts, together=True, max_tokens=1)
        ranks.engine("reset_prefix_cache")
        outputs = ranks.generate(prompts, together=True)
        replayed_calls(ranks)
        for level in (1, 2):
            (awake,) = ranks.ask("allocated")
            ranks.engine("sleep", level)
            assert (
                ranks.ask("allocated")[0] < awake - (8 << 20) - ranks.ask("demand")[0].weights / 2
            )
            ranks.engine("wake_up")
            assert tokens_of(ranks.generate(prompts, together=True)) == tokens_of(outputs)

    for lora, served in zip(loras, (outputs[:3], outputs[3:]), strict=True):
        assert_within_twice_its_own_error(
            served, lora.oracle, lora.oracle.rounded(), errors_of_a_wrong_state
        )
