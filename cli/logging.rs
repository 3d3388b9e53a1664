//! Logs go to standard error. `GPUFERRY_LOG` takes a `tracing` filter, such as `debug`.

use std::{
    env, fmt,
    io::{IsTerminal, stderr},
};

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{
    EnvFilter,
    filter::LevelFilter,
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    registry::LookupSpan,
};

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
        // Reporting a failed write to a closed standard error would itself panic.
        .log_internal_errors(false);
    let _ = match as_service {
        _ if goes_to_journal() => logger.event_format(ForJournal).try_init(),
        true => logger.try_init(),
        false => logger.without_time().try_init(),
    };
}

fn goes_to_journal() -> bool {
    let own = rustix::fs::fstat(stderr()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    own.is_ok_and(|own| env::var("JOURNAL_STREAM") == Ok(own))
}

/// The journal adds the time itself, and takes a line's priority from its prefix.
struct ForJournal;

impl<S, N> FormatEvent<S, N> for ForJournal
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let priority = match *event.metadata().level() {
            Level::ERROR => 3,
            Level::WARN => 4,
            Level::INFO => 6,
            _ => 7,
        };
        write!(line, "<{priority}>")?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
