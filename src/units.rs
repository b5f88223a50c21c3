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
    let (whole, _) = decimal(number).ok_or(MalformedDuration)?;
    if whole.len() > 9 || text.len() > 24 {
        return Err(MalformedDuration);
    }
    match number.parse::<f64>() {
        Ok(count) if count > 0.0 => {
            Ok(Duration::from_secs_f64(count * unit).max(Duration::from_millis(1)))
        }
        _ => Err(MalformedDuration),
    }
}

#[derive(Debug, thiserror::Error)]
#[error("expected 0s for never, or a duration of at least 1s, such as 30s, 1.5m, 2h or 1d")]
pub struct MalformedPeriod;

/// How often or how soon something happens. Zero stands for never.
pub fn parse_period(text: &str) -> Result<Duration, MalformedPeriod> {
    if matches!(text, "0" | "0s" | "0m" | "0h" | "0d") {
        return Ok(Duration::ZERO);
    }
    let period = parse_duration(text).ok();
    period
        .filter(|period| period.as_secs() >= 1)
        .ok_or(MalformedPeriod)
}

/// Writes a duration as [`parse_period`] reads it, in the largest unit that divides it.
pub fn format_duration(duration: Duration) -> String {
    let millis = duration.as_millis();
    let units = [('d', 86_400_000), ('h', 3_600_000), ('m', 60_000)];
    match units
        .iter()
        .find(|(_, unit)| millis > 0 && millis.is_multiple_of(*unit))
    {
        Some((suffix, unit)) => format!("{}{suffix}", millis / unit),
        None => format!("{}s", millis as f64 / 1000.0),
    }
}

#[derive(Debug, thiserror::Error)]
#[error("expected a size, such as 512MiB, 1.5GiB or 10GB")]
pub struct MalformedSize;

/// Reads a count of bytes. A lone `K`, `M` or `G` is refused, since tools disagree on its meaning.
pub fn parse_size(text: &str) -> Result<u64, MalformedSize> {
    let number = text.trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
    let unit: u128 = match text[number.len()..].to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "kib" => 1 << 10,
        "mib" => 1 << 20,
        "gib" => 1 << 30,
        "tib" => 1 << 40,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "tb" => 1_000_000_000_000,
        _ => return Err(MalformedSize),
    };
    let bytes = || {
        let (whole, fraction) = decimal(number.trim_end())?;
        let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        let scaled: u128 = format!("{whole}{fraction}").parse().ok()?;
        u64::try_from(scaled.checked_mul(unit)? / scale).ok()
    };
    bytes().ok_or(MalformedSize)
}

/// Writes a count of bytes for a person, rounded to a tenth of its unit.
pub fn format_size(bytes: u64) -> String {
    let mut size = bytes as f64;
    let mut unit = "B";
    for larger in ["KiB", "MiB", "GiB", "TiB"] {
        if size < 1023.95 {
            break;
        }
        (size, unit) = (size / 1024.0, larger);
    }
    let decimals = usize::from(unit != "B");
    format!("{size:.decimals$} {unit}")
}

/// Splits a number at its point. Rust's own float syntax would let in signs, exponents and "inf".
fn decimal(number: &str) -> Option<(&str, &str)> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, "0"));
    let digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    (digits(whole) && digits(fraction)).then_some((whole, fraction))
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
    fn a_period_is_written_as_it_was_read() {
        for text in ["0s", "1s", "1.5s", "90s", "15m", "25h", "7d"] {
            assert_eq!(format_duration(parse_period(text).unwrap()), text);
        }
        assert!(parse_period("0.5s").is_err());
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

    #[test]
    fn sizes_take_a_fraction_and_a_binary_or_decimal_unit() {
        for (text, bytes) in [
            ("0", 0),
            ("4096", 4096),
            ("512MiB", 512 * MIB),
            ("1.5 GiB", 1536 * MIB),
            ("10gb", 10_000_000_000),
        ] {
            assert_eq!(parse_size(text).unwrap(), bytes, "{text}");
        }
    }

    #[test]
    fn ambiguous_and_oversized_sizes_are_refused() {
        for text in ["", "GiB", "10G", "-1MiB", "1,5GiB", "1e3", "16777216TiB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_size_is_shown_in_the_largest_unit_that_it_fills() {
        let shown = [0, 1023, 1536, MIB - 1, 5 << 40].map(format_size);
        assert_eq!(shown, ["0 B", "1023 B", "1.5 KiB", "1.0 MiB", "5.0 TiB"]);
    }
}
