"""The comparison of Rust APIs, on a small crate that is made up here."""

import pytest
import rust_api
from releases import HERE
from support import run

CRATE = """
mod inner {
    #[derive(Clone)]
    pub struct Client(u8);
    impl Client {
        pub fn read(&self, offset: u64) -> Option<Self> { None }
    }
}
pub use inner::Client;
pub struct Plain { pub len: u32 }
#[non_exhaustive]
pub struct Open { pub size: u32 }
pub enum Route { Host, Staged(u8) }
pub trait Sink { fn put(&self); }
"""
BREAKS = [
    ("pub use inner::Client;", "", "Client::read"),
    ("pub fn read", "pub(crate) fn read", "Client::read"),
    ("pub fn read", "pub unsafe fn read", "Client::read"),
    ("offset: u64", "offset: u32", "Client::read"),
    ("&self, offset", "&mut self, offset", "Client::read"),
    ("Option<Self>", "Option<u8>", "Client::read"),
    ("#[derive(Clone)]", "", "Client: impl core::Clone for sample::Client"),
    ("Client(u8)", "Client(std::rc::Rc<u8>)", "Client: impl core::Send for sample::Client"),
    ("pub len: u32", "pub len: u64", "Plain::len"),
    ("pub len: u32", "pub len: u32, hidden: u8", f"Plain {rust_api.CAN_BUILD}"),
    ("Host,", "Host, Gds,", f"Route {rust_api.CAN_MATCH}"),
    ("Staged(u8)", "Staged(i8)", "Route::Staged::0"),
    ("fn put(&self);", "fn put(&self); fn flush(&self);", f"Sink {rust_api.CAN_IMPLEMENT}"),
]
HARMLESS = [
    ("inner", "moved"),
    ("offset", "position"),
    ("Option<Self>", "Option<Client>"),
    ("pub size: u32", "pub size: u32, pub more: u8"),
    ("fn put(&self);", "fn put(&self); fn flush(&self) {}"),
    ("pub struct Plain", "pub fn added() {} pub struct Plain"),
]


def promises(folder, source):
    (folder / "sample.rs").write_text(source)
    run(HERE / "rustdoc-json", "--edition=2024", "sample.rs", cwd=folder, API_FOLDER=str(folder))
    return rust_api.promises(folder)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return promises(tmp_path_factory.mktemp("released"), CRATE)


@pytest.mark.parametrize(("old", "new", "broken"), BREAKS)
def test_a_break_is_named(released, tmp_path, old, new, broken):
    assert f"sample::{broken}" in rust_api.breaks(released, promises(tmp_path, CRATE.replace(old, new)))


@pytest.mark.parametrize(("old", "new"), HARMLESS)
def test_a_move_or_an_addition_is_no_break(released, tmp_path, old, new):
    assert old in CRATE and rust_api.breaks(released, promises(tmp_path, CRATE.replace(old, new))) == {}
