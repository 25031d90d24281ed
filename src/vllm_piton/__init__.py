"""Piton, a hardware plugin for vLLM."""

import time

# No module of Piton's was read before this time.
IMPORTED_AT = time.time()
