//! What the host's processor offers a guest.

use std::fs::{self, File};
use std::time::Duration;
use std::{io, thread};

use nix::time::{ClockId, clock_gettime};

pub struct Cpu {
    pub model: String,
    virtualises: bool,
}

impl Cpu {
    pub fn of_host() -> io::Result<Self> {
        Ok(Self::parse(&fs::read_to_string("/proc/cpuinfo")?))
    }

    /// Some hosts offer `/dev/kvm` with no hardware behind it, and guests hang there.
    pub fn runs_kvm(&self) -> bool {
        let device = || File::options().read(true).write(true).open("/dev/kvm");
        self.virtualises && device().is_ok()
    }

    fn parse(cpuinfo: &str) -> Self {
        let field = |name| {
            let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
            let found = fields.find(|(key, _)| key.trim() == name);
            found.map_or("unknown", |(_, value)| value.trim())
        };
        let (vendor, family, model) = (field("vendor_id"), field("cpu family"), field("model"));
        let mut flags = field("flags").split(' ');
        Self {
            model: format!("{vendor} family {family} model {model}"),
            virtualises: flags.any(|flag| flag == "vmx" || flag == "svm"),
        }
    }
}

/// Measures the time-stamp counter's rate. `/proc/cpuinfo` gives the core's
/// present speed instead, which on most hosts is a different number.
pub fn tsc_khz() -> io::Result<u128> {
    let (start_ticks, start) = tsc_reading()?;
    thread::sleep(Duration::from_millis(20));
    let (end_ticks, end) = tsc_reading()?;
    Ok(u128::from(end_ticks.wrapping_sub(start_ticks)) * 1_000_000 / (end - start).as_nanos())
}

/// The counter and the clock at one moment: of several tries, the least interrupted.
fn tsc_reading() -> io::Result<(u64, Duration)> {
    let now = || clock_gettime(ClockId::CLOCK_MONOTONIC_RAW).map(Duration::from);
    let mut best = (Duration::MAX, (0, Duration::ZERO));
    for _ in 0..16 {
        let before = now()?;
        // SAFETY: every x86-64 processor has this instruction, and it touches no memory.
        let ticks = unsafe { std::arch::x86_64::_rdtsc() };
        best = best.min((now()? - before, (ticks, before)));
    }
    Ok(best.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_vmx_or_svm_flag_itself_counts_as_hardware_support() {
        let cpu = |flags| {
            Cpu::parse(&format!(
                "vendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel name\t: EPYC\n\
                 model\t\t: 17\nflags\t\t: {flags}\n"
            ))
        };
        assert!(cpu("fpu svm").virtualises);
        assert!(!cpu("fpu svm_lock").runs_kvm());
        assert_eq!(cpu("").model, "AuthenticAMD family 25 model 17");
    }
}
