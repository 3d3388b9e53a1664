//! The types of the settings' values, and how each is parsed.

use std::str::FromStr;

use gpuferry_gpu::Uuid;
use serde::Deserialize;

/// Bytes, as a number or as text such as `"1.5G"`.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(crate) struct Size(pub u64);

/// A group, by name or number.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(crate) struct Group(pub u32);

/// Permission bits as octal text. A number is refused, since 660 would be decimal.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(crate) struct SocketMode(pub u32);

/// The usual spelling of a keyword that may be in any letter case, with any separator between its words.
pub(super) fn keyword(text: &str) -> String {
    text.trim().to_ascii_lowercase().replace(['-', ' '], "_")
}

/// A string's text, or any other value as it is written.
fn text_of(value: &toml::Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

impl TryFrom<toml::Value> for Size {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let bytes = gpuferry_os::size::parse(&text_of(&value))?;
        if bytes > 0 { Ok(Self(bytes)) } else { Err("0 would allow nothing; leave it out instead".into()) }
    }
}

impl TryFrom<toml::Value> for Group {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let name = text_of(&value);
        let by_name = || Some(nix::unistd::Group::from_name(&name).ok()??.gid.as_raw());
        let gid = name.parse().ok().filter(|&gid| gid != u32::MAX).or_else(by_name);
        gid.map(Self).ok_or("there is no such group; create it, or give its number".into())
    }
}

impl TryFrom<toml::Value> for SocketMode {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let bits = value.as_str().and_then(|text| u32::from_str_radix(text, 8).ok());
        bits.filter(|&bits| bits <= 0o777)
            .map(Self)
            .ok_or("expected octal digits in quotes, such as \"0660\"")
    }
}

/// A device as an operator names it.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub enum Device {
    Host,
    /// The number that `nvidia-smi` shows.
    Index(u32),
    Uuid(Uuid),
}

/// Which engine to use.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum EngineChoice {
    /// io_uring, or threads where that is blocked.
    Auto,
    /// io_uring. The daemon does not start without it.
    IoUring,
    /// `pread` and `pwrite` on threads.
    Threads,
}

impl FromStr for Device {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(index) => Ok(Self::Index(index)),
            Err(_) if text.eq_ignore_ascii_case(gpuferry_proto::HOST) => Ok(Self::Host),
            Err(_) => text.parse().map(Self::Uuid),
        }
    }
}

impl TryFrom<toml::Value> for Device {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        text_of(&value).parse()
    }
}

impl FromStr for EngineChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match keyword(text).as_str() {
            "auto" => Ok(Self::Auto),
            "io_uring" => Ok(Self::IoUring),
            "threads" => Ok(Self::Threads),
            _ => Err("expected one of auto, io_uring, threads".into()),
        }
    }
}

impl TryFrom<String> for EngineChoice {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
