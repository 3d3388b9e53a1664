//! Tells local filesystems from network ones, by the type that `statfs` reports.
//!
//! A device number cannot tell them apart: Lustre's is a hash, and btrfs, ZFS and tmpfs have the major number 0,
//! as NFS does.

use std::{fmt, io, os::fd::AsFd};

/// Where a filesystem keeps its data.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// On this host alone. All its mounts here share one page cache and one set of locks.
    Local,
    /// On a server, or on drives that other hosts mount too. FUSE counts, since it usually fronts a server.
    Network,
    /// The type does not say: it is unknown, or is stacked on other filesystems.
    Other,
}

const FUSE: u32 = 0x6573_5546;
const OVERLAY: u32 = 0x794c_7630;

const TYPES: [(u32, &str, Kind); 23] = [
    (0xef53, "ext4", Kind::Local),
    (0x5846_5342, "xfs", Kind::Local),
    (0x9123_683e, "btrfs", Kind::Local),
    (0xf2f5_2010, "f2fs", Kind::Local),
    (0x2fc1_2fc1, "zfs", Kind::Local),
    (0xca45_1a4e, "bcachefs", Kind::Local),
    (0x0102_1994, "tmpfs", Kind::Local),
    (0x6969, "nfs", Kind::Network),
    (0x0bd0_0bd0, "lustre", Kind::Network),
    (0x4750_4653, "gpfs", Kind::Network),
    (0x1983_0326, "beegfs", Kind::Network),
    (0x1803_1977, "wekafs", Kind::Network),
    (0xaad7_aaea, "panfs", Kind::Network),
    (0x00c3_6400, "ceph", Kind::Network),
    (0x517b, "smb", Kind::Network),
    (0xff53_4d42, "smb", Kind::Network),
    (0xfe53_4d42, "smb", Kind::Network),
    (0x0102_1997, "9p", Kind::Network),
    (0x0116_1970, "gfs2", Kind::Network),
    (0x7461_636f, "ocfs2", Kind::Network),
    (FUSE, "fuse", Kind::Network),
    (OVERLAY, "overlay", Kind::Other),
    (0x8584_58f6, "ramfs", Kind::Other),
];

/// A filesystem's type. It is displayed as its name, or else as its number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Type(u32);

impl Type {
    /// The type of a file's filesystem. On a network filesystem this asks the server, and can block.
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        Ok(Self(rustix::fs::fstatfs(file)?.f_type as u32))
    }

    /// Whether a program serves the filesystem through FUSE.
    pub fn is_fuse(self) -> bool {
        self.0 == FUSE
    }

    /// Whether every change to a file passes through this kernel's view of it. Overlay forbids changes beneath it.
    pub(crate) fn sees_every_write(self) -> bool {
        self.kind() == Kind::Local || self.0 == OVERLAY
    }

    /// Where filesystems of this type keep their data.
    pub fn kind(self) -> Kind {
        TYPES.iter().find(|it| it.0 == self.0).map_or(Kind::Other, |it| it.2)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match TYPES.iter().find(|it| it.0 == self.0) {
            Some((_, name, _)) => f.write_str(name),
            None => write!(f, "{:#x}", self.0),
        }
    }
}

#[test]
fn a_type_decides_the_kind_whatever_the_device_number() {
    let memfd = rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    for (found, name, kind) in [
        (Type::of(memfd).unwrap(), "tmpfs", Kind::Local),
        (Type(libc::BTRFS_SUPER_MAGIC as u32), "btrfs", Kind::Local),
        (Type(libc::NFS_SUPER_MAGIC as u32), "nfs", Kind::Network),
        (Type(libc::SMB_SUPER_MAGIC as u32), "smb", Kind::Network),
        (Type(libc::OVERLAYFS_SUPER_MAGIC as u32), "overlay", Kind::Other),
        (Type(libc::PROC_SUPER_MAGIC as u32), "0x9fa0", Kind::Other),
    ] {
        assert_eq!((found.to_string().as_str(), found.kind()), (name, kind));
    }
}
