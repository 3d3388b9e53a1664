//! Adds up what a job's processes recorded. `gpuferry/_report.py` writes one file for each, in JSON lines.

use std::{collections::BTreeMap, fs, path::Path, time::Duration};

use gpuferry_os::text::printable;
use indicatif::HumanBytes;
use serde::Deserialize;

/// One process's totals for one kind of call that went one way.
#[derive(Deserialize)]
struct Line {
    call: String,
    /// Why the calls went to the stock code. It is empty if they went through the daemon.
    reason: String,
    #[serde(flatten)]
    totals: Totals,
}

#[derive(Default, Deserialize)]
struct Totals {
    calls: u64,
    bytes: u64,
    seconds: f64,
    /// The part of `seconds` that was not spent in the background.
    waited: f64,
}

/// The report on a job that ran for `elapsed` and kept its records in `folder`.
pub fn describe(folder: &Path, elapsed: Duration) -> String {
    let files = Vec::from_iter(fs::read_dir(folder).into_iter().flatten().flatten());
    if files.is_empty() {
        return "gpuferry: no process of the job was a Python with the gpuferry package, so nothing changed; \
            install it with pip in the job's environment"
            .into();
    }
    let (mut rows, mut longest_wait) = (BTreeMap::<_, Totals>::new(), 0f64);
    for file in files {
        let (text, mut waited) = (fs::read_to_string(file.path()).unwrap_or_default(), 0.0);
        // A full disk can leave a line unfinished.
        for Line { call, reason, totals } in text.lines().filter_map(|it| serde_json::from_str(it).ok()) {
            let row = rows.entry((call, reason)).or_default();
            row.calls = row.calls.saturating_add(totals.calls);
            row.bytes = row.bytes.saturating_add(totals.bytes);
            row.seconds += totals.seconds;
            waited += totals.waited;
        }
        longest_wait = longest_wait.max(waited);
    }
    if rows.is_empty() {
        return "gpuferry: the job made none of the calls that gpuferry replaces".into();
    }

    let mut text =
        format!("gpuferry: {:<18} {:>7} {:>11} {:>8}  went to\n", "call", "calls", "bytes", "seconds");
    for ((call, reason), Totals { calls, bytes, seconds, .. }) in &rows {
        let (call, bytes) = (printable(call).to_string(), HumanBytes(*bytes).to_string());
        let way =
            if reason.is_empty() { "the daemon".into() } else { format!("stock: {}", printable(reason)) };
        text += &format!("gpuferry: {call:<18} {calls:>7} {bytes:>11} {seconds:>8.2}  {way}\n");
    }
    let bytes = |by_daemon: bool| {
        let chosen = rows.iter().filter(|((_, reason), _)| reason.is_empty() == by_daemon);
        HumanBytes(chosen.fold(0, |sum, (_, row)| row.bytes.saturating_add(sum)))
    };
    let (seconds, daemon, stock) = (elapsed.as_secs_f64(), bytes(true), bytes(false));
    text += &format!("gpuferry: {daemon} went through the daemon, and {stock} to the stock code\n");
    text + &format!(
        "gpuferry: the job waited {longest_wait:.2} s of its {seconds:.2} s in these calls, in the process that \
        waited longest"
    )
}

#[test]
fn processes_add_up_and_their_text_stays_text() {
    let folder = tempfile::tempdir().unwrap();
    let report = || describe(folder.path(), Duration::from_secs(10));
    assert!(report().contains("install it with pip"));
    fs::write(folder.path().join("started"), "").unwrap();
    assert!(report().contains("none of the calls"));

    let line = |reason: &str, waited: f64| {
        let totals = r#""calls": 2, "bytes": 1024, "seconds": 1.5"#;
        format!("{{\"call\": \"torch.save\", \"reason\": \"{reason}\", {totals}, \"waited\": {waited}}}  \n")
    };
    fs::write(folder.path().join("1"), line("", 1.5) + &line(r"a\u001b[2J\nb", 0.25)).unwrap();
    fs::write(folder.path().join("2"), line("", 1.0) + "{\"call\": \"cut sh").unwrap();
    let lines = Vec::from_iter(report().lines().map(|it| Vec::from_iter(it.split_whitespace()).join(" ")));
    assert_eq!(lines[1], "gpuferry: torch.save 4 2.00 KiB 3.00 the daemon");
    assert_eq!(lines[2], r"gpuferry: torch.save 2 1.00 KiB 1.50 stock: a\u{1b}[2J\nb");
    assert_eq!(lines[3], "gpuferry: 2.00 KiB went through the daemon, and 1.00 KiB to the stock code");
    assert!(lines[4].contains("waited 1.75 s of its 10.00 s"), "{}", lines[4]);
}
