"""Every pair of features that `plugin/conflicts.py` allows, in a few dozen engines."""
