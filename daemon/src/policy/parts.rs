//! Which chunk of a transfer comes next. A transfer has one or more parts, which advance in parallel
//! and each have their own window.

use super::plan::{Chunk, Cursor, Extent, Rules, split};

/// How much of one part may be in flight.
#[derive(Debug, Clone, Copy)]
pub struct Window {
    pub chunks: u32,
    /// The limit on bytes, as a multiple of the drive's window. `None` limits only the number of chunks.
    pub scale: Option<f64>,
    /// Whether a full window must empty before the next is issued.
    pub in_waves: bool,
}

struct Part {
    cursor: Cursor,
    end: Cursor,
    chunks: u32,
    bytes: u64,
    /// The chunks issued since the part last had none in flight.
    wave: u32,
}

pub struct Parts {
    parts: Vec<Part>,
    window: Window,
    /// The index of the part whose chunk is preferred next.
    turn: usize,
    /// The transfer's bytes that no chunk has taken yet.
    pub unissued: u64,
}

impl Parts {
    /// Divides a transfer into at most `count` parts, and splits its extents at their boundaries.
    pub fn new(extents: &mut Vec<Extent>, count: u32, window: Window) -> Self {
        let mut cursor = Cursor::default();
        let part =
            |end| Part { cursor: std::mem::replace(&mut cursor, end), end, chunks: 0, bytes: 0, wave: 0 };
        let parts = split(extents, count).into_iter().map(part).collect();
        Self { parts, window, turn: 0, unissued: cursor.position }
    }

    /// The next chunk of each part whose window has room, in round-robin order.
    pub fn candidates(
        &self,
        extents: &[Extent],
        rules: Rules,
        drive_window: u64,
    ) -> impl Iterator<Item = Chunk> {
        let Window { chunks, scale, in_waves } = self.window;
        let bytes = scale.map_or(u64::MAX, |scale| (scale * drive_window as f64) as u64);
        let (served, waiting) = self.parts.split_at(self.turn);
        (waiting.iter().chain(served))
            .filter(move |part| {
                part.bytes < bytes && (if in_waves { part.wave } else { part.chunks }) < chunks
            })
            .filter_map(move |part| rules.chunk_at(part.end.before(extents), part.cursor))
    }

    pub fn issued(&mut self, extents: &[Extent], chunk: &Chunk) {
        let index = self.index_of(chunk);
        let part = &mut self.parts[index];
        part.cursor = part.cursor.advanced(extents, chunk.payload);
        part.chunks += 1;
        part.wave = part.wave.saturating_add(1);
        part.bytes += chunk.len;
        self.unissued -= chunk.payload;
        self.turn = index + 1;
    }

    pub fn finished(&mut self, chunk: &Chunk) {
        let index = self.index_of(chunk);
        let part = &mut self.parts[index];
        part.chunks -= 1;
        part.bytes -= chunk.len;
        if part.chunks == 0 {
            part.wave = 0;
        }
    }

    /// The position of the first byte that no chunk has taken.
    pub fn first_unissued(&self) -> Option<u64> {
        self.parts.iter().find(|part| part.cursor != part.end).map(|part| part.cursor.position)
    }

    fn index_of(&self, chunk: &Chunk) -> usize {
        self.parts.partition_point(|part| part.end.position <= chunk.start.position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::plan::Alignment;

    const MIB: u64 = 1 << 20;
    const RULES: Rules = Rules {
        write: false,
        host_memory: true,
        direct: Some(Alignment { file: 512, memory: 512 }),
        block: MIB,
    };

    struct Run(Parts, Vec<Extent>);

    impl Run {
        fn new(count: u32, in_waves: bool) -> Self {
            let mut extents = vec![Extent { file: 0, address: 0, len: 16 * MIB, buffer: 0 }];
            Self(Parts::new(&mut extents, count, Window { chunks: 2, scale: None, in_waves }), extents)
        }

        fn fill(&mut self) -> Vec<Chunk> {
            std::iter::from_fn(|| {
                let chunk = self.0.candidates(&self.1, RULES, 0).next()?;
                self.0.issued(&self.1, &chunk);
                Some(chunk)
            })
            .collect()
        }
    }

    fn offsets(chunks: &[Chunk]) -> Vec<u64> {
        chunks.iter().map(|chunk| chunk.file_offset / MIB).collect()
    }

    #[test]
    fn parts_take_turns_and_each_has_its_own_window() {
        let mut run = Run::new(4, false);
        let first = run.fill();
        assert_eq!(offsets(&first), [0, 4, 8, 12, 1, 5, 9, 13]);
        run.0.finished(&first[2]);
        assert_eq!(offsets(&run.fill()), [10]);
        assert_eq!((run.0.first_unissued(), run.0.unissued), (Some(2 * MIB), 7 * MIB));
    }

    #[test]
    fn a_wave_ends_before_the_next_begins() {
        let mut run = Run::new(1, true);
        let first = run.fill();
        run.0.finished(&first[0]);
        assert!(run.fill().is_empty());
        run.0.finished(&first[1]);
        assert_eq!(offsets(&run.fill()), [2, 3]);
    }
}
