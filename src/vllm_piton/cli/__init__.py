"""The `piton` command."""
