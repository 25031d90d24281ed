"""vLLM's entry point into Piton.

vLLM calls it twice while it is still importing itself, and ignores what it raises. So it only
chooses, and the platform reports whatever is wrong with the choice.
"""

from vllm_piton.devices import choose_device


def chosen_device() -> str:
    from vllm import platforms

    finders = (
        platforms.cuda_platform_plugin,
        platforms.rocm_platform_plugin,
        platforms.xpu_platform_plugin,
        platforms.tpu_platform_plugin,
    )
    return choose_device(lambda: any(find() for find in finders))


def platform_class() -> str | None:
    return None if chosen_device() == "off" else "vllm_piton.plugin.platform.PitonPlatform"
