//! Which client buffers a drive's engine has registered.

use std::{collections::HashMap, io, sync::Arc};

use super::mailbox::{Command, Mailbox};
use crate::engine::Engine;
use crate::resource::{Backing, Buffer};

/// The largest buffer that io_uring can register. Larger ones are registered in pieces.
const PIECE: u64 = 1 << 30;

#[derive(Default)]
pub struct Registry(HashMap<u64, Entry>);

struct Entry {
    /// The registration of each piece, up to the first piece that failed.
    pieces: Vec<u16>,
    failure: Option<String>,
    _mapped: Arc<Backing>,
}

fn explain(error: &io::Error) -> String {
    let remedy = match error.raw_os_error() {
        Some(libc::ENOMEM) => "raise the daemon's memlock limit (ulimit -l, LimitMEMLOCK)",
        _ => &error.to_string(),
    };
    format!("a buffer is not registered with io_uring, which costs CPU: {remedy}")
}

impl Registry {
    /// Registers a buffer on its first use. Returns the reason if it could not be registered.
    pub fn register(&mut self, buffer: &Buffer, engine: &mut dyn Engine, mailbox: &Mailbox) -> Option<&str> {
        let entry = self.0.entry(buffer.serial).or_insert_with(|| {
            buffer.on_release.add(mailbox.sender_of(Command::ForgetBuffer(buffer.serial)));
            let mut entry = Entry { pieces: Vec::new(), failure: None, _mapped: buffer.backing.clone() };
            for start in (0..buffer.len).step_by(PIECE as usize) {
                // SAFETY: the entry keeps the memory mapped until `unregister` has run.
                match unsafe { engine.register(buffer.address + start, PIECE.min(buffer.len - start)) } {
                    Ok(piece) => entry.pieces.extend(piece),
                    Err(error) => {
                        entry.failure = Some(explain(&error));
                        break;
                    }
                }
            }
            entry
        });
        entry.failure.as_deref()
    }

    /// The registration that covers the whole of a range, if there is one.
    pub fn covering(&self, buffer: &Buffer, address: u64, len: u64) -> Option<u16> {
        let offset = address - buffer.address;
        let piece = self.0.get(&buffer.serial)?.pieces.get((offset / PIECE) as usize)?;
        (offset % PIECE + len <= PIECE).then_some(*piece)
    }

    pub fn unregister(&mut self, serial: u64, engine: &mut dyn Engine) {
        if let Some(entry) = self.0.remove(&serial) {
            entry.pieces.iter().for_each(|&piece| engine.unregister(piece));
        }
    }
}
