"""One module per quantization tool. Each runs in the tool's own process, not in pytest's."""
