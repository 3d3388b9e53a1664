//! What a temporary's name proves about its writer.
//!
//! A lock that can be taken does not prove that a writer has gone. Under Lustre's `localflock`, NFS's
//! `local_lock` and most FUSE filesystems, a lock binds one mount on one host. Even a local filesystem may be
//! exported. So a name records where its lock can be seen, and which host made it.

use std::{
    fs, io,
    os::fd::BorrowedFd,
    sync::LazyLock,
    time::{Duration, SystemTime},
};

use gpuferry_os::filesystem::{Kind, Type};
use gpuferry_proto::Temporary;
use rustix::time::{ClockId, clock_gettime};

/// The bits of a name's `unique` number that identify the host. The rest are random.
const HOST_BITS: u64 = 0xff_ffff << 40;

/// Another host can be writing when this one boots: through an export, or with this host's identity if it is a
/// clone. It is taken to carry on within a day.
const GRACE: Duration = Duration::from_secs(24 * 3600);

static BOOT: LazyLock<u64> = LazyLock::new(|| {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().replace('-', "");
    id.get(..16).and_then(|half| u64::from_str_radix(half, 16).ok()).unwrap_or_else(rand::random)
});

/// Hosts that were cloned from one image can share a machine id, so the host's name counts too. Without a
/// machine id, as in most containers, a later boot cannot recognise this one's files.
static HOST: LazyLock<u64> = LazyLock::new(|| {
    let machine = fs::read("/etc/machine-id").ok().filter(|id| id.len() >= 32);
    let name = rustix::system::uname();
    let hash = |machine: Vec<u8>| crc32fast::hash(&[&machine, name.nodename().to_bytes()].concat());
    u64::from(machine.map_or_else(rand::random, hash)) << 40
});

/// The mount that holds a directory, in this boot.
pub struct Mount {
    origin: u64,
    is_local: bool,
}

#[derive(Debug, PartialEq)]
pub enum Writer {
    /// It used this mount, so it has gone if the file is not locked.
    HoldsLockHere,
    /// It ran in an earlier boot of this host.
    Gone,
    Unknown,
}

impl Mount {
    pub fn of(directory: BorrowedFd<'_>) -> io::Result<Self> {
        let is_local = Type::of(directory)?.kind() == Kind::Local;
        let origin = if is_local { *BOOT } else { *BOOT ^ rustix::fs::fstat(directory)?.st_dev };
        Ok(Self { origin, is_local })
    }

    pub fn new_temporary(&self) -> Temporary {
        Temporary { origin: self.origin, unique: *HOST | rand::random::<u64>() & !HOST_BITS }
    }

    /// `changed` is the file's ctime, which no program can set.
    pub fn writer_of(&self, temporary: Temporary, changed: SystemTime) -> Writer {
        let uptime = clock_gettime(ClockId::Boottime).try_into().unwrap_or(Duration::MAX);
        self.judge(temporary, changed.elapsed().unwrap_or_default(), uptime)
    }

    fn judge(&self, temporary: Temporary, age: Duration, uptime: Duration) -> Writer {
        let is_from_this_host = temporary.unique & HOST_BITS == *HOST;
        let is_too_old = match (self.is_local, is_from_this_host) {
            (true, true) => age > uptime,
            (false, false) => false,
            _ => age > uptime.max(GRACE),
        };
        if temporary.origin == self.origin {
            Writer::HoldsLockHere
        } else if is_too_old {
            Writer::Gone
        } else {
            Writer::Unknown
        }
    }
}

#[test]
fn only_this_mount_and_this_hosts_earlier_boots_prove_anything() {
    let (local, remote) = (Mount { origin: 1, is_local: true }, Mount { origin: 1, is_local: false });
    let [now, uptime, before_boot, long_ago] = [0, 60, 120, 100_000].map(Duration::from_secs);
    let here = local.new_temporary();
    let this_host = Temporary { origin: 2, ..here };
    let other_host = Temporary { origin: 2, unique: !here.unique };
    for (mount, temporary, age, expected) in [
        (&remote, here, now, Writer::HoldsLockHere),
        (&remote, this_host, long_ago, Writer::Gone),
        (&remote, this_host, before_boot, Writer::Unknown),
        (&local, this_host, before_boot, Writer::Gone),
        (&local, this_host, now, Writer::Unknown),
        (&remote, other_host, long_ago, Writer::Unknown),
        (&local, other_host, long_ago, Writer::Gone),
        (&local, other_host, before_boot, Writer::Unknown),
    ] {
        assert_eq!(mount.judge(temporary, age, uptime), expected, "{temporary:?}, {age:?}");
    }
}
