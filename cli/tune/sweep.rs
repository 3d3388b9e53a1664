//! The combinations to try. Each is a command line of `bench`, and is checked as one.

use std::{ffi::OsString, path::Path};

use clap::{Args, FromArgMatches};
use gpuferry_os::text::{nearest, printable};
use serde_json::{Value, json};

use super::{arguments::Arguments, text::read_text};
use crate::bench::{self, Plan};
use crate::json::Entries;
use crate::usage::Problems;

const MAX_POINTS: usize = 4096;
/// Each set of workers has its own buffers and files, so their number is capped.
const MAX_WORKER_SETS: usize = 8;

/// The keys that have a fixed place in a log's name.
const NAMED: [&str; 5] = ["block_size", "queue_depth", "io_parallel", "single_submit", "sequential_requests"];

/// The flags of `bench` that cannot be swept, each with the flag of `tune` that sets it.
const RESERVED: [(&str, &str); 8] = [
    ("time_limit", "--loops"),
    ("folder", "--nvme_dir"),
    ("folder_to_device_mapping", "--nvme_dir"),
    ("multi_process", "--nvme_dir"),
    ("read", "--no_write"),
    ("read_percent", "--no_read or --no_write"),
    ("gpu", "--gpu"),
    ("json", "--json"),
];

#[derive(Clone)]
pub struct Point {
    pub plan: Plan,
    /// The other swept values, each as `key-value`, where they differ between points.
    pub extra: Vec<String>,
}

fn bench_command() -> clap::Command {
    bench::Arguments::augment_args(clap::Command::new("bench")).no_binary_name(true)
}

fn read(path: Option<&Path>) -> Result<Vec<(String, Value)>, String> {
    let Some(path) = path else {
        let lists = json!([["1M", "8M"], [32, 128], [1, 2, 4, 8], [false, true], [true, false]]);
        return Ok(NAMED.iter().enumerate().map(|(at, key)| (key.to_string(), lists[at].clone())).collect());
    };
    let parse = |text: String| {
        serde_json::from_str(&text).map_err(|error| format!("it is not the JSON expected: {error}"))
    };
    let entries = read_text(path).and_then(parse).map(|Entries(entries)| entries);
    entries.map_err(|why| format!("--sweep_config {}: {}", printable(path), printable(&why)))
}

/// One swept value, and the argument that selects it, if it needs one.
type Choice = (String, Option<String>);

/// The flag of `bench` that a key of the sweep stands for, and its values.
fn choices(key: &str, values: &Value) -> Result<(String, Vec<Choice>), String> {
    let key = key.trim().trim_start_matches('-').replace('-', "_");
    // Also accept the names that ds_config and older sweep files use.
    let (key, inverted) = match key.as_str() {
        "overlap_events" => ("sequential_requests", true),
        "intra_op_parallelism" => ("io_parallel", false),
        key => (key, false),
    };
    if let Some((_, flag)) = RESERVED.iter().find(|(name, _)| *name == key) {
        return Err(format!("it cannot be swept; use {flag}"));
    }
    let command = bench_command();
    let Some(flag) = command.get_arguments().find(|flag| flag.get_long() == Some(key)) else {
        let known = nearest(key, command.get_arguments().filter_map(clap::Arg::get_long)).unwrap_or_default();
        return Err(format!("it is not a flag of bench; the nearest known key is '{known}'"));
    };
    let choice = |value: &Value| {
        let text = match value {
            Value::String(text) => text.trim().to_owned(),
            Value::Number(number) => {
                number.as_f64().filter(|it| it.fract() == 0.0).map_or(number.to_string(), |it| it.to_string())
            }
            other => other.to_string(),
        };
        match (flag.get_action().takes_values(), text.to_lowercase().as_str()) {
            (true, _) => Ok((text.clone(), Some(format!("--{key}={text}")))),
            (false, "true" | "1") => Ok(("on".into(), (!inverted).then(|| format!("--{key}")))),
            (false, "false" | "0") => Ok(("off".into(), inverted.then(|| format!("--{key}")))),
            _ => Err(format!("expected true or false, and found {}", printable(&text))),
        }
    };
    let values = values.as_array().map_or(std::slice::from_ref(values), Vec::as_slice);
    if values.is_empty() {
        return Err("its list is empty; give it a value, or leave it out".into());
    }
    Ok((key.into(), values.iter().map(choice).collect::<Result<_, _>>()?))
}

pub fn points(arguments: &Arguments, problems: &mut Problems) -> Vec<Point> {
    let mut lines = vec![(common_words(arguments), Vec::new())];
    let mut seen = Vec::new();
    for (key, values) in
        read(arguments.sweep_config.as_deref()).map_err(|why| problems.add(why)).unwrap_or_default()
    {
        let checked = choices(&key, &values).and_then(|(flag, choices)| match () {
            () if seen.contains(&flag) => Err("it is given twice; put its values in one list".into()),
            () if lines.len() * choices.len() > MAX_POINTS => {
                Err(format!("it makes more than {MAX_POINTS} combinations; shorten the lists"))
            }
            () => Ok((flag, choices)),
        });
        let Ok((flag, choices)) =
            checked.map_err(|why| problems.add(format!("sweep key '{}': {why}", printable(&key))))
        else {
            continue;
        };
        if (flag == "io_size" && arguments.io_size.is_some())
            || (flag == "loops" && arguments.loops.is_some())
        {
            tracing::warn!(
                "--{flag} has no effect: the sweep has values for it; leave it out, or remove that key from the sweep"
            );
        }
        let is_extra = choices.len() > 1 && !NAMED.contains(&flag.as_str());
        let with = |(words, extra): &(Vec<OsString>, Vec<String>), (value, word): &Choice| {
            let tag = is_extra
                .then(|| format!("{flag}-{value}").replace(|c: char| !c.is_ascii_alphanumeric(), "-"));
            let words = words.iter().cloned().chain(word.clone().map(Into::into));
            (words.collect(), extra.iter().cloned().chain(tag).collect())
        };
        lines = lines.iter().flat_map(|line| choices.iter().map(|choice| with(line, choice))).collect();
        seen.push(flag);
    }

    let mut points: Vec<Point> = Vec::new();
    let mut command = bench_command();
    for (words, extra) in lines {
        match command.try_get_matches_from_mut(words).and_then(|it| bench::Arguments::from_arg_matches(&it)) {
            Ok(flags) => {
                let plan = flags.plan(problems);
                if arguments.apply && (plan.setup.engine.is_baseline() || plan.pass.by_block) {
                    problems.add("a profile is for large transfers through the daemon; leave out --apply, or the baselines and random");
                }
                if !plan.setup.can_read() && !arguments.no_read {
                    problems.add("torch_fastio only writes; add --no_read");
                }
                if !points.iter().any(|it| it.plan.pass.settings == plan.pass.settings && it.extra == extra) {
                    points.push(Point { plan, extra });
                }
            }
            Err(error) => problems.add(error.kind().to_string()),
        }
    }
    let is_first = |&(index, point): &(usize, &Point)| {
        !points[..index].iter().any(|it| it.plan.shares_processes(&point.plan))
    };
    if points.iter().enumerate().filter(is_first).count() > MAX_WORKER_SETS {
        problems.add(format!("the sweep needs over {MAX_WORKER_SETS} sets of buffers and files; sweep fewer sizes, engines and modes"));
    }
    points
}

/// The arguments that all points share. Samples need no warm-up, since each worker warms up when it starts.
fn common_words(arguments: &Arguments) -> Vec<OsString> {
    let mut words = vec![
        format!("--io_size={}", arguments.io_size.as_deref().unwrap_or("400M")).into(),
        format!("--loops={}", arguments.loops.as_deref().unwrap_or("1")).into(),
        "--warmup_loops=0".into(),
    ];
    let switches = [
        (arguments.gpu, "--gpu"),
        (arguments.gds, "--use_gds"),
        (arguments.flush_page_cache, "--flush_page_cache"),
    ];
    words.extend(switches.iter().filter(|switch| switch.0).map(|switch| switch.1.into()));
    for (index, folder) in arguments.nvme_dir.iter().enumerate() {
        let parts = ["--folder_to_device_mapping=".into(), folder.clone(), format!(":{index}").into()];
        words.push(OsString::from_iter(parts));
    }
    // A missing --nvme_dir has already been reported. This keeps `bench` from reporting it again.
    words.extend(arguments.nvme_dir.is_empty().then(|| "--folder=/".into()));
    words
}
