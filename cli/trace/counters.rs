//! Writes a dmon log's rows as counters: a process for each trainer and GPU, and a track for each column.

use std::collections::HashMap;

use super::chrome::Events;
use super::dmon::{Row, Tool};
use super::time::Time;

/// The counter groups of PaddlePaddle's CrossStackProfiler. All other columns of dcgmi go in [`OTHERS`].
const GROUPS: [(&str, &[&str]); 5] = [
    ("02_gpuUtility", &["GPUTL", "GRACT"]),
    ("03_smUtility", &["SMACT", "SMOCC"]),
    ("04_memUtility", &["FB_USED_RATIO", "DRAMA"]),
    ("05_txUtility", &["NVLTX", "NVLRX", "PCITX", "PCIRX"]),
    ("06_calUtility", &["FP32A", "FP16A", "TENSO"]),
];
const OTHERS: &str = "07_other";

/// No PCIe link is faster than this, in MB/s. nvidia-smi sometimes reports ten times as much.
const MAX_PCIE_RATE: f64 = 256_000.0;

pub struct Counters {
    /// The host or trainer that the GPUs belong to.
    owner: String,
    first_pid: u64,
    pids: HashMap<String, u64>,
    pub impossible: u64,
}

impl Counters {
    /// Its processes are numbered from `first_pid`.
    pub fn new(owner: String, first_pid: u64) -> Self {
        Self { owner, first_pid, pids: HashMap::new(), impossible: 0 }
    }

    pub fn add(&mut self, events: &mut Events, row: &Row, time: Time) {
        let pid = self.pids.get(row.entity).copied().unwrap_or_else(|| {
            let pid = self.first_pid + self.pids.len() as u64;
            events.name_process(pid, &format!("{} {}", self.owner, row.entity));
            *self.pids.entry(row.entity.into()).or_insert(pid)
        });
        if row.tool == Tool::Smi {
            let is_possible = |(name, value): &(&str, f64)| {
                *value <= MAX_PCIE_RATE || !(name.starts_with("rxpci") || name.starts_with("txpci"))
            };
            self.impossible += row.values().filter(|it| !is_possible(it)).count() as u64;
            return events.counters(pid, "nvidia-smi", time, row.values().filter(is_possible));
        }
        let find = |wanted| row.values().find(|(name, _)| *name == wanted).map(|(_, value)| value);
        let derived = find("FBUSD").zip(find("FBTTL")).filter(|_| find("FB_USED_RATIO").is_none());
        let values =
            row.values().map(|(name, value)| (name, if name == "GPUTL" { value / 100.0 } else { value }));
        let group_of = |name| GROUPS.iter().find(|group| group.1.contains(&name)).map_or(OTHERS, |it| it.0);
        let values = values.chain(derived.map(|(used, total)| ("FB_USED_RATIO", used / total)));
        let values = Vec::from_iter(values.map(|value| (group_of(value.0), value)));
        for group in GROUPS.map(|group| group.0).into_iter().chain([OTHERS]) {
            events.counters(pid, group, time, values.iter().filter(|it| it.0 == group).map(|it| it.1));
        }
    }
}
