//! Cutting a transfer into pieces that the daemon can take.

use crate::model::{Device, Slice};
use crate::proto;
use crate::request::{buffers::AccessMap, quota::PINNED_BYTES};

/// The size of a staging buffer for host memory, and the smallest piece size.
pub const STAGING_BYTES: usize = 4 << 20;
const PAGE: usize = 4096;
/// Writes are faster if they start and end at multiples of this in the file.
const CHUNK: usize = 2 << 20;

/// The first and last pieces cannot overlap their copy with I/O. To keep them short, a transfer of GPU memory
/// is cut into at least this many pieces if it is large enough.
const GPU_PIECES: usize = 32;

pub enum Piece {
    /// Registered memory on one device, sent as it is.
    Direct(Device, Vec<proto::Segment>),
    /// Memory on one device that goes through one staging buffer.
    Staged(Vec<Part>),
}

/// The size of the pieces of a transfer's GPU memory.
pub fn gpu_piece_bytes(segments: &[(u64, Slice)]) -> usize {
    let bytes: usize = segments.iter().map(|(_, slice)| slice.len).sum();
    1 << (bytes / GPU_PIECES).clamp(STAGING_BYTES, PINNED_BYTES).ilog2()
}

impl Piece {
    /// Its ranges of the file, each as offset and length.
    pub fn ranges(&self) -> Vec<(u64, u64)> {
        match self {
            Self::Direct(_, segments) => segments.iter().map(|it| (it.file_offset, it.length)).collect(),
            Self::Staged(parts) => parts.iter().map(|it| (it.file_offset, it.slice.len as u64)).collect(),
        }
    }
}

pub struct Part {
    pub file_offset: u64,
    pub slice: Slice,
    /// Its offset in the staging buffer.
    pub at: usize,
}

/// Returns the pieces in the segments' order. Each part has the same offset within a page in its staging
/// buffer as in the file, so the daemon need not bounce it. A segment is cut only at multiples of `CHUNK`.
pub fn cut(segments: &[(u64, Slice)], access: &AccessMap, max_segments: usize) -> Vec<Piece> {
    let (mut pieces, gpu_piece_bytes) = (Vec::new(), gpu_piece_bytes(segments));
    for (file_offset, slice) in segments.iter().filter(|(_, slice)| slice.len > 0) {
        let device = slice.buffer.device();
        if let Some(segments) = access.segments(*file_offset, slice) {
            for segment in segments {
                match pieces.last_mut() {
                    Some(Piece::Direct(own, list)) if *own == device && list.len() < max_segments => {
                        list.push(segment)
                    }
                    _ => pieces.push(Piece::Direct(device, vec![segment])),
                }
            }
            continue;
        }
        let piece_bytes = if device == Device::Host { STAGING_BYTES } else { gpu_piece_bytes };
        let mut done = 0;
        while done < slice.len {
            let file_offset = file_offset + done as u64;
            let part_after = |used: usize| {
                let at = used + (file_offset as usize).wrapping_sub(used) % PAGE;
                let (left, room) = (slice.len - done, piece_bytes.checked_sub(at)?);
                let past_a_chunk = (file_offset as usize).wrapping_add(room) % CHUNK;
                let len = if left <= room { left } else { room.saturating_sub(past_a_chunk) };
                (len > 0).then(|| Part {
                    file_offset,
                    slice: slice.buffer.slice(slice.offset + done, len),
                    at,
                })
            };
            let parts = match pieces.last_mut() {
                Some(Piece::Staged(parts))
                    if parts.len() < max_segments
                        && parts.first().is_none_or(|it| it.slice.buffer.device() == device) =>
                {
                    Some(parts)
                }
                _ => None,
            };
            match parts.and_then(|parts| {
                Some((part_after(parts.last().map_or(0, |last| last.at + last.slice.len))?, parts))
            }) {
                Some((part, parts)) => {
                    done += part.slice.len;
                    parts.push(part);
                }
                None => pieces.push(Piece::Staged(Vec::new())),
            }
        }
    }
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Buffer;

    #[test]
    fn a_segment_is_cut_only_at_multiples_of_a_chunk() {
        const MIB: u64 = 1 << 20;
        let buffer = Buffer::from(vec![0; 9 << 20]);
        let segments = [(100, buffer.slice(0, 9 << 20)), (10 * MIB + 5, buffer.slice(0, 3 << 20))];
        let pieces = cut(&segments, &AccessMap::default(), 16);
        assert_eq!(
            pieces.iter().map(Piece::ranges).collect::<Vec<_>>(),
            [
                vec![(100, 4 * MIB - 100)],
                vec![(4 * MIB, 4 * MIB)],
                vec![(8 * MIB, MIB + 100), (10 * MIB + 5, 2 * MIB - 5)],
                vec![(12 * MIB, MIB + 5)],
            ]
        );
    }
}
