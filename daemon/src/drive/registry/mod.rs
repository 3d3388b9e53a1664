//! Which memory a drive's engine has registered.
//!
//! Registering pins pages, and only the I/O thread may do it, so the whole drive waits meanwhile. Memory is
//! therefore registered and unregistered in pieces, a bounded amount on each pass of the thread's loop. I/O on
//! a piece that is not registered pins the pages by itself.
//!
//! A piece is registered at its first use. Where the kernel makes that cost more than one use saves, it is
//! registered at its second.

use std::{
    collections::{HashMap, VecDeque},
    io,
    sync::Arc,
    time::Duration,
};

use gpuferry_os::thread_cpu_time;

use super::mailbox::{Command, Mailbox};
use crate::engine::Engine;
use crate::policy::BLOCK;
use crate::resource::Buffer;

/// A piece starts at each multiple of this. It reaches one `BLOCK` into the next piece, so that a chunk of the
/// usual size lies within the piece that it starts in.
const PIECE: u64 = 16 << 20;
/// A pass stops registering and unregistering after this much CPU time, or after this many bytes.
const TIME_PER_PASS: Duration = Duration::from_micros(500);
const BYTES_PER_PASS: u64 = 8 * PIECE;
/// A call counts as at least this many bytes, so that many small buffers are spread over passes too.
const BYTES_PER_CALL: u64 = 2 << 20;
/// Where each registration scans the earlier ones, the total stops growing once `MAX_SLOW_CALLS` in a row have
/// each taken this much CPU time.
const SLOW_CALL: Duration = Duration::from_millis(4);
const MAX_SLOW_CALLS: u32 = 2;

/// Keeps memory mapped.
type Mapped = Arc<dyn Send + Sync>;

/// A range that the engine has registered. It must be given back to [`Registry::unregister`].
pub struct Registration {
    pub index: u16,
    len: u64,
    _mapped: Mapped,
}

enum Piece {
    /// It is due once I/O has used this many more bytes of it.
    Unregistered(u64),
    Registered(Registration),
}

struct Entry {
    /// The pieces that fit the memlock limit.
    pieces: Vec<Piece>,
    /// The length of those pieces together.
    reserved: u64,
    failure: Option<String>,
}

#[derive(Default)]
pub struct Registry {
    buffers: HashMap<u64, Entry>,
    /// The bytes that buffers have reserved of the memlock limit.
    reserved: u64,
    table: Table,
}

/// Paces the calls to the engine.
#[derive(Default)]
struct Table {
    bytes: u64,
    pass: Pass,
    slow_calls: u32,
    /// The total at which registering became slow.
    ceiling: Option<u64>,
    to_unregister: VecDeque<Registration>,
}

/// What the current pass has spent.
#[derive(Default)]
struct Pass {
    bytes: u64,
    time: Duration,
}

impl Pass {
    fn is_spent(&self) -> bool {
        self.bytes >= BYTES_PER_PASS || self.time >= TIME_PER_PASS
    }

    /// Makes a call on `len` bytes, and also returns its CPU time.
    fn spend<T>(&mut self, len: u64, call: impl FnOnce() -> T) -> (T, Duration) {
        let started = thread_cpu_time();
        let (result, time) = (call(), thread_cpu_time() - started);
        (self.bytes, self.time) = (self.bytes + len.max(BYTES_PER_CALL), self.time + time);
        (result, time)
    }
}

impl Table {
    /// `None` if the range must stay unregistered for now.
    ///
    /// # Safety
    /// `mapped` keeps the range mapped.
    unsafe fn register(
        &mut self,
        engine: &mut dyn Engine,
        (address, len): (u64, u64),
        mapped: Mapped,
    ) -> io::Result<Option<Registration>> {
        if self.pass.is_spent() || self.ceiling.is_some_and(|it| self.bytes >= it) {
            return Ok(None);
        }
        // SAFETY: the registration holds `mapped` until `start_pass` has unregistered it.
        let (index, time) = self.pass.spend(len, || unsafe { engine.register(address, len) });
        let Some(index) = index? else { return Ok(None) };
        self.bytes += len;
        self.slow_calls =
            if time >= SLOW_CALL && engine.scans_registrations() { self.slow_calls + 1 } else { 0 };
        self.ceiling = (self.slow_calls >= MAX_SLOW_CALLS).then_some(self.bytes);
        Ok(Some(Registration { index, len, _mapped: mapped }))
    }
}

fn explain(error: &io::Error) -> String {
    let remedy = match error.raw_os_error() {
        Some(libc::ENOMEM) => "raise the daemon's memlock limit (ulimit -l, LimitMEMLOCK)",
        _ => &error.to_string(),
    };
    format!("a buffer is not registered with io_uring, which costs CPU: {remedy}")
}

impl Registry {
    /// Notes a buffer that a transfer will use. Returns the reason if it cannot be registered.
    pub fn admit(&mut self, buffer: &Buffer, engine: &dyn Engine, mailbox: &Mailbox) -> Option<&str> {
        let entry = self.buffers.entry(buffer.serial).or_insert_with(|| {
            buffer.on_release.add(mailbox.sender_of(Command::ForgetBuffer(buffer.serial)));
            let room = engine.registration_limit().map(|limit| limit.saturating_sub(self.reserved));
            let (reserved, failure) = match room {
                Ok(room) if buffer.len <= room => (buffer.len, None),
                Ok(room) => (room - room % PIECE, Some(io::Error::from_raw_os_error(libc::ENOMEM))),
                Err(error) => (0, Some(error)),
            };
            self.reserved += reserved;
            let first_use =
                |start| if engine.scans_registrations() { PIECE.min(reserved - start) } else { 0 };
            let pieces =
                (0..reserved).step_by(PIECE as usize).map(first_use).map(Piece::Unregistered).collect();
            Entry { pieces, reserved, failure: failure.as_ref().map(explain) }
        });
        entry.failure.as_deref()
    }

    /// Counts an I/O on a range of a buffer, and returns the registration that covers the range, if any.
    pub fn for_io(
        &mut self,
        engine: &mut dyn Engine,
        buffer: &Buffer,
        address: u64,
        len: u64,
    ) -> Option<u16> {
        let (entry, offset) = (self.buffers.get_mut(&buffer.serial)?, address - buffer.address);
        let (index, start) = ((offset / PIECE) as usize, offset - offset % PIECE);
        let beyond = (offset + len).saturating_sub(start + PIECE);
        if let Some(Piece::Unregistered(left)) = entry.pieces.get_mut(index + 1) {
            *left = left.saturating_sub(beyond);
        }
        let piece = entry.pieces.get_mut(index)?;
        let piece_len = (PIECE + BLOCK).min(buffer.len - start);
        match piece {
            Piece::Unregistered(left @ 1..) => *left = left.saturating_sub(len - beyond),
            Piece::Unregistered(left) => {
                let range = (buffer.address + start, piece_len);
                // SAFETY: the range is within the buffer, which its backing keeps mapped.
                match unsafe { self.table.register(engine, range, buffer.backing.clone()) } {
                    Ok(Some(registration)) => *piece = Piece::Registered(registration),
                    Ok(None) => {}
                    // The user's other processes count against the memlock limit too, so room may come.
                    Err(error) => (*left, entry.failure) = (PIECE, Some(explain(&error))),
                }
            }
            Piece::Registered(_) => {}
        }
        match piece {
            Piece::Registered(registration) if offset + len <= start + piece_len => Some(registration.index),
            _ => None,
        }
    }

    /// Registers bounce memory at once, if the limits allow.
    ///
    /// # Safety
    /// `mapped` keeps the range, an address and a length, mapped.
    pub unsafe fn register_arena(
        &mut self,
        engine: &mut dyn Engine,
        range: (u64, u64),
        mapped: Mapped,
    ) -> Option<Registration> {
        // An arena has only this chance, and a pool adds one at a time, so it does not wait for a later pass.
        let earlier = std::mem::take(&mut self.table.pass);
        // SAFETY: as the caller promised.
        let registration = unsafe { self.table.register(engine, range, mapped) };
        self.table.pass.bytes += earlier.bytes;
        self.table.pass.time += earlier.time;
        registration.ok().flatten()
    }

    /// Forgets a buffer that no transfer will use again.
    pub fn forget(&mut self, serial: u64) {
        let Some(entry) = self.buffers.remove(&serial) else { return };
        self.reserved -= entry.reserved;
        self.unregister(entry.pieces.into_iter().filter_map(|piece| match piece {
            Piece::Registered(registration) => Some(registration),
            Piece::Unregistered(_) => None,
        }));
    }

    /// Queues registrations that no I/O uses, for the next passes to unregister.
    pub fn unregister(&mut self, registrations: impl IntoIterator<Item = Registration>) {
        self.table.to_unregister.extend(registrations);
    }

    /// Whether the thread must make another pass before it sleeps.
    pub fn has_work(&self) -> bool {
        !self.table.to_unregister.is_empty()
    }

    /// Starts a pass of the thread's loop, and unregisters as much as one pass may.
    pub fn start_pass(&mut self, engine: &mut dyn Engine) {
        let table = &mut self.table;
        table.pass = Pass::default();
        while !table.pass.is_spent()
            && let Some(registration) = table.to_unregister.pop_front()
        {
            table.pass.spend(registration.len, || engine.unregister(registration.index));
            table.bytes -= registration.len;
        }
    }
}

#[cfg(test)]
mod tests;
