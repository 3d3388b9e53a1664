//! The settings of the read-through cache and of shared reads.

use std::path::{Path, PathBuf};

use gpuferry_os::text::printable;
use serde::Deserialize;

use super::values::Size;

/// A smaller limit is far more likely a number that lacks its unit.
const MIN_BYTES_PER_DIRECTORY: u64 = 256 << 10;

/// The `[cache]` table.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct CacheConfig {
    pub directories: Vec<PathBuf>,
    max_bytes: Option<Size>,
    min_free_bytes: Option<Size>,
    memory_bytes: Option<Size>,
}

impl CacheConfig {
    /// Checks the settings, and makes relative paths start at `base`. The directories are sorted, so that
    /// daemons agree on where a block belongs.
    pub(super) fn resolve(&mut self, base: &Path) -> Result<(), String> {
        if self.directories.iter().any(|path| path.as_os_str().is_empty()) {
            return Err("cache.directories has an empty path; name a directory on a local drive".into());
        }
        for path in &mut self.directories {
            *path = std::path::absolute(base.join(&path)).map_err(|error| error.to_string())?;
        }
        self.directories.sort();
        if let Some(pair) = self.directories.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(format!("cache.directories lists {} twice; remove one", printable(&pair[1])));
        }
        match self.max_bytes_per_directory() {
            Some(..MIN_BYTES_PER_DIRECTORY) => {
                Err("cache.max_bytes is under 256K for each directory; give it a unit, as in \"2T\"".into())
            }
            _ => Ok(()),
        }
    }

    pub fn max_bytes_per_directory(&self) -> Option<u64> {
        self.max_bytes?.0.checked_div(self.directories.len() as u64)
    }

    /// The space to keep free on a filesystem of this size.
    pub fn min_free_bytes(&self, filesystem_bytes: u64) -> u64 {
        self.min_free_bytes.map_or(filesystem_bytes / 20, |size| size.0)
    }

    /// The memory that shared reads and unfinished fills may hold.
    pub fn memory_bytes(&self) -> u64 {
        self.memory_bytes.map_or_else(|| gpuferry_os::memory::obtainable() / 16, |size| size.0)
    }
}
