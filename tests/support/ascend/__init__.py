"""An emulation of Ascend's operators on the CPU. It proves how Piton calls them, and nothing more.

`import torch_npu` gives `module.py`. Its tensors have the device type npu, over the host's memory.
Each vendor operator is called through the wheel's own schema and shape function, refuses what its
page rules out, and computes that page's formula. Nothing here imports Piton.
"""
