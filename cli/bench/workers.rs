//! The coordinator's side of a benchmark's processes. Each order goes to all of them, and waiting for
//! every answer is the barrier.

use std::{
    fmt,
    io::{BufRead, BufReader, Write},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail};
use gpuferry_client::{FileRef, blocking::Client};
use gpuferry_os::text::printable;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use signal_hook::iterator::Signals;

use super::{
    files,
    plan::{Mapping, Pass, Plan, Setup},
    stats::{Counters, Tally},
};
use crate::connect::Daemon;

/// How long processes get to clean up before they are killed.
const PATIENCE: Duration = Duration::from_secs(10);

/// A line to a process. It answers each with one line: a `Result` of what is named here.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Connects and fills its buffer. Its files' names start with `prefix`.
    Prepare { mapping: Mapping, setup: Setup, prefix: String },
    /// Does all that a loop needs and that is not timed.
    Arm(Pass),
    /// Runs the loop, and answers with a [`Tally`]. A loop of many transfers stops at the limit.
    Run(Option<Duration>),
    /// Checks the loop's bytes.
    Check,
    /// Answers with [`Counters`].
    Count,
}

/// A signal has ended the run.
#[derive(Debug)]
pub struct Interrupted(pub i32);

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "interrupted by signal {}", self.0)
    }
}

impl std::error::Error for Interrupted {}

enum Event {
    /// `None` when the process has closed its output.
    Line(usize, Option<String>),
    Signal(i32),
}

struct Member {
    child: Child,
    mapping: Mapping,
    prefix: String,
}

/// Dropping it ends the processes and removes their files.
pub struct Crew {
    members: Vec<Member>,
    events: mpsc::Receiver<Event>,
    signals: signal_hook::iterator::Handle,
    setup: Setup,
    client: Client,
}

/// One loop of all the processes.
pub struct Loop {
    pub tallies: Vec<Tally>,
    /// From the order to the last answer.
    pub end_to_end: Duration,
}

impl Crew {
    /// Starts a process for each mapping, and waits until all are prepared. If `client` has a
    /// private daemon, they share it.
    pub fn start(plan: &Plan, daemon: &Daemon, client: &Client) -> Result<Self> {
        let (sender, events) = mpsc::channel();
        let mut signals = Signals::new(crate::stop_signals())?;
        let mut crew = Self {
            members: Vec::new(),
            events,
            signals: signals.handle(),
            setup: plan.setup,
            client: client.clone(),
        };
        let notify = sender.clone();
        thread::Builder::new()
            .spawn(move || signals.forever().try_for_each(|it| notify.send(Event::Signal(it))))?;

        let options = daemon.options()?;
        let private = client.as_async().is_private().then(|| client.as_async().socket().to_owned());
        for (index, mapping) in plan.mappings.iter().enumerate() {
            let mut child = Command::new(&options.daemon_command[0])
                .args(&options.daemon_command[1..])
                .arg("bench-worker")
                .envs(private.as_ref().or(options.socket.as_ref()).map(|socket| ("GPUFERRY_SOCKET", socket)))
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                // Ctrl-C reaches only the coordinator, which has them clean up.
                .process_group(0)
                .spawn()
                .context("cannot start a process")?;
            let (output, sender) = (child.stdout.take().context("a process has no output")?, sender.clone());
            let prefix = format!("gpuferry-bench-{:016x}", rand::random::<u64>());
            let mut member = Member { child, mapping: mapping.clone(), prefix: prefix.clone() };
            member.tell(&Order::Prepare { mapping: mapping.clone(), setup: plan.setup, prefix });
            crew.members.push(member);
            thread::Builder::new().spawn(move || {
                let lines = BufReader::new(output).lines().map_while(Result::ok).map(Some);
                lines.chain([None]).try_for_each(|line| sender.send(Event::Line(index, line)))
            })?;
        }
        crew.answers::<()>()?;
        Ok(crew)
    }

    pub fn arm(&mut self, pass: Pass) -> Result<()> {
        self.ask::<()>(&Order::Arm(pass)).map(drop)
    }

    /// Runs the loop that was armed.
    pub fn run(&mut self, limit: Option<Duration>) -> Result<Loop> {
        let started = Instant::now();
        self.members.iter_mut().for_each(|member| member.tell(&Order::Run(limit)));
        let lines = self.lines()?;
        let end_to_end = started.elapsed();
        Ok(Loop { tallies: parse(&lines)?, end_to_end })
    }

    pub fn check(&mut self) -> Result<()> {
        if self.setup.validate { self.ask::<()>(&Order::Check).map(drop) } else { Ok(()) }
    }

    pub fn counters(&mut self) -> Result<Vec<Counters>> {
        self.ask(&Order::Count)
    }

    fn ask<T: DeserializeOwned>(&mut self, order: &Order) -> Result<Vec<T>> {
        self.members.iter_mut().for_each(|member| member.tell(order));
        self.answers()
    }

    fn answers<T: DeserializeOwned>(&mut self) -> Result<Vec<T>> {
        parse(&self.lines()?)
    }

    /// A line from each process. The first failure ends the wait.
    fn lines(&mut self) -> Result<Vec<String>> {
        let mut lines = vec![String::new(); self.members.len()];
        for _ in 0..lines.len() {
            let (index, line) = match self.events.recv()? {
                Event::Signal(signal) => bail!(Interrupted(signal)),
                Event::Line(index, line) => (index, line),
            };
            let member = &mut self.members[index];
            let failure = match line {
                None => format!("it ended early, with {}", member.child.wait()?),
                Some(line) if line.starts_with(r#"{"Err""#) => {
                    serde_json::from_str::<Result<(), String>>(&line)?.err().unwrap_or_default()
                }
                Some(line) => {
                    lines[index] = line;
                    continue;
                }
            };
            bail!("process {index}, on {}: {failure}", printable(&member.mapping.folder));
        }
        Ok(lines)
    }
}

fn parse<T: DeserializeOwned>(lines: &[String]) -> Result<Vec<T>> {
    lines
        .iter()
        .map(|line| serde_json::from_str::<Result<T, String>>(line)?.map_err(|why| anyhow!(why)))
        .collect()
}

impl Member {
    /// If the process is gone, its closed output says so.
    fn tell(&mut self, order: &Order) {
        let line = serde_json::to_string(order).expect("an order is plain data") + "\n";
        let _ = self.child.stdin.as_mut().map(|input| input.write_all(line.as_bytes()));
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.members.iter_mut().for_each(|member| drop(member.child.stdin.take()));
        let deadline = Instant::now() + PATIENCE;
        for Member { child, mapping, prefix } in &mut self.members {
            while child.try_wait().is_ok_and(|status| status.is_none()) && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(1));
            }
            let _ = child.kill();
            // One that was killed could not do this itself.
            if !child.wait().is_ok_and(|status| status.success())
                && let Ok(folder) = self.client.as_async().local_path(&FileRef::from(&*mapping.folder))
            {
                files::remove_named(&folder, prefix);
            }
        }
        self.signals.close();
    }
}
