"""The table of the environment variables of vLLM's CPU back end.

docs/guides/migration-cpu.md is generated from it.
"""

from vllm_piton.migration.entry import Entry, no_effect, same

VARIABLES: tuple[Entry, ...] = (
    same(
        "VLLM_CPU_KVCACHE_SPACE",
        "is each rank's KV cache in GiB, and overrides `--kv-cache-memory-bytes`",
        "cpu_kv_cache_gib",
        int,
    ),
    same(
        "VLLM_CPU_OMP_THREADS_BIND",
        "gives each rank its CPUs, and a thread for each. `auto` and `nobind` work too",
        "cpu_bind",
        str,
    ),
    same(
        "VLLM_CPU_NUM_OF_RESERVED_CPU",
        "keeps that many cores from the ranks, unless their CPUs are listed. The default is 0",
        "cpu_reserved_cores",
        int,
    ),
    no_effect("VLLM_CPU_ATTN_SPLIT_KV", "Piton's attention splits the keys wherever that pays"),
    no_effect("VLLM_CPU_INT4_W4A8", "the checkpoint's scheme decides how activations are held"),
    no_effect("VLLM_CPU_SIM_MULTI_NUMA", "any number of ranks can share a NUMA node"),
    no_effect("VLLM_CPU_CI_ENV", "it is for vLLM's own tests"),
    no_effect("VLLM_CPU_SGL_KERNEL", "Piton has its own GEMM kernels"),
    no_effect("VLLM_CPU_MOE_PREPACK", "Piton always packs the weights"),
    no_effect("VLLM_ZENTORCH_WEIGHT_PREPACK", "Piton always packs the weights"),
)
