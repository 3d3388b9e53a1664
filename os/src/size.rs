//! Parses and formats byte sizes.

/// Parses `4096`, `1M`, `1m`, `1MiB` or `1.5G`. Every unit is binary, `MB` too. Fractions round down.
pub fn parse(text: &str) -> Result<u64, String> {
    let bad = || "expected a size such as 4096, 64K, 1MiB or 1.5G".to_owned();
    let lower = text.trim().to_ascii_lowercase();
    let unit = lower.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let (number, unit) = (&lower[..lower.len() - unit.len()], unit.trim_start());
    // parse-size gets only the unit: it rounds fractions to nearest, refuses `.5K`, and reads `1 5K` as 15K.
    let is_unit = unit.is_empty() || unit.starts_with(['b', 'k', 'm', 'g', 't']);
    let scale = is_unit.then(|| parse_size::Config::new().with_binary().parse_size(format!("1{unit}")));
    let scale = scale.and_then(Result::ok).ok_or_else(bad)?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = [whole, fraction].concat().parse().map_err(|_| bad())?;
    if scale == 1 && !fraction.is_empty() {
        return Err(bad());
    }
    let divisor = 10u128.checked_pow(fraction.len() as u32);
    let bytes = digits.checked_mul(scale.into()).zip(divisor).and_then(|(n, d)| i64::try_from(n / d).ok());
    bytes.map(|it| it as u64).ok_or("that is larger than any file can be".into())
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
        ("0", 0),
        ("007b", 7),
        ("1.", 1),
        ("1KB", 1024),
        ("1kI", 1024),
        ("1.K", 1024),
        (".5K", 512),
        ("0.7K", 716),
        ("0.99999999999999999999K", 1023),
        ("1.123456789T", 1_235_253_802_809),
        (" 2\t\u{a0}tIb\n", 2 << 40),
        ("9223372036854775807", i64::MAX as u64),
        ("9007199254740993", (1 << 53) + 1),
    ] {
        assert_eq!(parse(text), Ok(bytes), "{text}");
        assert_eq!(parse(&format(bytes)), Ok(bytes), "{text}");
    }
    let malformed = ["", "M", ".", "-1", "+1", "1,5G", "1.5", "1.0B", "1.2.3K", "1X", "1é", "1K B", "1KK"];
    let only_for_parse_size = ["1P", "1EiB", "1e3", "1ek", "1_000", "1 5K", "1i", "1iB"];
    for text in malformed.into_iter().chain(only_for_parse_size) {
        assert!(parse(text).unwrap_err().starts_with("expected a size"), "{text}");
    }
    for text in ["99999999999T", "8388608T", "9223372036854775808", "184467440737095516155"] {
        assert!(parse(text).unwrap_err().contains("larger than any file"), "{text}");
    }
}
