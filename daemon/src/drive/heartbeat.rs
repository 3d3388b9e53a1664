//! Checking that an I/O thread is still running, for the watchdog.

use std::{
    fs,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use super::mailbox::{Command, Mailbox};

pub struct Heartbeat {
    /// The thread's directory under /proc.
    task: PathBuf,
    /// Set while a ping is unanswered.
    is_pending: Arc<AtomicBool>,
}

impl Heartbeat {
    pub fn of_this_thread() -> Self {
        let task = format!("/proc/self/task/{}", rustix::thread::gettid().as_raw_nonzero());
        Self { task: task.into(), is_pending: Arc::default() }
    }

    pub fn ping(&self, mailbox: &Mailbox) {
        if !self.is_pending.swap(true, Ordering::Relaxed) {
            mailbox.send(Command::Ping(self.is_pending.clone()));
        }
    }

    pub fn has_answered(&self) -> bool {
        !self.is_pending.load(Ordering::Relaxed)
    }

    /// Whether the thread is in uninterruptible sleep, as it is while the kernel waits for a drive.
    pub fn waits_for_drive(&self) -> bool {
        let stat = fs::read_to_string(self.task.join("stat")).unwrap_or_default();
        stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with('D'))
    }
}

#[test]
fn only_uninterruptible_sleep_counts_as_waiting_for_a_drive() {
    let (sender, heartbeat) = std::sync::mpsc::channel();
    let thread = std::thread::spawn(move || {
        sender.send(Heartbeat::of_this_thread()).unwrap();
        std::thread::park();
        // A thread waits for its vfork child as it would for a drive.
        // SAFETY: the child has its own copy of the memory, and makes only calls that are safe after a fork.
        unsafe {
            match libc::syscall(libc::SYS_clone, libc::CLONE_VFORK | libc::SIGCHLD, 0, 0, 0, 0) {
                0 => libc::_exit(libc::sleep(1) as i32),
                child => libc::waitpid(child as i32, std::ptr::null_mut(), 0),
            }
        }
    });
    let heartbeat = heartbeat.recv().unwrap();
    while heartbeat.waits_for_drive() {}
    thread.thread().unpark();
    while !heartbeat.waits_for_drive() {
        assert!(!thread.is_finished());
    }
    thread.join().unwrap();
}
