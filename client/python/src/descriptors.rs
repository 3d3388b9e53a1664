//! The duplicates that let a caller close a descriptor while its transfers are pending.
//!
//! Transfers on the same file share one, and a submission waits while there are too many.

use std::{
    collections::BTreeMap,
    os::fd::BorrowedFd,
    path::PathBuf,
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use gpuferry_client::FileRef;
use gpuferry_os::fork::Generation;
use parking_lot::Mutex;
use pyo3::{exceptions::PyValueError, prelude::*};
use rustix::{fs, process};

use crate::completion::{OrRaise, os_error};

/// The filesystem, the inode, the open flags and the path, since some FUSE filesystems repeat inode numbers.
type Key = (u64, u64, u32, Option<PathBuf>);

/// It is locked only under the GIL.
static DUPLICATES: Mutex<BTreeMap<Key, (Generation, Weak<FileRef>)>> = Mutex::new(BTreeMap::new());

/// A duplicate of a descriptor, which is shared for as long as the result lives.
pub fn duplicate(number: &Bound<'_, PyAny>) -> PyResult<Arc<FileRef>> {
    let (py, number) = (number.py(), number.extract::<i32>().ok().filter(|&it| it >= 0));
    let number = number.ok_or_else(|| PyValueError::new_err("a descriptor cannot be negative"))?;
    // SAFETY: it is only examined and duplicated, which fail cleanly if it is not open.
    let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
    let examine = || rustix::io::Result::Ok((fs::fstat(descriptor)?, fs::fcntl_getfl(descriptor)?));
    let (stat, flags) = py.detach(examine).map_err(|errno| {
        let message = format!("cannot use descriptor {number}: {errno}; give one that is open");
        os_error(py, errno.raw_os_error(), &message, 0)
    })?;
    let key =
        (stat.st_dev, stat.st_ino, flags.bits(), std::fs::read_link(format!("/proc/self/fd/{number}")).ok());
    let most = process::getrlimit(process::Resource::Nofile).current.map_or(u64::MAX, |limit| limit / 4 + 1);
    loop {
        let mut all = DUPLICATES.lock();
        if let Some(known) = all.get(&key).and_then(|(_, file)| file.upgrade()) {
            return Ok(known);
        }
        if all.len().is_multiple_of(64) || all.len() as u64 >= most {
            all.retain(|_, (generation, file)| !generation.is_inherited() && file.strong_count() > 0);
        }
        if (all.len() as u64) < most {
            let new = FileRef::descriptor(descriptor).map(Arc::new);
            all.extend(new.iter().map(|file| (key.clone(), (Generation::current(), Arc::downgrade(file)))));
            drop(all);
            return new.or_raise(py);
        }
        drop(all);
        py.detach(|| thread::sleep(Duration::from_millis(1)));
        py.check_signals()?;
    }
}
