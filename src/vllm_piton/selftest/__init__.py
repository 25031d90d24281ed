"""`piton doctor --selftest`: the device at hand against the references and transformers."""
