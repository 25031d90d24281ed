"""`piton doctor --selftest`: checks this device against reference operators and transformers."""
