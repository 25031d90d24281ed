"""Importing this hides all that exists from the garbage collector, for good.

vLLM collects the whole heap as an engine starts and as it ends, after thawing it. Most of that heap
is imported modules, and walking them takes half the time of a tiny engine.
"""

import gc
from unittest import mock

gc.collect()
gc.freeze()
mock.patch.multiple(gc, freeze=lambda: None, unfreeze=lambda: None).start()
