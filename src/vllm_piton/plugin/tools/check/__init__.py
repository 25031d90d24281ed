"""`piton check`: whether a model will run, on which kernels and in how much memory."""
