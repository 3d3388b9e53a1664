//! Collects the findings, and prints them as text or JSON.

use std::fmt::Display;

use anyhow::{Result, ensure};
use gpuferry_os::text::printable;
use serde::Serialize;
use serde_json::json;

use crate::print;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// It works, but is slower or more limited than it could be.
    Warning,
    Failure,
}

#[derive(Serialize)]
pub struct Finding {
    level: Level,
    check: &'static str,
    message: String,
    /// Empty if the level is `Ok`.
    remedy: String,
}

impl Finding {
    pub fn ok(check: &'static str, message: impl Display) -> Self {
        Self { level: Level::Ok, check, message: message.to_string(), remedy: String::new() }
    }

    pub fn warning(check: &'static str, message: impl Display, remedy: impl Display) -> Self {
        Self { level: Level::Warning, remedy: remedy.to_string(), ..Self::ok(check, message) }
    }

    pub fn failure(check: &'static str, message: impl Display, remedy: impl Display) -> Self {
        Self { level: Level::Failure, ..Self::warning(check, message, remedy) }
    }
}

/// Each finding is printed immediately, so that the end of the output shows which check hangs.
pub struct Report {
    as_json: bool,
    findings: Vec<Finding>,
}

impl Report {
    pub fn new(as_json: bool) -> Self {
        Self { as_json, findings: Vec::new() }
    }

    pub fn add(&mut self, finding: Finding) {
        if !self.as_json {
            let level = match finding.level {
                Level::Ok => "ok",
                Level::Warning => "WARN",
                Level::Failure => "FAIL",
            };
            // `finish` reports a closed standard output.
            let _ = print::result(format_args!(
                "{level:<5} {:<11} {}",
                finding.check,
                printable(&finding.message)
            ));
            if !finding.remedy.is_empty() {
                let _ = print::result(format_args!("{:<17} remedy: {}", "", printable(&finding.remedy)));
            }
        }
        self.findings.push(finding);
    }

    pub fn has(&self, check: &str) -> bool {
        self.findings.iter().any(|finding| finding.check == check)
    }

    pub fn finish(self) -> Result<()> {
        let count = |level| self.findings.iter().filter(|finding| finding.level == level).count();
        let (warnings, failures) = (count(Level::Warning), count(Level::Failure));
        if self.as_json {
            let all = json!({
                "version": print::VERSION, "warnings": warnings, "failures": failures, "findings": self.findings,
            });
            print::result(crate::json::line(&all))?;
        } else {
            print::result(format_args!(
                "{} checks; warnings: {warnings}, failures: {failures}",
                self.findings.len()
            ))?;
        }
        ensure!(failures == 0, "some checks failed; each has its remedy in the report");
        Ok(())
    }
}

/// Such as "node 1" or "nodes 0, 1".
pub fn nodes(nodes: &[u32]) -> String {
    match nodes {
        [] => "no known node".into(),
        [node] => format!("node {node}"),
        _ => format!("nodes {}", print::comma_list(nodes)),
    }
}
