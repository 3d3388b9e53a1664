"""Chooses the data files that a save removes once it has committed.

A file goes only with proof that nobody needs it: either the replaced metadata named it, or its save has
ended without a commit. Any other file may be part of a save that another host or program is making.
"""

import logging
import os
import pickle
import re
from collections.abc import Iterable
from pathlib import Path

from ._claims import Claim, tag_of

_DATA_FILE = re.compile(rb"__\d{1,9}_[-\w]{1,200}\.distcp")
_METADATA = re.compile(r"(__\d+)?\.metadata")
# Nobody writes a file of such a name twice. The stock writer uses its names again, in place.
_UNIQUE = re.compile(r"_[0-9a-f]{32}\.distcp$")

_reported: set[Path] = set()


def _named_by(metadata: Path) -> set[str]:
    """The data files of a checkpoint. Its metadata is not unpickled, which is slow and could run code."""
    try:
        pickled = metadata.read_bytes()
    except FileNotFoundError:
        return set()

    def is_whole_string(found: re.Match[bytes]) -> bool:
        length = len(found[0])
        opcodes = pickle.SHORT_BINUNICODE + bytes([length]), pickle.BINUNICODE + length.to_bytes(4, "little")
        return pickled.endswith(opcodes, 0, found.start())

    return {found[0].decode() for found in _DATA_FILE.finditer(pickled) if is_whole_string(found)}


def _replaced(metadata: Path, files: set[str]) -> set[str]:
    """The files that go with the metadata when it is replaced."""
    if not metadata.exists():
        return set()
    committed, is_link = metadata.stat().st_mtime_ns, metadata.is_symlink()

    def goes(path: Path) -> bool:
        # Metadata behind a link lives on, and needs the real files that it names.
        if is_link and not path.is_symlink():
            return False
        return bool(_UNIQUE.search(path.name)) or _is_unchanged_since(path, committed)

    return {name for name in _named_by(metadata) & files if goes(metadata.with_name(name))}


def _is_unchanged_since(path: Path, time_ns: int) -> bool:
    try:
        # Opening the file makes a network filesystem fetch its attributes again.
        with open(path, "rb", buffering=0) as file:
            return os.fstat(file.fileno()).st_mtime_ns <= time_ns
    except OSError:
        return False


def find(claim: Claim, replaced: list[Path], own: set[str]) -> list[Path]:
    """The files to remove after a commit that replaces these metadata files, and refers to `own`.

    Call it before the commit: a save that commits later then still has its marker.
    """
    folder = claim.folder
    try:
        files = {it for it in os.listdir(folder) if it.startswith(claim.prefix) and it.endswith(".distcp")}
        files -= own
        saving = claim.processes_still_saving()
        if not files:
            return []
        for name in _other_metadata(claim, replaced):
            files -= _named_by(folder / name)
        gone = {name for metadata in replaced for name in _replaced(metadata, files)}
        # If its daemon restarts, a save that has not heard of its commit writes the same metadata again.
        if any(map(claim.is_committing, {tag.process for tag in map(tag_of, gone) if tag})):
            return []
    except OSError:
        # A directory or metadata that cannot be read proves nothing.
        return []
    tags = {name: tag_of(name) for name in files - gone}
    ours = {name: tag for name, tag in tags.items() if tag and tag.view == claim.tag.view}
    if not any(metadata.is_symlink() for metadata in replaced):
        gone |= {name for name, tag in ours.items() if tag.process not in saving}
    _report(folder, tags.keys() - ours.keys())
    return [folder / name for name in gone]


def _other_metadata(claim: Claim, replaced: list[Path]) -> set[str]:
    """The checkpoints that stay in the directory, and may name files with this save's prefix."""
    names = filter(_METADATA.fullmatch, os.listdir(claim.folder))
    relevant = {
        name for name in names if name == ".metadata" or name.replace(".", "_").startswith(claim.prefix)
    }
    return relevant - {metadata.name for metadata in replaced}


def _report(folder: Path, kept: Iterable[str]) -> None:
    if folder in _reported:
        return
    # The stock writer leaves an empty file for each thread that had no work.
    if names := sorted(name for name in kept if _has_bytes(folder / name)):
        _reported.add(folder)
        logging.getLogger("gpuferry").warning(
            "gpuferry: %r has data files that are not part of the new checkpoint (%d, such as %r). They were "
            "kept, since another host or program may be writing them; delete them when no save is running",
            str(folder),
            len(names),
            names[0],
        )


def _has_bytes(path: Path) -> bool:
    try:
        return path.stat().st_size > 0
    except OSError:
        return False
