"""Which device this process uses. It is safe to import while vLLM is importing itself."""

from vllm_piton.devices import choose_device

ON_RAY_WORKER = "PITON_ON_RAY_WORKER"


def chosen_device() -> str:
    from vllm import platforms

    finders = (
        platforms.cuda_platform_plugin,
        platforms.rocm_platform_plugin,
        platforms.xpu_platform_plugin,
        platforms.tpu_platform_plugin,
    )
    return choose_device(lambda: any(find() for find in finders))
