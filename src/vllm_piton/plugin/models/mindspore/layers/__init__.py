"""MindSpore Cells that compute on Piton's kernels. `vllm_piton.mindspore.layers` exports them."""
