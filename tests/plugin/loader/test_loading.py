"""Checkpoints load as published, and a damaged one is refused with its file and tensor named."""

import codecs
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import random_prompts
from tests.support.engines import engine, generate, worker_of
from tests.support.formats import quantized_checkpoint
from tests.support.oracle import reported
from vllm_piton.errors import StartupError
from vllm_piton.plugin.loader.weight_memory import model_weights

full = pytest.mark.full
MODELSLIM, CT_W4A16 = "modelslim-published-deepseek", "ct-w4a16-llama"
DESCRIPTION = "quant_model_description.json"
DOWN, EXPERT = "model.layers.0.mlp.down_proj", "model.layers.1.mlp.experts.2"


@pytest.fixture
def copy_of(tiny, tmp_path):
    """A function that makes a writable copy of a quantized case or of a tiny float model."""

    def copy(name):
        shutil.copytree(
            quantized_checkpoint(name) if "-" in name else tiny(name), tmp_path / "model"
        )
        return tmp_path / "model"

    return copy


def weights_file(folder):
    (file,) = folder.glob("*.safetensors")
    return file


def edit_tensors(folder, change):
    tensors = {name: x.clone() for name, x in load_file(weights_file(folder)).items()}
    change(tensors)
    save_file({name: x.contiguous() for name, x in tensors.items()}, weights_file(folder))


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def startup_error(folder, **options):
    """Return the message with which an engine on `folder` refuses to start."""
    with pytest.raises(StartupError) as caught, engine(str(folder), **options):
        pass
    return str(caught.value)


def logprobs_of(folder, **options):
    """Return the logprobs that an engine on `folder` gives for a fixed prompt."""
    with engine(str(folder), **options) as llm:
        assert llm.llm_engine.model_config.served_model_name == str(folder)
        return reported(*generate(llm, random_prompts(40)))


@full
@pytest.mark.parametrize("options", [{}, {"quantization": "ascend"}])
def test_a_modelslim_deepseek_may_keep_its_mtp_layer_and_its_fp8_config(copy_of, options):
    folder = copy_of(MODELSLIM)
    layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]

    def add_mtp_layer(tensors):
        for name in [name for name in tensors if ".layers.1." in name]:
            tensors[name.replace(".layers.1.", f".layers.{layers}.")] = tensors[name].clone()

    edit_tensors(folder, add_mtp_layer)
    source = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    added = {"num_nextn_predict_layers": 1, "quantization_config": source}
    edit_json(folder / "config.json", lambda config: config.update(added))
    assert torch.equal(logprobs_of(folder, **options), logprobs_of(quantized_checkpoint(MODELSLIM)))


@full
def test_a_quantized_checkpoint_may_store_its_projections_fused(copy_of):
    def fuse(tensors):
        for parts, whole in ((("q_", "k_", "v_"), "qkv_"), (("gate_", "up_"), "gate_up_")):
            for name in [name for name in tensors if f".{parts[0]}proj" in name]:
                pieces = [tensors.pop(name.replace(f".{parts[0]}", f".{part}")) for part in parts]
                tensors[name.replace(f".{parts[0]}", f".{whole}")] = torch.cat(pieces, dim=-1)

    folder = copy_of("awq-w4-llama")
    edit_tensors(folder, fuse)
    phi = {"architectures": ["Phi3ForCausalLM"], "model_type": "phi3", "pad_token_id": 0}
    edit_json(folder / "config.json", lambda config: config.update(phi))
    torch.testing.assert_close(
        logprobs_of(folder), logprobs_of(quantized_checkpoint("awq-w4-llama")), rtol=0, atol=2e-3
    )


def test_a_missing_or_stale_shard_is_refused(copy_of):
    folder = copy_of(MODELSLIM)
    file, (index,) = weights_file(folder), folder.glob("*.index.json")
    lost = {f"{DOWN}.weight": "quant_model_weights-00002-of-00002.safetensors"}
    edit_json(index, lambda content: content["weight_map"].update(lost))
    assert re.search(
        f"00002.safetensors is missing, .* the tensor {DOWN}.weight", startup_error(folder)
    )
    index.unlink()
    shutil.copy(file, folder / "quant_model_weight_old.safetensors")
    assert f"{file} have the tensor" in startup_error(folder)


def write_shards(folder, suffix, stale_in, index):
    """Replace the weights by two shards. One also has a stale copy of the other's down_proj."""
    tensors = {name: x.clone() for name, x in load_file(weights_file(folder)).items()}
    weights_file(folder).unlink()
    for old in folder.glob("*.index.json"):
        old.unlink()
    stem = index.partition(".")[0]
    names = [f"{stem}-0000{number}-of-00002{suffix}" for number in (1, 2)]
    moved = {name: x for name, x in tensors.items() if name.startswith(DOWN)}
    shards = [{name: x for name, x in tensors.items() if name not in moved}, moved]
    shards = shards[::-1] if stale_in else shards
    weight_map = {name: file for file, shard in zip(names, shards, strict=True) for name in shard}
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    shards[stale_in] |= {name: x.flip(0) for name, x in moved.items() if "shape" not in name}
    for file, shard in zip(names, shards, strict=True):
        (torch.save if suffix == ".bin" else save_file)(shard, folder / file)
    return [folder / name for name in names]


@pytest.mark.parametrize(
    ("model", "suffix", "stale_in", "index"),
    [
        ("qwen3", ".safetensors", 1, "model.safetensors.index.json"),
        ("qwen3", ".bin", 1, "pytorch_model.bin.index.json"),
        *(
            pytest.param(*case, marks=full)
            for case in [
                ("qwen3", ".safetensors", 0, "model.safetensors.index.json"),
                ("qwen3", ".bin", 0, "pytorch_model.bin.index.json"),
                (CT_W4A16, ".safetensors", 1, "model.safetensors.index.json"),
                (MODELSLIM, ".safetensors", 1, "quant_model_weights.safetensors.index.json"),
            ]
        ),
    ],
)
def test_the_index_decides_between_two_copies_of_a_tensor(copy_of, model, suffix, stale_in, index):
    folder = copy_of(model)
    expected = logprobs_of(folder)
    files = write_shards(folder, suffix, stale_in, index)
    assert torch.equal(logprobs_of(folder), expected)

    (folder / index).unlink()
    assert f"Both {files[0]} and {files[1]} have the tensor {DOWN}." in startup_error(folder)


@full
def test_a_drafter_follows_its_index_too(copy_of, tiny):
    folder, index = copy_of("qwen3"), "model.safetensors.index.json"
    write_shards(folder, ".safetensors", 1, index)
    drafting = {"method": "draft_model", "model": str(folder), "num_speculative_tokens": 2}
    with engine(tiny("qwen3"), speculative_config=dict(drafting)) as llm:
        target, drafter = (
            {x.numpy().tobytes() for x in model_weights(part.model)}
            for part in worker_of(llm).models.parts
        )
        is_same = target == drafter
    assert is_same
    (folder / index).unlink()
    assert f"have the tensor {DOWN}." in startup_error(tiny("qwen3"), speculative_config=drafting)


@full
def test_an_fp16_variant_file_is_ignored(copy_of):
    folder = copy_of("qwen3")
    expected, tensors = logprobs_of(folder), load_file(weights_file(folder))
    save_file({name: x.half() for name, x in tensors.items()}, folder / "model.fp16.safetensors")
    assert torch.equal(logprobs_of(folder), expected)


def shorter(x):
    return x[:-8] if len(x) > 8 else x.repeat(2)


def longer(x):
    return torch.cat((x, x[..., :32]), dim=-1)


@pytest.mark.parametrize(
    ("model", "tensor", "change", "fragment"),
    [
        (MODELSLIM, f"{EXPERT}.up_proj.weight_scale", None, "is missing"),
        (MODELSLIM, "model.layers.0.self_attn.o_proj.deq_scale", shorter, "has the shape"),
        ("qwen3", f"{DOWN}.weight", longer, "more than the model takes"),
        ("qwen3_moe", f"{EXPERT}.down_proj.weight", shorter, "too small"),
        *(
            pytest.param(*case, marks=full)
            for case in [
                (MODELSLIM, "model.layers.0.self_attn.o_proj.input_scale", None, "is missing"),
                (MODELSLIM, "model.layers.0.self_attn.o_proj.quant_bias", None, "is missing"),
                (MODELSLIM, f"{DOWN}.weight", None, "is missing"),
                (MODELSLIM, f"{DOWN}.weight", shorter, "has the shape|does not fit"),
                (MODELSLIM, f"{DOWN}.weight", torch.Tensor.float, "unexpected type"),
                (MODELSLIM, f"{DOWN}.weight_scale", lambda x: x / 0, "NaN or infinity"),
                (
                    "modelslim-c8-qwen2",
                    "model.layers.1.self_attn.v_proj.kv_cache_scale",
                    None,
                    "is missing",
                ),
                (CT_W4A16, f"{DOWN}.weight_scale", None, "is missing"),
                (CT_W4A16, f"{DOWN}.weight_packed", shorter, "has the shape"),
                ("ct-w4a16-asym-qwen2", f"{DOWN}.weight_zero_point", None, "is missing"),
                ("fp8-block-deepseek", f"{EXPERT}.gate_proj.weight_scale_inv", None, "is missing"),
                ("awq-w4-qwen2", f"{DOWN}.scales", longer, "has the shape"),
                ("awq-w4-qwen2", f"{DOWN}.qzeros", None, "is missing"),
                ("gptq-w4-actorder-llama", f"{DOWN}.g_idx", None, "is missing"),
                ("gptq-w4-actorder-llama", f"{DOWN}.g_idx", torch.zeros_like, "in each group"),
                ("qwen3", "model.layers.0.self_attn.k_proj.weight", shorter, "does not fit"),
                ("qwen3", "model.norm.weight", shorter, "does not fit"),
            ]
        ),
    ],
)
def test_a_missing_or_misshapen_tensor_is_refused(copy_of, model, tensor, change, fragment):
    def damage(tensors):
        whole = tensors.pop(tensor)
        if change:
            tensors[tensor] = change(whole)

    folder = copy_of(model)
    edit_tensors(folder, damage)
    message = startup_error(folder)
    assert re.search(fragment, message)
    assert str(weights_file(folder)) in message
    assert tensor in message


@pytest.mark.parametrize(
    ("model", "dropped", "named"),
    [
        (MODELSLIM, f"{EXPERT}.", "expert 2 of model.layers.1.mlp.experts"),
        ("qwen3", "model.layers.1.mlp.down_proj.", "model.layers.1.mlp.down_proj.weight"),
        *(
            pytest.param(*case, marks=full)
            for case in [
                ("mixtral", "model.layers.0.block_sparse_moe.experts.4.w3.", "expert 4 of"),
                ("qwen2", "model.layers.0.self_attn.k_proj.bias", "qkv_proj.bias"),
                ("awq-w4-llama", "model.layers.0.self_attn.v_proj.", "qkv_proj.weight"),
                ("deepseek_v3", "model.layers.1.mlp.gate.e_score", "e_score_correction_bias"),
                ("gpt_oss", "model.layers.0.mlp.experts.down_proj_bias", "w2_bias"),
            ]
        ),
    ],
)
def test_no_weight_is_left_uninitialised(copy_of, model, dropped, named):
    folder = copy_of(model)
    edit_tensors(
        folder,
        lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(dropped)],
    )
    message = startup_error(folder)
    assert str(weights_file(folder)) in message
    assert named in message


@pytest.mark.parametrize("model", [MODELSLIM, "qwen3"])
def test_a_truncated_shard_is_refused(copy_of, model):
    file = weights_file(copy_of(model))
    whole = file.read_bytes()
    header = json.loads(whole[8 : 8 + int.from_bytes(whole[:8], "little")])
    last = max(header, key=lambda name: header[name].get("data_offsets", [0]))
    file.write_bytes(whole[:-1])
    assert (
        f"{file} is cut short: it has {len(whole) - 1} bytes, but the tensor {last} ends"
        in startup_error(file.parent)
    )
    for size in (0, 100):
        file.write_bytes(whole[:size])
        assert f"{file} is cut short within its header" in startup_error(file.parent)


def test_an_unknown_modelslim_scheme_is_refused(copy_of):
    folder = copy_of(MODELSLIM)
    edit_json(folder / DESCRIPTION, lambda schemes: schemes.update({f"{DOWN}.weight": "W2A16"}))
    assert f"{DOWN}.weight has the scheme 'W2A16' in {folder / DESCRIPTION}" in startup_error(
        folder
    )


def test_a_missing_or_damaged_modelslim_description_is_refused(copy_of):
    folder = copy_of(MODELSLIM)
    (folder / DESCRIPTION).write_text('{"version": ')
    assert f"{folder / DESCRIPTION} is not valid JSON" in startup_error(folder)
    (folder / DESCRIPTION).unlink()
    assert f"has no {DESCRIPTION}" in startup_error(folder, quantization="ascend")
    assert "is quantized, but neither config.json nor a description" in startup_error(folder)


@pytest.mark.parametrize(
    ("model", "change", "fragment"),
    [
        ("awq-w4-llama", {"version": "gemv"}, "sets version to 'gemv'"),
        ("gptq-w8-qwen2", {"bits": 3}, "sets bits to 3"),
        ("gptq-w8-qwen2", {"quant_method": "hqq"}, "method 'hqq'"),
        ("gptq-w8-qwen2", {"quant_method": "quark"}, "method 'quark'"),
        (CT_W4A16, {"transform_config": {"config_groups": {}}}, "sets transform_config"),
        (
            CT_W4A16,
            {"sparsity_config": {"format": "sparse-24-bitmask"}},
            "sets sparsity_config.format",
        ),
    ],
)
def test_an_unsupported_quantization_config_is_refused(copy_of, model, change, fragment):
    config = copy_of(model) / "config.json"
    edit_json(config, lambda content: content["quantization_config"].update(change))
    message = startup_error(config.parent)
    assert fragment in message
    assert str(config) in message


def test_a_quantized_checkpoint_is_not_quantized_again(copy_of):
    assert "is quantized already" in startup_error(copy_of(MODELSLIM), quantization="int4")


@pytest.mark.parametrize(
    ("model", "options"),
    [(MODELSLIM, {"quantization": "ascend"}), pytest.param(CT_W4A16, {}, marks=full)],
)
def test_files_with_a_byte_order_mark_and_crlf_read_like_clean_ones(
    copy_of, model, options, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    folder = copy_of(model)
    for file in folder.glob("*.json"):
        text = json.dumps(json.loads(file.read_text()), indent=2).replace("\n", "\r\n")
        file.write_bytes(codecs.BOM_UTF8 + text.encode())
    assert torch.equal(logprobs_of(folder, **options), logprobs_of(quantized_checkpoint(model)))
    assert Path(folder, "config.json").read_bytes().startswith(codecs.BOM_UTF8)


@pytest.mark.parametrize("case", [CT_W4A16, pytest.param("llama", marks=full)])
def test_an_unknown_tensor_is_named_and_not_called_damaged(copy_of, case):
    folder = copy_of(case)
    edit_tensors(folder, lambda tensors: tensors.update({f"{DOWN}.novel_scale": torch.ones(3)}))
    message = startup_error(folder)
    assert f"{DOWN}.novel_scale" in message and re.search("Piton (does not )?read", message)
    assert "damaged" not in message.lower() and "again" not in message


@full
def test_fp8_weights_in_e5m2_give_what_the_same_values_in_e4m3_do(copy_of):
    folder, name, results = copy_of("fp8-block-llama"), f"{DOWN}.weight", []
    values = load_file(weights_file(folder))[name].float().to(torch.float8_e5m2).float()
    for dtype in (torch.float8_e5m2, torch.float8_e4m3fn):
        edit_tensors(folder, lambda tensors, x=dtype: tensors.update({name: values.to(x)}))
        results.append(logprobs_of(folder))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
