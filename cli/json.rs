//! JSON helpers that several commands share.

use std::{fmt, io, marker::PhantomData};

use serde::{Deserialize, Deserializer, Serialize, de};

/// An object's entries in order. A map would silently drop a repeated key.
pub struct Entries<T>(pub Vec<(String, T)>);

impl<'a, T: Deserialize<'a>> Deserialize<'a> for Entries<T> {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(EntriesVisitor(PhantomData))
    }
}

struct EntriesVisitor<T>(PhantomData<T>);

impl<'a, T: Deserialize<'a>> de::Visitor<'a> for EntriesVisitor<T> {
    type Value = Entries<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: de::MapAccess<'a>>(self, mut map: M) -> Result<Self::Value, M::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Entries)
    }
}

/// Also escapes the characters that JSON allows in a string but a terminal would interpret.
struct TerminalSafe;

impl serde_json::ser::Formatter for TerminalSafe {
    fn write_string_fragment<W: ?Sized + io::Write>(&mut self, to: &mut W, text: &str) -> io::Result<()> {
        if text.bytes().all(|byte| byte < 0x7f) {
            return to.write_all(text.as_bytes());
        }
        text.chars().try_for_each(|c| match gpuferry_os::text::is_active(c) {
            true => write!(to, "\\u{:04x}", u32::from(c)),
            false => write!(to, "{c}"),
        })
    }
}

pub fn append(to: &mut Vec<u8>, value: &(impl Serialize + ?Sized)) {
    value
        .serialize(&mut serde_json::Serializer::with_formatter(to, TerminalSafe))
        .expect("plain data serializes to memory");
}

pub fn line(value: &impl Serialize) -> String {
    let mut bytes = Vec::new();
    append(&mut bytes, value);
    String::from_utf8(bytes).expect("JSON is UTF-8")
}
