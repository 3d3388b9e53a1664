//! Runs a program without letting it inherit this process's descriptors.
//!
//! Close-on-exec is not enough: the child then closes its copy of each open file, and `close` blocks forever
//! on a stuck FUSE or network filesystem. So the program is spawned by a thread that unshared its descriptor
//! table before any such file was opened.

use std::{
    io,
    process::{Command, ExitStatus},
    sync::mpsc,
};

/// A command that can be run repeatedly. Its thread exits when this is dropped.
pub struct Launcher(mpsc::Sender<mpsc::Sender<io::Result<ExitStatus>>>);

impl Launcher {
    /// Call this before the process opens files that may get stuck. The command must hold no descriptor.
    /// It runs with all signals blocked, so it should be short.
    pub fn new(thread_name: &str, mut command: Command) -> io::Result<Self> {
        let (requests, received) = mpsc::channel::<mpsc::Sender<_>>();
        let work = move |_| received.into_iter().for_each(|reply| drop(reply.send(command.status())));
        // SAFETY: the command holds no descriptor, and an exit status is none.
        unsafe { crate::own_table::spawn(thread_name, Vec::new(), work) }?;
        Ok(Self(requests))
    }

    /// Runs the command and waits for it to exit.
    pub fn run(&self) -> io::Result<ExitStatus> {
        let (reply, status) = mpsc::channel();
        _ = self.0.send(reply);
        status.recv().map_err(io::Error::other)?
    }
}
