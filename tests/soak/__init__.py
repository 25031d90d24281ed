"""Mixed load for many minutes, on one server and on a P/D pair: `make soak`."""
