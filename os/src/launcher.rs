//! Runs a program without letting it inherit this process's descriptors.
//!
//! Close-on-exec is not enough: the child then closes its copy of each open file, and `close` blocks forever
//! on a stuck FUSE or network filesystem. So the program is spawned by a thread that unshared its descriptor
//! table before any such file was opened.

use std::{
    io,
    process::{Command, ExitStatus},
    sync::mpsc,
    thread,
};

/// A command that can be run repeatedly. Its thread exits when this is dropped.
pub struct Launcher(mpsc::Sender<mpsc::Sender<io::Result<ExitStatus>>>);

impl Launcher {
    /// Call this before the process opens files that may get stuck. The command must hold no descriptor.
    /// It runs with all signals blocked, so it should be short.
    pub fn new(thread_name: &str, mut command: Command) -> io::Result<Self> {
        let (requests, received) = mpsc::channel::<mpsc::Sender<_>>();
        let (unshared, until_unshared) = mpsc::channel::<()>();
        thread::Builder::new().name(thread_name.into()).spawn(move || {
            // SAFETY: only the local is written. Descriptors are closed only in this thread's new table,
            // where nothing owns them; if the kernel refuses, the thread keeps the shared one. Signals
            // are blocked first, since their handlers write to descriptors.
            unsafe {
                let mut all = std::mem::zeroed();
                libc::sigfillset(&mut all);
                libc::pthread_sigmask(libc::SIG_BLOCK, &all, std::ptr::null_mut());
                libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE);
            }
            drop(unshared);
            received.into_iter().for_each(|reply| drop(reply.send(command.status())));
        })?;
        _ = until_unshared.recv();
        Ok(Self(requests))
    }

    /// Runs the command and waits for it to exit.
    pub fn run(&self) -> io::Result<ExitStatus> {
        let (reply, status) = mpsc::channel();
        _ = self.0.send(reply);
        status.recv().map_err(io::Error::other)?
    }
}
