//! Whether an I/O thread is alive.

use std::{
    fs,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use super::{Mailbox, Message};

pub struct Pulse {
    /// The thread's directory under /proc.
    task: PathBuf,
    is_asked: Arc<AtomicBool>,
}

impl Pulse {
    pub fn of_this_thread() -> Self {
        let task = format!("/proc/self/task/{}", rustix::thread::gettid().as_raw_nonzero());
        Self { task: task.into(), is_asked: Arc::default() }
    }

    pub fn ask(&self, mailbox: &Mailbox) {
        if !self.is_asked.swap(true, Ordering::Relaxed) {
            mailbox.post(Message::Ping(self.is_asked.clone()));
        }
    }

    pub fn has_answered(&self) -> bool {
        !self.is_asked.load(Ordering::Relaxed)
    }

    /// Whether it is in uninterruptible sleep.
    pub fn waits_for_drive(&self) -> bool {
        let stat = fs::read_to_string(self.task.join("stat")).unwrap_or_default();
        stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with('D'))
    }
}
