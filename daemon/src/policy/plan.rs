//! Planning: cuts a transfer into chunks, one at a time. It is pure, and a chunk costs no allocation.

/// The most bytes that one chunk moves through a bounce buffer.
pub const SLOT: u64 = 2 << 20;

/// The default block size of direct I/O on a local drive. Against 2 MiB, it saves a third of the I/O thread's CPU time.
pub const BLOCK: u64 = 4 << 20;

/// The default block size of a transfer on a network filesystem. Lustre and GPFS move 4 MiB or more in one request.
/// Other filesystems split a block and wait for each part in turn, so at least 32 blocks must fit in the window.
pub fn network_block(transfer_len: u64) -> u64 {
    if transfer_len >= 32 * BLOCK { BLOCK } else { SLOT }
}

/// Below this size, copying a range costs less than giving it an I/O of its own.
const MIN_OWN_IO: u64 = 32 << 10;

/// A read spans a gap up to this size rather than start another I/O.
const READ_GAP: u64 = 16 << 10;

/// A range of the file, and where its bytes are in the daemon's address space. Never empty.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Extent {
    pub file: u64,
    pub address: u64,
    pub len: u64,
    /// The index of the transfer's buffer that holds it.
    pub buffer: usize,
}

impl Extent {
    pub fn file_end(&self) -> u64 {
        self.file + self.len
    }

    /// Appends this extent, or merges it into the last one if they are contiguous in both file and memory.
    pub fn push_onto(self, extents: &mut Vec<Self>) {
        match extents.last_mut() {
            _ if self.len == 0 => {}
            Some(last)
                if (last.buffer, last.file_end(), last.address + last.len)
                    == (self.buffer, self.file, self.address) =>
            {
                last.len += self.len;
            }
            _ => extents.push(self),
        }
    }

    pub fn skip(self, bytes: u64) -> Self {
        Self { file: self.file + bytes, address: self.address + bytes, len: self.len - bytes, ..self }
    }
}

/// Moves the page with a write's highest offset to the end of its extents, so that it can be written last.
/// Returns how many bytes came before that page, which is the longest prefix that a failed write can report.
pub fn put_file_end_last(extents: &mut Vec<Extent>, page: u64) -> u64 {
    let bytes = |extents: &[Extent]| extents.iter().map(|extent| extent.len).sum::<u64>();
    let highest = (0..extents.len()).max_by_key(|&index| extents[index].file_end());
    let Some(index) = highest.filter(|index| index + 1 < extents.len()) else { return bytes(extents) };
    let extent = extents[index];
    let kept = round_down(extent.file_end() - 1, page).saturating_sub(extent.file);
    extents.splice(index..=index, (kept > 0).then_some(Extent { len: kept, ..extent }));
    extents.push(extent.skip(kept));
    bytes(&extents[..index]) + kept
}

/// Divides a transfer into at most `count` parts of about equal size, and returns where each ends.
/// An extent is cut only at a multiple of 64 KiB in the file, so that the cut divides no page.
pub fn split(extents: &mut Vec<Extent>, count: u32) -> Vec<Cursor> {
    let len: u64 = extents.iter().map(|extent| extent.len).sum();
    let (mut ends, mut end) = (Vec::new(), Cursor::default());
    for part in 1..u64::from(count) {
        let wanted = len / u64::from(count) * part;
        let Cursor { index, offset, position } = end.advanced(extents, wanted.saturating_sub(end.position));
        let Some(&extent) = extents.get(index) else { break };
        let kept = round_down(extent.file + offset, 64 << 10).saturating_sub(extent.file);
        if kept > 0 {
            extents.splice(index..=index, [Extent { len: kept, ..extent }, extent.skip(kept)]);
        }
        end = Cursor { index: index + usize::from(kept > 0), offset: 0, position: position - offset + kept };
        ends.push(end);
    }
    ends.push(Cursor { index: extents.len(), offset: 0, position: len });
    ends
}

/// The largest file offset that is accepted. It leaves room to round up without overflowing an `off_t`.
pub const LARGEST_OFFSET: u64 = i64::MAX as u64 - (1 << 30);

/// The alignment that direct I/O requires. Both are powers of two, at most 64 KiB.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Alignment {
    /// The alignment of file offsets and lengths.
    pub file: u64,
    /// The alignment of memory addresses.
    pub memory: u64,
}

/// Everything that decides how a transfer is cut into chunks.
#[derive(Debug, Clone, Copy)]
pub struct Rules {
    pub write: bool,
    /// Whether file I/O can reach the memory. It cannot reach GPU memory.
    pub host_memory: bool,
    /// `None` where the file has no direct I/O.
    pub direct: Option<Alignment>,
    pub block: u64,
}

/// A position in a transfer's extents.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Cursor {
    index: usize,
    offset: u64,
    /// The number of the transfer's bytes before this position.
    pub position: u64,
}

/// One I/O, and the copies that go with it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Chunk {
    pub start: Cursor,
    /// How many of the transfer's bytes it moves.
    pub payload: u64,
    pub file_offset: u64,
    /// The I/O's length. A direct read may be padded at both ends.
    pub len: u64,
    /// How much of the I/O must succeed; a read's last padding may lie past the end of the file.
    pub needed: u64,
    pub direct: bool,
    /// The client memory that the I/O itself uses. `None` means a bounce slot.
    pub in_place: Option<Extent>,
}

/// A copy between a bounce slot and client memory.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Piece {
    pub slot_offset: u64,
    pub address: u64,
    pub len: u64,
}

fn round_down(value: u64, unit: u64) -> u64 {
    value & !(unit - 1)
}

impl Cursor {
    /// The extents from this position on.
    fn rest(self, extents: &[Extent]) -> impl Iterator<Item = Extent> {
        let first = extents.get(self.index).map(|extent| extent.skip(self.offset));
        first.into_iter().chain(extents.iter().skip(self.index + 1).copied())
    }

    /// The extents that end at or before this position.
    pub fn before(self, extents: &[Extent]) -> &[Extent] {
        &extents[..self.index]
    }

    pub fn advanced(mut self, extents: &[Extent], bytes: u64) -> Self {
        self.position += bytes;
        self.offset += bytes;
        while let Some(extent) = extents.get(self.index).filter(|extent| extent.len <= self.offset) {
            self.offset -= extent.len;
            self.index += 1;
        }
        self
    }
}

impl Rules {
    fn alignment(&self) -> Alignment {
        self.direct.unwrap_or(Alignment { file: 1, memory: 1 })
    }

    /// Whether direct I/O can continue after this many bytes of a chunk.
    pub fn is_aligned(&self, bytes: u64) -> bool {
        bytes.is_multiple_of(self.alignment().file)
    }

    /// Returns the length of an extent's unaligned head and that of the aligned body after it. `None` if
    /// file I/O cannot use the body's memory in place.
    fn body(&self, extent: Extent) -> Option<(u64, u64)> {
        let Alignment { file, memory } = self.alignment();
        let head = extent.file.next_multiple_of(file) - extent.file;
        let usable = self.host_memory && head < extent.len && (extent.address + head).is_multiple_of(memory);
        usable.then(|| (head, round_down(extent.len - head, file)))
    }

    /// Whether a large extent must go entirely through bounce buffers because of its address.
    pub fn is_misaligned(&self, extent: Extent) -> bool {
        self.host_memory && extent.len >= 4 * MIN_OWN_IO && self.body(extent).is_none()
    }

    fn are_neighbours(&self, end: u64, next: Extent) -> bool {
        next.file.checked_sub(end).is_some_and(|gap| gap <= if self.write { 0 } else { READ_GAP })
    }

    /// The size limit of a chunk that starts at this offset in a range of `len` bytes. A long write is cut at
    /// multiples of its block size in the file, since storage is slower on parts of a stripe or a large page.
    fn step(&self, offset: u64, len: u64, block: u64) -> u64 {
        if self.write && len > block && block.is_power_of_two() { block - offset % block } else { block }
    }

    /// The chunk that starts at the cursor, or `None` at the end.
    pub fn chunk_at(&self, extents: &[Extent], start: Cursor) -> Option<Chunk> {
        let mut rest = start.rest(extents);
        let first = rest.next()?;
        let unit = self.alignment().file;
        let block = round_down(self.block, unit).max(unit);
        let exact = |len, direct, in_place: bool| Chunk {
            start,
            payload: len,
            file_offset: first.file,
            len,
            needed: len,
            direct,
            in_place: in_place.then_some(first),
        };

        if let Some((0, body)) = self.body(first) {
            let alone = body == first.len
                && !rest.next().is_some_and(|next| self.are_neighbours(first.file_end(), next));
            if body >= MIN_OWN_IO || alone {
                let len = body.min(self.step(first.file, body, block));
                return Some(exact(len, self.direct.is_some(), true));
            }
        }

        let from = round_down(first.file, unit);
        let in_partial_page = self.write && from < first.file;
        let max_len = if in_partial_page { unit } else { self.step(from, first.len, block.min(SLOT)) };
        let (payload, end) = self.gather(extents, start, from + max_len);
        if !self.write {
            let (len, needed) = (end.next_multiple_of(unit) - from, end - from);
            return Some(Chunk {
                file_offset: from,
                len,
                needed,
                ..exact(payload, self.direct.is_some(), false)
            });
        }
        // A partial page goes through the page cache. Reading it, changing it and writing it back
        // would lose what another daemon or host writes to the same page meanwhile.
        Some(match round_down(payload, unit) {
            0 => exact(payload, false, self.host_memory && payload <= first.len),
            whole_pages => exact(whole_pages, self.direct.is_some(), false),
        })
    }

    /// Collects neighbouring ranges for one bounced chunk, up to the file offset `limit` or to where I/O in
    /// place can take over. Returns their total length, and the file offset where they end.
    fn gather(&self, extents: &[Extent], start: Cursor, limit: u64) -> (u64, u64) {
        let (mut payload, mut end) = (0, 0);
        for extent in start.rest(extents) {
            if payload > 0 && !self.are_neighbours(end, extent) {
                break;
            }
            let head = self.body(extent).filter(|&(_, body)| body >= MIN_OWN_IO).map(|(head, _)| head);
            let taken = head.unwrap_or(extent.len).min(limit.saturating_sub(extent.file));
            if taken > 0 {
                payload += taken;
                end = extent.file + taken;
            }
            if taken < extent.len {
                break;
            }
        }
        (payload, end)
    }
}

impl Chunk {
    /// The copies for the first `moved` bytes of the I/O, in the transfer's order.
    pub fn pieces(self, extents: &[Extent], moved: u64) -> impl Iterator<Item = Piece> {
        let mut left = self.payload;
        self.start.rest(extents).map_while(move |extent| {
            if left == 0 {
                return None;
            }
            let slot_offset = extent.file - self.file_offset;
            let len = extent.len.min(left).min(moved.saturating_sub(slot_offset));
            left = if len < extent.len { 0 } else { left - len };
            (len > 0).then_some(Piece { slot_offset, address: extent.address, len })
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PAGES: Option<Alignment> = Some(Alignment { file: 4096, memory: 512 });

    fn plan(rules: Rules, extents: &[Extent]) -> Vec<Chunk> {
        let next = |chunk: &Chunk| rules.chunk_at(extents, chunk.start.advanced(extents, chunk.payload));
        std::iter::successors(rules.chunk_at(extents, Cursor::default()), next).collect()
    }

    fn host(write: bool) -> Rules {
        Rules { write, host_memory: true, direct: PAGES, block: SLOT }
    }

    #[test]
    fn only_the_edges_of_congruent_memory_are_bounced() {
        let extent = Extent { file: 100, address: (1 << 30) + 100, len: 3 << 20, buffer: 0 };
        let shape = |write| {
            plan(host(write), &[extent])
                .iter()
                .map(|c| (c.payload, c.direct, c.in_place.is_some()))
                .collect::<Vec<_>>()
        };
        let body = [(SLOT, true, true), ((1 << 20) - 4096, true, true)];
        assert_eq!(shape(false), [(3996, true, false), body[0], body[1], (100, true, false)]);
        let body = [(SLOT - 4096, true, true), (1 << 20, true, true)];
        assert_eq!(shape(true), [(3996, false, true), body[0], body[1], (100, false, true)]);
    }

    #[test]
    fn long_writes_are_cut_at_multiples_of_the_block_and_short_ones_stay_whole() {
        for host_memory in [true, false] {
            let starts = |len| {
                let extent = Extent { file: 8192, address: 1 << 30, len, buffer: 0 };
                let chunks = plan(Rules { host_memory, ..host(true) }, &[extent]);
                chunks.iter().map(|chunk| chunk.file_offset).collect::<Vec<_>>()
            };
            assert_eq!(starts(3 * SLOT), [8192, SLOT, 2 * SLOT, 3 * SLOT]);
            assert_eq!(starts(SLOT), [8192]);
        }
    }

    #[test]
    fn small_neighbours_share_an_io() {
        let extents: Vec<_> =
            (0..1024).map(|i| Extent { file: i * 4096, address: i * 8192, len: 4096, buffer: 0 }).collect();
        assert_eq!(plan(host(false), &extents).len(), 2);
        assert_eq!(plan(host(true), &extents).len(), 2);
    }

    #[test]
    fn blocks_on_a_network_filesystem_grow_with_the_transfer() {
        assert_eq!([0, 127, 128, 9999].map(|mib| network_block(mib << 20) >> 20), [2, 2, 4, 4]);
    }

    fn size() -> impl Strategy<Value = u64> {
        prop_oneof![Just(0), 0..5000u64, (0..40u64).prop_map(|n| n * 4096), 0..3_000_000u64]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..Default::default() })]

        #[test]
        fn chunks_cover_the_transfer_exactly_and_legally(
            steps in prop::collection::vec((size(), size(), size(), prop::bool::weighted(0.2)), 0..12),
            write: bool, host_memory: bool, direct: bool, page in prop_oneof![Just(4096), Just(65536)],
            block in prop_oneof![Just(4096), Just(12288), Just(SLOT), Just(8 << 20)],
        ) {
            let (mut extents, mut file, mut address) = (Vec::new(), 0, 1 << 30);
            for (file_gap, memory_gap, len, jump_back) in steps {
                file = if jump_back { file_gap } else { file + file_gap };
                address += memory_gap;
                Extent { file, address, len, buffer: 0 }.push_onto(&mut extents);
                (file, address) = (file + len, address + len);
            }
            let rules = Rules { write, host_memory, direct: direct.then_some(Alignment { file: page, memory: 512 }), block };

            let mut covered = Vec::new();
            for chunk in plan(rules, &extents) {
                prop_assert!(chunk.payload > 0 && chunk.len <= block.max(page) && (direct || !chunk.direct));
                prop_assert!(chunk.in_place.is_some() || chunk.len <= SLOT);
                if chunk.direct {
                    prop_assert_eq!((chunk.file_offset | chunk.len) % page, 0);
                    prop_assert_eq!(chunk.in_place.map_or(0, |extent| extent.address % 512), 0);
                } else if direct {
                    prop_assert!(write && chunk.len < page, "only partial pages may use the page cache");
                }
                if write || chunk.in_place.is_some() {
                    prop_assert_eq!(chunk.len, chunk.payload, "padding would touch other bytes");
                }
                if let Some(extent) = chunk.in_place {
                    prop_assert!(host_memory && chunk.len <= extent.len);
                }
                for piece in chunk.pieces(&extents, chunk.needed) {
                    let file = chunk.file_offset + piece.slot_offset;
                    Extent { file, address: piece.address, len: piece.len, buffer: 0 }.push_onto(&mut covered);
                }
                let half = chunk.needed / 2;
                prop_assert!(chunk.pieces(&extents, half).all(|piece| piece.slot_offset + piece.len <= half));
            }
            prop_assert_eq!(covered, extents);
        }
    }
}
