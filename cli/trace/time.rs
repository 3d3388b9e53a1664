//! Timestamps in traces.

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

#[test]
fn decimals_are_scaled_exactly() {
    assert_eq!(scaled("1798211149262293.121", 3), Some(1_798_211_149_262_293_121));
    assert_eq!(
        (scaled("-1.5", 3), scaled("2e3", 3), scaled("7.", 0)),
        (Some(-1500), Some(2_000_000), Some(7))
    );
    assert_eq!([scaled("NaN", 0), scaled("", 0), scaled("99999999999", 9), scaled("1,5", 0)], [None; 4]);
}
