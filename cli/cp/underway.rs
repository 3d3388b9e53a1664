//! The files that copies still under way use. The walk is ahead of those, and must not act on what they have yet to
//! read or write.

use std::{collections::HashSet, convert::Infallible, sync::mpsc};

use super::place::Entry;

/// The walk waits once it remembers this many files, which bounds its memory.
const MAX_REMEMBERED: usize = 1 << 20;

/// A copy is under way until it drops this.
pub type Token = mpsc::Sender<Infallible>;

pub struct Underway {
    read: HashSet<(u64, u64)>,
    /// The files that are being replaced, and the directories that are being added to.
    written: HashSet<(u64, u64)>,
    tokens: (Token, mpsc::Receiver<Infallible>),
}

impl Default for Underway {
    fn default() -> Self {
        Self { read: HashSet::new(), written: HashSet::new(), tokens: mpsc::channel() }
    }
}

impl Underway {
    pub fn add(&mut self, source: Entry, written: impl IntoIterator<Item = (u64, u64)>) -> Token {
        self.read.insert(source.identity);
        self.written.extend(written);
        self.tokens.0.clone()
    }

    /// Whether a copy under way may change or create this source, or has yet to read this target.
    pub fn conflicts(&self, source: Option<Entry>, target: Option<Entry>) -> bool {
        source.map_or(!self.read.is_empty(), |it| self.written.contains(&it.identity))
            || target.is_some_and(|it| self.read.contains(&it.identity))
            || self.read.len() >= MAX_REMEMBERED
    }

    /// Waits until no copy is under way.
    pub fn wait(&mut self) {
        let Self { tokens: (own, ended), .. } = std::mem::take(self);
        drop(own);
        let Err(mpsc::RecvError) = ended.recv();
    }
}
