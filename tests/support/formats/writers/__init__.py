"""One module for each tool. They run in the process of that tool, and not in the tests."""
