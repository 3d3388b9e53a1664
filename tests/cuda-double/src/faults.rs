//! The faults that the settings inject.

use std::sync::atomic::{AtomicU32, Ordering};

use crate::{
    Outcome, require,
    settings::{SETTINGS, random},
};

static STICKY: AtomicU32 = AtomicU32::new(0);

pub fn injected_fault(call: &str) -> Outcome {
    let fault = SETTINGS.faults.iter().find(|(name, chance, _)| name == call && random() < *chance);
    let Some(&(_, _, code)) = fault else { return Ok(()) };
    if matches!(code, 226 | 700 | 702 | 714..=719 | 721 | 810 | 911) {
        STICKY.store(code, Ordering::SeqCst);
    }
    Err(code)
}

/// Fails once an injected error has broken CUDA for the rest of the process.
pub fn sticky_error() -> Outcome {
    let code = STICKY.load(Ordering::SeqCst);
    require(code == 0, code)
}
