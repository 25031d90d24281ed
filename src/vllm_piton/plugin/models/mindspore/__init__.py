"""The worker's side of `--model-impl mindspore`: runs a MindSpore Cell as a vLLM model."""
