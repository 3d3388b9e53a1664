"""Turns rustdoc's JSON into the promises that a crate's public API makes, so that two can be compared."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# What is promised, and the details that must stay as they are.
Promise = tuple[str, str]

CAN_BUILD = "can be built or matched with all of its fields"
CAN_MATCH = "can be matched with no wildcard"
CAN_IMPLEMENT = "can be implemented"
# Of the traits that the compiler implements by itself, callers rely on these.
AUTO_TRAITS = "Send", "Sync", "Unpin"
# No caller can make use of these.
IGNORED_TRAITS = "Drop", "StructuralPartialEq"


class Crate:
    def __init__(self, file: Path) -> None:
        self.json = json.loads(file.read_bytes())
        self.promises = dict(self.of_item(file.stem, self.item(self.json["root"])))

    def item(self, number: int | None) -> Any:
        return self.json["index"].get(str(number))

    def name(self, number: int, written: str) -> str:
        """An item's crate and last name, which stay the same when it moves between private modules."""
        path = self.json["paths"].get(str(number), {}).get("path", written.split("::"))
        return str(path[0] if len(path) == 1 else f"{path[0]}::{path[-1]}")

    def show(self, value: Any, owner: str = "Self") -> str:
        """A type or a bound as text, with `owner` in place of `Self`."""
        if isinstance(value, list):
            return ", ".join(self.show(part, owner) for part in value)
        if not isinstance(value, dict):
            return owner if value == "Self" else "" if value in (None, False) else str(value)
        if "id" in value:
            arguments = self.show(value["args"], owner)
            return self.name(value["id"], value["path"]) + (f"<{arguments}>" if arguments else "")
        wrappers = "resolved_path", "generic", "primitive", "angle_bracketed", "args", "type"
        parts = ((key, self.show(part, owner)) for key, part in value.items())
        return " ".join(text if key in wrappers else f"{key}({text})" for key, text in parts if text)

    def of_item(self, path: str, item: Any, owner: str = "Self") -> Iterator[Promise]:
        [(kind, inner)] = item["inner"].items()
        is_closed = "non_exhaustive" not in item["attrs"]
        if kind == "function":
            yield from self.of_function(path, inner, owner)
        elif kind == "struct_field":
            yield path, self.show(inner, owner)
        else:
            parts = [inner.get("generics"), inner.get("type")] if isinstance(inner, dict) else []
            yield path, " ".join(filter(None, [kind, *(self.show(part, owner) for part in parts)]))
        if kind in ("struct", "enum", "union"):
            owner = self.name(item["id"], path)
            for block in inner["impls"]:
                yield from self.of_impl(path, self.item(block)["inner"]["impl"], owner)
        if kind == "module":
            yield from self.of_members(path, inner["items"], owner)
        elif kind in ("struct", "variant", "union"):
            yield from self.of_fields(path, inner.get("kind", {"union": inner}), is_closed, owner)
        elif kind == "enum":
            yield from self.of_members(path, inner["variants"], owner)
            if is_closed:
                yield f"{path} {CAN_MATCH}", self.names(inner["variants"])
        elif kind == "trait":
            yield from self.of_members(path, inner["items"], owner)
            required = [it for it in inner["items"] if not self.has_default(it)]
            yield f"{path} {CAN_IMPLEMENT}", f"{self.names(required)}; {self.show(inner['bounds'])}"

    def has_default(self, number: int) -> bool:
        [inner] = self.item(number)["inner"].values()
        return bool(inner.get("has_body"))

    def names(self, numbers: list[int]) -> str:
        return ", ".join(sorted(self.item(number)["name"] for number in numbers))

    def of_members(self, path: str, numbers: list[int], owner: str) -> Iterator[Promise]:
        for item in map(self.item, numbers):
            if not (use := item["inner"].get("use")):
                yield from self.of_item(f"{path}::{item['name']}", item, owner)
            elif not (target := self.item(use["id"])):
                name = "*" if use["is_glob"] else use["name"]
                yield f"{path}::{name}", f"a re-export of {self.name(use['id'], use['source'])}"
            else:
                yield from self.of_item(path if use["is_glob"] else f"{path}::{use['name']}", target)

    def of_function(self, path: str, function: Any, owner: str) -> Iterator[Promise]:
        signature, header = function["sig"], function["header"]
        words = [word for word in ("async", "unsafe") if header[f"is_{word}"]]
        inputs = self.show([kind for _, kind in signature["inputs"]], owner)
        output, generics = self.show(signature["output"], owner), self.show(function["generics"], owner)
        yield path, " ".join([*words, f"fn({inputs}) -> {output or '()'}", generics]).strip()
        if header["is_const"]:
            yield f"{path} is const", ""

    def of_fields(self, path: str, shape: Any, is_closed: bool, owner: str) -> Iterator[Promise]:
        [fields] = shape.values() if isinstance(shape, dict) else [[]]
        # In a tuple, None stands for a private field.
        numbers = fields if isinstance(fields, list) else fields["fields"]
        has_private = None in numbers or isinstance(fields, dict) and fields["has_stripped_fields"]
        yield from self.of_members(path, [number for number in numbers if number is not None], owner)
        if is_closed and not has_private:
            yield f"{path} {CAN_BUILD}", self.names(numbers)

    def of_impl(self, path: str, block: Any, owner: str) -> Iterator[Promise]:
        if not block["trait"]:
            yield from self.of_members(path, block["items"], owner)
            return
        trait = block["trait"]["path"].split("::")[-1]
        matters = trait in AUTO_TRAITS if block["is_synthetic"] else trait not in IGNORED_TRAITS
        if matters and not block["is_negative"] and not block["blanket_impl"]:
            types = (self.item(number)["inner"].get("assoc_type") for number in block["items"])
            header = f"{path}: impl {self.show(block['trait'], owner)} for {self.show(block['for'], owner)}"
            yield header, self.show([it["type"] for it in types if it], owner)


def promises(folder: Path) -> dict[str, str]:
    """What all the crates promise whose JSON is in the folder."""
    return {what: details for file in folder.glob("*.json") for what, details in Crate(file).promises.items()}


def breaks(old: dict[str, str], new: dict[str, str]) -> dict[str, str]:
    """Each old promise that no longer holds, and how it has changed."""
    return {
        what: f"was `{details}` and is `{new[what]}`" if what in new else "is gone"
        for what, details in sorted(old.items())
        if new.get(what) != details
    }
