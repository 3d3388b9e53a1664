//! `pread` and `pwrite` on a pool of threads, for hosts that block io_uring.

use std::{io, sync::Arc};

use super::{Engine, Io, Wait};
use crate::{
    drive::{Mailbox, Message},
    identity::Caller,
    workers::Workers,
};

pub struct Threads {
    workers: Workers,
    mailbox: Mailbox,
}

impl Threads {
    pub fn new(mailbox: Mailbox) -> Self {
        Self { workers: Workers::new("ferry-pread", 32), mailbox }
    }
}

impl Engine for Threads {
    unsafe fn push(&mut self, io: Io, caller: &Arc<Caller>) {
        let (mailbox, caller) = (self.mailbox.clone(), caller.clone());
        self.workers.spawn(move || {
            let _as_caller = match caller.assume() {
                Ok(assumed) => assumed,
                Err(error) => return mailbox.post(Message::Stored { tag: io.tag, result: Err(error.errno) }),
            };
            let (len, offset) = (io.len as usize, io.offset as i64);
            // SAFETY: the caller of `push` keeps the descriptor and memory until the mail below arrives.
            let count = unsafe {
                if io.write {
                    libc::pwrite(io.descriptor, io.address as _, len, offset)
                } else {
                    libc::pread(io.descriptor, io.address as _, len, offset)
                }
            };
            let errno = |_| io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO);
            mailbox.post(Message::Stored { tag: io.tag, result: u64::try_from(count).map_err(errno) });
        });
    }

    fn turn(&mut self, wait: Wait, _results: &mut Vec<(usize, Result<u64, i32>)>) {
        match wait {
            Wait::No => {}
            Wait::AtMost(time) => self.mailbox.wait_for_bell(Some(time)),
            Wait::Forever => self.mailbox.wait_for_bell(None),
        }
    }
}
