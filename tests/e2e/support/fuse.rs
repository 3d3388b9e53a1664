//! A mount that can be frozen.

use std::{
    fs,
    process::{Child, Command},
};

use gpuferry_client::Engine;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::TempDir;

use super::{daemon::Daemon, eventually, is_root, scratch, skip};

/// A FUSE mount of a scratch directory, which stands in for a network filesystem.
pub struct Fuse {
    server: Child,
    pub backing: TempDir,
    pub point: TempDir,
}

impl Fuse {
    pub fn mount() -> Option<Self> {
        Self::with(&[])
    }

    pub fn with(options: &[&str]) -> Option<Self> {
        let (backing, point) = (scratch(), scratch());
        let server = is_root()
            .then(|| {
                Command::new("bindfs")
                    .arg("-f")
                    .args(options)
                    .args([backing.path(), point.path()])
                    .spawn()
                    .ok()
            })
            .flatten();
        let Some(server) = server else {
            skip("it needs to mount bindfs");
            return None;
        };
        fs::write(backing.path().join("mounted"), "").unwrap();
        eventually("it is mounted", || point.path().join("mounted").exists());
        Some(Self { server, backing, point })
    }

    /// Makes a daemon serve it as the folder `far`.
    pub fn add_to(&self, serve: &mut Command, engine: Engine) {
        serve.arg(format!("--folder=far={}", self.point.path().display())).args(["--engine", engine.name()]);
    }

    pub fn serve(&self, engine: Engine) -> Daemon {
        Daemon::with(|serve| self.add_to(serve, engine))
    }

    /// The bytes that the server has read: those of files, and about 100 for each request.
    pub fn bytes_read(&self) -> usize {
        let counters = fs::read_to_string(format!("/proc/{}/io", self.server.id())).unwrap();
        counters.lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap().parse().unwrap()
    }

    pub fn freeze(&self) -> Stall<'_> {
        self.signal(Signal::STOP);
        waitid(WaitId::Pid(Pid::from_child(&self.server)), WaitIdOptions::STOPPED).unwrap();
        Stall(self)
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.server), signal).unwrap();
    }
}

impl Drop for Fuse {
    fn drop(&mut self) {
        let _ = (self.server.kill(), self.server.wait());
        let _ = Command::new("umount").arg("-l").arg(self.point.path()).status();
    }
}

/// Lets the filesystem go on, also when a test fails, so that nothing stays stuck in it.
pub struct Stall<'a>(&'a Fuse);

impl Drop for Stall<'_> {
    fn drop(&mut self) {
        self.0.signal(Signal::CONT);
    }
}
