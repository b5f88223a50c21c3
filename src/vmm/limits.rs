//! How much of the host one VM may use.
//!
//! No limit is within reach of a guest that only uses the shape it was given.

/// Rates for each VM. Zero is no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub disk_bytes_per_second: u64,
    pub disk_operations_per_second: u64,
    /// In each direction.
    pub network_bytes_per_second: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            disk_bytes_per_second: 512 << 20,
            disk_operations_per_second: 20_000,
            network_bytes_per_second: 256 << 20,
        }
    }
}

/// What a VM may use beyond its guest's memory: the hypervisor itself, each vCPU's
/// state, and the host's and KVM's tables for every page.
pub fn memory_overhead_mib(memory_mib: u32, vcpu: u32) -> u32 {
    64 + memory_mib.div_ceil(64) + 4 * vcpu
}
