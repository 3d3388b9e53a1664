//! Runs a program without letting it inherit this process's descriptors.
//!
//! Close-on-exec is not enough. The child then closes its copy of each open file, and closing a file on a
//! FUSE or network filesystem that is stuck never returns. So the program is started by a thread that has
//! had a descriptor table of its own since before any such file was opened.

use std::{
    io,
    process::{Command, ExitStatus},
    sync::mpsc,
    thread,
};

/// A command that can be run again and again. Its thread ends when this is dropped.
pub struct Launcher(mpsc::Sender<mpsc::Sender<io::Result<ExitStatus>>>);

impl Launcher {
    /// Call this before the process opens files that may get stuck. The command must hold no descriptor.
    /// It runs with all signals blocked, so it should be short.
    pub fn new(thread_name: &str, mut command: Command) -> io::Result<Self> {
        let (requests, received) = mpsc::channel::<mpsc::Sender<_>>();
        let (is_apart, until_apart) = mpsc::channel::<()>();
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
            drop(is_apart);
            received.into_iter().for_each(|reply| drop(reply.send(command.status())));
        })?;
        _ = until_apart.recv();
        Ok(Self(requests))
    }

    /// Runs the command, and waits for its end.
    pub fn run(&self) -> io::Result<ExitStatus> {
        let (reply, status) = mpsc::channel();
        _ = self.0.send(reply);
        status.recv().map_err(io::Error::other)?
    }
}
