"""A CPU emulation of torch_npu. It checks how Piton calls Ascend's operators, and nothing more.

`import torch_npu` resolves to `module.py`. Its tensors have the device type npu but live in host
memory. Each vendor operator goes through the real wheel's schema and shape function, rejects what
its documentation rules out, and computes the documented formula. Nothing here imports Piton.
"""
