//! Timestamps in traces and logs.

use jiff::{Timestamp, civil, tz::TimeZone};

/// Nanoseconds since the Unix epoch.
pub type Time = i64;

/// A trace's base is this long before its first event. Perfetto drops negative times, and loses digits of
/// very large ones.
pub const HEADROOM: Time = 24 * 3600 * 1_000_000_000;

/// Parses a decimal number and multiplies it by 10^`power` exactly. An `f64` is too coarse for epoch times.
pub fn scaled(number: &str, power: u32) -> Option<i64> {
    let (sign, digits) = number.strip_prefix('-').map_or((1, number), |rest| (-1, rest));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    if whole.is_empty() || !whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()) {
        let value = number.parse::<f64>().ok()? * 10f64.powi(power as i32);
        return (value.abs() < 9e18).then_some(value.round() as i64);
    }
    let mut kept = whole.bytes().chain(fraction.bytes().chain(std::iter::repeat(b'0')).take(power as usize));
    Some(
        sign * kept
            .try_fold(0i64, |value, digit| value.checked_mul(10)?.checked_add((digit - b'0').into()))?,
    )
}

/// Parses seconds (or a smaller unit) since the epoch, or a date and time with a zone.
fn parse_exact(text: &str) -> Option<Time> {
    let by_size = |seconds: i64| {
        scaled(text, [1e11, 1e14, 1e17].iter().filter(|&&limit| (seconds as f64) < limit).count() as u32 * 3)
    };
    scaled(text, 0).map_or_else(|| nanoseconds(text.parse().ok()?), by_size).filter(|&it| it >= 0)
}

/// Also takes a date and time without a zone, which is local.
pub fn parse_time(text: &str) -> Option<Time> {
    let local = || nanoseconds(TimeZone::system().to_timestamp(text.parse().ok()?).ok()?);
    parse_exact(text).or_else(local).filter(|&it| it >= 0)
}

pub fn nanoseconds(time: Timestamp) -> Option<Time> {
    time.as_nanosecond().try_into().ok()
}

/// The year must come first, since 01/02/2026 is in January for some and in February for others.
pub fn parse_date(text: &str) -> Option<civil::Date> {
    let with_slashes = || civil::Date::strptime("%Y/%m/%d", text).ok().filter(|it| it.year() >= 1970);
    text.parse().ok().or_else(with_slashes)
}

/// Parses a time of day that has seconds, as the tools print it or a spreadsheet saves it.
pub fn parse_clock(text: &str) -> Option<civil::Time> {
    let saved = || ["%H:%M:%S", "%I:%M:%S %p"].iter().find_map(|it| civil::Time::strptime(it, text).ok());
    text.parse().ok().or_else(saved).filter(|_| text.matches(':').count() == 2)
}

/// When a row of a log was printed, as far as the log tells.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stamp {
    Exact(Time),
    Local(Option<civil::Date>, civil::Time),
    /// The row has no time of day, and belongs to this round of samples.
    Round(Option<civil::Date>, u64),
}

impl Stamp {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim_matches(['[', ']']);
        let dated = || {
            let (date, clock) = text.split_once([' ', '\t', 'T'])?;
            Some(Self::Local(Some(parse_date(date)?), parse_clock(clock.trim())?))
        };
        parse_exact(text)
            .map(Self::Exact)
            .or_else(dated)
            .or_else(|| Some(Self::Local(None, parse_clock(text)?)))
    }

    pub fn date(self) -> Option<civil::Date> {
        match self {
            Self::Exact(_) => None,
            Self::Local(date, _) | Self::Round(date, _) => date,
        }
    }

    /// Supplies the date, unless the stamp has one.
    pub fn on(self, date: Option<civil::Date>) -> Self {
        match self {
            Self::Local(None, clock) => Self::Local(date, clock),
            Self::Round(None, round) => Self::Round(date, round),
            dated => dated,
        }
    }
}

#[test]
fn decimals_are_scaled_exactly() {
    assert_eq!(scaled("1798211149262293.121", 3), Some(1_798_211_149_262_293_121));
    assert_eq!(
        (scaled("-1.5", 3), scaled("2e3", 3), scaled("7.", 0)),
        (Some(-1500), Some(2_000_000), Some(7))
    );
    assert_eq!([scaled("NaN", 0), scaled("", 0), scaled("99999999999", 9), scaled("1,5", 0)], [None; 4]);
}
