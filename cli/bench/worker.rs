//! A benchmark's worker process. It serves requests from standard input, and cleans up when that closes.

use std::{
    io::{Write, stdin, stdout},
    sync::{atomic::Ordering, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use gpuferry_client::{Buffer, Device, Direction, Sharing, Transfer, WriteMode, blocking::Client};
use gpuferry_os::{cpu_time, disk};
use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};

use super::data::{self, Data};
use super::engines::{Job, STOP_REQUESTED, Step};
use super::files::{File, Files};
use super::locality::Locality;
use super::plan::{Engine, Mapping, Pass, Setup};
use super::stats::{Counters, Stats};
use crate::connect::Daemon;

/// One JSON line from the coordinator. The worker replies to each with one line, which holds a `Result`.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Connects and fills the buffer. The names of the worker's files start with `prefix`.
    Start { mapping: Mapping, setup: Setup, prefix: String },
    /// Does the untimed work that the next loop needs.
    PrepareLoop(Pass),
    /// Runs the loop, and replies with [`Stats`]. A loop of many transfers stops at the time limit.
    Run(Option<Duration>),
    /// Checks the bytes that the loop moved.
    Validate,
    /// Replies with [`Counters`].
    Counters,
}

pub fn work(daemon: &Daemon) -> Result<()> {
    let (sender, requests) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let _ = stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line));
        STOP_REQUESTED.store(true, Ordering::Relaxed);
    })?;
    let mut worker = None;
    for line in requests {
        let answer = handle(daemon, &mut worker, serde_json::from_str(&line)?);
        let line = serde_json::to_string(&answer.map_err(|error| format!("{error:#}")))?;
        writeln!(stdout(), "{line}")?;
    }
    Ok(())
}

fn handle(daemon: &Daemon, worker: &mut Option<Worker>, request: Request) -> Result<Value> {
    Ok(match (request, worker) {
        (Request::Start { mapping, setup, prefix }, worker) => {
            *worker = Some(Worker::new(daemon, &mapping, setup, prefix)?);
            Value::Null
        }
        (_, None) => bail!("the worker has not been started"),
        (Request::PrepareLoop(pass), Some(worker)) => to_value(worker.prepare_loop(pass)?)?,
        (Request::Run(limit), Some(worker)) => to_value(worker.run(limit)?)?,
        (Request::Validate, Some(worker)) => to_value(worker.validate()?)?,
        (Request::Counters, Some(worker)) => to_value(worker.counters()?)?,
    })
}

struct Worker {
    client: Client,
    locality: Locality,
    setup: Setup,
    files: Files,
    /// The buffer and every full file hold `data`, except while a validated loop is prepared or running.
    buffer: Buffer,
    data: Data,
    /// For the engines that copy through host memory themselves.
    host: Vec<Buffer>,
    loops: u32,
    prepared: Option<(Pass, Vec<Step>)>,
}

impl Worker {
    fn new(daemon: &Daemon, mapping: &Mapping, setup: Setup, prefix: String) -> Result<Self> {
        let mut options = daemon.options()?;
        // Do not reconnect: a measurement that spans a daemon's restart would be meaningless.
        options.reconnect = Duration::ZERO;
        let (buffer, data) = (Buffer::new(mapping.device, setup.io_size as usize)?, Data::new());
        let mut client = Client::connect_with(options.clone())?;
        let placement = client.place(&(&*mapping.folder).into(), mapping.device)?;
        // Connect to the daemon that will do the work, so that the counters are its own.
        if options.socket.is_none() && !client.as_async().is_private() {
            options.socket = Some(placement.socket.clone());
            client = Client::connect_with(options)?;
        }
        let folder = (&*mapping.folder).into();
        let files = match &mapping.file {
            Some(path) => Files::existing(&client, folder, path, setup.engine == Engine::Handle)?,
            None => Files::new(&client, folder, prefix, setup.io_size)?,
        };
        data.fill(&buffer, 0..setup.io_size)?;
        client.register(&buffer)?;
        let host_sizes = match setup.engine {
            Engine::FastIo => vec![setup.fast_io_size.div_ceil(2).next_multiple_of(4096); 2],
            engine if engine.is_baseline() && mapping.device != Device::Host => vec![setup.io_size],
            _ => Vec::new(),
        };
        let host = host_sizes.into_iter().map(|size| Buffer::new(Device::Host, size as usize));
        let (host, locality) = (host.collect::<Result<_, _>>()?, placement.into());
        Ok(Self { client, locality, setup, files, buffer, data, host, loops: 0, prepared: None })
    }

    fn steps(&self, pass: Pass) -> Vec<Step> {
        let (size, mut random) = (self.setup.io_size, rand::rng());
        let by_block = pass.by_block || self.setup.engine.is_baseline();
        let len = if by_block { pass.settings.block_size.into() } else { size };
        let count = size.div_ceil(len);
        let reads = (count * u64::from(pass.read_percent) + 50) / 100;
        let direction = |index| if index < reads { Direction::Read } else { Direction::Write };
        let mut directions = Vec::from_iter((0..count).map(direction));
        directions.shuffle(&mut random);
        let step = |(start, direction)| Step { direction, range: start..size.min(start + len) };
        let mut steps: Vec<_> = (0..size).step_by(len as usize).zip(directions).map(step).collect();
        if pass.random {
            steps.shuffle(&mut random);
        }
        steps
    }

    fn is_named(&self, pass: Pass) -> bool {
        self.setup.engine != Engine::Handle || pass.mode == WriteMode::Atomic
    }

    fn prepare_loop(&mut self, pass: Pass) -> Result<()> {
        let Setup { engine, io_size, files, validate, flush, .. } = self.setup;
        self.loops = self.loops.wrapping_add(1);
        let (number, steps) = (self.loops % files, self.steps(pass));
        let needs_bytes = pass.reads() || pass.by_block;
        // As in ds_io, most engines write a new file in every loop. aio_handle and direct overwrite theirs.
        if !needs_bytes && (files > 1 || !matches!(engine, Engine::Handle | Engine::Direct)) {
            self.files.remove(number);
        }
        let (file, is_full) =
            self.files.get(number, self.is_named(pass), if needs_bytes { io_size } else { 0 })?;
        let write = || Transfer::write(file.reference());
        let lays_out = needs_bytes && !*is_full;
        if lays_out {
            self.client.run(write().segment(0, &self.buffer))?;
        }
        if validate {
            // Fill each step's destination with other data, so that a step that does nothing is detected.
            let (junk, of) =
                (Data::new(), |direction| steps.iter().filter(move |it| it.direction == direction));
            if pass.writes() && (*is_full || lays_out) {
                junk.fill(&self.buffer, 0..io_size)?;
                self.client
                    .run(write().segments(of(Direction::Write).map(|step| step.segment(&self.buffer))))?;
                self.data.fill(&self.buffer, 0..io_size)?;
            }
            of(Direction::Read).try_for_each(|step| junk.fill(&self.buffer, step.range.clone()))?;
        }
        if lays_out || flush || (engine == Engine::Buffered && pass.reads()) {
            file.flush(&self.client)?;
        }
        *is_full = true;
        self.prepared = Some((pass, steps));
        Ok(())
    }

    fn run(&mut self, limit: Option<Duration>) -> Result<Stats> {
        let (pass, steps) = self.prepared.as_ref().context("no loop is prepared")?;
        let (file, _) = self.files.get(self.loops % self.setup.files, self.is_named(*pass), 0)?;
        let (cpu, started) = (cpu_time(), Instant::now());
        let deadline = limit.filter(|_| pass.by_block && !self.setup.validate).map(|limit| started + limit);
        let (client, buffer, host) = (&self.client, &self.buffer, &self.host);
        let stats =
            Job { client, file, buffer, host, pass: *pass, steps, deadline }.run(self.setup.engine)?;
        Ok(Stats { task: started.elapsed(), cpu: cpu_time() - cpu, ..stats })
    }

    fn validate(&mut self) -> Result<()> {
        let (pass, _) = self.prepared.take().context("no loop has run")?;
        let (file, _) = self.files.get(self.loops % self.setup.files, self.is_named(pass), 0)?;
        if let File::Existing(..) = file {
            return data::check_against(&file.open(false)?, &self.buffer);
        }
        self.data.check(&self.buffer, "the data read")?;
        if pass.writes() {
            file.flush(&self.client)?;
            Data::new().fill(&self.buffer, 0..self.setup.io_size)?;
            self.client
                .run(Transfer::read(file.reference()).sharing(Sharing::Never).segment(0, &self.buffer))?;
            self.data.check(&self.buffer, "the written file")?;
        }
        Ok(())
    }

    fn counters(&self) -> Result<Counters> {
        let (stats, filesystem) = (self.client.stats()?, self.files.filesystem);
        let drive = disk::name(filesystem);
        let own = stats.drives.iter().find(|it| it.name == drive);
        Ok(Counters {
            socket: self.client.as_async().socket().to_string_lossy().into(),
            daemon_cpu: Duration::from_nanos(stats.cpu_ns),
            by_daemon: own.map(|it| [it.bytes_read, it.bytes_written]).unwrap_or_default(),
            by_kernel: disk::traffic(filesystem).unwrap_or_default().into(),
            locality: self.locality.clone(),
            filesystem,
            drive,
        })
    }
}
