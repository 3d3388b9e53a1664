//! Prints and formats what the commands report. Unlike `println!`, nothing here panics on a closed stream.

use std::{
    fmt::Display,
    io::{Write, stderr, stdout},
};

/// The release and commit of this program.
pub const VERSION: &str = env!("GPUFERRY_VERSION");

/// The unit that DeepSpeed's tools, and so `bench` and `tune`, print as "GB".
pub const GIB: f64 = (1u64 << 30) as f64;

/// Prints a line to standard output.
pub fn result(text: impl Display) -> anyhow::Result<()> {
    Ok(writeln!(stdout(), "{text}")?)
}

/// Prints a line to standard error.
pub fn progress(text: impl Display) {
    let _ = writeln!(stderr(), "{text}");
}

pub fn error(error: &anyhow::Error) {
    progress(format_args!("gpuferry: {error:#}"));
}

pub fn describe_route(route: &str, engine: &str, reason: &str) -> String {
    format!("route {route}, engine {engine}{}{reason}", if reason.is_empty() { "" } else { ": " })
}

pub fn comma_list(items: impl IntoIterator<Item = impl Display>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}

/// The text if the condition holds, and otherwise nothing.
pub fn only_if(condition: bool, text: impl Display) -> String {
    if condition { text.to_string() } else { String::new() }
}

/// Such as "1 file" or "2 files".
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", only_if(number != 1, "s"))
}
