//! `pread` and `pwrite` on a pool of threads, for hosts that block io_uring.

use std::{collections::VecDeque, io, sync::Arc};

use super::{Engine, Io, Wait};
use crate::{
    drive::{Mailbox, Message},
    handoff::Crew,
    identity::Caller,
    scheduler::MOST_IN_FLIGHT,
};

pub struct Threads {
    crew: Crew<(Io, Arc<Caller>, Mailbox)>,
    mailbox: Mailbox,
}

impl Threads {
    pub fn new(mailbox: Mailbox) -> Self {
        let work = |(io, caller, mailbox): (Io, Arc<Caller>, Mailbox)| {
            // SAFETY: the caller of `push` keeps the descriptor and memory until the mail below arrives.
            let result = unsafe { call(io, &caller) };
            mailbox.post(Message::Stored { tag: io.tag, result });
        };
        Self { crew: Crew::new("ferry-pread", 32, MOST_IN_FLIGHT, work), mailbox }
    }
}

/// # Safety
/// The descriptor and the memory are valid until this returns.
unsafe fn call(io: Io, caller: &Caller) -> Result<u64, i32> {
    let _as_caller = caller.assume().map_err(|error| error.errno)?;
    let (len, offset) = (io.len as usize, io.offset as i64);
    // SAFETY: as the caller promised.
    let count = unsafe {
        if io.write {
            libc::pwrite(io.descriptor, io.address as _, len, offset)
        } else {
            libc::pread(io.descriptor, io.address as _, len, offset)
        }
    };
    u64::try_from(count).map_err(|_| io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO))
}

impl Engine for Threads {
    unsafe fn push(&mut self, io: Io, caller: &Arc<Caller>) {
        self.crew.give((io, caller.clone(), self.mailbox.clone()));
    }

    fn turn(&mut self, wait: Wait, _results: &mut VecDeque<(usize, Result<u64, i32>)>) {
        match wait {
            Wait::No => {}
            Wait::AtMost(time) => self.mailbox.wait_for_bell(Some(time)),
            Wait::Forever => self.mailbox.wait_for_bell(None),
        }
    }
}
