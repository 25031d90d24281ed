"""Mixed load for many minutes, on one server and on a split pair: `make soak`."""
