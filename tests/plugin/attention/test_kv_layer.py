"""A layer's spec is completed once after loading, and one `bind` gives the layer its KV cache."""

from dataclasses import FrozenInstanceError
from types import SimpleNamespace as Stub

import pytest
import torch

from vllm_piton import ops
from vllm_piton.kv_cache.raw_blocks import KVCachePool
from vllm_piton.kv_cache.spec import LayerKVCache
from vllm_piton.plugin.attention import complete_specs, kv_cache
from vllm_piton.plugin.attention.kv_layer import KVCacheLayer, LayerSpec, MLALayerSpec
from vllm_piton.plugin.config.spec_methods import DraftKind


def layer(spec, shares=None):
    impl = KVCacheLayer()
    impl.spec = spec
    return Stub(impl=impl, kv_sharing_target_layer_name=shares)


def complete(layers, model=None, model_type="llama", runner_type="generate"):
    hf_config = Stub(model_type=model_type, sliding_window=16)
    model_config = Stub(
        runner_type=runner_type,
        hf_text_config=hf_config,
        supports_multimodal_inputs=False,
        get_total_num_kv_heads=lambda: 8,
    )
    complete_specs.complete_layer_specs(model, layers, None, model_config, None, None, None)
    return [layer.impl.spec for layer in layers.values()]


def test_a_spec_is_frozen():
    with pytest.raises(FrozenInstanceError):
        LayerSpec().is_draft = True


def test_gqa_has_the_models_kv_heads_and_mla_has_one():
    mla = MLALayerSpec(kv_lora_rank=512, qk_rope_head_dim=64)
    specs = complete({"gqa": layer(LayerSpec()), "mla": layer(mla)})
    assert [spec.total_num_kv_heads for spec in specs] == [8, 1]


@pytest.mark.parametrize(("model_type", "window"), [("cohere2", 16), ("llama", 17)])
def test_only_cohere2_loses_the_token_that_vllm_adds_to_its_window(model_type, window):
    layers = {"sliding": layer(LayerSpec(sliding_window=17)), "full": layer(LayerSpec())}
    assert [x.sliding_window for x in complete(layers, model_type=model_type)] == [window, 0]


def test_a_block_drafters_layers_are_as_causal_as_its_modules_say(monkeypatch):
    monkeypatch.setattr(complete_specs, "draft_kind_of", lambda config: DraftKind.BLOCK)
    causal = {"first": True, "second": False}
    modules = [Stub(attn=Stub(layer_name=name), causal=flag) for name, flag in causal.items()]
    drafter = Stub(model=Stub(layers=[Stub(self_attn=module) for module in modules]))
    specs = complete({name: layer(LayerSpec()) for name in causal}, drafter, runner_type="draft")
    assert [(spec.is_draft, spec.causal) for spec in specs] == [(True, True), (True, False)]


@pytest.mark.parametrize(("is_kv_producer", "expected"), [(True, ["owner"]), (False, [])])
def test_bind_shares_a_kv_cache_and_only_a_producers_target_reports_writes(
    is_kv_producer, expected
):
    scales = torch.ones(2, 1, 4)
    layers = {
        "owner": layer(LayerSpec(channel_scales=scales)),
        "sharer": layer(LayerSpec(), shares="owner"),
        "draft": layer(LayerSpec(is_draft=True)),
        "encoder": layer(LayerSpec(is_encoder=True)),
    }
    caches = {name: LayerKVCache(torch.zeros(1), torch.zeros(1)) for name in ("owner", "draft")}
    config = Stub(compilation_config=Stub(static_forward_context=layers))
    kv_cache.bind(config, KVCachePool([], caches, 1), {}, is_kv_producer)

    owner, sharer, draft, encoder = (layer.impl for layer in layers.values())
    assert owner.cache.keys is sharer.cache.keys is caches["owner"].keys
    assert owner.cache.channel_scales is sharer.cache.channel_scales is scales
    assert draft.cache.keys is caches["draft"].keys and draft.cache.channel_scales is None
    assert encoder.cache is None

    reported = []
    with ops.use_kernels({ops.layer_written.name: lambda keys, name: reported.append(name)}):
        for impl in (owner, sharer, draft, encoder):
            impl.notify_kv_written()
    assert reported == expected
