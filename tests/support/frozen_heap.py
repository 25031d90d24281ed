"""Importing this module freezes the current heap, so that the garbage collector skips it.

vLLM unfreezes and collects the whole heap when an engine starts and when it ends. Most of that heap
is imported modules, and walking them takes half the time of a tiny engine.
"""

import gc
from unittest import mock

gc.collect()
gc.freeze()
mock.patch.multiple(gc, freeze=lambda: None, unfreeze=lambda: None).start()
