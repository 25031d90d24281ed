"""In-process vLLM engines that the `piton` command starts, for `explain` and the self-test."""
