//! The time, as the code that guards sandboxes sees it. A simulation sets it.

use std::time::Duration;

use jiff::Timestamp;
use nix::time::{ClockId, clock_gettime};

#[derive(Clone, Default)]
pub enum Clock {
    #[default]
    System,
    /// Both readings follow the microseconds in the cell. The wall clock is off by `skew`.
    #[cfg(test)]
    Simulated {
        micros: std::sync::Arc<std::sync::atomic::AtomicU64>,
        skew: jiff::SignedDuration,
    },
}

impl Clock {
    /// The wall clock. Nodes' may disagree, so nothing is made safe by it.
    pub fn now(&self) -> Timestamp {
        match self {
            Self::System => Timestamp::now(),
            #[cfg(test)]
            Self::Simulated { skew, .. } => {
                Timestamp::constant(1_800_000_000, 0) + self.uptime() + *skew
            }
        }
    }

    /// Never goes back and, unlike `Instant`, goes on while the host sleeps.
    pub fn uptime(&self) -> Duration {
        match self {
            Self::System => clock_gettime(ClockId::CLOCK_BOOTTIME)
                .expect("Linux has a boot clock")
                .into(),
            #[cfg(test)]
            Self::Simulated { micros, .. } => {
                Duration::from_micros(micros.load(std::sync::atomic::Ordering::SeqCst))
            }
        }
    }
}
