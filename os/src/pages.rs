//! The kernel's page sizes, and how buffers are rounded to them.

use std::{fs, sync::LazyLock};

/// Kernels with 64 KiB pages have huge pages of 512 MiB. Each would take too long to find and to zero, and I/O
/// does not need them, since 2 MiB is only 32 of the ordinary pages.
const LARGEST_USEFUL: usize = 32 << 20;

/// Rounding a buffer up to whole huge pages adds less than this.
const MAX_PADDING: usize = 2 << 20;

/// The sizes of an ordinary page and of a transparent huge page.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Pages {
    /// The size of an ordinary page.
    pub base: usize,
    /// The size of a huge page, or `None` if they are too large to use.
    pub huge: Option<usize>,
}

impl Pages {
    /// This kernel's sizes.
    pub fn of_host() -> Self {
        static HOST: LazyLock<Pages> = LazyLock::new(|| {
            let listed = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
            Pages::new(rustix::param::page_size(), listed.ok().and_then(|text| text.trim().parse().ok()))
        });
        *HOST
    }

    fn new(base: usize, listed: Option<usize>) -> Self {
        // A container may lack sysfs. A huge page is what one page of 8-byte page table entries maps.
        let huge = listed.filter(|size| size.is_power_of_two() && *size > base).unwrap_or(base / 8 * base);
        Self { base, huge: (huge <= LARGEST_USEFUL).then_some(huge) }
    }

    /// The boundary on which a mapping should start.
    pub fn alignment(self) -> usize {
        self.huge.unwrap_or(self.base)
    }

    /// The size to allocate for `len` bytes: whole huge pages from half of one, if that wastes little.
    pub(crate) fn round(self, len: usize) -> usize {
        let wastes_little = |huge: &usize| len >= huge / 2 && len.next_multiple_of(*huge) - len < MAX_PADDING;
        len.max(1).next_multiple_of(self.huge.filter(wastes_little).unwrap_or(self.base))
    }
}

#[test]
fn buffers_are_rounded_to_the_kernels_pages_without_much_waste() {
    const MIB: usize = 1 << 20;
    let sizes =
        |pages: Pages| [0, MIB - 4096, MIB, 2 * MIB + 1, 31 * MIB, 511 * MIB].map(|len| pages.round(len));
    for (base, huge, expected) in [
        (4096, 2 * MIB, [4096, MIB - 4096, 2 * MIB, 4 * MIB, 32 * MIB, 512 * MIB]),
        (16384, 32 * MIB, [16384, MIB, MIB, 2 * MIB + 16384, 32 * MIB, 512 * MIB]),
        (65536, 512 * MIB, [65536, MIB, MIB, 2 * MIB + 65536, 31 * MIB, 511 * MIB]),
    ] {
        assert_eq!(sizes(Pages::new(base, Some(huge))), expected);
        assert_eq!(Pages::new(base, None), Pages::new(base, Some(huge)));
    }
    assert_eq!(Pages::new(65536, Some(2 * MIB)).alignment(), 2 * MIB);
    assert_eq!(Pages::new(65536, Some(0)).alignment(), 65536);
}
