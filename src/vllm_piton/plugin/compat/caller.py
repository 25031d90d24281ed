"""Finds the vLLM object on whose behalf a platform hook is running.

This is Piton's only look at the call stack. vLLM passes neither the `EngineArgs` nor the
`LLMEngine` to any extension point, and has none for experts without a gate. No start-up check
may depend on this module.
"""

import inspect
from collections.abc import Callable
from typing import Any


def is_called_by(qualified_name: str) -> bool:
    """Return whether the function that asks was called directly by the function of this name."""
    frame: Any = inspect.currentframe()
    return frame.f_back.f_back.f_code.co_qualname == qualified_name


def calling_instance(method: Callable[..., Any]) -> Any:
    """Return `self` of the innermost running call of `method` on this thread, or None."""
    code, frame = inspect.unwrap(method).__code__, inspect.currentframe()
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame and frame.f_locals["self"]
