//! Writes Chrome trace events as text. Each starts with a comma, so that runs of them can be concatenated.

use serde::Serialize;

use super::time::Time;
use crate::json;

pub struct Events {
    pub text: Vec<u8>,
    /// Slices, counters and other events with a time.
    pub count: u64,
    /// Events that were left out for being before the trace's start.
    pub too_early: u64,
    base: Time,
}

/// A thread of a process.
#[derive(Clone, Copy)]
pub struct Track {
    pub pid: u64,
    pub tid: u64,
}

/// A slice's name and arguments, as the JSON that ends its event.
pub struct Text(Vec<u8>);

impl Text {
    pub fn new(name: &str, arguments: Option<&impl Serialize>) -> Self {
        let mut end = Events::new(0);
        end.field(",\"name\":", name);
        arguments.inspect(|arguments| end.field(",\"args\":", arguments));
        end.raw("}");
        Self(end.text)
    }
}

impl Events {
    pub fn new(base: Time) -> Self {
        Self { text: Vec::new(), count: 0, too_early: 0, base }
    }

    pub fn raw(&mut self, text: &str) {
        self.text.extend_from_slice(text.as_bytes());
    }

    /// Appends `prefix`, which holds the key and its punctuation, and then the value as JSON.
    pub fn field(&mut self, prefix: &str, value: &(impl Serialize + ?Sized)) {
        self.raw(prefix);
        self.value(value);
    }

    pub fn value(&mut self, value: &(impl Serialize + ?Sized)) {
        json::append(&mut self.text, value);
    }

    fn microseconds(&mut self, nanoseconds: i64) {
        self.value(&(nanoseconds / 1000));
        let digit = |unit: i64| b'0' + (nanoseconds / unit % 10).unsigned_abs() as u8;
        self.text.extend([b'.', digit(100), digit(10), digit(1)]);
    }

    /// Starts an event with its timestamp. Returns `None`, and writes nothing, if it is before the base.
    pub fn begin(&mut self, time: Time) -> Option<()> {
        let since = time.checked_sub(self.base).filter(|&it| it >= 0);
        *(if since.is_some() { &mut self.count } else { &mut self.too_early }) += 1;
        let since = since?;
        self.raw(",\n{\"ts\":");
        self.microseconds(since);
        Some(())
    }

    pub fn name_process(&mut self, pid: u64, name: &str) {
        self.name(Track { pid, tid: 0 }, "process_name", name);
    }

    pub fn name_thread(&mut self, track: Track, name: &str) {
        self.name(track, "thread_name", name);
    }

    fn name(&mut self, Track { pid, tid }: Track, kind: &str, name: &str) {
        self.field(",\n{\"ph\":\"M\",\"pid\":", &pid);
        self.field(",\"tid\":", &tid);
        self.field(",\"name\":", kind);
        self.field(",\"args\":{\"name\":", name);
        self.raw("}}");
    }

    /// Slices on one track must nest, or Perfetto drops them.
    pub fn slice(&mut self, track: Track, text: &Text, start: Time, length: u64) {
        let Some(()) = self.begin(start) else { return };
        self.raw(",\"dur\":");
        self.microseconds(length as i64);
        self.field(",\"ph\":\"X\",\"cat\":\"gpuferry\",\"pid\":", &track.pid);
        self.field(",\"tid\":", &track.tid);
        self.text.extend_from_slice(&text.0);
    }

    /// Perfetto makes a track of each process, name and key. With no values this writes nothing.
    pub fn counters<'a>(
        &mut self,
        pid: u64,
        name: &str,
        time: Time,
        values: impl IntoIterator<Item = (&'a str, f64)>,
    ) {
        let mut values = values.into_iter().filter(|(_, value)| value.is_finite()).peekable();
        let Some(()) = values.peek().and_then(|_| self.begin(time)) else { return };
        self.field(",\"ph\":\"C\",\"pid\":", &pid);
        self.field(",\"name\":", name);
        for (index, (key, value)) in values.enumerate() {
            self.field(if index == 0 { ",\"args\":{" } else { "," }, key);
            self.field(":", &value);
        }
        self.raw("}}");
    }
}
