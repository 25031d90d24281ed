# The flags of `vllm serve` for piton@chat.service, without their dashes.
model: HuggingFaceTB/SmolLM2-360M-Instruct
host: 127.0.0.1
port: 8000
