"""An example package that registers a MindSpore GPT-2 with Piton."""


def register_cell() -> None:
    """Register the Cell for GPT-2's architecture. vLLM calls this through the entry point."""
    from vllm_piton.mindspore import register

    register("GPT2LMHeadModel", "mindspore_gpt2.model:Gpt2")
