"""The `piton` command: `doctor`, `explain` and `proxy`."""
