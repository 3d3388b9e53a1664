"""The switch behind `gpuferry run`, GPUFERRY=1 and `gpuferry.install()`: what it replaces, and how.

It is outside the package because every Python of a job imports it at start-up. It imports nothing more until
the job itself imports one of the libraries in the table.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# For each module: the file in `gpuferry/_switch` that has the replacements, and the attributes that are
# replaced. A replacement is made by the function that is named like its attribute, which is given the
# original.
_LIGHTNING = "_lightning", ["_atomic_save"]
REPLACED = {
    "torch": (
        "_torch",
        [
            f"serialization.{name}"
            for name in ("_open_zipfile_writer", "_load", "_legacy_save", "_legacy_load")
        ],
    ),
    "torch.distributed.checkpoint": (
        "_checkpoint",
        [
            "FileSystemWriter.write_data",
            "FileSystemWriter.stage",
            "FileSystemReader.prepare_global_plan",
            "FileSystemReader.read_data",
            "async_save",
        ],
    ),
    "safetensors": ("_safetensors", ["safe_open"]),
    "safetensors.torch": ("_safetensors", ["save_file"]),
    "lightning.fabric.utilities.cloud_io": _LIGHTNING,
    "lightning_fabric.utilities.cloud_io": _LIGHTNING,
    # DeepSpeed's ops are replaced as `gpuferry.deepspeed.install()` replaces them.
    "deepspeed.ops.op_builder": ("_deepspeed", []),
}

# The first and the last release of each library whose internals are known. Any other is left as it is.
KNOWN: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {
    "torch": ((2, 4), (2, 16)),
    "safetensors": ((0, 4, 5), (0, 8)),
    "lightning": ((2, 0), (2, 6)),
    "lightning_fabric": ((2, 0), (2, 6)),
    "deepspeed": ((0, 19), (0, 20)),
}

_is_installed = False


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


def start() -> None:
    """Does what the environment asks for. `gpuferry.pth` calls this as Python starts."""
    if is_on("GPUFERRY_DEEPSPEED"):
        __import__("gpuferry.deepspeed").deepspeed.install()
    if is_on("GPUFERRY"):
        install()


def install() -> None:
    """Sends safetensors, `torch.save`, `torch.load`, distributed checkpoints and DeepSpeed's aio through the
    daemon, in this process and in those that it starts. Call it before or after importing those libraries."""
    global _is_installed
    os.environ["GPUFERRY"] = "1"
    if _is_installed:
        return
    _is_installed = True
    if folder := os.environ.get("GPUFERRY_REPORT"):
        # This tells the report that the job has the package. The job may outlive the report's folder.
        try:  # noqa: SIM105
            open(os.path.join(folder, "started"), "ab").close()
        except OSError:
            pass
    for name in REPLACED:
        when_imported(name, _patch)


def _patch(module: ModuleType) -> None:
    """Replaces all of a module's attributes in the table, or none."""
    import functools
    import importlib
    import logging
    import re

    from gpuferry._report import note

    (file, paths), library = REPLACED[module.__name__], module.__name__.partition(".")[0]
    try:
        makers = importlib.import_module(f"gpuferry._switch.{file}")
        version = makers.version_of(module) if library == "deepspeed" else sys.modules[library].__version__
        first, last = KNOWN[library]
        numbers = tuple(map(int, re.findall("[0-9]+", version)[:3]))
        if numbers < first or numbers[:2] > last:
            raise NotImplementedError(f"{library} {version} is unknown to this release of gpuferry")
        changes = []
        for path in paths:
            *owners, name = path.split(".")
            stock = getattr(owner := functools.reduce(getattr, owners, module), name)
            changes.append((owner, name, stock, getattr(makers, name)(stock)))
        if not paths:
            makers.patch(module)
    except Exception as error:
        why = (
            str(error) if isinstance(error, NotImplementedError) else f"its internals are unknown: {error!r}"
        )
        logging.getLogger("gpuferry").warning("gpuferry: %s is left as it is, since %r", module.__name__, why)
        return note(library, why, count=0)
    for owner, name, stock, replacement in changes:
        if not isinstance(stock, type):
            functools.update_wrapper(replacement, stock)
        setattr(owner, name, replacement)
    _rebind({id(stock): replacement for _, _, stock, replacement in changes})


def _rebind(replacements: dict[int, object]) -> None:
    """Reaches the modules that already have an original by `from ... import`, under whatever name."""
    for module in list(sys.modules.values()):
        # Asking a lazy module for its variables in the usual way would import it.
        if issubclass(type(module), type(sys)):
            variables = object.__getattribute__(module, "__dict__")
            if not replacements.keys().isdisjoint(map(id, list(variables.values()))):
                found = [(name, id(value)) for name, value in list(variables.items())]
                variables.update((name, replacements[key]) for name, key in found if key in replacements)


class _Finder:
    """Has the other finders find a module, and adds calls to the end of its import."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = {}
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another finder of this kind asks all the others too, including this one.
        if name not in self.waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._finding.remove(name)
        loader: Any = spec and spec.loader
        if hasattr(loader, "exec_module"):
            execute = loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                # One loader may serve many modules.
                for call in self.waiting.pop(module.__name__, ()):
                    call(module)

            loader.exec_module = execute_and_call
        return spec


_finder = _Finder()


def when_imported(name: str, call: Callable[[ModuleType], None]) -> None:
    """Calls with the module now if it has been imported, and otherwise as soon as it has."""
    if (module := sys.modules.get(name)) is not None:
        return call(module)
    _finder.waiting.setdefault(name, []).append(call)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
