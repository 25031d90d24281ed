def register_cell() -> None:
    from vllm_piton.mindspore import register

    register("GPT2LMHeadModel", "mindspore_gpt2.model:Gpt2")
