"""The type of `load_model`'s missing names."""

from collections.abc import Callable, Iterable, MutableSet, Set
from typing import Any

from ._errors import both


class Names(list[str], MutableSet[str]):
    """A list that also works as a set. The safetensors library documents a list here, and returns a set."""

    __le__, __lt__, __ge__, __gt__ = Set.__le__, Set.__lt__, Set.__ge__, Set.__gt__  # type: ignore[assignment]

    @classmethod
    def _from_iterable(cls, names: Iterable[Any]) -> set[Any]:
        return set(names)

    def __eq__(self, other: object) -> bool:
        return set(self) == other if isinstance(other, Set) else list(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def add(self, value: str) -> None:
        self.update([value])

    def remove(self, value: str) -> None:
        if value not in self:
            raise both(KeyError, ValueError)(value)
        super().remove(value)

    def discard(self, value: str) -> None:
        self.difference_update([value])

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Provides the named methods of a set, such as `issubset` and `update`."""
        method = getattr(set, name) if not name.startswith("_") else object.__getattribute__(self, name)

        def call(*others: Iterable[Any]) -> Any:
            result = method(names := set(self), *others)
            self[:] = [*(it for it in self if it in names), *names.difference(self)]
            return result

        return call
