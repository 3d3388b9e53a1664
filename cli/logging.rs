//! Logs go to standard error. `GPUFERRY_LOG` takes a `tracing` filter, such as `debug`.

use std::io::{IsTerminal, stderr};

use tracing_subscriber::{EnvFilter, filter::LevelFilter};

/// A service logs what it does, with times; a command logs only warnings.
pub fn start(as_service: bool) {
    let level = if as_service { LevelFilter::INFO } else { LevelFilter::WARN };
    let filter = EnvFilter::builder()
        .with_default_directive(level.into())
        .with_env_var("GPUFERRY_LOG")
        .from_env_lossy();
    let logger = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(stderr)
        .with_ansi(stderr().is_terminal())
        .with_target(false)
        // Its complaint about a closed standard error would itself panic.
        .log_internal_errors(false);
    let _ = if as_service { logger.try_init() } else { logger.without_time().try_init() };
}
