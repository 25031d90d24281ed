"""Write the model `argv[1]` into the folder `argv[3]`, in llm-compressor's scheme `argv[2]`.

vLLM's CPU back end and zentorch quantize nothing at load time. This runs with llm-compressor's
packages in front of Piton's.
"""

import sys

from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier

if __name__ == "__main__":
    model, scheme, folder = sys.argv[1:]
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
    oneshot(model=model, recipe=recipe, output_dir=folder)
