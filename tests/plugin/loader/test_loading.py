"""Checkpoints load as they are published, and a damaged one is refused by file and tensor."""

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
from vllm_piton.plugin.loader.load_model import model_weights

full = pytest.mark.full
SLIM, PACKED = "modelslim-published-deepseek", "ct-w4a16-llama"
DESCRIPTION = "quant_model_description.json"
DOWN, EXPERT = "model.layers.0.mlp.down_proj", "model.layers.1.mlp.experts.2"


@pytest.fixture
def copy_of(tiny, tmp_path):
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
    tensors = {name: each.clone() for name, each in load_file(weights_file(folder)).items()}
    change(tensors)
    save_file({name: each.contiguous() for name, each in tensors.items()}, weights_file(folder))


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def refusal(folder, **options):
    with pytest.raises(StartupError) as caught, engine(str(folder), **options):
        pass
    return str(caught.value)


def scores(folder, **options):
    with engine(str(folder), **options) as llm:
        assert llm.llm_engine.model_config.served_model_name == str(folder)
        return reported(*generate(llm, random_prompts(40)))


@full
@pytest.mark.parametrize("options", [{}, {"quantization": "ascend"}])
def test_a_deepseek_may_keep_its_draft_layer_and_its_sources_config(copy_of, options):
    folder = copy_of(SLIM)
    layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]

    def add_draft_layer(tensors):
        for name in [name for name in tensors if ".layers.1." in name]:
            tensors[name.replace(".layers.1.", f".layers.{layers}.")] = tensors[name].clone()

    edit_tensors(folder, add_draft_layer)
    source = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    added = {"num_nextn_predict_layers": 1, "quantization_config": source}
    edit_json(folder / "config.json", lambda config: config.update(added))
    assert torch.equal(scores(folder, **options), scores(quantized_checkpoint(SLIM)))


@full
def test_a_quantized_checkpoint_may_store_its_projections_fused(copy_of):
    def fuse(tensors):
        for parts, whole in ((("q_", "k_", "v_"), "qkv_"), (("gate_", "up_"), "gate_up_")):
            for name in [name for name in tensors if f".{parts[0]}proj" in name]:
                pieces = [tensors.pop(name.replace(f".{parts[0]}", f".{each}")) for each in parts]
                tensors[name.replace(f".{parts[0]}", f".{whole}")] = torch.cat(pieces, dim=-1)

    folder = copy_of("awq-w4-llama")
    edit_tensors(folder, fuse)
    phi = {"architectures": ["Phi3ForCausalLM"], "model_type": "phi3", "pad_token_id": 0}
    edit_json(folder / "config.json", lambda config: config.update(phi))
    torch.testing.assert_close(
        scores(folder), scores(quantized_checkpoint("awq-w4-llama")), rtol=0, atol=2e-3
    )


def test_a_missing_or_stale_shard(copy_of):
    folder = copy_of(SLIM)
    file, (index,) = weights_file(folder), folder.glob("*.index.json")
    lost = {f"{DOWN}.weight": "quant_model_weights-00002-of-00002.safetensors"}
    edit_json(index, lambda content: content["weight_map"].update(lost))
    assert re.search(f"00002.safetensors is missing, .* the tensor {DOWN}.weight", refusal(folder))
    index.unlink()
    shutil.copy(file, folder / "quant_model_weight_old.safetensors")
    assert f"{file} have the tensor" in refusal(folder)


def write_shards(folder, suffix, stale_in, index):
    """Replace the weights by two shards. One also has a stale copy of the other's down_proj."""
    tensors = {name: each.clone() for name, each in load_file(weights_file(folder)).items()}
    weights_file(folder).unlink()
    for old in folder.glob("*.index.json"):
        old.unlink()
    stem = index.partition(".")[0]
    names = [f"{stem}-0000{nth}-of-00002{suffix}" for nth in (1, 2)]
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
                (PACKED, ".safetensors", 1, "model.safetensors.index.json"),
                (SLIM, ".safetensors", 1, "quant_model_weights.safetensors.index.json"),
            ]
        ),
    ],
)
def test_the_index_decides_between_two_copies_of_a_tensor(copy_of, model, suffix, stale_in, index):
    folder = copy_of(model)
    expected = scores(folder)
    files = write_shards(folder, suffix, stale_in, index)
    assert torch.equal(scores(folder), expected)

    (folder / index).unlink()
    assert f"Both {files[0]} and {files[1]} have the tensor {DOWN}." in refusal(folder)


@full
def test_a_drafter_follows_its_index_too(copy_of, tiny):
    folder, index = copy_of("qwen3"), "model.safetensors.index.json"
    write_shards(folder, ".safetensors", 1, index)
    drafting = {"method": "draft_model", "model": str(folder), "num_speculative_tokens": 2}
    with engine(tiny("qwen3"), speculative_config=dict(drafting)) as llm:
        target, drafter = (
            {each.numpy().tobytes() for each in model_weights(part.model)}
            for part in worker_of(llm).models.parts
        )
        is_same = target == drafter
    assert is_same
    (folder / index).unlink()
    assert f"have the tensor {DOWN}." in refusal(tiny("qwen3"), speculative_config=drafting)


@full
def test_a_copy_in_another_type_is_left_alone(copy_of):
    folder = copy_of("qwen3")
    expected, tensors = scores(folder), load_file(weights_file(folder))
    save_file({name: x.half() for name, x in tensors.items()}, folder / "model.fp16.safetensors")
    assert torch.equal(scores(folder), expected)


def shorter(x):
    return x[:-8] if len(x) > 8 else x.repeat(2)


def longer(x):
    return torch.cat((x, x[..., :32]), dim=-1)


@pytest.mark.parametrize(
    ("model", "tensor", "change", "words"),
    [
        (SLIM, f"{EXPERT}.up_proj.weight_scale", None, "is missing"),
        (SLIM, "model.layers.0.self_attn.o_proj.deq_scale", shorter, "has the shape"),
        ("qwen3", f"{DOWN}.weight", longer, "more than the model takes"),
        ("qwen3_moe", f"{EXPERT}.down_proj.weight", shorter, "too small"),
        *(
            pytest.param(*case, marks=full)
            for case in [
                (SLIM, "model.layers.0.self_attn.o_proj.input_scale", None, "is missing"),
                (SLIM, "model.layers.0.self_attn.o_proj.quant_bias", None, "is missing"),
                (SLIM, f"{DOWN}.weight", None, "is missing"),
                (SLIM, f"{DOWN}.weight", shorter, "has the shape|does not fit"),
                (SLIM, f"{DOWN}.weight", torch.Tensor.float, "unexpected type"),
                (SLIM, f"{DOWN}.weight_scale", lambda x: x / 0, "NaN or infinity"),
                (
                    "modelslim-c8-qwen2",
                    "model.layers.1.self_attn.v_proj.kv_cache_scale",
                    None,
                    "is missing",
                ),
                (PACKED, f"{DOWN}.weight_scale", None, "is missing"),
                (PACKED, f"{DOWN}.weight_packed", shorter, "has the shape"),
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
def test_a_missing_or_misshapen_tensor(copy_of, model, tensor, change, words):
    def damage(tensors):
        whole = tensors.pop(tensor)
        if change:
            tensors[tensor] = change(whole)

    folder = copy_of(model)
    edit_tensors(folder, damage)
    message = refusal(folder)
    assert re.search(words, message)
    assert str(weights_file(folder)) in message
    assert tensor in message


@pytest.mark.parametrize(
    ("model", "dropped", "named"),
    [
        (SLIM, f"{EXPERT}.", "expert 2 of model.layers.1.mlp.experts"),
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
    message = refusal(folder)
    assert str(weights_file(folder)) in message
    assert named in message


@pytest.mark.parametrize("model", [SLIM, "qwen3"])
def test_a_truncated_shard(copy_of, model):
    file = weights_file(copy_of(model))
    whole = file.read_bytes()
    header = json.loads(whole[8 : 8 + int.from_bytes(whole[:8], "little")])
    last = max(header, key=lambda name: header[name].get("data_offsets", [0]))
    file.write_bytes(whole[:-1])
    assert (
        f"{file} is cut short: it has {len(whole) - 1} bytes, but the tensor {last} ends"
        in refusal(file.parent)
    )
    for size in (0, 100):
        file.write_bytes(whole[:size])
        assert f"{file} is cut short within its header" in refusal(file.parent)


def test_an_unknown_scheme_in_a_description(copy_of):
    folder = copy_of(SLIM)
    edit_json(
        folder / DESCRIPTION, lambda schemes: schemes.update({f"{DOWN}.weight": "W4A4_DYNAMIC"})
    )
    assert f"{DOWN}.weight has the scheme 'W4A4_DYNAMIC' in {folder / DESCRIPTION}" in refusal(
        folder
    )


def test_a_checkpoint_that_needs_rotated_activations(copy_of):
    folder = copy_of(SLIM)
    edit_json(folder / DESCRIPTION, lambda own: own.update(metadata={"quarot": {"layers": []}}))
    assert f"{folder / DESCRIPTION} needs the activations rotated" in refusal(folder)


def test_a_description_that_is_lost_or_damaged(copy_of):
    folder = copy_of(SLIM)
    (folder / DESCRIPTION).write_text('{"version": ')
    assert f"{folder / DESCRIPTION} is not valid JSON" in refusal(folder)
    (folder / DESCRIPTION).unlink()
    assert f"has no {DESCRIPTION}" in refusal(folder, quantization="ascend")
    assert "is quantized, but neither config.json nor a description" in refusal(folder)


@pytest.mark.parametrize(
    ("model", "change", "words"),
    [
        ("awq-w4-llama", {"version": "gemv"}, "sets version to 'gemv'"),
        ("gptq-w8-qwen2", {"bits": 3}, "sets bits to 3"),
        ("gptq-w8-qwen2", {"quant_method": "hqq"}, "method 'hqq'"),
        ("gptq-w8-qwen2", {"quant_method": "mxfp4"}, "method 'mxfp4'"),
        ("fp8-block-llama", {"fmt": "e5m2"}, "sets fmt to 'e5m2'"),
        (PACKED, {"transform_config": {"config_groups": {}}}, "sets transform_config"),
        (
            PACKED,
            {"sparsity_config": {"format": "sparse-24-bitmask"}},
            "sets sparsity_config.format",
        ),
    ],
)
def test_an_unknown_scheme_in_a_config(copy_of, model, change, words):
    config = copy_of(model) / "config.json"
    edit_json(config, lambda content: content["quantization_config"].update(change))
    message = refusal(config.parent)
    assert words in message
    assert str(config) in message


def test_a_quantized_checkpoint_is_not_quantized_again(copy_of):
    assert "is quantized already" in refusal(copy_of(SLIM), quantization="int4")


@pytest.mark.parametrize(
    ("model", "options"), [(SLIM, {"quantization": "ascend"}), pytest.param(PACKED, {}, marks=full)]
)
def test_files_with_a_byte_order_mark_and_crlf_read_like_clean_ones(
    copy_of, model, options, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    folder = copy_of(model)
    for file in folder.glob("*.json"):
        text = json.dumps(json.loads(file.read_text()), indent=2).replace("\n", "\r\n")
        file.write_bytes(codecs.BOM_UTF8 + text.encode())
    assert torch.equal(scores(folder, **options), scores(quantized_checkpoint(model)))
    assert Path(folder, "config.json").read_bytes().startswith(codecs.BOM_UTF8)
