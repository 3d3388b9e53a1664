//! The page of a [`Ring`](crate::Ring): small reads and their results, in memory that both ends map.
//!
//! Each side counts the items that it has written, and item N is in slot N modulo [`SLOTS`]. The client has
//! at most that many reads whose results it has not consumed. Before a reader stops polling, it sets its flag
//! and polls once more. The writer clears the flag after writing, and wakes the reader over the gRPC stream.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

/// The maximum number of reads in a ring.
pub const SLOTS: u64 = 256;

/// Each read is shorter than this.
pub const READ_BYTES: u64 = 128 << 10;

/// The minimum time that each side keeps polling after the last item, before it asks to be woken.
pub const SPIN: Duration = Duration::from_micros(200);

/// A queue that one side writes. All numbers are 64 bits wide, in the host's byte order.
#[repr(C, align(128))]
pub struct Queue<const WORDS: usize> {
    count: AtomicU64,
    _count_padding: [AtomicU64; 15],
    /// Set by the reader.
    wants_waking: AtomicU64,
    _flag_padding: [AtomicU64; 15],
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
    /// `address` is page-aligned, and `size_of::<Page>()` bytes there stay mapped for `'a`. They may hold any
    /// value, and other processes may write them, since every field is atomic.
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

    /// Appends an item. `number` must be the number of items written so far.
    pub fn put(&self, number: u64, item: [u64; WORDS]) {
        let words = &self.items[(number % SLOTS) as usize];
        words.iter().zip(item).for_each(|(word, value)| word.store(value, Ordering::Relaxed));
        self.count.store(number + 1, Ordering::SeqCst);
    }

    /// Reads an item whose number is below the count.
    pub fn get(&self, number: u64) -> [u64; WORDS] {
        self.items[(number % SLOTS) as usize].each_ref().map(|word| word.load(Ordering::Relaxed))
    }

    /// Called by the reader before it sleeps. It must then check the count once more.
    pub fn ask_for_waking(&self) {
        self.wants_waking.store(1, Ordering::SeqCst);
    }

    /// Called by the writer. Returns true once for each of the reader's requests to be woken.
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
