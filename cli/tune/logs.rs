//! Writes and ranks logs in ds_nvme_tune's layout: a folder for each direction, with a file for each setting.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use gpuferry_client::Direction;
use gpuferry_os::{size, text::printable};

use super::outcome::{Outcome, Row, Samples, Speed};
use super::sweep::Point;
use super::text::read_text;
use crate::bench::{Settings, ds_io_lines};
use crate::print::{self, GIB};
use crate::usage::Problems;

/// Larger files are refused, so that a stray one cannot fill memory. Real logs are far smaller.
const MAX_LOG_BYTES: u64 = 64 << 20;

fn folder(directory: &Path, direction: Direction) -> PathBuf {
    directory.join(format!("_aio_bench_{direction}_logs"))
}

fn name(direction: Direction, point: &Point) -> String {
    let Settings { block_size, queue_depth, io_parallel, single_submit, sequential_requests } =
        point.plan.pass.settings;
    format!(
        "{direction}_{}_{}_ftd{}_d{queue_depth}_bs{}_p{io_parallel}{}.txt",
        if single_submit { "single" } else { "block" },
        if sequential_requests { "sequential" } else { "overlap" },
        point.plan.mappings.len(),
        size::format(block_size.into()),
        // DeepSpeed's parser takes a part that starts with d, p or t for a number.
        String::from_iter(point.extra.iter().map(|tag| format!("_x{tag}"))),
    )
}

/// Only checks: the folders are created once there are results, so that a failed sweep leaves nothing behind.
pub fn check_writable(directory: &Path, problems: &mut Problems) {
    let existing = directory.ancestors().find(|it| it.exists()).unwrap_or(Path::new("."));
    let why = match rustix::fs::access(existing, rustix::fs::Access::WRITE_OK) {
        Ok(()) if existing.is_dir() => return,
        Ok(()) => format!("{} is a file", printable(existing)),
        Err(error) => error.to_string(),
    };
    problems.add(format!("cannot write logs to {}: {why}; name another --log_dir", printable(directory)));
}

/// Writes a log for each point and direction. Each ends with ds_io's lines for the median sample.
pub fn write(directory: &Path, points: &[Point], samples: &[Samples], outcome: &mut Outcome) -> Result<()> {
    for direction in
        [Direction::Read, Direction::Write].into_iter().filter(|&it| !samples[0][it as usize].is_empty())
    {
        let folder = folder(directory, direction);
        let failed = || format!("cannot write the logs in {}", printable(&folder));
        fs::create_dir_all(&folder).with_context(failed)?;
        for (point, samples) in points.iter().zip(samples) {
            let mut runs = Vec::from_iter(&samples[direction as usize]);
            let speeds =
                Vec::from_iter(runs.iter().map(|run| format!("{:.3}", run.bytes_per_second() / GIB)));
            runs.sort_by(|a, b| a.bytes_per_second().total_cmp(&b.bytes_per_second()));
            let (median, total) = (runs[(runs.len() - 1) / 2], runs[0].total());
            let text = format!(
                "gpuferry {}\n--io_size {} {}\n{}\nsamples, in GB/sec: {}\n{}",
                print::VERSION,
                size::format(point.plan.setup.io_size),
                point.plan.pass.settings,
                print::describe_route(&total.route, &total.engine, &total.reason),
                speeds.join(" "),
                ds_io_lines(median),
            );
            fs::write(folder.join(name(direction, point)), text).with_context(failed)?;
        }
        let others = fs::read_dir(&folder).with_context(failed)?.count().saturating_sub(points.len());
        if others > 0 {
            let folder = printable(&folder);
            outcome.warn(format!("{folder} also holds {others} older logs, which did not count here; remove them before --from_logs ranks that folder"));
        }
    }
    Ok(())
}

/// The settings that a log was measured with, and any other tags in its name.
type Key = (Settings, Vec<String>);

fn parse_name(name: &str) -> Result<(Direction, Key), String> {
    let unknown = || "its name is not like read_block_overlap_ftd1_d32_bs1M_p1.txt".to_owned();
    let stem = Path::new(name).file_stem().unwrap_or_default().to_string_lossy();
    let parts: Vec<_> = stem.split('_').collect();
    let [direction, submit @ ("single" | "block"), requests @ ("sequential" | "overlap"), tags @ ..] =
        &parts[..]
    else {
        return Err(unknown());
    };
    let number = |prefix| {
        let value = tags.iter().find_map(|tag| size::parse(tag.strip_prefix(prefix)?).ok());
        value.and_then(|it| u32::try_from(it).ok()).filter(|&it| it > 0).ok_or_else(unknown)
    };
    let settings = Settings {
        block_size: number("bs")?,
        queue_depth: number("d")?,
        io_parallel: number("p")?,
        single_submit: *submit == "single",
        sequential_requests: *requests == "sequential",
    };
    let is_known = |tag: &str| {
        ["bs", "d", "p"].iter().any(|it| tag.strip_prefix(it).is_some_and(|it| size::parse(it).is_ok()))
    };
    let extra =
        tags.iter().filter(|tag| !is_known(tag)).map(|tag| tag.strip_prefix('x').unwrap_or(tag).into());
    Ok((direction.parse().map_err(|_| unknown())?, (settings, extra.collect())))
}

/// Every `E2E ... Speed` in a log, in bytes per second.
fn parse_speeds(text: &str, direction: Direction) -> Result<Vec<f64>, String> {
    let operation = if direction == Direction::Read { "Read" } else { "Write" };
    let speed = |(index, line): (usize, &str)| {
        let words: Vec<_> = line.split_whitespace().collect();
        let start = words.windows(3).position(|it| it == ["E2E", operation, "Speed"])?;
        let value = match words[start + 3..] {
            ["=", value, "GB/sec", ..] => value.parse::<f64>().ok().map(|it| it * GIB),
            _ => None,
        };
        let value = value.filter(|it| it.is_finite() && *it > 0.0);
        Some(value.ok_or(format!("line {} has no speed above 0 in GB/sec", index + 1)))
    };
    let text = text.replace("\r\n", "\n");
    let speeds: Vec<_> = text.split(['\n', '\r']).enumerate().filter_map(speed).collect::<Result<_, _>>()?;
    let missing = || format!("it has no 'E2E {operation} Speed' line, so that run failed");
    Some(speeds).filter(|it| !it.is_empty()).ok_or_else(missing)
}

fn read_log(path: &Path) -> Result<(Direction, Key, Vec<f64>), String> {
    let (direction, mut key) = parse_name(&path.file_name().unwrap_or_default().to_string_lossy())?;
    let metadata = path.metadata().map_err(|error| error.to_string())?;
    if !metadata.is_file() || metadata.len() > MAX_LOG_BYTES {
        return Err("it is not a file of at most 64 MiB".into());
    }
    let text = read_text(path)?;
    // If a sweep omits the depth, ds_nvme_tune runs at 32 but names the log d1. The log's text shows that.
    if key.0.queue_depth == 1 && text.contains("queue_depth=32,") {
        key.0.queue_depth = 32;
    }
    Ok((direction, key, parse_speeds(&text, direction)?))
}

/// Ranks the logs in a directory and in its two folders.
pub fn rank(directory: &Path, wanted: &[Direction]) -> Result<Outcome> {
    let mut paths = Vec::new();
    let folders = wanted.iter().map(|&it| folder(directory, it)).filter(|it| it.exists());
    for folder in std::iter::once(directory.to_owned()).chain(folders) {
        let failed = || format!("cannot read the logs in {}", printable(&folder));
        let entries = fs::read_dir(&folder).with_context(failed)?;
        paths.extend(entries.flatten().map(|it| it.path()).filter(|it| !it.is_dir()));
    }
    paths.sort();

    let mut outcome = Outcome::default();
    let mut samples: BTreeMap<Key, [Vec<f64>; 2]> = BTreeMap::new();
    for path in paths {
        match read_log(&path) {
            Ok((direction, key, speeds)) if wanted.contains(&direction) => {
                samples.entry(key).or_default()[direction as usize].extend(speeds)
            }
            Ok(_) => {}
            Err(why) => outcome.warn(format!(
                "cannot use {}: {why}; run that setting again, or remove the log",
                printable(&path)
            )),
        }
    }
    let directory = printable(directory);
    ensure!(!samples.is_empty(), "{directory} holds no usable log; name the --log_dir of a sweep");

    let present = [0, 1].map(|side| samples.values().any(|it| !it[side].is_empty()));
    // Omit the tags that every name has, since they do not distinguish settings.
    let is_common = |tag: &String| samples.keys().all(|(_, tags)| tags.contains(tag));
    for ((settings, tags), speeds) in &samples {
        let extra = tags.iter().filter(|tag| !is_common(tag)).cloned().collect();
        let is_missing = |&it: &Direction| present[it as usize] && speeds[it as usize].is_empty();
        if let Some(missing) = [Direction::Read, Direction::Write].into_iter().find(is_missing) {
            outcome.warn(format!(
                "{settings} is not ranked, since it has no usable {missing} log; measure its {missing}s too"
            ));
            continue;
        }
        let speeds = speeds.clone().map(Speed::of);
        outcome.rows.push(Row { settings: *settings, extra, speeds, is_tied: false });
    }
    ensure!(
        !outcome.rows.is_empty(),
        "no setting has both a read and a write log; add --no_read or --no_write"
    );
    outcome.rows.sort_by(|a, b| b.sum().total_cmp(&a.sum()));
    Ok(outcome)
}
