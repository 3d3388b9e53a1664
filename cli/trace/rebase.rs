//! Streams a Chrome trace from gpuferry or PyTorch, and converts its times and ids to the merged trace's.

use std::{
    collections::HashMap,
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    io::BufRead,
    ops::ControlFlow,
};

use anyhow::{Result, bail};
use serde::de::{self, DeserializeSeed, IgnoredAny};
use serde_json::value::RawValue;

use super::chrome::Events;
use super::time::{Time, scaled};
use crate::json::Entries;

pub type Event = Vec<(String, Box<RawValue>)>;

pub enum Item {
    /// The time that the events' timestamps are relative to. It may come after them in the file.
    Base(Time),
    Event(Event),
}

/// Passes each item of a trace to `take`, until that breaks. Returns false if the text is truncated.
pub fn walk(mut text: impl BufRead, mut take: impl FnMut(Item) -> ControlFlow<()>) -> Result<bool> {
    let mut walker = Walker { take: &mut take, has_stopped: false, has_list: false };
    match (&mut walker).deserialize(&mut serde_json::Deserializer::from_reader(&mut text)) {
        Err(_) if walker.has_stopped => Ok(true),
        Err(error)
            if walker.has_list
                && (error.is_eof() || error.io_error_kind() == Some(std::io::ErrorKind::UnexpectedEof)) =>
        {
            Ok(false)
        }
        Err(error) if error.is_syntax() => {
            bail!("{error}; correct the JSON there, which allows no NaN, Infinity, comment or trailing comma")
        }
        Err(error) => Err(error.into()),
        Ok(()) if !walker.has_list => {
            bail!("it has no traceEvents, so it is not a Chrome trace; leave it out")
        }
        Ok(()) => match text.bytes().map_while(Result::ok).find(|byte| !byte.is_ascii_whitespace()) {
            Some(b'{' | b'[') => bail!("another trace follows its first; save each in a file of its own"),
            _ => Ok(true),
        },
    }
}

struct Walker<'a> {
    take: &'a mut dyn FnMut(Item) -> ControlFlow<()>,
    has_stopped: bool,
    has_list: bool,
}

impl Walker<'_> {
    fn give<E: de::Error>(&mut self, item: Item) -> Result<(), E> {
        self.has_stopped = (self.take)(item).is_break();
        if self.has_stopped { Err(E::custom("stopped")) } else { Ok(()) }
    }
}

impl<'a> DeserializeSeed<'a> for &mut Walker<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'a>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

impl<'a> de::Visitor<'a> for &mut Walker<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of trace events")
    }

    fn visit_seq<S: de::SeqAccess<'a>>(self, mut list: S) -> Result<(), S::Error> {
        self.has_list = true;
        while let Some(Entries(event)) = list.next_element()? {
            self.give(Item::Event(event))?;
        }
        Ok(())
    }

    fn visit_map<M: de::MapAccess<'a>>(self, mut map: M) -> Result<(), M::Error> {
        while let Some(key) = map.next_key::<String>()? {
            match key.as_str() {
                "traceEvents" => map.next_value_seed(&mut *self)?,
                "baseTimeNanoseconds" => {
                    // Tools such as jq may have saved it with an exponent, or as a string.
                    let base = scaled(map.next_value::<Box<RawValue>>()?.get().trim_matches('"'), 0);
                    let why = "baseTimeNanoseconds is not a number of nanoseconds since the epoch";
                    self.give(Item::Base(base.ok_or_else(|| de::Error::custom(why))?))?
                }
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }
}

fn field<'a>(event: &'a Event, name: &str) -> Option<&'a str> {
    event.iter().find(|(key, _)| key == name).map(|(_, value)| value.get())
}

fn is_metadata(event: &Event) -> bool {
    field(event, "ph") == Some("\"M\"")
}

/// Nanoseconds from the trace's base.
pub fn time_of(event: &Event) -> Option<Time> {
    scaled(field(event, "ts").filter(|_| !is_metadata(event))?.trim_matches('"'), 3)
}

/// Renumbers one input's processes, flows and async spans, so that they cannot collide with another input's.
pub struct Rebaser {
    base: Time,
    first_pid: u64,
    pids: HashMap<String, u64>,
    /// A prefix for the names of this input's processes.
    label: String,
    pub without_time: u64,
}

impl Rebaser {
    pub fn new(base: Time, first_pid: u64, label: String) -> Self {
        Self { base, first_pid, pids: HashMap::new(), label, without_time: 0 }
    }

    fn pid(&mut self, events: &mut Events, original: &str) -> u64 {
        self.pids.get(original).copied().unwrap_or_else(|| {
            let pid = self.first_pid + self.pids.len() as u64;
            // A later name from the trace itself replaces this one.
            let name =
                serde_json::from_str::<String>(original).unwrap_or_else(|_| format!("process {original}"));
            events.name_process(pid, &format!("{}{name}", self.label));
            *self.pids.entry(original.into()).or_insert(pid)
        })
    }

    fn id(&self, original: &str) -> String {
        let mut hasher = DefaultHasher::new();
        (self.first_pid, original).hash(&mut hasher);
        format!("0x{:x}", hasher.finish() >> 1)
    }

    pub fn add(&mut self, events: &mut Events, event: &Event) {
        let name = field(event, "name").filter(|_| is_metadata(event));
        if name == Some("\"trace_writer\"") {
            return;
        }
        let pid = self.pid(events, field(event, "pid").unwrap_or("0"));
        if name == Some("\"process_name\"") {
            let arguments: serde_json::Value =
                field(event, "args").and_then(|it| serde_json::from_str(it).ok()).unwrap_or_default();
            return arguments["name"]
                .as_str()
                .into_iter()
                .for_each(|name| events.name_process(pid, &format!("{}{name}", self.label)));
        }
        match time_of(event).and_then(|time| time.checked_add(self.base)) {
            _ if is_metadata(event) => events.raw(",\n{\"ts\":0"),
            Some(time) if events.begin(time).is_some() => {}
            time => return self.without_time += u64::from(time.is_none()),
        }
        events.field(",\"pid\":", &pid);
        let is_counter = field(event, "ph") == Some("\"C\"");
        for (key, value) in event.iter().filter(|(key, _)| key != "ts" && key != "pid") {
            events.field(",", key);
            events.raw(":");
            match key.as_str() {
                "id" | "bind_id" if !is_counter => events.value(&self.id(value.get())),
                _ => events.raw(value.get()),
            }
        }
        events.raw("}");
    }
}
