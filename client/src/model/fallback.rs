//! Logging fallbacks, and refusing them in strict mode.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use super::{Result, error};
use crate::proto;

/// Logs each kind of fallback once per process.
pub(crate) fn log_fallback(kind: &str, message: &str) {
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    // In a forked child, the lock may belong to a thread that no longer exists.
    let Some(mut logged) = LOGGED.try_lock() else { return };
    if !logged.contains(kind) {
        logged.insert(kind.into());
        tracing::warn!("{message}");
    }
}

/// Logs a fallback of the client's own, or refuses it in strict mode.
pub(crate) fn fall_back(strict: bool, kind: &str, message: String) -> Result<proto::Fallback> {
    if strict {
        return Err(error!(EOPNOTSUPP, "strict mode forbids this fallback: {message}"));
    }
    log_fallback(kind, &message);
    Ok(proto::Fallback { kind: kind.into(), message })
}
