"""Reads which files of a Rust crate import which."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import tree_sitter_rust
from tree_sitter import Language, Node, Parser

Name = tuple[str, ...]
Lookups = tuple[tuple[Name, str], ...]

PARSER = Parser(Language(tree_sitter_rust.language()))
PATHS = "scoped_identifier", "scoped_type_identifier"
WORDS = "identifier", "type_identifier", "crate", "self", "super", "metavariable"


@dataclass
class Module:
    file: Path
    # What each `use` brings into scope, as it is written.
    aliases: dict[str, Name] = field(default_factory=dict)
    globs: list[Name] = field(default_factory=list)
    items: set[str] = field(default_factory=set)
    # Each path that the code names, and its line. A re-export counts only if the code also names it.
    mentions: list[tuple[Name, int]] = field(default_factory=list)


def text(node: Node | None) -> str:
    return (node and node.text or b"").decode()


def words(node: Node | None) -> Name:
    return tuple(filter(None, "".join(text(node).split()).split("::")))


def imported(node: Node, prefix: Name = ()) -> Iterator[tuple[str, Name]]:
    """The name that each leaf of a `use` tree brings into scope, and its path."""
    path = prefix + words(node.child_by_field_name("path"))
    if node.type == "use_as_clause":
        yield text(node.child_by_field_name("alias")), path
    elif node.type in ("scoped_use_list", "use_list"):
        for child in (node.child_by_field_name("list") or node).named_children:
            yield from imported(child, path)
    elif not node.is_extra:
        path = prefix if prefix and text(node) == "self" else prefix + words(node)
        yield path[-1], path


def is_for_tests(node: Node) -> bool:
    before = node.prev_named_sibling
    while before and (before.type == "attribute_item" or before.is_extra):
        if text(before) in ("#[cfg(test)]", "#[test]") or text(before).startswith("#[tokio::test"):
            return True
        before = before.prev_named_sibling
    return False


class Crate:
    """Unit tests are left out, since they may join several layers."""

    def __init__(self, root: Path) -> None:
        self.modules: dict[Name, Module] = {}
        self.read_file((), root, root.parent)

    def read_file(self, name: Name, file: Path, folder: Path) -> None:
        self.modules[name] = Module(file)
        self.read_children(name, PARSER.parse(file.read_bytes()).root_node, folder)

    def read_children(self, name: Name, parent: Node, folder: Path) -> None:
        module = self.modules[name]
        for node in parent.children:
            line = node.start_point.row + 1
            if node.type.endswith(("_item", "_declaration")) and is_for_tests(node):
                continue
            if node.type == "mod_item":
                self.read_module(name, node, folder)
            elif node.type == "use_declaration":
                is_export = node.children[0].type == "visibility_modifier"
                for alias, path in imported(node.child_by_field_name("argument") or node):
                    if alias == "*":
                        module.globs.append(path := path[:-1])
                    else:
                        module.aliases[alias] = path
                    module.mentions += [] if is_export else [(path, line)]
            elif node.type in PATHS and "<" not in text(node):
                module.mentions.append((words(node), line))
            elif node.type in WORDS:
                # The arguments of a macro are plain tokens, so a path there is put together again.
                path, after = words(node), node.next_sibling
                while after and text(after) == "::" and after.next_sibling:
                    path, after = path + words(after.next_sibling), after.next_sibling.next_sibling
                # Any other word is taken for a local variable.
                is_name = path[0] in module.aliases or path[0][0].isupper() or len(path) > 1
                is_call = text(after).startswith("(")
                if (is_name or is_call) and text(node.prev_sibling) not in ("::", ".", "fn"):
                    module.mentions.append((path, line))
            elif node.type != "visibility_modifier":
                if node.type.endswith("_item") and parent.type == "source_file":
                    module.items.add(text(node.child_by_field_name("name")))
                self.read_children(name, node, folder)

    def read_module(self, parent: Name, node: Node, folder: Path) -> None:
        word = text(node.child_by_field_name("name"))
        name, inside = (*parent, word), folder / word
        if body := node.child_by_field_name("body"):
            self.modules[name] = Module(self.modules[parent].file)
            self.read_children(name, body, inside)
        elif '#[path = "' not in text(node.prev_named_sibling):
            file = inside.with_suffix(".rs")
            self.read_file(name, file if file.exists() else inside / "mod.rs", inside)

    def definer(self, start: Name, path: Name, seen: Lookups = ()) -> Name | None:
        """The module that defines what a path names, through any re-exports, if it is in this crate."""
        if not path:
            return start
        if (start, path[0]) in seen:
            return None
        first, rest, module, seen = path[0], path[1:], self.modules[start], (*seen, (start, path[0]))
        steps = {"crate": (), "$crate": (), "self": start, "super": start[:-1]}
        if (inner := steps.get(first, (*start, first))) in self.modules:
            return self.definer(inner, rest, seen[:-1])
        if first in module.aliases:
            return self.definer(start, module.aliases[first] + rest, seen)
        if first in module.items:
            return start
        found = (self.definer(start, glob + path, seen) for glob in module.globs)
        return next((name for name in found if name is not None), None)

    def imports(self) -> Iterator[tuple[Path, Path, int]]:
        """The importing file, the imported file, and the line."""
        for name, module in self.modules.items():
            for path, line in module.mentions:
                if (definer := self.definer(name, path)) is not None:
                    yield module.file, self.modules[definer].file, line
