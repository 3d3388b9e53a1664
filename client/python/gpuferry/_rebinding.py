"""Runs a library's own function with some of its helpers replaced, without patching the library."""

import inspect
import types
from collections.abc import Callable
from typing import Any


def with_globals(function: Callable[..., Any], **replaced: object) -> Callable[..., Any]:
    """A copy of a function, without its decorators, that sees other values for some names of its module."""
    own: Any = inspect.unwrap(function)
    copy = types.FunctionType(
        own.__code__, own.__globals__ | replaced, None, own.__defaults__, own.__closure__
    )
    copy.__kwdefaults__ = own.__kwdefaults__
    return copy
