"""Computes a step's time on many cores from its trace on one, for `piton explain --cores`."""
