"""A stand-in for CANN that computes nothing and logs every call, under the real torch-npu wheel.

The wheel's own allocator, formats, graphs and process groups run unchanged. So the log shows what a
step costs (kernels, syncs, copies, memory), and that the wheel accepts Piton's calls. It shows no
value and no time: whatever an operator leaves on the NPU reads as zeros.
"""
