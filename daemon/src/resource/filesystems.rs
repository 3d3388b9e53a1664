//! Remembers each filesystem's type, since asking a network filesystem costs a call to its server.

use std::{collections::BTreeMap, io, os::fd::BorrowedFd};

use gpuferry_os::filesystem::{Kind, Type};
use parking_lot::RwLock;

/// Every container has mounts of its own, so the numbers would pile up.
const MAX_KNOWN: usize = 4096;

static KNOWN: RwLock<BTreeMap<u64, Type>> = RwLock::new(BTreeMap::new());

/// A filesystem that cannot say is treated as cautiously as one of an unknown type.
pub fn kind(found: Option<Type>) -> Kind {
    found.map_or(Kind::Other, Type::kind)
}

/// The type of the filesystem with this `st_dev`, on which `file` is. The first call for it can block.
pub fn type_of(filesystem: u64, file: BorrowedFd<'_>) -> Option<Type> {
    let known = KNOWN.read().get(&filesystem).copied();
    known.or_else(|| examine(filesystem, file).ok())
}

/// Asks the filesystem itself. This can block.
pub fn examine(filesystem: u64, file: BorrowedFd<'_>) -> io::Result<Type> {
    let (found, mut known) = (Type::of(file)?, KNOWN.write());
    if known.len() >= MAX_KNOWN {
        known.clear();
    }
    // After an unmount, a number with the major 0 can go to a network filesystem, whose writes would then not be
    // sent to the server. The reverse mistake costs only speed.
    if found.kind() == Kind::Local && rustix::fs::major(filesystem) == 0 {
        known.remove(&filesystem);
    } else {
        known.insert(filesystem, found);
    }
    Ok(found)
}

#[test]
fn a_number_that_a_local_filesystem_had_is_examined_again() {
    use std::os::fd::AsFd;

    let local = rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    let (other, number) = (std::fs::File::open("/proc").unwrap(), rustix::fs::makedev(0, 0xf_ffff));
    let kinds = [local.as_fd(), other.as_fd(), local.as_fd()].map(|file| kind(type_of(number, file)));
    assert_eq!(kinds, [Kind::Local, Kind::Other, Kind::Other]);
}
