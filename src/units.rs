//! Quantities as people write them.

use std::time::Duration;

pub const MIB: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("expected a duration above zero, such as 30s, 1.5m, 2h or 1d")]
pub struct MalformedDuration;

pub fn parse_duration(text: &str) -> Result<Duration, MalformedDuration> {
    const UNITS: [(char, f64); 4] = [('s', 1.0), ('m', 60.0), ('h', 3600.0), ('d', 86400.0)];
    let (number, unit) = UNITS
        .iter()
        .find_map(|&(suffix, seconds)| Some((text.strip_suffix(suffix)?, seconds)))
        .ok_or(MalformedDuration)?;
    // Rust's own float syntax would let in signs, exponents and "inf".
    let (whole, fraction) = number.split_once('.').unwrap_or((number, "0"));
    let digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    if !digits(whole) || !digits(fraction) || whole.len() > 9 || text.len() > 24 {
        return Err(MalformedDuration);
    }
    match number.parse::<f64>() {
        Ok(count) if count > 0.0 => {
            Ok(Duration::from_secs_f64(count * unit).max(Duration::from_millis(1)))
        }
        _ => Err(MalformedDuration),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_take_a_fraction_and_a_unit() {
        for (text, seconds) in [("30s", 30), ("1.5m", 90), ("2h", 7200), ("1d", 86400)] {
            assert_eq!(parse_duration(text).unwrap(), Duration::from_secs(seconds));
        }
    }

    #[test]
    fn other_durations_are_refused() {
        for text in [
            "",
            "5",
            "s",
            "0s",
            "-1s",
            "1e3s",
            "infs",
            "1.s",
            "5ms",
            "1234567890d",
        ] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
