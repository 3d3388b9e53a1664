"""Fails on an import cycle, and on an import of a higher layer: check.py [SOURCE_FOLDER...]

The rule holds in every folder: no two of its files or subfolders may depend on each other, directly or
through others. A name belongs to the file that defines it, so a re-export hides nothing.
"""

import ast
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

from rust import Crate

Import = tuple[Path, Path, int]

# Each crate's or package's sources and, where it has named layers, those from top to bottom.
SOURCES = {
    "daemon/src": "server session dispatch drive transfer engine resource policy base",
    "client/src": "api run request daemons wire model",
    "cli": "",
    "client/c/src": "",
    "client/python/src": "",
    "client/python/gpuferry": "",
    "gpu/src": "",
    "gpu/cufile-sys/src": "",
    "os/src": "",
    "proto/src": "",
    "tests/cuda-double/src": "",
}


def python_imports(package: Path) -> Iterator[Import]:
    def find(*stems: Path) -> Path | None:
        files = (Path(f"{stem}{end}") for stem in stems for end in (".py", ".pyi", "/__init__.py"))
        return next((file for file in files if file.is_relative_to(package) and file.exists()), None)

    for file in package.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                start = file.parents[node.level - 1] if node.level else package.parent
                module = start.joinpath(*(node.module or "").split("."))
                targets = [find(module / alias.name, module) for alias in node.names]
            elif isinstance(node, ast.Import):
                targets = [find(package.parent.joinpath(*alias.name.split("."))) for alias in node.names]
            else:
                continue
            yield from ((file, target, node.lineno) for target in targets if target)


def cycles(imports: Iterable[Import]) -> Iterator[str]:
    # An import counts in the folder where the two paths part.
    folders = defaultdict[str, dict[str, dict[str, str]]](lambda: defaultdict(dict))
    for source, target, line in imports:
        folder = os.path.commonpath([source, target])
        ours, theirs = (path.relative_to(folder).parts[0] for path in (source, target))
        folders[folder][ours].setdefault(theirs, f"{source}:{line} imports {target}")
    for folder, graph in folders.items():
        while True:
            try:
                TopologicalSorter(graph).prepare()
                break
            except CycleError as error:
                steps = list(pairwise(reversed(error.args[1])))
                yield f"{folder} has an import cycle:" + "".join(f"\n  {graph[a][b]}" for a, b in steps)
                del graph[steps[-1][0]][steps[-1][1]]


def upward_imports(folder: Path, layers: list[str], imports: Iterable[Import]) -> Iterator[str]:
    order = ["lib", *layers]

    def depth(file: Path) -> int:
        layer = file.relative_to(folder).parts[0].removesuffix(".rs")
        return order.index(layer) if layer in order else -1

    for file in sorted(folder.rglob("*.rs")):
        if depth(file) < 0 and "tests" not in file.relative_to(folder).with_suffix("").parts:
            yield f"{file} is in no layer; move it into one of: {', '.join(layers)}"
    for source, target, line in imports:
        if 0 <= depth(target) < depth(source):
            yield f"{source}:{line} imports {target}, which is in a higher layer"


def faults(folder: Path, layers: list[str]) -> list[str]:
    is_python = (folder / "__init__.py").exists()
    found = python_imports(folder) if is_python else Crate(folder / "lib.rs").imports()
    first_lines = {(source, target): line for source, target, line in sorted(found, reverse=True)}
    imports = sorted((*files, line) for files, line in first_lines.items() if files[0] != files[1])
    return [*(upward_imports(folder, layers, imports) if layers else ()), *cycles(imports)]


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - SOURCES.keys():
        sys.exit(f"check.py: {', '.join(unknown)} is not one of: {', '.join(SOURCES)}")
    found = [fault for name in sys.argv[1:] or SOURCES for fault in faults(Path(name), SOURCES[name].split())]
    sys.exit("\n".join(found) or None)
