"""The Ascend NPU device, built on the stock operators of torch_npu."""
