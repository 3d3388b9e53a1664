"""tests/layers/check.py, on small crates and packages that are made up here."""

import sys

import pytest
from support import ROOT, run

CHECK = ROOT / "tests/layers/check.py"
# The check knows these folders. Only the last has named layers.
CRATE, PACKAGE, LAYERED = "os/src", "client/python/gpuferry", "client/src"

# `a` uses `b`. Each case below adds a use of `a` to `b`.
ONE_WAY = {
    "lib.rs": "mod a; mod b; pub use a::Thing;",
    "a.rs": "use crate::b::helper; pub struct Thing; pub fn make() { helper() } pub const MAX: u8 = 1;",
    "b.rs": "pub fn helper() {}",
}
WAYS_BACK = {
    "direct": "use crate::a::Thing;",
    "nested list": "use crate::{a::{self as other}};",
    "re-export": "use crate::Thing;",
    "inline call": "fn f() { crate::a::make() }",
    "inline type": "fn f(_: Vec<super::a::Thing>) {}",
    "generic call": "fn f() { crate::a::Thing::<u8>::new() }",
    "macro argument": 'fn f() { println!("{}", crate::a::MAX) }',
    "macro body": "macro_rules! m { () => { $crate::a::make() }; }",
    "glob": "use crate::a::*;",
    "type through a glob": "use super::*; fn f(_: Thing) {}",
    "inline module": "mod inner { use crate::a::Thing; }",
}
LAYERS = {
    "lib.rs": "mod api; mod wire; mod model; pub use api::Client;",
    "api.rs": "use crate::model::Value; pub struct Client;",
    "wire/mod.rs": "pub struct Connection;",
    "model.rs": "pub struct Value;",
}


@pytest.fixture
def check(tmp_path):
    def check(folder, files, status):
        for name, text in files.items():
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / name).write_text(text)
        return run(sys.executable, CHECK, folder, status=status, cwd=tmp_path).stderr

    return check


@pytest.mark.parametrize("way", WAYS_BACK)
def test_a_cycle_fails_and_is_shown(check, way):
    assert check(CRATE, ONE_WAY, 0) == ""
    errors = check(CRATE, {"b.rs": f"{ONE_WAY['b.rs']}\n{WAYS_BACK[way]}"}, 1)
    assert "os/src/a.rs:1 imports os/src/b.rs" in errors and "os/src/b.rs:2 imports os/src/a.rs" in errors


def test_a_function_that_comes_through_a_glob_closes_a_cycle(check):
    files = {"lib.rs": "mod a; mod b; pub use a::*;", "b.rs": "use super::*; pub fn helper() { make() }"}
    assert "os/src/b.rs:1 imports os/src/a.rs" in check(CRATE, ONE_WAY | files, 1)


def test_a_cycle_through_a_third_file_fails(check):
    files = {"lib.rs": "mod a; mod b; mod c;", "b.rs": "pub fn helper() { crate::c::f() }"}
    assert check(CRATE, ONE_WAY | files | {"c.rs": "pub fn f() {}"}, 0) == ""
    assert check(CRATE, {"c.rs": "pub fn f() { crate::a::make() }"}, 1).count(" imports ") == 3


def test_a_cycle_between_folders_fails_though_no_files_form_one(check):
    files = {
        "lib.rs": "mod x; mod y;",
        "x/mod.rs": "pub mod high; pub mod low;",
        "y/mod.rs": "pub mod high; pub mod low;",
        "x/high.rs": "use crate::y::low::Low;",
        "y/high.rs": "",
        "x/low.rs": "pub struct Low;",
        "y/low.rs": "pub struct Low;",
    }
    assert check(CRATE, files, 0) == ""
    assert "os/src has an import cycle" in check(CRATE, {"y/high.rs": "use crate::x::low::Low;"}, 1)


def test_a_child_may_not_use_a_parent_that_uses_it(check):
    files = {
        "lib.rs": "mod x;",
        "x/mod.rs": "mod child; pub use child::Child; pub struct Parent;",
        "x/child.rs": "use super::Parent; pub struct Child;",
    }
    assert check(CRATE, files, 0) == ""
    uses_child = {"x/mod.rs": "mod child; pub use child::Child; pub struct Parent(Child);"}
    assert "os/src/x has an import cycle" in check(CRATE, uses_child, 1)


@pytest.mark.parametrize(
    "harmless",
    [
        "#[cfg(test)]\nmod tests { use crate::a::Thing; }",
        "/// Called by [`crate::a::make`].\nfn f() {}",
        'const TEXT: &str = "crate::a::make";',
        "use std::a::Thing;",
        "use super::*; fn f(thing: Other) { thing.make() }",
    ],
)
def test_unit_tests_comments_and_namesakes_are_no_imports(check, harmless):
    assert check(CRATE, ONE_WAY | {"b.rs": f"{ONE_WAY['b.rs']}\n{harmless}"}, 0) == ""


@pytest.mark.parametrize("upward", ["use crate::api::Client;", "use crate::Client;"])
def test_an_upward_import_fails_though_it_closes_no_cycle(check, upward):
    assert check(LAYERED, LAYERS, 0) == ""
    expected = "client/src/wire/mod.rs:1 imports client/src/api.rs, which is in a higher layer\n"
    assert check(LAYERED, {"wire/mod.rs": upward}, 1) == expected


def test_a_file_in_no_layer_fails(check):
    files = LAYERS | {"lib.rs": f"{LAYERS['lib.rs']} mod stray;", "stray.rs": ""}
    assert check(LAYERED, files, 1).startswith("client/src/stray.rs is in no layer")


@pytest.mark.parametrize(
    "way_back",
    [
        "from ._a import make",
        "from . import _a",
        "from . import make",
        "def f():\n    from ._a import make",
        "import gpuferry._a",
        "from gpuferry._a import make",
    ],
)
def test_a_cycle_in_a_python_package_fails(check, way_back):
    files = {"__init__.py": "from ._a import make", "_a.py": "from ._b import helper", "_b.py": "import os"}
    assert check(PACKAGE, files, 0) == ""
    assert "client/python/gpuferry has an import cycle" in check(PACKAGE, {"_b.py": way_back}, 1)
