//! Cuts a read into pieces that each lie in one block of the file. Reads are shared and cached by blocks.

use std::ops::Range;

use super::plan::Extent;

/// The cache's format fixes both sizes.
pub const BLOCK: u64 = 4 << 20;
pub const PAGE: u64 = 4096;

/// Consecutive extents of a transfer, all in one block.
#[derive(Debug)]
pub struct Piece {
    /// The number of the transfer's bytes before it.
    pub position: u64,
    pub extents: Vec<Extent>,
}

/// The range of a block in a file of `size` bytes.
pub fn block_range(index: u64, size: u64) -> Range<u64> {
    index * BLOCK..size.min((index + 1) * BLOCK)
}

/// The extents that are left after the first `position` bytes.
pub fn rest(extents: &[Extent], mut position: u64) -> impl Iterator<Item = Extent> + Send {
    extents.iter().filter_map(move |extent| {
        let skipped = position.min(extent.len);
        position -= skipped;
        (skipped < extent.len).then(|| extent.skip(skipped))
    })
}

/// The pieces that are left after the first `position` bytes, in the transfer's order.
pub fn pieces(extents: &[Extent], mut position: u64) -> impl Iterator<Item = Piece> + Send {
    let mut rest = rest(extents, position);
    let mut next = rest.next();
    std::iter::from_fn(move || {
        let (block, mut piece) = (next?.file / BLOCK, Piece { position, extents: Vec::new() });
        while let Some(extent) = next.filter(|extent| extent.file / BLOCK == block) {
            let len = extent.len.min((block + 1) * BLOCK - extent.file);
            piece.extents.push(Extent { len, ..extent });
            position += len;
            next = if len < extent.len { Some(extent.skip(len)) } else { rest.next() };
        }
        Some(piece)
    })
}

/// The smallest range of the file that holds all the extents.
pub fn hull(extents: &[Extent]) -> Range<u64> {
    let start = extents.iter().map(|extent| extent.file).min().unwrap_or(0);
    start..extents.iter().map(Extent::file_end).max().unwrap_or(0)
}

impl Piece {
    pub fn block(&self) -> u64 {
        self.extents[0].file / BLOCK
    }

    pub fn len(&self) -> u64 {
        self.extents.iter().map(|extent| extent.len).sum()
    }

    /// The range to fetch for it: its whole pages, or its whole block if that is hardly more. Ranks that take
    /// different columns of a tensor then fetch the same ranges.
    pub fn range(&self, size: u64) -> Range<u64> {
        let (Range { start, end }, block) = (hull(&self.extents), block_range(self.block(), size));
        match end - start >= (block.end - block.start) / 16 * 15 {
            true => block,
            false => start - start % PAGE..end.next_multiple_of(PAGE).min(size),
        }
    }

    /// The parts of its extents that are in a range of the file, with offsets counted from the range's start.
    pub fn within(&self, range: &Range<u64>) -> Vec<Extent> {
        let clip = |extent: &Extent| {
            let (start, end) = (extent.file.max(range.start), extent.file_end().min(range.end));
            let clipped = || extent.skip(start - extent.file);
            (start < end).then(|| Extent { file: start - range.start, len: end - start, ..clipped() })
        };
        self.extents.iter().filter_map(clip).collect()
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(proptest::prelude::ProptestConfig { failure_persistence: None, ..Default::default() })]

    #[test]
    fn pieces_cover_the_rest_in_order_and_each_stays_in_its_range(
        ranges in proptest::collection::vec((0..3 * BLOCK, 1..2 * BLOCK), 1..8), skipped in 0..3 * BLOCK, cut in 0..BLOCK,
    ) {
        let extent = |(buffer, (file, len))| Extent { file, address: 1 << 30, len, buffer };
        let extents = Vec::from_iter(ranges.into_iter().enumerate().map(extent));
        let (size, mut position, mut joined) = (hull(&extents).end, skipped, Vec::new());
        for piece in pieces(&extents, skipped) {
            let (range, block) = (piece.range(size), block_range(piece.block(), size));
            assert!(block.start <= range.start && range.end <= block.end && range.start % PAGE == 0);
            assert_eq!(piece.position, position);
            let middle = (range.start + cut).min(range.end);
            let halves = [range.start..middle, middle..range.end].map(|half| piece.within(&half));
            assert_eq!(halves.iter().flatten().map(|extent| extent.len).sum::<u64>(), piece.len());
            position += piece.len();
            piece.extents.iter().for_each(|extent| extent.push_onto(&mut joined));
        }
        assert_eq!(joined, Vec::from_iter(rest(&extents, skipped)));
    }
}
