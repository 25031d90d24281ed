"""LoRA adapters: their files, their places in a model, and their slots on the device."""
