"""Many minutes of load, on one server, on a P/D pair, and on a fleet with faults: `make soak`."""
