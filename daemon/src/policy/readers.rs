//! Notices when several clients read the same bytes of a file at the same time.
//!
//! A read is shared if it repeats a recent read of a client that is still reading. That helps only if the first
//! client's later reads are shared too, so each repeated byte earns that client one byte of shared reading. Random
//! readers of a large file therefore share almost nothing, and pay almost nothing.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    time::Duration,
};

/// A finished read is remembered for this long after it began.
const MEMORY: Duration = Duration::from_secs(2);
const MAX_READS_PER_CLIENT: usize = 32;
const MAX_CREDIT: u64 = 1 << 30;

/// A read that may be under way.
pub trait Running {
    fn is_running(&self) -> bool;
    /// Tells the read that another client wants its bytes too.
    fn contest(&self);
}

struct Client<T> {
    stream: u64,
    reads: VecDeque<(Range<u64>, Duration, T)>,
    credit: u64,
}

impl<T: Running> Client<T> {
    fn forget_old_reads(&mut self, now: Duration) {
        self.reads.retain(|(_, began, read)| now - *began < MEMORY || read.is_running());
    }

    fn is_reading(&self) -> bool {
        self.reads.iter().any(|(.., read)| read.is_running())
    }
}

/// The recent reads of each file, which is given by its filesystem and inode.
pub struct Readers<T> {
    files: HashMap<(u64, u64), Vec<Client<T>>>,
    /// The number of files at which those that nobody is reading are forgotten.
    limit: usize,
}

impl<T: Running> Readers<T> {
    pub fn new() -> Self {
        Self { files: HashMap::new(), limit: 0 }
    }

    /// Notes a read that begins, and returns whether it should be shared. `now` must never decrease.
    pub fn add(&mut self, file: (u64, u64), stream: u64, range: Range<u64>, read: T, now: Duration) -> bool {
        if self.files.len() >= self.limit {
            self.files.retain(|_, clients| clients.iter().any(Client::is_reading));
            self.limit = 2 * self.files.len() + 64;
        }
        let (clients, len) = (self.files.entry(file).or_default(), range.end - range.start);
        clients.retain_mut(|client| (client.forget_old_reads(now), !client.reads.is_empty()).1);
        let mut is_repeated = false;
        for other in clients.iter_mut().filter(|client| client.stream != stream && client.is_reading()) {
            for (earlier, _, read) in &other.reads {
                let overlap = earlier.end.min(range.end).saturating_sub(earlier.start.max(range.start));
                if 2 * overlap > len.min(earlier.end - earlier.start) {
                    read.contest();
                    other.credit = (other.credit + overlap).min(MAX_CREDIT);
                    is_repeated = true;
                }
            }
        }
        let index = clients.iter().position(|client| client.stream == stream).unwrap_or_else(|| {
            clients.push(Client { stream, reads: VecDeque::new(), credit: 0 });
            clients.len() - 1
        });
        let own = &mut clients[index];
        if own.reads.len() == MAX_READS_PER_CLIENT {
            own.reads.pop_front();
        }
        own.reads.push_back((range, now, read));
        let has_credit = own.credit > 0;
        own.credit = own.credit.saturating_sub(len);
        is_repeated || has_credit
    }
}

#[cfg(test)]
mod tests {
    use std::{
        cell::Cell,
        rc::{Rc, Weak},
    };

    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;

    impl Running for Weak<Cell<bool>> {
        fn is_running(&self) -> bool {
            self.strong_count() > 0
        }

        fn contest(&self) {
            self.upgrade().inspect(|is_contested| is_contested.set(true));
        }
    }

    /// The share of each client's reads that is shared, when they take turns to read the unit that `next` gives.
    fn shares<const N: usize>(mut next: impl FnMut(u64, u64) -> u64) -> [f64; N] {
        let (mut readers, mut running) = (Readers::new(), [(); N].map(|()| Rc::new(Cell::new(false))));
        let mut shared = [0.0; N];
        for step in 0..1000 {
            for client in 0..N {
                running[client] = Rc::default();
                let (start, read) = (next(client as u64, step) << 20, Rc::downgrade(&running[client]));
                let range = start..start + (1 << 20);
                let is_shared = readers.add((1, 1), client as u64, range, read, Duration::from_millis(step));
                shared[client] += f64::from(u8::from(is_shared)) / 1000.0;
            }
        }
        shared
    }

    #[test]
    fn only_clients_that_follow_each_other_share() {
        assert!(shares::<2>(|client, step| step + 10 * client).iter().all(|&share| share > 0.98));
        assert_eq!(shares::<1>(|_, step| step % 3), [0.0]);
        assert_eq!(shares::<8>(|client, step| 8 * step + client), [0.0; 8]);
        let mut random = SmallRng::seed_from_u64(1);
        assert!(shares::<8>(|_, _| random.random_range(0..100_000)).iter().all(|&share| share < 0.02));
    }

    #[test]
    fn a_running_read_is_contested_and_a_finished_reader_is_not_followed() {
        let (mut readers, first, second) = (Readers::new(), Rc::new(Cell::new(false)), Rc::default());
        let mut add = |stream, read: &Rc<_>| readers.add((1, 1), stream, 0..100, Rc::downgrade(read), MEMORY);
        assert_eq!([add(1, &first), first.get(), add(2, &second), first.get()], [false, false, true, true]);
        drop((first, second));
        assert!(!add(3, &Rc::default()));
    }
}
