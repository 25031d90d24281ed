"""No request indexes beyond a RoPE, position or embedding table.

Either the request is served, or it fails alone, or the engine refuses to start.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from vllm import EngineArgs, PoolingParams

from tests.support import families
from tests.support.checkpoints import (
    CONFIGS,
    EXPERT_CONFIGS,
    VOCAB_SIZE,
    random_prompts,
    write_checkpoint,
)
from tests.support.cluster import cluster
from tests.support.drafters.training import target_checkpoint, trained_drafter
from tests.support.engines import engine, generate, worker_of
from tests.support.families import encoders, images
from tests.support.oracle import FLOAT32_BOUND, Oracle
from vllm_piton.errors import StartupError

full = pytest.mark.full
LONG = {"max_model_len": 512}
SHORT_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
LLAMA3 = SHORT_YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LEARNED = {"vocab_size": VOCAB_SIZE, "num_hidden_layers": 1, "num_attention_heads": 4}
LEARNED |= {"hidden_size": 64, "max_position_embeddings": 128}


@pytest.fixture(autouse=True)
def _allow_long(monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")


def edited(model, folder, edit):
    """Return a copy of a checkpoint, after `edit` has changed the text model's config."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    config = json.loads((file := Path(folder, "config.json")).read_text())
    edit(config.get("text_config", config))
    file.write_text(json.dumps(config))
    return str(folder)


def shortened(config):
    config["max_position_embeddings"] = 128


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("qwen3", {}),
        *(
            pytest.param(*case, marks=full)
            for case in [
                ("qwen3", SHORT_YARN),
                ("qwen3", LLAMA3),
                ("qwen3", {"rope_type": "linear", "factor": 2.0}),
                ("gemma3", {}),
                ("deepseek_v3", SHORT_YARN),
            ]
        ),
    ],
    ids=str,
)
def test_rope_goes_beyond_the_configured_positions(tmp_path, family, rope):
    config = (CONFIGS | EXPERT_CONFIGS)[family]()
    config.max_position_embeddings = 128
    config.rope_parameters |= rope
    model = write_checkpoint(config, tmp_path)
    with engine(model, **LONG) as llm:
        outputs = generate(llm, random_prompts(400, 505), prompt_logprobs=1)
    assert len(outputs[1].outputs[0].token_ids) == 7
    assert Oracle(model).worst_error(outputs) < FLOAT32_BOUND


@full
@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4", "qwen3_next"])
def test_dsa_and_ssm_models_go_beyond_the_configured_positions(tmp_path, family):
    """RoPE's frequencies do not depend on `max_position_embeddings`, so nothing may change."""
    model, prompts, logprobs = families.checkpoint(family), random_prompts(400), []
    for folder in (model, edited(model, tmp_path, shortened)):
        with engine(folder, **LONG) as llm:
            logprobs.append(generate(llm, prompts)[0].outputs[0].cumulative_logprob)
    assert logprobs[1] == pytest.approx(logprobs[0], abs=FLOAT32_BOUND)


@full
@pytest.mark.parametrize("kind", ["draft_model", "eagle3", "dflash"])
def test_a_drafter_with_a_shorter_context_serves_the_targets_length(tmp_path, kind):
    def shorten(config):
        shortened(config)
        config["rope_parameters"] |= SHORT_YARN

    spec_config = trained_drafter(kind, "dense", steps=10).config
    spec_config = spec_config | {"model": edited(spec_config["model"], tmp_path, shorten)}
    settings = {"fixed_draft_length": True}
    with engine(
        target_checkpoint("dense"), speculative_config=spec_config, additional_config=settings
    ) as llm:
        outputs = generate(llm, random_prompts(llm.model_config.max_model_len - 10))
    assert Oracle(target_checkpoint("dense")).worst_error(outputs) < FLOAT32_BOUND


@full
def test_a_drafter_with_a_smaller_vocabulary_takes_any_target_token(tmp_path):
    spec_config = trained_drafter("eagle", "dense", steps=10).config
    folder = edited(spec_config["model"], tmp_path, lambda config: config.update(vocab_size=128))
    weights = load_file(file := Path(folder, "model.safetensors"))
    size = transformers.AutoConfig.from_pretrained(folder).hidden_size
    save_file(weights | {"embed_tokens.weight": torch.zeros(128, size)}, file)
    with engine(
        target_checkpoint("dense"), speculative_config=spec_config | {"model": folder}
    ) as llm:
        outputs = generate(llm, random_prompts(40))
    assert Oracle(target_checkpoint("dense")).worst_error(outputs) < FLOAT32_BOUND


@pytest.mark.parametrize(
    "config",
    [
        transformers.GPT2Config(**LEARNED),
        pytest.param(transformers.OPTConfig(**LEARNED, ffn_dim=64), marks=full),
        pytest.param(transformers.GPTJConfig(**LEARNED, rotary_dim=8), marks=full),
    ],
    ids=lambda config: config.model_type,
)
def test_learned_positions_that_are_too_few_are_refused(tmp_path, config):
    model = write_checkpoint(config, tmp_path)
    with pytest.raises(StartupError, match=r"Pass --max-model-len 128\."), engine(model):
        pass


@full
def test_robertas_positions_start_after_its_padding_id():
    model, (prompt,) = encoders.checkpoint("xlm_roberta"), random_prompts(510)
    options = {"runner": "pooling", "pooler_config": {"task": "token_embed"}}
    options["max_num_batched_tokens"] = 512
    assert EngineArgs(model, **options).create_engine_config().model_config.max_model_len == 510
    with cluster(model, max_model_len=None, **options) as ranks:
        params = PoolingParams(task="token_embed", use_activation=False)
        (output,) = ranks.generate([prompt], [params])
    expected = encoders.hidden_states_of(model, prompt)
    torch.testing.assert_close(output.outputs.data, expected, atol=2e-4, rtol=0)

    refused = pytest.raises(StartupError, match=r"Pass --max-model-len 510\.")
    with refused, engine(model, max_model_len=512, **options):
        pass


@full
def test_a_token_type_that_the_model_lacks_fails_its_request(tmp_path):
    config = transformers.BertConfig(**LEARNED, intermediate_size=64, type_vocab_size=1)
    model = write_checkpoint(config, tmp_path, transformers.AutoModelForSequenceClassification)
    (prompt,), results = random_prompts(20), {}
    with engine(model, runner="pooling", max_model_len=50) as llm:
        for name, types in (("pair", {"compressed_token_type_ids": (10, 20)}), ("text", None)):
            params = PoolingParams(task="classify", extra_kwargs=types)
            llm.llm_engine.add_request(name, {"prompt_token_ids": prompt}, params)
        core = llm.llm_engine.engine_core
        while len(results) < 2:
            results |= {x.request_id[:4]: x for x in core.get_output().outputs}
    assert str(results["pair"].finish_reason) == "error"
    assert results["text"].pooling_output.isfinite().all()


@full
def test_mrope_positions_beyond_the_table_fail_their_request():
    family = "qwen2_5_vl"
    prompts = [images.image_prompt(family, "{}", images.random_image(n, n)) for n in (56, 170)]
    with engine(images.checkpoint(family), **images.OPTIONS) as llm:
        model = worker_of(llm).model

        def as_a_slow_video(tokens, features):
            positions, shift = type(model).get_mrope_input_positions(model, tokens, features)
            return positions * (10_000 if len(tokens) < 30 else 1), shift

        model.get_mrope_input_positions = as_a_slow_video
        failed, output = generate(llm, prompts, **images.TEXT_TOKENS_ONLY)
    assert failed.outputs[0].finish_reason == "error"
    oracle = images.ImageOracle.of(family, prompts[1:], [output])
    assert oracle.worst_error([output]) < FLOAT32_BOUND


@full
@pytest.mark.parametrize("rope", [{}, SHORT_YARN], ids=["plain", "yarn"])
def test_mrope_goes_beyond_the_configured_positions(tmp_path, rope):
    def shorten(config):
        config["max_position_embeddings"] = 64
        config["rope_parameters"] |= rope

    model = edited(images.checkpoint("qwen3_vl"), tmp_path, shorten)
    prompts = [[50 + token % 200 for token in prompt] for prompt in random_prompts(400)]
    with engine(model, **images.OPTIONS) as llm:
        outputs = generate(llm, prompts, **images.TEXT_TOKENS_ONLY)
    stock = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    assert Oracle(stock).worst_error(outputs) < FLOAT32_BOUND


@full
def test_a_hash_routing_table_with_a_wrong_expert_id_is_refused(tmp_path):
    model = edited(families.checkpoint("deepseek_v4"), tmp_path, lambda config: None)
    weights = load_file(file := Path(model, "model.safetensors"))
    next(table for name, table in weights.items() if "tid2eid" in name)[77] = 1000
    save_file(weights, file)
    with pytest.raises(StartupError, match="tid2eid"), engine(model):
        pass
