"""Engines that the `piton` command starts: `explain` and the self-test."""
