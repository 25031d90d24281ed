"""Finds the vLLM object on whose behalf a platform hook is running.

This is Piton's only look at the call stack. vLLM passes neither the `EngineArgs` nor the
`LLMEngine` to any extension point. No start-up check may depend on this module.
"""

import inspect
from collections.abc import Callable
from typing import Any


def calling_instance(method: Callable[..., Any]) -> Any:
    """Return `self` of the innermost running call of `method` on this thread, or None."""
    code, frame = inspect.unwrap(method).__code__, inspect.currentframe()
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame and frame.f_locals["self"]
