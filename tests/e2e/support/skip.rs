//! Shared by the test programs.

use std::io::Write;

/// Says why the current test cannot run here. `tests/run` fails on any such line that it does not expect.
pub fn skip(why: &str) {
    let line = format!("SKIPPED {}: {why}\n", std::thread::current().name().unwrap_or("?"));
    // Past the harness's capture, which would hide it.
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}
