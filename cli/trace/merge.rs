//! `gpuferry trace merge`. It reads the start of every input to choose a clock, then streams them in
//! parallel.

use std::{
    fs::Permissions,
    num::NonZeroUsize,
    ops::ControlFlow,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use gpuferry_os::text::printable;

use super::chrome::Events;
use super::clock::{Clock, Start, read_start};
use super::counters::Counters;
use super::dmon::{Header, Parser};
use super::inputs::{self, Group, Input};
use super::output::Output;
use super::rebase::{self, Item, Rebaser};
use super::time::{Time, parse_time};
use crate::print;
use crate::usage::{duration, lenient};

const MAX_WARNINGS: u64 = 10;
const FLUSH_BYTES: usize = 1 << 20;
/// Each input gets a range of this many process ids.
const PIDS: u64 = 100_000;

#[derive(clap::Args)]
#[command(rename_all = "snake_case", mut_args = lenient)]
pub struct Arguments {
    /// Traces and logs, plain or gzip; or a folder with a log for each trainer, named like dcgm.3
    #[arg(value_name = "INPUT", required = true)]
    inputs: Vec<PathBuf>,
    /// The merged trace; compressed if it ends in .gz
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// When logs without times began: seconds since the epoch, or like 2026-01-31T09:00:00Z [default:
    /// with the earliest other input]
    #[arg(long, value_name = "WHEN", value_parser = |text: &str| parse_time(text).ok_or("expected seconds since the epoch, or a date and time"))]
    start: Option<Time>,
    /// The sampling interval of logs without times [default: 1s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    interval: Option<Duration>,
    /// Every column of logs without a header, in order, such as Time,gpu,pwr,sm or Entity,SMACT
    #[arg(long, value_name = "NAMES", value_parser = Header::given)]
    columns: Option<Header>,
    /// Only these GPUs of the logs, such as 0,3
    #[arg(long, value_name = "N", value_delimiter = ',')]
    gpu: Vec<u32>,
    /// Split a folder's trainers, in order, into groups of this many [default: all are shown]
    #[arg(long, value_name = "N")]
    group_size: Option<NonZeroUsize>,
    /// The group to show, counted from 0. A group has 8 trainers by default
    #[arg(long, value_name = "N")]
    group: Option<usize>,
    /// How many of the group's trainers to show [default: all]
    #[arg(long, value_name = "N")]
    display_size: Option<NonZeroUsize>,
}

struct Merger<'a> {
    arguments: &'a Arguments,
    clock: Clock,
    output: Mutex<Output>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { group_size, group, display_size, output, .. } = arguments;
    let size = group_size.map_or(8, NonZeroUsize::get);
    let group = (group_size.is_some() || group.is_some() || display_size.is_some()).then(|| Group {
        size,
        number: group.unwrap_or(0),
        shown: display_size.map_or(size, NonZeroUsize::get),
    });
    let inputs = inputs::gather(&arguments.inputs, group.as_ref(), output)?;
    if group.is_some() && inputs.iter().all(|input| input.trainer.is_none()) {
        tracing::warn!(
            "--group, --group-size and --display-size have no effect here; name the folder that holds the logs"
        );
    }
    let starts = in_parallel(&inputs, |_, input| read_start(input, arguments.columns.as_ref()))?;
    let clock = Clock::choose(arguments.start, arguments.interval, &inputs, &starts);

    let failed = || format!("cannot write {}", printable(output));
    let is_special = output.metadata().is_ok_and(|it| !it.is_file());
    let folder = output.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let temporary = (!is_special)
        .then(|| tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder));
    let temporary = temporary.transpose().with_context(failed)?;
    let file = temporary.as_ref().map_or_else(|| std::fs::File::create(output), |it| it.reopen());
    let writer = file.and_then(|file| Output::new(file, output, clock.base)).with_context(failed)?;
    let merger = Merger { arguments, clock, output: writer.into() };
    let traces = inputs.iter().filter(|input| input.is_trace).count();
    let counts = in_parallel(&inputs, |index, input| {
        merger.add(input, &starts[index], (index as u64 + 1) * PIDS, traces > 1)
    })?;

    let events: u64 = counts.iter().sum();
    ensure!(events > 0, "the inputs hold no samples, so there is nothing to show; add other inputs");
    merger.output.into_inner().map_err(|_| anyhow!("a thread failed"))?.finish().with_context(failed)?;
    temporary.map(|it| it.persist(output)).transpose().with_context(failed)?;
    let (count, output) = (inputs.len(), printable(output));
    print::progress(format_args!("Merged {events} events from {count} inputs into {output}"));
    Ok(())
}

/// Runs `work` on each input in a thread pool, and returns the results in order. A failure stops new work.
fn in_parallel<T: Send>(
    inputs: &[Input],
    work: impl Fn(usize, &Input) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let (next, threads) =
        (AtomicUsize::new(0), thread::available_parallelism().map_or(1, NonZeroUsize::get).min(16));
    let share = || {
        let indexes = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|&index| index < inputs.len());
        let results = indexes
            .map(|index| Ok((index, work(index, &inputs[index]).with_context(|| inputs[index].failed())?)));
        results.collect::<Result<Vec<_>>>().inspect_err(|_| next.store(inputs.len(), Ordering::Relaxed))
    };
    let shares: Result<Vec<_>> = thread::scope(|scope| {
        let running = Vec::from_iter((0..threads).map(|_| thread::Builder::new().spawn_scoped(scope, share)));
        running.into_iter().map(|thread| thread?.join().map_err(|_| anyhow!("a thread failed"))?).collect()
    });
    let mut results = Vec::from_iter(shares?.into_iter().flatten());
    results.sort_by_key(|(index, _)| *index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

impl Merger<'_> {
    /// Returns how many events the input gave.
    fn add(&self, input: &Input, start: &Start, first_pid: u64, has_other_traces: bool) -> Result<u64> {
        let (mut events, path) = (Events::new(self.clock.base), printable(&input.path));
        match *start {
            Start::Trace { base, .. } => {
                let label = if has_other_traces { format!("{}: ", input.file_name()) } else { String::new() };
                self.add_trace(input, Rebaser::new(base, first_pid, label), &mut events)?;
            }
            Start::Log(_) => self.add_log(input, first_pid, &mut events)?,
        }
        self.flush(&mut events, 0)?;
        if let count @ 1.. = events.too_early {
            tracing::warn!(
                "{path}: {count} events are over a day before the first, and are left out; sort the input by time"
            );
        }
        if events.count == 0 {
            let why = match self.arguments.gpu.is_empty() {
                true => "it has no numbers; record fields that its GPUs support",
                false => "it has no numbers for these GPUs; change --gpu",
            };
            tracing::warn!("{path} adds nothing, since {why}");
        }
        Ok(events.count)
    }

    fn flush(&self, events: &mut Events, from_bytes: usize) -> Result<()> {
        if events.text.len() >= from_bytes {
            let mut output = self.output.lock().map_err(|_| anyhow!("a thread failed"))?;
            let failed = || format!("cannot write {}", printable(&self.arguments.output));
            output.append(events).with_context(failed)?;
        }
        Ok(())
    }

    fn add_trace(&self, input: &Input, mut rebaser: Rebaser, events: &mut Events) -> Result<()> {
        let mut written = Ok(());
        let is_whole = rebase::walk(input.open()?, |item| {
            if let Item::Event(event) = item {
                rebaser.add(events, &event);
                written = self.flush(events, FLUSH_BYTES);
            }
            if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        let path = printable(&input.path);
        if !is_whole {
            tracing::warn!(
                "{path} is cut short after {} events, which are kept; copy it again once its writer has ended",
                events.count
            );
        }
        if let count @ 1.. = rebaser.without_time {
            tracing::warn!(
                "{path}: {count} events have no time, and are left out; give each a ts in microseconds"
            );
        }
        written
    }

    fn add_log(&self, input: &Input, first_pid: u64, events: &mut Events) -> Result<()> {
        let owner = input.trainer.map_or_else(|| input.file_name(), |trainer| format!("trainer {trainer}"));
        let mut parser = Parser::new(self.arguments.columns.clone());
        let (mut counters, path) = (Counters::new(owner, first_pid), printable(&input.path));
        let (gpus, mut warnings, mut previous) = (&self.arguments.gpu, 0, None);
        input.each_line(|number, line| {
            let warning = match parser.line(line) {
                Ok(Some(row)) if gpus.is_empty() || row.gpu().is_some_and(|it| gpus.contains(&it)) => {
                    let time = self.clock.time_of(row.stamp, &mut previous);
                    time.into_iter().for_each(|time| counters.add(events, &row, time));
                    let out_of_range =
                        || "its time is out of range; correct it, or --start and --interval".into();
                    row.fault.map(|it| it.with_remedy()).or_else(|| time.is_none().then(out_of_range))
                }
                Ok(_) => None,
                Err(fault) => Some(fault.with_remedy()),
            };
            warnings += u64::from(warning.is_some());
            if let Some(why) = warning.filter(|_| warnings <= MAX_WARNINGS) {
                tracing::warn!("{path}:{number}: {}", printable(&why));
            }
            self.flush(events, FLUSH_BYTES).map(ControlFlow::Continue)
        })?;
        if warnings > MAX_WARNINGS {
            tracing::warn!(
                "{path}: {} more lines are not fully readable; correct those above to see them",
                warnings - MAX_WARNINGS
            );
        }
        if let count @ 1.. = counters.impossible {
            tracing::warn!(
                "{path}: {count} PCIe rates are faster than any link, and are left out; for better ones, record --gpm-metrics 20,21 or dcgmi's fields 1009,1010"
            );
        }
        Ok(())
    }
}
