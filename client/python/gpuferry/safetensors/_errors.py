"""Errors that both the safetensors library's users and gpuferry's can catch by the class that they expect."""

import builtins
from typing import TYPE_CHECKING

_LibraryError = Exception
if not TYPE_CHECKING:
    try:
        from safetensors import SafetensorError as _LibraryError
    except ImportError:
        _LibraryError = Exception


class SafetensorError(ValueError, _LibraryError):
    """A file or an argument is bad. If the safetensors library is installed, this subclasses its error."""


_made: dict[tuple[type[Exception], type[Exception]], type[Exception]] = {}


def both(first: type[Exception], second: type[Exception]) -> type[Exception]:
    """A subclass of two errors, each of which is built in or is `SafetensorError`."""
    if issubclass(first, second) or issubclass(second, first):
        return first if issubclass(first, second) else second
    if (bases := (first, second)) not in _made:
        # Without its own `__str__`, a subclass of KeyError would print its message in quotes.
        members = {"__module__": __name__, "__str__": first.__str__}
        _made.setdefault(bases, type(f"{first.__name__}_{second.__name__}", bases, members))
    return _made[bases]


def also(error: Exception, second: type[Exception]) -> Exception:
    """A copy of an error that is an instance of `second` too."""
    first = next(it for it in type(error).__mro__ if it.__module__ == "builtins" or it is SafetensorError)
    # Unlike `args`, the arguments for pickle include an OSError's file name.
    copy = both(first, second)(*error.__reduce__()[1])
    vars(copy).update(vars(error))
    return copy


def __getattr__(name: str) -> type[Exception]:
    """Finds the classes of `both` for pickle, which carries a worker's error to its parent."""
    known = vars(builtins) | {"SafetensorError": SafetensorError}
    first, _, second = name.partition("_")
    if first.endswith("Error") and first in known and second in known:
        return both(known[first], known[second])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
