"""Loads into a model's existing tensors, with the result that the safetensors library gives."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from .._storages import version_incrementer
from ._names import Names
from ._plain import as_reported, plain_state
from ._reading import Part, Reader
from ._ties import agree, aliases, by_storage, identity, overlapping, repeats_elements

_TO_EMPTY = "call the model's to_empty(device=...) first, or load_state_dict(load_file(...), assign=True)"


class Filler:
    """`wants_all` is false if the caller chose some tensors, so that the others do not count as missing."""

    def __init__(self, reader: Reader, path: str, parts: Sequence[Part], strict: bool, wants_all: bool):
        self._reader, self._path, self._strict, self._wants_all = reader, path, strict, wants_all
        self._parts = {part.entry.name: part for part in parts}

    def fill(self, model: Any) -> tuple[list[str], list[str]]:
        """Returns the missing and the unexpected names."""
        is_dict = isinstance(model, Mapping) and not hasattr(model, "load_state_dict")
        state = model if is_dict else plain_state(model, self._parts)
        if state is None:
            return self._call_load_state_dict(model)
        targets = {name: self._target(name, it) for name, it in state.items() if name in self._parts}
        unexpected = [name for name in self._parts if name not in state]
        unexpected = unexpected if is_dict else as_reported(model, unexpected)
        missing = [name for name in state if name not in self._parts]
        shared = overlapping(targets)
        self._check_overlaps(state, shared)
        names = self._check_names(state, aliases(state, self._parts), missing, unexpected, is_dict)
        self._read_into(targets, shared)
        return names

    def _call_load_state_dict(self, model: Any) -> tuple[list[str], list[str]]:
        loaded, state = dict(self._reader.read(list(self._parts.values()))), model.state_dict()
        ties, had_meta = aliases(state, self._parts), any(map(_is_meta, state.values()))
        stored = {name: state[name] for names in by_storage(state) for name in names if name in self._parts}
        self._check_overlaps(state, overlapping(stored))
        missing, unexpected = model.load_state_dict(loaded, strict=False)
        # PyTorch only warns that it cannot copy into a meta tensor, but the model may have replaced them.
        for name, tensor in model.state_dict().items() if had_meta else ():
            if _is_meta(tensor) and name not in missing:
                raise _on_meta(name)
        return self._check_names(state, ties, missing, unexpected, False)

    def _target(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        shape = tuple(self._parts[name].box.lengths)
        if tensor.is_meta:
            raise _on_meta(name)
        if tensor.shape == shape:
            return tensor
        # PyTorch loads a scalar from a tensor of one element, which is how its old versions stored one.
        if (tensor.shape, shape) == ((), (1,)):
            return tensor.detach().unsqueeze(0)
        raise RuntimeError(
            f"tensor {name!r} needs memory of shape {shape}, and has shape {tuple(tensor.shape)}; "
            f"build the model as it was when {self._path!r} was saved"
        )

    def _agree(self, state: Mapping[str, Any], names: Iterable[str]) -> bool:
        """Whether the file has the same values for these tensors wherever they share memory."""
        return agree([(state[name], self._reader.read_to_host(self._parts[name])) for name in names])

    def _check_overlaps(self, state: Mapping[str, Any], shared: Collection[str]) -> None:
        """Refuses to overwrite one loaded value with another, unless `_check_names` will report it."""
        for name in self._parts:
            if not isinstance(tensor := state.get(name), torch.Tensor) or tensor.layout != torch.strided:
                continue
            if repeats_elements(tensor) and tensor.nbytes != tensor.untyped_storage().nbytes():
                raise RuntimeError(f"the elements of tensor {name!r} share memory; clone it before loading")
        if not shared:
            return
        ties = aliases(state, self._parts)
        for names in by_storage({name: state[name] for name in sorted(shared) if name not in ties}):
            if len(names) > 1 and not self._agree(state, names):
                raise RuntimeError(
                    f"tensors {names} overlap in the model, and differ in {self._path!r}; clone them first"
                )

    def _check_names(
        self,
        state: Mapping[str, Any],
        ties: Mapping[str, str],
        missing: Iterable[str],
        unexpected: Iterable[str],
        is_dict: bool,
    ) -> tuple[list[str], list[str]]:
        """A tied name is not missing. If the file has it too, it is unexpected."""
        absent, extra = dict.fromkeys(missing), list(unexpected)
        repeated = [name for name in ties if name not in absent]
        lacking = Names(name for name in absent if name not in ties and self._wants_all)
        # `save_file` stores a tied tensor under each of its names, and such a file must load again.
        if is_dict or self._strict:
            repeated = [
                name
                for name in repeated
                if not ({name, ties[name]} <= self._parts.keys() and self._agree(state, (name, ties[name])))
            ]
        extra += repeated
        if self._strict and (lacking or extra):
            tied = "".join(f"; the model ties {name!r} to {ties[name]!r}" for name in repeated)
            raise RuntimeError(
                f"{self._path!r} does not match: missing {lacking}, unexpected {extra}{tied}; "
                "load it into the model that it was saved from, or pass strict=False"
            )
        return lacking, extra

    def _read_into(self, targets: Mapping[str, torch.Tensor], shared: Collection[str]) -> None:
        # A backward pass that saved any of these tensors must fail, and not use the new values.
        version_incrementer()(list(targets.values()))
        apart = [name for name in self._parts if name in targets and name not in shared]
        for _ in self._reader.read([self._parts[name]._replace(target=targets[name]) for name in apart]):
            pass
        # Where tensors share memory, the model's last one decides, so they are read in turn.
        in_turn = [name for name in targets if name in shared]
        last = {identity(targets[name]): name for name in in_turn}
        for name in in_turn:
            if last[identity(targets[name])] == name:
                self._reader.read_one(self._parts[name]._replace(target=targets[name]))


def _is_meta(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def _on_meta(name: str) -> RuntimeError:
    return RuntimeError(f"tensor {name!r} is on the meta device, and has no memory to load into; {_TO_EMPTY}")
