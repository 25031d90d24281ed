"""Every pair of features that `plugin/config/conflicts.py` allows, in a few dozen engines."""
