"""LoRA: reading adapters, matching them to the model's layers, and holding them in device slots."""
