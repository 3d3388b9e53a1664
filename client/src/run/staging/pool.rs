//! The pool of shared buffers that a client stages through. They are allocated on demand and never freed.

use std::sync::Arc;

use gpuferry_gpu::{Context, Pinned};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::model::{Buffer, Device, Error, Result, log_fallback};

/// A buffer is lent in runs of 64ths, so that small transfers do not each take a whole one.
const UNITS: usize = u64::BITS as usize;

/// The pool has no limit of its own: each `Quota` limits how much it borrows.
pub(crate) struct Pool {
    buffer_bytes: usize,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// Each buffer, with a bitmap of the units that are on loan.
    buffers: Vec<(Arc<Staging>, u64)>,
    growth: Growth,
}

#[derive(Default)]
enum Growth {
    #[default]
    Idle,
    Running,
    /// The next borrower that finds the pool full gets this error.
    Failed(Error),
}

pub struct Staging {
    /// Dropped before the buffer.
    _pinned: Option<Pinned>,
    pub buffer: Buffer,
}

impl Staging {
    /// This blocks.
    fn new(len: usize, gpu: Option<&Context>) -> Result<Self> {
        let buffer = Buffer::new(Device::Host, len)?;
        // SAFETY: the buffer outlives the pin, and every copy is waited for.
        let pinned = gpu.map(|context| unsafe { Pinned::new(context, buffer.address() as *mut u8, len) });
        let warn = |error: &_| {
            log_fallback(
                "unpinned",
                &format!("the client's copies will be slow, since its buffers cannot be pinned: {error}"),
            )
        };
        Ok(Self { _pinned: pinned.and_then(|it| it.inspect_err(warn).ok()), buffer })
    }
}

/// A part of a buffer, on loan.
pub struct Loan<'a> {
    pub staging: Arc<Staging>,
    pub offset: usize,
    pool: &'a Pool,
    index: usize,
    units: u64,
}

impl Pool {
    pub fn new(buffer_bytes: usize) -> Arc<Self> {
        Arc::new(Self { buffer_bytes, state: Mutex::default(), changed: Notify::new() })
    }

    /// How many bytes a loan of `len` bytes occupies. Sizes are powers of two, so loans pack without gaps.
    pub fn size_of_loan(&self, len: usize) -> usize {
        len.next_power_of_two().max(self.buffer_bytes / UNITS)
    }

    /// Lends at most a whole buffer. With a GPU, new buffers are pinned. Pinning is slow, so a caller that
    /// finds the pool full takes whichever comes first: a new buffer, or a returned loan.
    pub async fn borrow(self: &Arc<Self>, len: usize, gpu: Option<&Context>) -> Result<Loan<'_>> {
        let unit = self.buffer_bytes / UNITS;
        loop {
            let changed = self.changed.notified();
            {
                let mut state = self.state.lock();
                if let Some((index, units)) =
                    claim(state.buffers.iter_mut().map(|it| &mut it.1), self.size_of_loan(len) / unit)
                {
                    let (staging, offset) =
                        (state.buffers[index].0.clone(), units.trailing_zeros() as usize * unit);
                    return Ok(Loan { staging, offset, pool: self, index, units });
                }
                match std::mem::replace(&mut state.growth, Growth::Running) {
                    Growth::Idle => {
                        let (pool, gpu) = (self.clone(), gpu.cloned());
                        tokio::task::spawn_blocking(move || pool.grow(gpu.as_ref()));
                    }
                    Growth::Running => {}
                    Growth::Failed(error) => {
                        state.growth = Growth::Idle;
                        return Err(error);
                    }
                }
            }
            changed.await;
        }
    }

    /// This blocks.
    fn grow(&self, gpu: Option<&Context>) {
        let staging = Staging::new(self.buffer_bytes, gpu);
        let mut state = self.state.lock();
        let grown = staging.map(|staging| state.buffers.push((staging.into(), 0)));
        state.growth = grown.map_or_else(Growth::Failed, |()| Growth::Idle);
        drop(state);
        self.changed.notify_waiters();
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.pool.state.lock().buffers[self.index].1 &= !self.units;
        self.pool.changed.notify_waiters();
    }
}

/// Marks the first free run of `count` units as used, at a multiple of `count`. Returns its buffer and bits.
fn claim<'a>(buffers: impl Iterator<Item = &'a mut u64>, count: usize) -> Option<(usize, u64)> {
    let run = u64::MAX >> (UNITS - count);
    buffers.enumerate().find_map(|(index, used)| {
        let units = (0..UNITS).step_by(count).map(|shift| run << shift).find(|units| units & *used == 0)?;
        *used |= units;
        Some((index, units))
    })
}

#[test]
fn loans_are_aligned_and_never_overlap() {
    let mut buffers = [0; 2];
    let mut next = |count| claim(buffers.iter_mut(), count);
    assert_eq!([next(1), next(2), next(1)], [Some((0, 0b1)), Some((0, 0b1100)), Some((0, 0b10))]);
    assert_eq!([next(64), next(64), next(32)], [Some((1, u64::MAX)), None, Some((0, u64::MAX << 32))]);
}
