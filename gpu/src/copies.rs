//! Queueing many copies with few driver calls. A call costs microseconds, which would hold pieces of
//! 4 KiB to under 2 GB/s.

use std::ptr;

use cudarc::driver::sys::{CUDA_MEMCPY2D, CUmemorytype, CUstream};

use crate::driver::{BatchAttributes, BatchCall, Driver, cuda};
use crate::{Error, Result};

/// Where a copy's two ends are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CopyKind {
    /// From host memory to the GPU.
    HostToDevice,
    /// From the GPU to host memory.
    DeviceToHost,
    /// Within the GPU.
    DeviceToDevice,
}

/// Destination, source and length.
type Piece = (u64, u64, u64);

/// A batch still costs the driver time for each piece, and a 2D copy does not. At least this many evenly
/// spaced pieces are therefore queued as one 2D copy.
const MIN_ROWS_FOR_2D_COPY: usize = 32;

/// The widest pitch that GPUs take.
const MAX_PITCH: u64 = i32::MAX as u64;

/// Up to this average size, a batch to or from the host asks to stay off the GPU's multiprocessors.
const SMALL_PIECE: usize = 128 << 10;

/// How many of the first pieces are evenly spaced rows of one length, and their two pitches.
fn leading_rows(pieces: &[Piece]) -> (usize, (u64, u64)) {
    let step = |a: &Piece, b: &Piece| (b.0.wrapping_sub(a.0), b.1.wrapping_sub(a.1));
    let [first, second, ..] = pieces else { return (pieces.len(), (0, 0)) };
    let pitches = step(first, second);
    if ![pitches.0, pitches.1].iter().all(|pitch| (first.2..=MAX_PITCH).contains(pitch)) {
        return (1, (0, 0));
    }
    let continues = |pair: &&[Piece]| pair[1].2 == first.2 && step(&pair[0], &pair[1]) == pitches;
    (1 + pieces.windows(2).take_while(continues).count(), pitches)
}

/// Whether the driver has refused this form of copy, where plain ones may work.
fn is_refusal(error: &Error) -> bool {
    const INVALID_VALUE: u32 = 1;
    const NOT_SUPPORTED: u32 = 801;
    matches!(error, Error::Cuda { code: INVALID_VALUE | NOT_SUPPORTED, .. })
}

/// Lists that a stream keeps, so that queueing allocates nothing once they have grown.
#[derive(Default)]
pub(crate) struct CopyLists {
    pieces: Vec<Piece>,
    destinations: Vec<u64>,
    sources: Vec<u64>,
    sizes: Vec<usize>,
}

impl CopyLists {
    /// Queues the pieces in no particular order.
    ///
    /// # Safety
    /// As for [`Stream::copy`](crate::Stream::copy). The stream's context is current.
    pub unsafe fn queue(
        &mut self,
        driver: &Driver,
        stream: CUstream,
        kind: CopyKind,
        pieces: impl IntoIterator<Item = Piece>,
    ) -> Result<()> {
        let Self { pieces: all, destinations, sources, sizes } = self;
        all.clear();
        all.extend(pieces.into_iter().filter(|&(_, _, len)| len > 0));
        destinations.clear();
        sources.clear();
        sizes.clear();

        let min_rows = if driver.batch.is_some() { MIN_ROWS_FOR_2D_COPY } else { 2 };
        let mut rest = &all[..];
        while !rest.is_empty() {
            let (count, pitches) = leading_rows(rest);
            let rows;
            (rows, rest) = rest.split_at(count);
            // The driver refuses rows that lie in different allocations, and some pitches within a GPU.
            // SAFETY: as the caller promised.
            match (count >= min_rows).then(|| unsafe { copy_rows(driver, stream, kind, rows, pitches) }) {
                Some(Ok(())) => continue,
                Some(Err(error)) if !is_refusal(&error) => return Err(error),
                _ => {}
            }
            destinations.extend(rows.iter().map(|row| row.0));
            sources.extend(rows.iter().map(|row| row.1));
            sizes.extend(rows.iter().map(|row| row.2 as usize));
        }

        // Only a batch can ask for a copy engine. A plain copy within the GPU may run as a kernel, and
        // would then take turns with the job's kernels.
        let wants_batch = sizes.len() > usize::from(kind != CopyKind::DeviceToDevice);
        if let Some(call) = driver.batch.filter(|_| wants_batch) {
            // SAFETY: as the caller promised.
            match unsafe { self.copy_batch(driver, call, stream, kind) } {
                Err(error) if is_refusal(&error) => {}
                result => return result,
            }
        }
        let mut left = self.destinations.iter().zip(&self.sources).zip(&self.sizes);
        // SAFETY: as the caller promised.
        left.try_for_each(|((&to, &from), &len)| unsafe {
            match kind {
                CopyKind::HostToDevice => cuda!(driver, cuMemcpyHtoDAsync_v2(to, from as _, len, stream)),
                CopyKind::DeviceToHost => cuda!(driver, cuMemcpyDtoHAsync_v2(to as _, from, len, stream)),
                CopyKind::DeviceToDevice => cuda!(driver, cuMemcpyDtoDAsync_v2(to, from, len, stream)),
            }
        })
    }

    unsafe fn copy_batch(
        &mut self,
        driver: &Driver,
        call: BatchCall,
        stream: CUstream,
        kind: CopyKind,
    ) -> Result<()> {
        const SOURCE_IN_STREAM_ORDER: u32 = 1;
        let count = self.sizes.len();
        let overlaps =
            kind == CopyKind::DeviceToDevice || self.sizes.iter().sum::<usize>() <= count * SMALL_PIECE;
        let mut attributes = BatchAttributes {
            source_order: SOURCE_IN_STREAM_ORDER,
            hints: [0; 4],
            overlap_with_compute: overlaps.into(),
        };
        let (to, from, sizes) =
            (self.destinations.as_mut_ptr(), self.sources.as_mut_ptr(), self.sizes.as_mut_ptr());
        // SAFETY: the driver reads the lists during the call, and the caller keeps the memory that they name.
        let code = unsafe {
            match call {
                BatchCall::Cuda12(call) => {
                    call(to, from, sizes, count, &mut attributes, &mut 0, 1, &mut 0, stream)
                }
                BatchCall::Cuda13(call) => call(to, from, sizes, count, &mut attributes, &mut 0, 1, stream),
            }
        };
        driver.check("cuMemcpyBatchAsync", code)
    }
}

unsafe fn copy_rows(
    driver: &Driver,
    stream: CUstream,
    kind: CopyKind,
    rows: &[Piece],
    (to_pitch, from_pitch): (u64, u64),
) -> Result<()> {
    let (to, from, width) = rows[0];
    let memory =
        |on_host| if on_host { CUmemorytype::CU_MEMORYTYPE_HOST } else { CUmemorytype::CU_MEMORYTYPE_DEVICE };
    // The driver reads the address field that the memory's type names, and ignores the other.
    let copy = CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: memory(kind == CopyKind::HostToDevice),
        srcHost: from as _,
        srcDevice: from,
        srcArray: ptr::null_mut(),
        srcPitch: from_pitch as usize,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: memory(kind == CopyKind::DeviceToHost),
        dstHost: to as _,
        dstDevice: to,
        dstArray: ptr::null_mut(),
        dstPitch: to_pitch as usize,
        WidthInBytes: width as usize,
        Height: rows.len(),
    };
    // SAFETY: this touches exactly the rows' memory, which the caller keeps.
    unsafe { cuda!(driver, cuMemcpy2DAsync_v2(&copy, stream)) }
}

#[test]
fn rows_end_where_length_or_spacing_changes() {
    let even = [(0, 1000, 10), (20, 1010, 10), (40, 1020, 10)];
    assert_eq!(leading_rows(&even), (3, (20, 10)));
    for odd in [(60, 1030, 9), (61, 1030, 10), (60, 1031, 10)] {
        assert_eq!(leading_rows(&[&even[..], &[odd]].concat()).0, 3);
    }
    // Rows that overlap, run backwards or lie too far apart have no pitch.
    for second in [(105, 1010, 10), (0, 1010, 10), (110, 1000 + (1 << 31), 10)] {
        assert_eq!(leading_rows(&[(100, 1000, 10), second]).0, 1);
    }
}
