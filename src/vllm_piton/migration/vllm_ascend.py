"""The table of vllm-ascend's settings, environment variables and KV connectors.

docs/guides/migration.md is generated from it. It follows vllm-ascend's documentation at 182b75e.
"""

from vllm_piton.migration.entry import Entry, no_effect, refused, same

_ONE_GRAPH_MODE = "Piton has one graph mode, which is on by default"
_FUSES = "Piton fuses these operators wherever the chip has the fused one"
_FCFS = "requests are scheduled by vLLM's own policy"
_SP = "turns on sequence parallelism, which needs TP"
_MLAPO = "MLAPO is an operator of vllm-ascend's own, and Piton runs the stock ones in its place"
_BALANCE = "each DP rank admits requests on its own, and vLLM's front end balances them"
_KV_TRANSPOSE = "KV chunks are written in the receiver's layout, with no pass to transpose them"
_MSMONITOR = "Piton does not start msMonitor. `--profiler-config` profiles a step"
_FUSED_MC2 = "fuses the all-to-all with the GEMMs of 16-bit experts in large steps, on some chips"
_RECOMPUTE = (
    "limits a decode server's steps to what MC2 takes. A preempted request is recomputed there, "
    "and is not sent back"
)
_EXACT_DRAFTS = "Piton accepts a draft token only if the model itself would have sampled it"
_GONE = "vllm-ascend has removed it too"
_DEFAULT_PLACEMENT = "experts start in the default placement, and EPLB moves them from there"
_FINEGRAINED = "finegrained_tp_config"

# vllm-ascend takes these inside `scheduler_config`, and at the top level.
_SCHEDULER = (
    same("recompute_scheduler_enable", _RECOMPUTE, kind=bool),
    no_effect("enable_balance_scheduling", _BALANCE),
    no_effect(
        "profiling_chunk_config",
        "a prefill chunk has `--max-num-batched-tokens`, whatever its context",
        "enabled smooth_factor min_chunk need_timing max_fit_chunk",
    ),
    no_effect("short_request_first_config", _FCFS, "enabled threshold long_max_wait_ms"),
)

# The keys of `--additional-config`.
SETTINGS: tuple[Entry, ...] = (
    same("enable_graph_mode", "is on by default. `false` is `--enforce-eager`", kind=bool),
    same("enable_cpu_binding", "is on by default, on any host", kind=bool),
    same("weight_nz_mode", "chooses which weights use the NZ layout", kind=int),
    same("enable_weight_nz_layout", "is `weight_nz_mode` 2"),
    same("weight_prefetch_config", "has the same keys and defaults. It needs graph mode"),
    same(
        "weight_prefetch_config.enabled",
        "has the same keys and defaults. It needs graph mode",
        kind=bool,
    ),
    same(
        "weight_prefetch_config.enable",
        "is `weight_prefetch_config.enabled`",
        "weight_prefetch_config.enabled",
        bool,
    ),
    same("multistream_overlap_shared_expert", "is on by default", kind=bool),
    same("enable_flashcomm1", _SP, kind=bool),
    same("enable_sp_by_pass", _SP, kind=bool),
    same("enable_shared_expert_dp", "replicates the shared experts, and " + _SP, kind=bool),
    same("enable_dsa_cp", "splits DSA by token over the TP ranks, and " + _SP, kind=bool),
    same("enable_flashcomm2_parallel_size", "shards `o_proj` over that many TP ranks", kind=int),
    same("enable_matmul_allreduce", "fuses a GEMM with its all-reduce", kind=bool),
    same("layer_sharding", "shards layers over the ranks that would hold the same weight shard"),
    same(_FINEGRAINED, "shards layers over the DP ranks. Its sizes multiply the TP size"),
    *(
        same(key, f"is the key of that name in `{_FINEGRAINED}`", f"{_FINEGRAINED}.{key}", int)
        for key in ("lmhead_tensor_parallel_size", "oproj_tensor_parallel_size")
    ),
    same("enable_mc2_hierarchy_comm", "uses hierarchical MC2 where the chip has it", kind=bool),
    same("enable_fused_mc2", _FUSED_MC2, kind=bool),
    same("enable_prefill_mc2", "is always on: MC2 takes every step that fits it"),
    same("enable_sparse_li_c8", "is `--attention-config.indexer_kv_dtype int8`", kind=bool),
    same("enable_sparse_sfa_c8", "is `--kv-cache-dtype int8_per_token_head`, with DSA", kind=bool),
    same(
        "dynamic_spec_config",
        "is the default, for every method: draft lengths follow the measured acceptance rate",
    )._replace(keys=("method", "method_params")),
    same("eplb_config.dynamic_eplb", "is `--enable-eplb`", kind=bool),
    same("eplb_config.num_redundant_experts", "is that key of `--eplb-config`", kind=int),
    same(
        "eplb_config.expert_heat_collection_interval",
        "is `window_size` in `--eplb-config`",
        kind=int,
    ),
    same(
        "eplb_config.algorithm_execution_interval",
        "plus the interval above, is `step_interval` in `--eplb-config`",
        kind=int,
    ),
    same("rl_config.enabled", "sets `weight_nz_mode` 0 and `VLLM_SERVER_DEV_MODE=1`", kind=bool),
    same(
        "rl_config.enable_batch_invariant",
        "is `VLLM_BATCH_INVARIANT=1`, which only the CPU takes",
        kind=bool,
    ),
    *_SCHEDULER,
    *(entry._replace(name=f"scheduler_config.{entry.name}") for entry in _SCHEDULER),
    no_effect(
        "scheduler_config.batch_job_sched_config",
        _FCFS,
        "enabled max_jobs reserve_margin_blocks reserve_max_blocks "
        "low_available_tokens_threshold short_decode_token_threshold",
    ),
    no_effect(
        "scheduler_config.dyntra_lb_config",
        _BALANCE,
        "enabled mode start_step end_step bubble_threshold long_req_block_threshold "
        "dynamic_max_step enable_diagnostics",
    ),
    no_effect(
        "ascend_compilation_config",
        "Piton captures and fuses its own graphs, with no compiler",
        "enable_npugraph_ex enable_npu_graph_ex enable_static_kernel fuse_norm_quant "
        "fuse_qknorm_rope fuse_muls_add fuse_allreduce_rms",
    ),
    no_effect("ascend_fusion_config", _FUSES, "fusion_ops_gmmswigluquant"),
    no_effect("xlite_graph_config", _ONE_GRAPH_MODE, "enabled full_mode"),
    no_effect("enable_prefill_optimizations", "a prefill takes the fastest path by default"),
    no_effect("enable_mlapo", _MLAPO),
    no_effect("enable_kv_nz", "the KV cache has the layout that the chip's attention reads"),
    no_effect("pa_shape_list", "one attention operator serves every batch size"),
    no_effect("c8_enable_reshape_optim", "the indexer's cache is written by a stock operator"),
    no_effect("enable_transpose_kv_cache_by_block", _KV_TRANSPOSE),
    no_effect("multistream_dsv4_dsa_overlap", "DeepSeek V4's attention runs on one stream"),
    no_effect("mega_moe_max_tokens", "Piton never drops a token that an expert has no room for"),
    no_effect("mix_placement", "shared experts run beside the routed ones, not among them"),
    no_effect("enable_reduce_sample", "one rank samples from the whole vocabulary"),
    no_effect(
        "rejection_sampler_config",
        _EXACT_DRAFTS,
        "enable_block_verify enable_entropy_verify posterior_threshold posterior_alpha",
    ),
    no_effect("draft_window_size", "a drafter attends to the context that it was trained with"),
    no_effect(
        "sparse_kv_offload_config",
        "the whole KV cache stays on the device",
        "enabled topk_buffer_size dram_size_per_dp_GB keep_device_kv_cache",
    ),
    no_effect("eplb_config.eplb_policy_type", "EPLB uses vLLM's policy"),
    no_effect("eplb_config.eplb_heat_collection_stage", "EPLB counts the tokens of every step"),
    no_effect("eplb_config.load_collection_phase", "EPLB counts the tokens of every step"),
    no_effect("eplb_config.expert_map_path", _DEFAULT_PLACEMENT),
    no_effect("rl_config.sleep_mode_extra_cleanup", "HCCL's buffers stay during sleep"),
    no_effect("msmonitor_use_daemon", _MSMONITOR),
    no_effect("refresh", "each engine reads its own settings"),
    no_effect("enable_sleep_mode_extra_cleanup", _GONE),
    no_effect("torchair_graph_config", _ONE_GRAPH_MODE, "*"),
    no_effect("ascend_scheduler_config", _FCFS, "*"),
    refused("eplb_config.expert_map_record_path", "no expert map would be written"),
    refused("dump_config", "msprobe would dump nothing"),
    refused("dump_config_path", "msprobe would dump nothing"),
    refused(
        "rl_config.enable_training_consistency",
        "its attention operator is not a stock one, so logprobs would differ from the trainer's",
    ),
)

VARIABLES: tuple[Entry, ...] = (
    same("VLLM_ASCEND_ENABLE_NZ", "is `weight_nz_mode`", "weight_nz_mode", int),
    *(
        same(f"VLLM_ASCEND_ENABLE_{name}", f"is `{target}`", target, bool)
        for name, target in (
            ("FLASHCOMM1", "enable_flashcomm1"),
            ("FLASHCOMM", "enable_flashcomm1"),
            ("FUSED_MC2", "enable_fused_mc2"),
            ("MATMUL_ALLREDUCE", "enable_matmul_allreduce"),
            ("PREFETCH_MLP", "weight_prefetch_config.enabled"),
        )
    ),
    same(
        "HCCL_INTRA_PCIE_ENABLE",
        "as 1, with `HCCL_INTRA_ROCE_ENABLE=0`, is `enable_mc2_hierarchy_comm`",
    ),
    same("HCCL_BUFFSIZE", "limits MC2's tokens. `hccl_buffer_megabytes` sizes the other groups"),
    same("HCCL_SO_PATH", "names the HCCL library. It needs `TORCH_DEVICE_BACKEND_AUTOLOAD=0`"),
    same("VLLM_VERSION", "names the release of a vLLM that was built from source"),
    same("ASCEND_HOME_PATH", "names CANN's folder"),
    same("ASCEND_RT_VISIBLE_DEVICES", "chooses the NPUs"),
    same("PYTORCH_NPU_ALLOC_CONF", "has `expandable_segments:True` by default"),
    no_effect("VLLM_ASCEND_ENABLE_MLAPO", _MLAPO),
    no_effect("VLLM_ASCEND_BALANCE_SCHEDULING", _BALANCE),
    no_effect("VLLM_ASCEND_FUSION_OP_TRANSPOSE_KV_CACHE_BY_BLOCK", _KV_TRANSPOSE),
    no_effect("VLLM_ASCEND_ENABLE_BATCH_MEMCPY", "it is for building vllm-ascend"),
    no_effect("VLLM_ASCEND_ENABLE_CONTEXT_PARALLEL", "vLLM's flags turn on PCP and DCP"),
    *(
        no_effect(f"VLLM_ASCEND_{name}", _GONE)
        for name in (
            *("ENABLE_TOPK_OPTIMIZE", "ENABLE_TOPK_TOPP_OPTIMIZATION", "ENABLE_DBO"),
            *("ENABLE_DENSE_OPTIMIZE", "ENABLE_MLP_OPTIMIZE", "ENABLE_MOE_ALL2ALL_SEQ"),
            *("EXTERNAL_DP_LB_ENABLED", "LLMDD_RPC_PORT", "MLA_PA", "MLA_PARALLEL"),
        )
    ),
    no_effect("DYNAMIC_EPLB", "`eplb_config.dynamic_eplb` alone turns on EPLB"),
    no_effect("EXPERT_MAP_RECORD", "Piton records no expert map"),
    no_effect("HCCL_BUFFSIZE_EP", "`HCCL_BUFFSIZE` sizes MC2's buffer"),
    no_effect("NPU_MEMORY_FRACTION", "`--gpu-memory-utilization` sets the share of memory"),
    no_effect(
        "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT",
        "a prefill server keeps a prompt while a decode server renews its `lease`",
    ),
    no_effect("MSMONITOR_USE_DAEMON", _MSMONITOR),
)
# Other programs use these names too, so they get no note.
BUILD_VARIABLES = (
    *("MAX_JOBS", "CMAKE_BUILD_TYPE", "COMPILE_CUSTOM_KERNELS", "CXX_COMPILER", "C_COMPILER"),
    *("SOC_VERSION", "VERBOSE"),
)

_MOONCAKE = "is P/D disaggregation over Mooncake's transfer engine"
# The transport of a KV pool, unless its `backend` names another.
POOL = "mooncake_store"
_POOL = "is a KV pool on Mooncake's store, or on openYuanrong"
_OFFLOADING = "`--kv-offloading-size` keeps the KV cache in host memory"
# The values of `kv_connector`.
CONNECTORS: tuple[Entry, ...] = (
    same("MooncakeConnector", _MOONCAKE, "mooncake"),
    same("MooncakeConnectorV1", _MOONCAKE, "mooncake"),
    same("MooncakeHybridConnector", _MOONCAKE, "mooncake"),
    same("MooncakeLayerwiseConnector", _MOONCAKE, "mooncake"),
    same("SfaRemoteD2HConnector", f"{_MOONCAKE}, into the device's KV cache", "mooncake"),
    same("DLLMDsConnector", "shares the KV cache through openYuanrong", "datasystem"),
    same("MultiConnector", "combines one P/D connector with stores"),
    same("ExampleHiddenStatesConnector", "saves the hidden states of `extract_hidden_states`"),
    same("AscendStoreConnector", _POOL, POOL),
    same("MooncakeConnectorStoreV1", _POOL, POOL),
    same("MooncakeStoreConnector", _POOL, POOL),
    no_effect("UCMConnector", "`kv_store_dir` keeps the KV cache on disk"),
    no_effect("OffloadingConnector", _OFFLOADING),
    no_effect("SimpleCPUOffloadConnector", _OFFLOADING),
    no_effect("RecomputeCPUOffloadConnector", "a preempted request is computed again"),
)

# The keys of a connector's `kv_connector_extra_config`.
CONNECTOR_SETTINGS: tuple[Entry, ...] = (
    same("prefill", "states the prefill server's sizes, which only that server checks"),
    same("decode", "states the decode server's sizes, which only that server checks"),
    same("ascend_local_comm_res_path", "names the folder of the NPUs' endpoint files"),
    no_effect("use_ascend_direct", "Mooncake's engine always uses its Ascend transport on an NPU"),
    no_effect("prefill.pp_layer_partition", "the servers tell each other their layers"),
    no_effect("transfer_backend", "Mooncake's engine makes every transfer"),
    same(
        "backend",
        "chooses a pool's store: `mooncake` or `yuanrong`. With `memcache`, it is left out",
    ),
    same("consumer_is_to_put", "lets a `kv_consumer` write to a pool", kind=bool),
    no_effect("consumer_is_to_load", "every server loads from a pool"),
    no_effect("lookup_rpc_port", "the scheduler asks a pool itself"),
    no_effect("mooncake_rpc_port", "the scheduler asks a pool itself"),
    *(
        no_effect(key, "the entries of a pool fit any parallel layout")
        for key in ("prefill_pp_size", "prefill_pp_layer_partition")
    ),
    *(
        no_effect(key, "a pool is always read and written beside the steps")
        for key in (
            *("load_async", "use_layerwise", "register_buffer", "layerwise_prefetch_layers"),
            *("layerwise_max_transfer_blocks", "layerwise_max_transfer_bytes"),
        )
    ),
)
