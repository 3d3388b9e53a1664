//! Which client buffers a drive's engine has registered.

use std::{collections::HashMap, sync::Arc};

use super::mailbox::{Command, Mailbox};
use crate::{
    engine::Engine,
    resource::{Backing, Buffer},
};

/// io_uring registers at most this much at once.
const PIECE: u64 = 1 << 30;

#[derive(Default)]
pub struct Registry(HashMap<u64, Entry>);

struct Entry {
    /// One for each piece, up to the first that failed.
    pieces: Vec<u16>,
    failure: Option<String>,
    _mapped: Arc<Backing>,
}

impl Registry {
    /// Registers a buffer unless that has been tried. Returns why its I/O goes unregistered, if it does.
    pub fn admit(&mut self, buffer: &Buffer, engine: &mut dyn Engine, mailbox: &Mailbox) -> Option<&str> {
        let entry = self.0.entry(buffer.serial).or_insert_with(|| {
            buffer.on_release.add(mailbox.sender_of(Command::ForgetBuffer(buffer.serial)));
            let mut entry = Entry { pieces: Vec::new(), failure: None, _mapped: buffer.backing.clone() };
            for start in (0..buffer.len).step_by(PIECE as usize) {
                // SAFETY: the entry keeps the memory mapped until `forget` has unregistered it.
                match unsafe { engine.register(buffer.address + start, PIECE.min(buffer.len - start)) } {
                    Ok(piece) => entry.pieces.extend(piece),
                    Err(error) => {
                        let remedy = match error.raw_os_error() {
                            Some(libc::ENOMEM) => {
                                "raise the daemon's memlock limit (ulimit -l, LimitMEMLOCK)".into()
                            }
                            _ => error.to_string(),
                        };
                        entry.failure = Some(format!(
                            "a buffer is not registered with io_uring, which costs CPU: {remedy}"
                        ));
                        break;
                    }
                }
            }
            entry
        });
        entry.failure.as_deref()
    }

    /// The registration that covers a whole range.
    pub fn covering(&self, buffer: &Buffer, address: u64, len: u64) -> Option<u16> {
        let offset = address - buffer.address;
        let piece = self.0.get(&buffer.serial)?.pieces.get((offset / PIECE) as usize)?;
        (offset % PIECE + len <= PIECE).then_some(*piece)
    }

    pub fn forget(&mut self, serial: u64, engine: &mut dyn Engine) {
        if let Some(entry) = self.0.remove(&serial) {
            entry.pieces.iter().for_each(|&piece| engine.unregister(piece));
        }
    }
}
