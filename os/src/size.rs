//! Sizes as people type them.

/// Parses `4096`, `1M`, `1m`, `1MiB` or `1.5G`. Every unit is binary, `MB` too.
pub fn parse(text: &str) -> Result<u64, String> {
    let bad = || "expected a size such as 4096, 64K, 1MiB or 1.5G".to_owned();
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) =
        lower.split_at(lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len()));
    let power = match unit.trim_start().as_bytes() {
        [] | [b'b'] => 0,
        [letter] | [letter, b'b'] | [letter, b'i'] | [letter, b'i', b'b'] => {
            1 + b"kmgt".iter().position(|it| it == letter).ok_or_else(bad)?
        }
        _ => return Err(bad()),
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = [whole, fraction].concat().parse().map_err(|_| bad())?;
    if power == 0 && !fraction.is_empty() {
        return Err(bad());
    }
    let bytes = || {
        u64::try_from(digits.checked_mul(1 << (10 * power))? / 10u128.checked_pow(fraction.len() as u32)?)
            .ok()
    };
    bytes().filter(|&bytes| bytes <= i64::MAX as u64).ok_or("that is larger than any file can be".into())
}

/// The shortest exact form: `1M`, `1536K` or `1000`.
pub fn format(bytes: u64) -> String {
    let unit = [(30, "G"), (20, "M"), (10, "K")]
        .into_iter()
        .find(|(shift, _)| bytes > 0 && bytes.trailing_zeros() >= *shift);
    unit.map_or(bytes.to_string(), |(shift, letter)| format!("{}{letter}", bytes >> shift))
}

#[test]
fn sizes_parse_exactly_or_not_at_all() {
    for (text, bytes) in [
        ("4096", 4096),
        ("1M", 1 << 20),
        ("1m", 1 << 20),
        ("1 MiB", 1 << 20),
        ("1.5G", 3 << 29),
        ("9007199254740993", (1 << 53) + 1),
    ] {
        assert_eq!(parse(text), Ok(bytes), "{text}");
        assert_eq!(parse(&format(bytes)), Ok(bytes), "{text}");
    }
    for text in ["", "M", "-1", "1,5G", "1.5", "1.2.3K", "1X", "1é", "99999999999T"] {
        assert!(parse(text).is_err(), "{text}");
    }
}
