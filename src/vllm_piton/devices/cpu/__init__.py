"""The CPU device, on the kernels in csrc/."""
