//! The node's memory, and who has reserved it.
//!
//! A sandbox reserves all that its guest could ever touch, from the moment that its
//! request is accepted. So a burst cannot overfill the node, and no guest is killed for growing.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prometheus::IntGauge;

use crate::catalog::Shape;
use crate::failure::{Code, Failure};
use crate::ids::SandboxId;
use crate::units::MIB;
use crate::vmm::memory_overhead_mib;

/// An operation may end up on another node, and then never comes for what was set aside here.
const SET_ASIDE_FOR: Duration = Duration::from_secs(60);

pub struct Memory {
    capacity_mib: u64,
    /// What the hypervisor needs for each VM, whatever its shape.
    extra_mib: u32,
    ledger: Arc<Ledger>,
    set_aside: Mutex<HashMap<SandboxId, (Reservation, Instant)>>,
    /// Says whether the host is really short, as it can be when overcommitted.
    host_is_short: fn() -> bool,
}

struct Ledger {
    reserved_mib: Mutex<u64>,
    gauge: IntGauge,
}

pub struct Reservation {
    mib: u64,
    mib_each: u64,
    ledger: Arc<Ledger>,
}

impl Memory {
    /// `gauge` follows the bytes reserved.
    pub fn new(
        capacity_mib: u64,
        extra_mib: u32,
        gauge: IntGauge,
        host_is_short: fn() -> bool,
    ) -> Self {
        let ledger = Arc::new(Ledger {
            reserved_mib: Mutex::new(0),
            gauge,
        });
        Self {
            capacity_mib,
            extra_mib,
            ledger,
            set_aside: Mutex::default(),
            host_is_short,
        }
    }

    /// The most that a VM of this shape can use.
    pub fn footprint_mib(&self, shape: Shape) -> u64 {
        u64::from(
            shape.memory_mib + memory_overhead_mib(shape.memory_mib, shape.vcpu) + self.extra_mib,
        )
    }

    /// Reserves for `count` VMs, or for none.
    pub fn reserve(&self, shape: Shape, count: u32) -> Result<Reservation, Failure> {
        self.forget_unclaimed();
        let mib_each = self.footprint_mib(shape);
        let mib = mib_each * u64::from(count);
        let mut reserved = self.ledger.reserved_mib.lock();
        let free = self.capacity_mib - *reserved;
        if mib > free {
            return Err(Code::CapacityUnavailable.because(format!(
                "the node is out of memory: this needs {mib} MiB, hypervisor included, and {free} of its {} MiB are free",
                self.capacity_mib
            )));
        }
        *reserved += mib;
        self.ledger.show(*reserved);
        Ok(Reservation {
            mib,
            mib_each,
            ledger: self.ledger.clone(),
        })
    }

    /// Keeps `reservation` until the sandbox's next operation runs.
    pub fn set_aside(&self, sandbox: SandboxId, reservation: Reservation) {
        self.set_aside
            .lock()
            .insert(sandbox, (reservation, Instant::now()));
    }

    pub fn collect(&self, sandbox: SandboxId) -> Option<Reservation> {
        Some(self.set_aside.lock().remove(&sandbox)?.0)
    }

    /// What pools may use for now.
    pub fn spare_mib(&self) -> u64 {
        self.forget_unclaimed();
        if (self.host_is_short)() {
            0
        } else {
            self.capacity_mib - *self.ledger.reserved_mib.lock()
        }
    }

    fn forget_unclaimed(&self) {
        self.set_aside
            .lock()
            .retain(|_, (_, since)| since.elapsed() < SET_ASIDE_FOR);
    }
}

impl Ledger {
    fn show(&self, reserved_mib: u64) {
        self.gauge.set((reserved_mib * MIB).cast_signed());
    }
}

impl Reservation {
    /// Takes one VM's share out of a reservation for several.
    pub fn split_off(&mut self) -> Self {
        let mib = self.mib.min(self.mib_each);
        self.mib -= mib;
        Self {
            mib,
            mib_each: self.mib_each,
            ledger: self.ledger.clone(),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut reserved = self.ledger.reserved_mib.lock();
        *reserved -= self.mib;
        self.ledger.show(*reserved);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::template::DEFAULT_SHAPE as SHAPE;

    fn room_for(vms: u64, host_is_short: fn() -> bool) -> Memory {
        Memory::new(
            vms * u64::from(512 + memory_overhead_mib(512, 1) + 100),
            100,
            IntGauge::new("reserved", "Bytes.").unwrap(),
            host_is_short,
        )
    }

    #[test]
    fn what_is_set_aside_or_split_off_stays_reserved_until_it_is_dropped() {
        let (memory, sandbox) = (room_for(3, || false), SandboxId::generate());
        let mut two = memory.reserve(SHAPE, 2).unwrap();
        assert_eq!(
            memory.reserve(SHAPE, 2).err().unwrap().code,
            Code::CapacityUnavailable
        );
        memory.set_aside(sandbox, two.split_off());
        assert_eq!(memory.spare_mib(), memory.footprint_mib(SHAPE));
        drop(two);
        assert_eq!(memory.spare_mib(), 2 * memory.footprint_mib(SHAPE));
        drop(memory.collect(sandbox).unwrap());
        assert!(memory.reserve(SHAPE, 3).is_ok());
    }

    #[test]
    fn a_host_that_is_really_short_has_nothing_for_pools() {
        assert_eq!(room_for(3, || true).spare_mib(), 0);
    }
}
