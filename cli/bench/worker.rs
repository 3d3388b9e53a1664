//! One process of a benchmark. It obeys the lines of its input, and cleans up when that ends.

use std::{
    io::{Write, stdin, stdout},
    sync::{
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use gpuferry_client::{Buffer, Device, Direction, Transfer, WriteMode, blocking::Client};
use gpuferry_os::{cpu_time, disk};
use rand::seq::SliceRandom;
use serde_json::{Value, to_value};

use super::{
    workers::Order,
    data::Data,
    engines::{Job, Step},
    files::Files,
    locality::Locality,
    plan::{Engine, Mapping, Pass, Setup},
    stats::{Counters, Tally},
};
use crate::connect::Daemon;

/// The coordinator has gone, or wants no more.
pub static DISMISSED: AtomicBool = AtomicBool::new(false);

pub fn work(daemon: &Daemon) -> Result<()> {
    let (sender, orders) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let _ = stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line));
        DISMISSED.store(true, Ordering::Relaxed);
    })?;
    let mut worker = None;
    for line in orders {
        let answer = match (serde_json::from_str(&line)?, &mut worker) {
            (Order::Prepare { mapping, setup, prefix }, worker) => {
                Worker::new(daemon, &mapping, setup, prefix)
                    .map(|new| *worker = Some(new))
                    .map(|()| Value::Null)
            }
            (order, worker) => worker.as_mut().context("it is not prepared")?.obey(order),
        };
        let line = serde_json::to_string(&answer.map_err(|error| format!("{error:#}")))?;
        writeln!(stdout(), "{line}")?;
    }
    Ok(())
}

struct Worker {
    client: Client,
    locality: Locality,
    setup: Setup,
    files: Files,
    /// It and every full file hold `data`, except between arming and checking a validated loop.
    buffer: Buffer,
    data: Data,
    /// For the engines that copy through host memory themselves.
    host: Vec<Buffer>,
    loops: u32,
    armed: Option<(Pass, Vec<Step>)>,
}

impl Worker {
    fn new(daemon: &Daemon, mapping: &Mapping, setup: Setup, prefix: String) -> Result<Self> {
        let mut options = daemon.options()?;
        // A figure that spans a restart would mean nothing.
        options.reconnect = Duration::ZERO;
        let (buffer, data) = (Buffer::new(mapping.device, setup.io_size as usize)?, Data::new());
        let mut client = Client::connect_with(options.clone())?;
        let placement = client.place(&(&*mapping.folder).into(), mapping.device)?;
        // The daemon's counters must be those of the one that does the work.
        if options.socket.is_none() && !client.as_async().is_private() {
            options.socket = Some(placement.socket.clone());
            client = Client::connect_with(options)?;
        }
        let files = Files::new(&client, (&*mapping.folder).into(), prefix, setup.io_size)?;
        data.fill(&buffer, 0..setup.io_size)?;
        client.register(&buffer)?;
        let host_sizes = match setup.engine {
            Engine::FastIo => vec![setup.fast_io_size.div_ceil(2).next_multiple_of(4096); 2],
            engine if engine.is_baseline() && mapping.device != Device::Host => vec![setup.io_size],
            _ => Vec::new(),
        };
        let host = host_sizes
            .into_iter()
            .map(|size| Buffer::new(Device::Host, size as usize))
            .collect::<Result<_, _>>()?;
        Ok(Self {
            client,
            locality: placement.into(),
            setup,
            files,
            buffer,
            data,
            host,
            loops: 0,
            armed: None,
        })
    }

    fn obey(&mut self, order: Order) -> Result<Value> {
        Ok(match order {
            Order::Prepare { .. } => unreachable!("preparing makes the worker"),
            Order::Arm(pass) => to_value(self.arm(pass)?)?,
            Order::Run(limit) => to_value(self.run(limit)?)?,
            Order::Check => to_value(self.check()?)?,
            Order::Count => to_value(self.counters()?)?,
        })
    }

    fn steps(&self, pass: Pass) -> Vec<Step> {
        let (size, mut random) = (self.setup.io_size, rand::rng());
        let len = if pass.by_block || self.setup.engine.is_baseline() {
            pass.settings.block_size.into()
        } else {
            size
        };
        let count = size.div_ceil(len);
        let reads = (count * u64::from(pass.read_percent) + 50) / 100;
        let mut directions = Vec::from_iter(
            (0..count).map(|index| if index < reads { Direction::Read } else { Direction::Write }),
        );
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

    fn arm(&mut self, pass: Pass) -> Result<()> {
        let Setup { engine, io_size, files, validate, flush, .. } = self.setup;
        self.loops = self.loops.wrapping_add(1);
        let (number, steps) = (self.loops % files, self.steps(pass));
        let needs_bytes = pass.reads() || pass.by_block;
        // As in ds_io, these write a new file in every loop, and the others overwrite theirs.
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
            // What a step should bring must not be there already.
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
        self.armed = Some((pass, steps));
        Ok(())
    }

    fn run(&mut self, limit: Option<Duration>) -> Result<Tally> {
        let (pass, steps) = self.armed.as_ref().context("no loop is armed")?;
        let (file, _) = self.files.get(self.loops % self.setup.files, self.is_named(*pass), 0)?;
        let (cpu, started) = (cpu_time(), Instant::now());
        let deadline = limit.filter(|_| pass.by_block && !self.setup.validate).map(|limit| started + limit);
        let job = Job {
            client: &self.client,
            file,
            buffer: &self.buffer,
            host: &self.host,
            pass: *pass,
            steps,
            deadline,
        };
        let tally = job.run(self.setup.engine)?;
        Ok(Tally { task: started.elapsed(), cpu: cpu_time() - cpu, ..tally })
    }

    fn check(&mut self) -> Result<()> {
        let (pass, _) = self.armed.take().context("no loop has run")?;
        self.data.check(&self.buffer, "the data read")?;
        if pass.writes() {
            let (file, _) = self.files.get(self.loops % self.setup.files, self.is_named(pass), 0)?;
            file.flush(&self.client)?;
            Data::new().fill(&self.buffer, 0..self.setup.io_size)?;
            self.client.run(Transfer::read(file.reference()).segment(0, &self.buffer))?;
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
