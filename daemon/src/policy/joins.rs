//! Joins reads. It knows which ranges of each file are being fetched or have just been, so that a reader fetches
//! only the gaps between them. A fetch is kept for a while, for readers that are a little behind.
//!
//! Whoever holds a fetch's `Arc` keeps it from being removed, and so the limit on memory is exact.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    hash::Hash,
    ops::Range,
    sync::Arc,
    time::Duration,
};

/// How far a reader may be behind another, and still find its bytes.
const MAX_LAG: Duration = Duration::from_secs(10);
/// A file's fetches go when nobody has used any of them for this long.
const IDLE_TIME: Duration = Duration::from_secs(2);
/// A small fetch counts as this much, since each also takes a descriptor and a mapping.
const MIN_COST: u64 = 1 << 20;

struct Entry<T> {
    end: u64,
    serial: u64,
    fetch: Arc<T>,
    /// When it was last seen to be in use.
    used: Duration,
}

impl<T> Entry<T> {
    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.fetch) > 1
    }
}

fn cost(range: &Range<u64>) -> u64 {
    (range.end - range.start).max(MIN_COST)
}

/// `K` identifies a version of a file, and `T` is a fetch.
pub struct Joins<K, T> {
    /// Each file's entries by their start. They never overlap.
    files: HashMap<K, BTreeMap<u64, Entry<T>>>,
    /// The streams that have read each of those files, and are still attached.
    readers: HashMap<K, HashSet<u64>>,
    oldest_first: BTreeMap<u64, (K, u64)>,
    serial: u64,
    bytes: u64,
    max_bytes: u64,
}

impl<K: Copy + Eq + Hash, T> Joins<K, T> {
    pub fn new(max_bytes: u64) -> Self {
        let (files, readers, oldest_first) = Default::default();
        Self { files, readers, oldest_first, serial: 0, bytes: 0, max_bytes }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.files.values().flat_map(BTreeMap::values).map(|entry| &*entry.fetch)
    }

    /// The fetches that cover a range, if there is no gap between them.
    pub fn find(&mut self, file: K, range: &Range<u64>, now: Duration) -> Option<Vec<Arc<T>>> {
        let (found, gaps) = self.survey(file, range, now);
        gaps.is_empty().then_some(found)
    }

    /// The fetches that cover a range, with a new one for each gap. `None` if there is no memory for those.
    pub fn obtain(
        &mut self,
        file: K,
        range: &Range<u64>,
        now: Duration,
        mut start: impl FnMut(Range<u64>) -> Arc<T>,
    ) -> Option<Vec<Arc<T>>> {
        let (mut found, gaps) = self.survey(file, range, now);
        let needed: u64 = gaps.iter().map(cost).sum();
        while self.bytes + needed > self.max_bytes {
            let mut oldest = self.oldest_first.values();
            let &(file, start) = oldest.find(|(file, start)| !self.files[file][start].is_in_use())?;
            self.remove_at(file, start);
        }
        self.bytes += needed;
        for gap in gaps {
            self.serial += 1;
            let entry = Entry { end: gap.end, serial: self.serial, fetch: start(gap.clone()), used: now };
            found.push(entry.fetch.clone());
            self.files.entry(file).or_default().insert(gap.start, entry);
            self.oldest_first.insert(self.serial, (file, gap.start));
        }
        Some(found)
    }

    /// The fetches that overlap a range, and the gaps that they leave in it.
    fn survey(&mut self, file: K, range: &Range<u64>, now: Duration) -> (Vec<Arc<T>>, Vec<Range<u64>>) {
        let (mut found, mut gaps, mut end) = (Vec::new(), Vec::new(), range.end);
        let entries = self.files.get_mut(&file).into_iter().flat_map(|it| it.range_mut(..range.end).rev());
        for (&start, entry) in entries.take_while(|(_, entry)| entry.end > range.start) {
            gaps.extend((entry.end < end).then_some(entry.end..end));
            found.push(entry.fetch.clone());
            (entry.used, end) = (now, start);
        }
        gaps.extend((range.start < end).then_some(range.start..end));
        (found, gaps)
    }

    /// Removes the fetches within a range for which `is_unwanted` holds. It is also told how many others hold each.
    pub fn remove(&mut self, file: K, range: &Range<u64>, is_unwanted: impl Fn(&T, usize) -> bool) -> bool {
        let entries = self.files.get(&file).into_iter().flat_map(|entries| entries.range(range.clone()));
        let goes =
            |it: &Entry<T>| it.end <= range.end && is_unwanted(&it.fetch, Arc::strong_count(&it.fetch) - 1);
        let starts = Vec::from_iter(entries.filter(|(_, entry)| goes(entry)).map(|(&start, _)| start));
        starts.iter().for_each(|&start| self.remove_at(file, start));
        !starts.is_empty()
    }

    /// Removes the fetches that no reader is likely to want any more. Call it several times in `IDLE_TIME`.
    /// `is_read_elsewhere` tells whether another daemon's client is reading a file.
    pub fn expire(&mut self, now: Duration, is_read_elsewhere: impl Fn(K) -> bool) {
        let entries = self.files.values_mut().flat_map(BTreeMap::values_mut);
        entries.filter(|entry| entry.is_in_use()).for_each(|entry| entry.used = now);
        let mut expired = Vec::new();
        for (&file, entries) in &self.files {
            let is_read = self.is_read(file, now) || is_read_elsewhere(file);
            let goes = |it: &Entry<T>| !it.is_in_use() && (!is_read || now - it.used >= MAX_LAG);
            expired.extend(entries.iter().filter(|(_, entry)| goes(entry)).map(|(&start, _)| (file, start)));
        }
        expired.into_iter().for_each(|(file, start)| self.remove_at(file, start));
    }

    /// The files that an attached stream has used lately.
    pub fn files_being_read(&self, now: Duration) -> impl Iterator<Item = K> {
        self.files.keys().copied().filter(move |&file| self.is_read(file, now))
    }

    fn is_read(&self, file: K, now: Duration) -> bool {
        self.readers.contains_key(&file)
            && self.files[&file].values().any(|entry| entry.is_in_use() || now - entry.used < IDLE_TIME)
    }

    /// Notes that a stream has used fetches of a file.
    pub fn add_reader(&mut self, file: K, stream: u64) {
        if self.files.contains_key(&file) {
            self.readers.entry(file).or_default().insert(stream);
        }
    }

    /// Removes the fetches of the files whose last reader on the host this was. Whoever comes next is not reading
    /// with them.
    pub fn remove_reader(&mut self, stream: u64, is_read_elsewhere: impl Fn(K) -> bool) {
        let deserted = self.readers.extract_if(|_, streams| streams.remove(&stream) && streams.is_empty());
        let deserted =
            HashSet::<K>::from_iter(deserted.map(|(file, _)| file).filter(|&it| !is_read_elsewhere(it)));
        if !deserted.is_empty() {
            self.clear(|file| deserted.contains(file));
        }
    }

    /// Removes the fetches of some files, unless they are in use.
    pub fn clear(&mut self, is_cleared: impl Fn(&K) -> bool) {
        let goes = |(file, start): &&(K, u64)| is_cleared(file) && !self.files[file][start].is_in_use();
        let unused = self.oldest_first.values().filter(goes);
        Vec::from_iter(unused.copied()).into_iter().for_each(|(file, start)| self.remove_at(file, start));
    }

    fn remove_at(&mut self, file: K, start: u64) {
        let entries = self.files.get_mut(&file).expect("the caller has just seen the file");
        let entry = entries.remove(&start).expect("the caller has just seen the entry");
        if entries.is_empty() {
            self.files.remove(&file);
            self.readers.remove(&file);
        }
        self.oldest_first.remove(&entry.serial);
        self.bytes -= cost(&(start..entry.end));
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;

    const MIB: u64 = 1 << 20;
    const SIZE: u64 = 400 * MIB;

    struct Fetch {
        file: u8,
        range: Range<u64>,
    }

    struct Reader {
        file: u8,
        position: u64,
        held: Vec<Arc<Fetch>>,
        /// When it next reads. One that is dead never does.
        wakes: Duration,
    }

    /// Readers go through two files in steps of their own sizes, and some stop for good while they hold fetches.
    /// Returns the bytes that were fetched, and those that were refused for lack of memory.
    fn simulate(seed: u64, max_bytes: u64, max_pause_ms: u64) -> (u64, u64) {
        let (mut random, mut joins) = (SmallRng::seed_from_u64(seed), Joins::new(max_bytes));
        let reader =
            |index: u8| Reader { file: index % 2, position: 0, held: Vec::new(), wakes: Duration::ZERO };
        let (mut readers, mut dead) = (Vec::from_iter((0..12).map(reader)), Vec::new());
        let (mut fetched, mut refused, mut now) = (0, 0, Duration::ZERO);
        while let Some(index) = (0..readers.len()).min_by_key(|&index| readers[index].wakes) {
            let reader = &mut readers[index];
            now = reader.wakes;
            joins.expire(now, |_| false);
            let range = reader.position..SIZE.min(reader.position + random.random_range(1..=1024) * 4096);
            let (file, was_covered) = (reader.file, joins.find(reader.file, &range, now).is_some());
            let found = joins.obtain(file, &range, now, |range| {
                assert!(!was_covered, "seed {seed}: bytes were fetched again while they were there");
                fetched += range.end - range.start;
                Arc::new(Fetch { file, range })
            });
            joins.add_reader(file, 0);
            refused += if found.is_none() { range.end - range.start } else { 0 };
            reader.held = found.unwrap_or_default();
            reader.held.sort_by_key(|fetch| fetch.range.start);
            if let [first, ..] = &reader.held[..] {
                let end = reader.held.iter().fold(first.range.start, |end, fetch| {
                    assert_eq!((fetch.file, fetch.range.start), (file, end), "seed {seed}");
                    fetch.range.end
                });
                assert!(first.range.start <= range.start && range.end <= end, "seed {seed}");
            }
            reader.wakes = now + Duration::from_millis(random.random_range(0..=max_pause_ms));
            reader.position = range.end;
            if range.end == SIZE {
                readers.swap_remove(index);
            } else if index >= 4 && random.random_bool(0.002) {
                dead.push(readers.swap_remove(index));
            }
            let in_use = readers.iter().chain(&dead).flat_map(|reader| &reader.held);
            let is_counted = |it: &Arc<Fetch>| Arc::ptr_eq(&joins.files[&it.file][&it.range.start].fetch, it);
            assert!(joins.bytes() <= max_bytes && in_use.into_iter().all(is_counted), "seed {seed}");
        }
        drop(dead);
        joins.expire(now + IDLE_TIME, |_| false);
        assert_eq!((joins.bytes(), joins.files.len(), joins.oldest_first.len()), (0, 0, 0), "seed {seed}");
        (fetched, refused)
    }

    #[test]
    fn readers_that_keep_together_fetch_each_byte_once_whoever_stops() {
        (0..20).for_each(|seed| assert_eq!(simulate(seed, 4096 * MIB, 100), (2 * SIZE, 0), "seed {seed}"));
    }

    #[test]
    fn a_file_goes_with_its_last_reader() {
        let mut joins = Joins::new(SIZE);
        for (file, stream) in [(1, 10), (1, 11), (2, 11)] {
            joins.obtain(file, &(0..MIB), Duration::ZERO, Arc::new);
            joins.add_reader(file, stream);
        }
        assert_eq!(
            [9, 11, 10].map(|stream| (joins.remove_reader(stream, |_| false), joins.bytes()).1),
            [2 * MIB, MIB, 0]
        );
    }

    #[test]
    fn a_file_stays_for_another_daemons_reader_as_long_as_for_one_of_this_daemon() {
        let mut joins = Joins::new(SIZE);
        for file in [1, 2, 3] {
            joins.obtain(file, &(0..MIB), Duration::ZERO, Arc::new);
            joins.add_reader(file, 10);
        }
        assert_eq!([Duration::ZERO, IDLE_TIME].map(|now| joins.files_being_read(now).count()), [3, 0]);
        joins.remove_reader(10, |file| file != 1);
        // Otherwise two daemons would keep the file for each other.
        assert_eq!((joins.bytes(), joins.files_being_read(Duration::ZERO).count()), (2 * MIB, 0));
        assert_eq!(
            [Duration::ZERO, IDLE_TIME, MAX_LAG].map(|now| (
                joins.expire(now, |file| file == 3),
                joins.bytes()
            )
                .1),
            [MIB, MIB, 0]
        );
    }

    #[test]
    fn readers_finish_within_the_limit_when_memory_is_short_or_they_drift_apart() {
        for seed in 0..20 {
            assert!(simulate(seed, 16 * MIB, 100).1 > 0, "seed {seed}");
            assert!(simulate(seed, 4096 * MIB, 5000).0 > 2 * SIZE, "seed {seed}");
        }
    }
}
