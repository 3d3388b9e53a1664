//! Chooses which blocks leave the cache. It is a segmented LRU that works on a sample of the blocks.
//!
//! A block that has been read more than once is protected, so a scan evicts only other scans. The protected blocks
//! may fill three quarters of the cache. Beyond that, the least recently used of them count as unprotected.

use std::{collections::HashSet, time::Duration};

/// A block that nobody has read for this long is no longer in use.
const PROTECTION_TIME: Duration = Duration::from_secs(24 * 3600);
/// The share of a sample that is evicted before the next is taken. So in a large cache, a victim is among about the
/// least recently used sixteenth of the blocks.
const SAMPLE_DIVISOR: u64 = 16;

/// How a block has been used.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Use {
    /// The time of the last read, since the Unix epoch.
    pub last: Duration,
    /// How much has been read in all, where `ONCE` is the block's length. Counting bytes and not reads tells a
    /// scan in small steps from a second pass.
    pub amount: u32,
}

impl Use {
    pub const ONCE: u32 = 400_000;
    /// Neighbouring reads may overlap a little, so the threshold is well above one pass.
    pub const REUSED: u32 = Self::ONCE / 2 * 3;

    /// The use after a further read of some of a block of `len` bytes.
    pub fn after(self, bytes: u64, len: u64, now: Duration) -> Self {
        let amount = u64::from(self.amount) + bytes.saturating_mul(Self::ONCE.into()) / len.max(1);
        Self { last: now, amount: amount.min(Self::REUSED.into()) as u32 }
    }

    pub fn is_reused(self) -> bool {
        self.amount >= Self::REUSED
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Block<T> {
    pub name: T,
    pub bytes: u64,
    pub used: Use,
}

/// The blocks of a sample to evict next, the first victim last. `incoming` is the space of the blocks that are
/// being written. The result is empty if they must displace each other, since all the rest are protected.
pub fn victims<T>(mut sample: Vec<Block<T>>, incoming: u64, now: Duration) -> Vec<Block<T>> {
    let total = incoming + sample.iter().map(|block| block.bytes).sum::<u64>();
    sample.sort_by_key(|block| std::cmp::Reverse(block.used.last));
    let mut protected = 0;
    sample.retain(|block| {
        let is_in_use = block.used.is_reused() && now.saturating_sub(block.used.last) < PROTECTION_TIME;
        protected += if is_in_use { block.bytes } else { 0 };
        !is_in_use || protected > total / 4 * 3
    });
    let mut freed = 0;
    let is_needed = |block: &&Block<T>| (freed <= total / SAMPLE_DIVISOR, freed += block.bytes).0;
    let count = sample.iter().rev().take_while(is_needed).count();
    sample.split_off(sample.len() - count)
}

/// The blocks that were evicted lately. One that is wanted again so soon counts as reused. Otherwise a new model
/// that is larger than the unprotected space would evict its own blocks on every load.
pub struct Evicted {
    /// The newer half comes first.
    halves: [HashSet<u64>; 2],
    newer_bytes: u64,
}

impl Evicted {
    const MAX_PER_HALF: usize = 1 << 17;

    pub fn new() -> Self {
        Self { halves: Default::default(), newer_bytes: 0 }
    }

    /// A block is remembered until half or all of the cache's space has been evicted after it. So the second pass
    /// of a scan that is much larger than the cache finds none of its blocks here.
    pub fn add(&mut self, id: u64, bytes: u64, cache_bytes: u64) {
        if self.newer_bytes >= cache_bytes / 2 || self.halves[0].len() >= Self::MAX_PER_HALF {
            self.halves[1] = std::mem::take(&mut self.halves[0]);
            self.newer_bytes = 0;
        }
        self.halves[0].insert(id);
        self.newer_bytes += bytes;
    }

    pub fn take(&mut self, id: u64) -> bool {
        self.halves[0].remove(&id) | self.halves[1].remove(&id)
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, ops::Range};

    use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IteratorRandom};

    use super::*;

    const LEN: u64 = 4096;
    const CAPACITY: u64 = 1000;

    /// A cache of `CAPACITY` blocks that evicts as the real one does, from samples of a third of them.
    struct Cache {
        blocks: BTreeMap<u64, Use>,
        victims: Vec<Block<u64>>,
        evicted: Evicted,
        now: Duration,
        random: SmallRng,
    }

    impl Cache {
        fn new(seed: u64) -> Self {
            let (random, now) = (SmallRng::seed_from_u64(seed), PROTECTION_TIME);
            Self { blocks: BTreeMap::new(), victims: Vec::new(), evicted: Evicted::new(), now, random }
        }

        /// Reads each block whole, in steps of a random size, and returns the share that was there.
        fn read(&mut self, names: Range<u64>) -> f64 {
            let hits = names.clone().filter(|&name| self.read_block(name)).count();
            hits as f64 / names.count() as f64
        }

        fn read_block(&mut self, name: u64) -> bool {
            self.now += Duration::from_millis(1);
            let found = self.blocks.get(&name).copied();
            let amount = if self.evicted.take(name) { Use::REUSED } else { 0 };
            while found.is_none() && self.blocks.len() as u64 >= CAPACITY {
                self.evict();
            }
            let (steps, now) = (1 << self.random.random_range(0..8), self.now);
            let start = found.unwrap_or(Use { last: now, amount });
            self.blocks.insert(name, (0..steps).fold(start, |used, _| used.after(LEN / steps, LEN, now)));
            found.is_some()
        }

        fn evict(&mut self) {
            let Some(victim) = self.victims.pop() else {
                let blocks = self.blocks.iter().map(|(&name, &used)| Block { name, bytes: LEN, used });
                let sample = blocks.choose_multiple(&mut self.random, CAPACITY as usize / 3);
                return self.victims = victims(sample, LEN, self.now);
            };
            if self.blocks.get(&victim.name) == Some(&victim.used) {
                self.blocks.remove(&victim.name);
                self.evicted.add(victim.name, LEN, CAPACITY * LEN);
            }
        }
    }

    #[test]
    fn scans_spare_a_model_that_is_in_use_until_it_has_been_idle_for_a_day() {
        for seed in 0..10 {
            let (mut cache, model, dataset) = (Cache::new(seed), 0..600, 10_000..15_000);
            assert_eq!([cache.read(model.clone()), cache.read(model.clone())], [0.0, 1.0]);
            for _ in 0..3 {
                cache.read(dataset.clone());
            }
            assert_eq!(cache.read(model.clone()), 1.0, "seed {seed}");
            cache.now += PROTECTION_TIME;
            cache.read(dataset.clone());
            assert_eq!(cache.read(model), 0.0, "seed {seed}");
        }
    }

    #[test]
    fn the_least_recently_used_go_first() {
        for seed in 0..10 {
            let mut cache = Cache::new(seed);
            cache.read(0..1300);
            assert_eq!(cache.read(500..1300), 1.0, "seed {seed}");
            assert!(cache.blocks.range(..200).count() < 20, "seed {seed}");
        }
    }

    #[test]
    fn a_new_model_displaces_the_one_that_was_in_use_before() {
        for seed in 0..10 {
            let mut cache = Cache::new(seed);
            for model in [0..700, 0..700, 1000..1600, 1000..1600] {
                cache.read(model);
            }
            assert!(cache.read(1000..1600) > 0.99, "seed {seed}");
        }
    }

    #[test]
    fn blocks_that_are_being_written_displace_no_protected_block() {
        let block = Block { name: (), bytes: LEN, used: Use { last: Duration::ZERO, amount: Use::REUSED } };
        assert_eq!(
            [2, 0].map(|incoming| victims(vec![block; 6], incoming * LEN, Duration::ZERO).len()),
            [0, 1]
        );
    }
}
