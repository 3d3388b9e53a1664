"""Loads into tensors that exist already."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from ._reading import Part, Reader


def _identity(tensor: Any) -> object:
    is_real = isinstance(tensor, torch.Tensor) and tensor.data_ptr()
    return (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()) if is_real else id(tensor)


def _is_plain(module: torch.nn.Module, state: Mapping[str, Any]) -> bool:
    """Whether `load_state_dict` would only fill these tensors, with no hooks or custom loading."""
    own = {_identity(tensor) for tensor in (*module.parameters(), *module.buffers())}
    return all(_identity(tensor) in own for tensor in state.values()) and not any(
        part._load_state_dict_pre_hooks
        or part._load_state_dict_post_hooks
        or type(part)._load_from_state_dict is not torch.nn.Module._load_from_state_dict
        for part in module.modules()
    )


def _untied(names: Iterable[str], state: Mapping[str, Any], loaded: Iterable[str]) -> list[str]:
    """The names whose tensors are not views of a loaded tensor."""
    same = {_identity(state[name]) for name in loaded}
    tensors = [state[name] for name in loaded if isinstance(state[name], torch.Tensor)]
    whole = {
        it.data_ptr() for it in tensors if it.nbytes == it.untyped_storage().nbytes() and it.is_contiguous()
    }

    def is_covered(tensor: Any) -> bool:
        base = tensor.untyped_storage().data_ptr() if isinstance(tensor, torch.Tensor) else 0
        return _identity(tensor) in same or (base != 0 and base in whole)

    return [name for name in names if name not in state or not is_covered(state[name])]


def fill(
    model: torch.nn.Module | Mapping[str, torch.Tensor],
    parts: Sequence[Part],
    reader: Reader,
    strict_for: str | None,
    wants_all: bool,
) -> tuple[list[str], list[str]]:
    """Returns the missing and unexpected names. If `strict_for` names a file, any such name is an error."""
    state = model.state_dict() if isinstance(model, torch.nn.Module) else model
    found = [part for part in parts if part.entry.name in state]

    def check_names(missing: Iterable[str], unexpected: list[str]) -> tuple[list[str], list[str]]:
        missing = _untied(missing if wants_all else (), state, [part.entry.name for part in found])
        if strict_for is not None and (missing or unexpected):
            raise RuntimeError(f"{strict_for!r} does not match: missing {missing}, unexpected {unexpected}")
        return missing, unexpected

    if isinstance(model, torch.nn.Module) and not _is_plain(model, state):
        return check_names(*model.load_state_dict(dict(reader.read(parts)), strict=False))

    for _, entry, box, _ in found:
        target = state[entry.name]
        if tuple(target.shape) != tuple(box.lengths) or target.is_meta:
            has = f"shape {tuple(target.shape)} on {target.device}"
            raise RuntimeError(
                f"tensor {entry.name!r} needs memory of shape {tuple(box.lengths)}, and has {has}"
            )
    mismatches = check_names(state, [part.entry.name for part in parts if part.entry.name not in state])
    # Tied tensors that are stored twice are read once.
    once = {_identity(state[part.entry.name]): part._replace(target=state[part.entry.name]) for part in found}
    for _ in reader.read(list(once.values())):
        pass
    return mismatches
