"""Ascend NPUs, on the stock operators of torch_npu."""
