//! Sends the client's warnings to standard error, since a C program cannot subscribe to them.

use std::{env, io, sync::Once};

use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    fmt,
    prelude::*,
};

/// Starts logging what `GPUFERRY_LOG` chooses, which is warnings by default.
pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let chosen = env::var("GPUFERRY_LOG").ok().filter(|text| !text.is_empty());
        let filter = chosen.and_then(|text| text.parse().ok());
        let filter = filter.unwrap_or_else(|| Targets::new().with_default(LevelFilter::WARN));
        // Reporting a failed write to a closed standard error would itself panic.
        let output =
            fmt::layer().log_internal_errors(false).with_writer(io::stderr).with_ansi(false).without_time();
        // This library has its own copy of `tracing`, in which nothing else sets a subscriber.
        let _ = tracing_subscriber::registry().with(output).with(filter).try_init();
    });
}
