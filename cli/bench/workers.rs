//! Starts and coordinates a benchmark's worker processes. Each request goes to all of them, and waiting for
//! every reply is the barrier between steps.

use std::{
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
use serde::de::DeserializeOwned;
use signal_hook::iterator::Signals;

use super::files;
use super::plan::{Mapping, Plan};
use super::worker::Request;
use crate::connect::Daemon;
use crate::signals::{Interrupted, stop_signals};

/// How long processes get to clean up before they are killed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

enum Event {
    /// `None` when the process has closed its output.
    Line(usize, Option<String>),
    Signal(i32),
}

struct Process {
    child: Child,
    mapping: Mapping,
    prefix: String,
}

/// The worker processes of one plan. Dropping this stops them and removes their files.
pub struct Workers {
    processes: Vec<Process>,
    events: mpsc::Receiver<Event>,
    signals: signal_hook::iterator::Handle,
    pub validates: bool,
    client: Client,
}

impl Workers {
    /// Starts a process for each mapping, and waits until all are ready. They share `client`'s private
    /// daemon.
    pub fn start(plan: &Plan, daemon: &Daemon, client: &Client) -> Result<Self> {
        let (sender, events) = mpsc::channel();
        let mut signals = Signals::new(stop_signals())?;
        let mut workers = Self {
            processes: Vec::new(),
            events,
            signals: signals.handle(),
            validates: plan.setup.validate,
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
                // Ctrl-C then reaches only the coordinator, which tells the workers to clean up.
                .process_group(0)
                .spawn()
                .context("cannot start a worker process")?;
            let (output, sender) = (child.stdout.take().context("a process has no output")?, sender.clone());
            let prefix = format!("gpuferry-bench-{:016x}", rand::random::<u64>());
            let mut process = Process { child, mapping: mapping.clone(), prefix: prefix.clone() };
            process.send(&Request::Start { mapping: mapping.clone(), setup: plan.setup, prefix });
            workers.processes.push(process);
            thread::Builder::new().spawn(move || {
                let lines = BufReader::new(output).lines().map_while(Result::ok).map(Some);
                lines.chain([None]).try_for_each(|line| sender.send(Event::Line(index, line)))
            })?;
        }
        workers.replies()?;
        Ok(workers)
    }

    /// Sends a request to every process, and returns their replies.
    pub fn call<T: DeserializeOwned>(&mut self, request: &Request) -> Result<Vec<T>> {
        Ok(self.timed_call(request)?.0)
    }

    /// Also returns the time from sending the request to receiving the last reply, which excludes parsing.
    pub fn timed_call<T: DeserializeOwned>(&mut self, request: &Request) -> Result<(Vec<T>, Duration)> {
        let started = Instant::now();
        self.processes.iter_mut().for_each(|process| process.send(request));
        let (lines, elapsed) = (self.replies()?, started.elapsed());
        let parse =
            |line: &String| serde_json::from_str::<Result<T, String>>(line)?.map_err(|why| anyhow!(why));
        Ok((lines.iter().map(parse).collect::<Result<_>>()?, elapsed))
    }

    /// Waits for a line from each process. The first failure ends the wait.
    fn replies(&mut self) -> Result<Vec<String>> {
        let mut lines = vec![String::new(); self.processes.len()];
        for _ in 0..lines.len() {
            let (index, line) = match self.events.recv()? {
                Event::Signal(signal) => bail!(Interrupted(signal)),
                Event::Line(index, line) => (index, line),
            };
            let process = &mut self.processes[index];
            let failure = match line {
                None => format!("it ended early, with {}", process.child.wait()?),
                Some(line) if line.starts_with(r#"{"Err""#) => {
                    serde_json::from_str::<Result<(), String>>(&line)?.err().unwrap_or_default()
                }
                Some(line) => {
                    lines[index] = line;
                    continue;
                }
            };
            bail!("process {index}, on {}: {failure}", printable(&process.mapping.folder));
        }
        Ok(lines)
    }
}

impl Process {
    /// Write errors are ignored: the coordinator learns of a dead process when its output closes.
    fn send(&mut self, request: &Request) {
        let line = serde_json::to_string(request).expect("a request is plain data") + "\n";
        let _ = self.child.stdin.as_mut().map(|input| input.write_all(line.as_bytes()));
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.processes.iter_mut().for_each(|process| drop(process.child.stdin.take()));
        let deadline = Instant::now() + EXIT_TIMEOUT;
        for Process { child, mapping, prefix } in &mut self.processes {
            while child.try_wait().is_ok_and(|status| status.is_none()) && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(1));
            }
            let _ = child.kill();
            // A process that was killed could not remove its own files.
            if !child.wait().is_ok_and(|status| status.success())
                && let Ok(folder) = self.client.as_async().local_path(&FileRef::from(&*mapping.folder))
            {
                files::remove_named(&folder, prefix);
            }
        }
        self.signals.close();
    }
}
