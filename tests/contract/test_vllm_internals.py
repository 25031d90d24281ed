"""What the private names of vLLM's layers, loader and front end mean.

See docs/internals/vllm-internals.md.
"""

import asyncio
import inspect
from contextlib import ExitStack
from copy import copy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from prometheus_client import Counter, Gauge, Histogram
from torch import nn
from vllm import EngineArgs
from vllm.config import KVTransferConfig, LoadConfig, VllmConfig, set_current_vllm_config
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration
from vllm.v1.engine.core_client import AsyncMPClient
from vllm.v1.executor.ray_executor_v2 import RayExecutorV2

from tests.support.engines import engine, generate
from vllm_piton.plugin.layers import moe, moe_router


@pytest.fixture
def rope():
    with set_current_vllm_config(VllmConfig()):
        parameters = {"rope_type": "default", "rope_theta": 100.0}
        return copy(get_rope(8, max_position=6, rope_parameters=parameters, dtype=torch.float32))


def test_a_rope_table_is_cos_then_sin_of_position_times_frequency(rope):
    inv_freq = 50.0 ** -(torch.arange(4) / 4)
    torch.testing.assert_close(rope._compute_inv_freq(50.0), inv_freq)
    vars(rope)["_compute_inv_freq"] = lambda base: inv_freq
    rope.max_position_embeddings = 9
    angles = torch.arange(9)[:, None] * inv_freq
    expected = torch.cat((angles.cos(), angles.sin()), dim=1)
    torch.testing.assert_close(rope._compute_cos_sin_cache(), expected)


def test_a_rope_table_follows_the_dtype_of_the_query(rope):
    vars(rope)["_buffers"] = dict(rope.named_buffers())  # vLLM shares the original.
    expected = rope.cos_sin_cache.bfloat16()
    assert torch.equal(rope._match_cos_sin_cache_dtype(torch.ones(1).bfloat16()), expected)


def test_vocabulary_shard_indices_follow_the_rank_and_size_that_are_passed():
    indices = VocabParallelEmbedding._get_indices(128, 128, 100, 100, 1, 2)
    assert (indices.org_vocab_start_index, indices.org_vocab_end_index) == (64, 100)
    assert indices.num_elements_padded == 64


def test_shared_experts_hold_the_mlp_of_the_model():
    mlp = nn.Identity()
    assert SharedExperts(mlp, mock.MagicMock(), False, lambda: False)._layer is mlp


def test_deepstack_buffers_are_resized_and_then_cleared_in_place():
    model = SimpleNamespace(
        config=SimpleNamespace(text_config=SimpleNamespace(hidden_size=4)),
        deepstack_input_embeds=[torch.zeros(1, 4)],
        deepstack_num_level=1,
        deepstack_input_embeds_num_tokens=2,
    )
    Qwen3VLForConditionalGeneration._resize_deepstack_input_embeds(model, 3)
    (buffer,) = model.deepstack_input_embeds
    buffer.fill_(1)
    Qwen3VLForConditionalGeneration._clear_deepstack_input_embeds(model, 2)
    assert buffer.tolist() == [[0] * 4, [0] * 4, [1] * 4]


def test_the_default_loader_finds_and_reads_its_files_through_both_hooks(tiny):
    folder, calls = tiny("llama"), []

    class Loader(DefaultModelLoader):
        def _prepare_weights(self, *args, **kwargs):
            calls.append(super()._prepare_weights(*args, **kwargs))
            return calls[-1]

        def _get_weights_iterator(self, source):
            super()._get_weights_iterator(source)  # It finds the files before it is iterated.
            return iter([("replaced", None)])

    model_config = EngineArgs(folder).create_model_config()
    weights = Loader(LoadConfig()).get_all_weights(model_config, nn.Identity())
    assert list(weights) == [("replaced", None)]
    files = [str(Path(folder, "model.safetensors"))]
    assert calls == [(folder, files, True, "model.safetensors.index.json")]


def test_model_info_names_the_class_and_not_the_architecture_in_the_config(tiny):
    arguments = EngineArgs(tiny("llama"), model_impl="transformers")
    assert arguments.create_model_config()._model_info.architecture == "TransformersForCausalLM"


def test_the_connector_registry_has_the_names_that_cannot_be_registered_again():
    with mock.patch.dict(KVConnectorFactory._registry):
        KVConnectorFactory.register_connector("Novel", "novel", "Novel")
        assert "Novel" in KVConnectorFactory._registry
        with pytest.raises(ValueError, match="already registered"):
            KVConnectorFactory.register_connector("Novel", "novel", "Novel")


def test_a_utility_call_goes_to_the_engine_that_is_named():
    client = mock.MagicMock(utility_results={}, _send_input_message=mock.AsyncMock())

    async def answer(message, identity):
        (future,) = client.utility_results.values()
        future.set_result(identity)

    client._send_input_message.side_effect = answer
    call = AsyncMPClient._call_utility_async(client, "method", engine=b"second")
    assert asyncio.run(call) == b"second"


def test_the_ray_executor_takes_its_environment_and_resources_from_both_hooks():
    interrupted = mock.patch.object(RayExecutorV2, "_init_executor", side_effect=InterruptedError)
    with interrupted, pytest.raises(InterruptedError):
        RayExecutorV2(mock.MagicMock())
    source = inspect.getsource(RayExecutorV2._init_executor)
    assert "self._build_runtime_env()" in source and "self._get_actor_resource_kwargs()" in source
    executor = SimpleNamespace(parallel_config=VllmConfig().parallel_config)
    assert isinstance(RayExecutorV2._build_runtime_env(executor)["env_vars"], dict)


def test_a_kv_connector_keeps_what_vllm_hands_it():
    transfer = KVTransferConfig("Any", kv_role="kv_both")
    config, manager, metadata = mock.Mock(kv_transfer_config=transfer), mock.Mock(), object()
    with mock.patch.object(KVConnectorBase_V1, "__abstractmethods__", frozenset()):
        connector = KVConnectorBase_V1(config, KVConnectorRole.SCHEDULER, mock.Mock())
    connector.bind_kv_cache_manager(manager)
    connector.bind_connector_metadata(metadata)
    assert (connector._vllm_config, connector._kv_transfer_config) == (config, transfer)
    assert (connector._kv_cache_manager, connector._connector_metadata) == (manager, metadata)


def test_kv_connector_metrics_keep_their_classes_and_labels():
    classes = {Gauge: "gauge", Counter: "counter", Histogram: "histogram"}
    metrics = KVConnectorPromMetrics(mock.Mock(), classes, ["engine"], {0: ["0"]})
    assert (metrics._counter_cls, metrics._histogram_cls) == ("counter", "histogram")
    assert metrics._labelnames == ["engine"]


def test_an_moe_layer_passes_through_each_hook_that_piton_overrides(tiny):
    """If vLLM left one out, its own dispatch or routing would run beside Piton's."""
    runner_hooks = "_select_forward", "_forward_impl", "_maybe_dispatch", "_maybe_combine"
    hooks = [
        (moe_router.TopKRouter, "_compute_routing"),
        *((moe.MoERunner, x) for x in runner_hooks),
    ]
    with ExitStack() as stack:
        spies = {
            name: stack.enter_context(
                mock.patch.object(cls, name, autospec=True, side_effect=getattr(cls, name))
            )
            for cls, name in hooks
        }
        with engine(tiny("mixtral"), enforce_eager=True) as llm:
            generate(llm, [[3, 4]], max_tokens=1)
    assert [name for name, spy in spies.items() if not spy.called] == []


def test_the_output_of_identity_experts_is_read_once():
    router = object.__new__(moe_router.IdentityExpertRouter)
    router._zero_expert_output = output = torch.ones(1)
    assert router.zero_expert_output is output
    assert router.zero_expert_output is None


def test_the_aux_output_connector_reads_the_buffer_of_its_capturer(tiny):
    config = EngineArgs(
        tiny("mixtral"), skip_tokenizer_init=True, enable_return_routed_experts=True
    ).create_engine_config()
    layer = nn.Module()
    layer.layer_id, layer.capture_fn = 1, None
    capturer = get_aux_output_connector(layer, config)._capturer
    assert (capturer.shape_per_token, capturer.output_dtype_name) == ((2, 2), "uint8")
    capturer.device_buffer = rows = torch.arange(12, dtype=torch.uint8).view(3, 2, 2)
    assert torch.equal(capturer.snapshot_routing_data(3), rows)
