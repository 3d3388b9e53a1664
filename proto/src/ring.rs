//! The page of a [`Ring`](crate::Ring): small reads and their results, in memory that both ends map.
//!
//! Each end counts what it has written, and item number N lies at N modulo [`SLOTS`]. The client keeps at
//! most that many reads without a result that it has taken. An end that is about to stop looking sets its
//! flag and looks once more; the other clears the flag after writing, and wakes it over the stream.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

/// The most reads in a ring.
pub const SLOTS: u64 = 256;

/// Each read is shorter than this.
pub const READ_BYTES: u64 = 128 << 10;

/// How long each end goes on looking after the last news, at least, before it asks to be woken.
pub const SPIN: Duration = Duration::from_micros(200);

/// What one end writes. All numbers are 64 bits wide, in the host's byte order.
#[repr(C, align(128))]
pub struct Queue<const WORDS: usize> {
    count: AtomicU64,
    _apart: [AtomicU64; 15],
    /// Set by the reader.
    wants_waking: AtomicU64,
    _also_apart: [AtomicU64; 15],
    items: [[AtomicU64; WORDS]; SLOTS as usize],
}

/// The whole page.
#[repr(C)]
pub struct Page {
    /// Each is a tag, the file offset, the buffer offset and the length.
    pub reads: Queue<4>,
    /// Each is the read's tag, its `Engine`, its bytes bounced, and its start, queued, storage, copy and
    /// total times as in `Timing`. An engine of 0 means that it was not done: send it as a transfer.
    pub results: Queue<8>,
}

impl Page {
    /// # Safety
    /// `address` is page-aligned, and a page's worth of memory there stays mapped for `'a`. Any bytes will
    /// do, and other processes may write them: it is all atomics.
    pub unsafe fn at<'a>(address: u64) -> &'a Self {
        // SAFETY: as the caller promised.
        unsafe { &*(address as *const Self) }
    }
}

impl<const WORDS: usize> Queue<WORDS> {
    /// How many items have been written.
    pub fn count(&self) -> u64 {
        self.count.load(Ordering::SeqCst)
    }

    /// Writes the item with this number, which is the count so far.
    pub fn put(&self, number: u64, item: [u64; WORDS]) {
        let words = &self.items[(number % SLOTS) as usize];
        words.iter().zip(item).for_each(|(word, value)| word.store(value, Ordering::Relaxed));
        self.count.store(number + 1, Ordering::SeqCst);
    }

    /// Reads an item whose number is below the count.
    pub fn get(&self, number: u64) -> [u64; WORDS] {
        self.items[(number % SLOTS) as usize].each_ref().map(|word| word.load(Ordering::Relaxed))
    }

    /// For the reader, who must then look at the count once more.
    pub fn ask_for_waking(&self) {
        self.wants_waking.store(1, Ordering::SeqCst);
    }

    /// For the writer: whether the reader must be woken. It is true once for each request.
    pub fn must_wake(&self) -> bool {
        self.wants_waking.load(Ordering::SeqCst) != 0 && self.wants_waking.swap(0, Ordering::SeqCst) != 0
    }
}

#[test]
fn the_layout_is_the_documented_one() {
    assert_eq!((std::mem::offset_of!(Page, results), size_of::<Page>()), (8448, 25_088));
    assert_eq!(
        (std::mem::offset_of!(Queue<4>, wants_waking), std::mem::offset_of!(Queue<4>, items)),
        (128, 256)
    );
}
