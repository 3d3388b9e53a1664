//! `gpuferry trace record`.

use std::{
    collections::HashMap,
    fs::File,
    path::PathBuf,
    pin::pin,
    process::Stdio,
    sync::Arc,
    thread,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use futures::StreamExt;
use gpuferry_client::proto;
use gpuferry_gpu::nvml::Sampler;
use gpuferry_os::text::printable;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
    sync::mpsc,
    time::{Instant, MissedTickBehavior, sleep_until, timeout_at},
};

use super::chrome::Events;
use super::counters::Counters;
use super::dmon::Parser;
use super::output::Output;
use super::slices::{FIRST_PID, Slices};
use super::time::{HEADROOM, Time};
use crate::connect::Daemon;
use crate::observe::{self, Source};
use crate::usage::duration;
use crate::{print, signals};

/// The DCGM field ids that `counters` groups, plus FBUSD and FBTTL, from which it derives FB_USED_RATIO.
const DCGM_FIELDS: &str = "203,1001,1002,1003,252,250,1005,1011,1012,1009,1010,1007,1008,1004";
const OTHER_FIELDS: &str = "give --dcgm=FIELDS that work with `dcgmi dmon -e FIELDS` on this host";
const FIRST_GPU_PID: u64 = 1000;
const FIRST_DCGM_PID: u64 = FIRST_PID - super::dmon::MAX_ENTITIES as u64;
/// How long to wait, when the recording ends, for completions that the daemons have not sent yet.
const DRAIN_TIME: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Arguments {
    /// The trace; compressed if it ends in .gz
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// Stop after this long
    #[arg(long, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,
    /// The time between samples of the counters
    #[arg(long, value_name = "TIME", default_value = "100ms", value_parser = duration)]
    interval: Duration,
    /// Also run `dcgmi dmon`, with these field ids or a default set
    #[arg(long, value_name = "FIELDS", num_args = 0..=1, require_equals = true, default_missing_value = DCGM_FIELDS)]
    dcgm: Option<String>,
}

fn now() -> Time {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).map_or(0, |it| it.as_nanos() as Time)
}

/// A measurement, which is timestamped when it arrives.
enum Sample {
    Gpu(u32, Vec<(&'static str, f64)>),
    Daemon(usize, proto::StatsResponse),
    /// `None` when dcgmi has ended.
    Dcgm(Option<String>),
}

type Samples = mpsc::Sender<(Time, Sample)>;

struct Recorder {
    events: Events,
    slices: Slices,
    dcgm: (Parser, Counters),
    /// Only the first is reported, since dcgmi repeats its lines several times a second.
    has_unreadable_line: bool,
    /// Each daemon's and drive's last sample.
    drives: HashMap<(usize, String), (Time, [u64; 2])>,
    transfers: u64,
    missed: u64,
}

pub async fn run(arguments: &Arguments, daemon: &Daemon) -> Result<()> {
    let mut interrupted = pin!(signals::interruption()?);
    let sources = Source::all(daemon).await?;
    let request = proto::WatchRequest { accepts_more: true, ..Default::default() };
    let mut batches = observe::follow_all(&sources, &request).await?;
    let (sender, mut samples) = mpsc::channel(1024);
    let start = |fields| start_dcgmi(fields, arguments.interval, sender.clone());
    let dcgmi = arguments.dcgm.as_deref().map(start).transpose()?;

    let (host, base) =
        (printable(&*rustix::system::uname().nodename().to_string_lossy()).to_string(), now() - HEADROOM);
    let failed = || format!("cannot write {}", printable(&arguments.output));
    let mut output = File::create(&arguments.output)
        .and_then(|file| Output::new(file, &arguments.output, base))
        .with_context(failed)?;
    let mut events = Events::new(base);
    (1..).zip(&sources).for_each(|(pid, source)| {
        events.name_process(pid, &format!("gpuferry {host}: daemon {}", source.name))
    });
    for gpu in 0..sample_gpus(arguments.interval, &sender)? {
        events.name_process(FIRST_GPU_PID + u64::from(gpu), &format!("{host} GPU {gpu}"));
    }
    let dcgm = (Parser::default(), Counters::new(format!("{host} DCGM"), FIRST_DCGM_PID));
    let mut recorder = Recorder {
        events,
        slices: Slices::new(host),
        dcgm,
        has_unreadable_line: false,
        drives: HashMap::new(),
        transfers: 0,
        missed: 0,
    };
    let poll = |(index, source)| sample_daemon(index, source, arguments.interval, &sender);
    let mut polls = pin!(futures::future::join_all(sources.iter().enumerate().map(poll)));

    print::progress(format_args!("Recording to {}; Ctrl-C stops", printable(&arguments.output)));
    let mut end = pin!(sleep_until(Instant::now() + arguments.duration.unwrap_or_default()));
    loop {
        tokio::select! {
            () = &mut interrupted => break,
            () = &mut end, if arguments.duration.is_some() => break,
            _ = &mut polls => break,
            Some((index, batch)) = batches.next() => recorder.completed(index, &batch),
            Some((time, sample)) = samples.recv() => recorder.sampled(time, sample),
        }
        output.append(&mut recorder.events).with_context(failed)?;
    }

    drop(dcgmi);
    let deadline = Instant::now() + DRAIN_TIME;
    while let Ok(Some((index, batch))) = timeout_at(deadline, batches.next()).await {
        recorder.completed(index, &batch);
        if Instant::now() >= deadline {
            break;
        }
    }
    for source in &sources {
        let found = source.query(async |client| client.in_flight().await).await.unwrap_or_default();
        found.oldest.iter().for_each(|it| recorder.slices.unfinished(&mut recorder.events, it, now()));
    }
    output.append(&mut recorder.events).and_then(|()| output.finish()).with_context(failed)?;
    print::progress(format_args!(
        "Recorded {} transfers, and missed {}",
        recorder.transfers, recorder.missed
    ));
    Ok(())
}

impl Recorder {
    fn completed(&mut self, daemon: usize, batch: &[proto::WatchResponse]) {
        batch.iter().for_each(|event| self.slices.completed(&mut self.events, event));
        self.transfers += batch.iter().map(|event| 1 + event.more.len() as u64).sum::<u64>();
        if let missed @ 1.. = batch.iter().map(|event| event.missed).sum::<u64>() {
            self.missed += missed;
            let values = [("missed by the recorder", self.missed as f64)];
            self.events.counters(daemon as u64 + 1, "transfers", now(), values);
        }
    }

    fn sampled_daemon(&mut self, time: Time, index: usize, stats: proto::StatsResponse) {
        let pid = index as u64 + 1;
        self.events.counters(pid, "transfers", time, [("in flight", stats.transfers_in_flight as f64)]);
        for drive in stats.drives {
            let (chunks, mib) = (drive.chunks_in_flight as f64, drive.bytes_in_flight as f64 / 1048576.0);
            self.events.counters(
                pid,
                &drive.name,
                time,
                [("chunks in flight", chunks), ("MiB in flight", mib)],
            );
            let totals = [drive.bytes_read, drive.bytes_written];
            // A counter holds its value until the next sample, so a rate goes at the start of its interval.
            if let Some((then, before)) = self.drives.insert((index, drive.name.clone()), (time, totals)) {
                let rate = |side: usize| {
                    totals[side].saturating_sub(before[side]) as f64 * 1e3 / (time - then) as f64
                };
                let rates = [("read (MB/s)", rate(0)), ("write (MB/s)", rate(1))];
                self.events.counters(pid, &drive.name, then, rates);
            }
        }
    }

    fn sampled(&mut self, time: Time, sample: Sample) {
        match sample {
            Sample::Gpu(gpu, values) => {
                self.events.counters(FIRST_GPU_PID + u64::from(gpu), "NVML", time, values)
            }
            Sample::Daemon(index, stats) => self.sampled_daemon(time, index, stats),
            Sample::Dcgm(None) => tracing::warn!(
                "dcgmi has ended, and the recording goes on without it; check that nv-hostengine is running"
            ),
            Sample::Dcgm(Some(line)) if line.trim_start().starts_with("Error") => {
                tracing::warn!("dcgmi printed '{}'; {OTHER_FIELDS}", printable(&line))
            }
            Sample::Dcgm(Some(line)) => match self.dcgm.0.line(&line) {
                Ok(row) => row.iter().for_each(|row| self.dcgm.1.add(&mut self.events, row, time)),
                Err(_) if self.has_unreadable_line => {}
                Err(fault) => {
                    self.has_unreadable_line = true;
                    let why = fault.to_string();
                    tracing::warn!("a line from dcgmi is unreadable: {}; {OTHER_FIELDS}", printable(&why));
                }
            },
        }
    }
}

async fn sample_daemon(index: usize, source: &Source, interval: Duration, samples: &Samples) {
    let mut ticks = tokio::time::interval(interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    loop {
        ticks.tick().await;
        if let Some(stats) = source.query(async |client| client.stats().await).await {
            let _ = samples.send((now(), Sample::Daemon(index, stats))).await;
        }
    }
}

/// Starts a thread for each GPU, since NVML blocks. Returns how many there are.
fn sample_gpus(interval: Duration, samples: &Samples) -> Result<u32> {
    let Ok((sampler, count)) =
        Sampler::new().inspect_err(|why| tracing::warn!("there will be no GPU counters: {why}"))
    else {
        return Ok(0);
    };
    let sampler = Arc::new(sampler);
    for gpu in 0..count {
        let (sampler, samples) = (sampler.clone(), samples.clone());
        thread::Builder::new().spawn(move || {
            let mut started = std::time::Instant::now();
            while samples.blocking_send((now(), Sample::Gpu(gpu, sampler.sample(gpu)))).is_ok() {
                thread::sleep(interval.saturating_sub(started.elapsed()));
                started = std::time::Instant::now();
            }
        })?;
    }
    Ok(count)
}

/// dcgmi is killed when the result is dropped.
fn start_dcgmi(fields: &str, interval: Duration, samples: Samples) -> Result<Child> {
    // DCGM samples its profiling fields at most ten times a second.
    let delay = interval.as_millis().max(100).to_string();
    let mut dcgmi = Command::new("dcgmi");
    dcgmi.args(["dmon", "-e", fields, "-d", &delay]).stdin(Stdio::null()).stdout(Stdio::piped());
    let child = dcgmi.process_group(0).kill_on_drop(true).spawn();
    let mut child = child.context("cannot run dcgmi (install DCGM, or leave out --dcgm)")?;
    let mut lines = BufReader::new(child.stdout.take().context("dcgmi has no output")?).split(b'\n');
    tokio::spawn(async move {
        while let Ok(Some(line)) = lines.next_segment().await {
            let _ = samples.send((now(), Sample::Dcgm(Some(String::from_utf8_lossy(&line).into())))).await;
        }
        let _ = samples.send((now(), Sample::Dcgm(None))).await;
    });
    Ok(child)
}
