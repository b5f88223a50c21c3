//! Stops a hypervisor's process, which unlike a pause cannot hang, for as long as any reason holds.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::vmm::Vm;

pub struct Brake {
    vm: Weak<dyn Vm>,
    reasons: Mutex<Reasons>,
}

#[derive(Default)]
struct Reasons {
    /// By its own task.
    held: bool,
    lease_lapsed: bool,
    /// Commands to the hypervisor that are under way.
    commands: u32,
}

impl Reasons {
    /// A command that timed out and took effect later would leave the guest in an unknown state. Letting
    /// it finish is safe, because what fences a guest is its door.
    fn frozen(&self) -> bool {
        self.held || self.lease_lapsed && self.commands == 0
    }
}

pub(super) struct Commanding(Arc<Brake>);

impl Brake {
    pub(super) fn new(vm: &Arc<dyn Vm>) -> Arc<Self> {
        Arc::new(Self {
            vm: Arc::downgrade(vm),
            reasons: Mutex::default(),
        })
    }

    pub fn set_held(&self, held: bool) {
        self.change(|reasons| reasons.held = held);
    }

    pub fn set_lease_lapsed(&self, lapsed: bool) {
        self.change(|reasons| reasons.lease_lapsed = lapsed);
    }

    pub(super) fn commanding(self: &Arc<Self>) -> Commanding {
        self.change(|reasons| reasons.commands += 1);
        Commanding(self.clone())
    }

    fn change(&self, change: impl FnOnce(&mut Reasons)) {
        let mut reasons = self.reasons.lock();
        let before = reasons.frozen();
        change(&mut reasons);
        if reasons.frozen() != before
            && let Some(vm) = self.vm.upgrade()
        {
            vm.set_frozen(!before);
        }
    }
}

impl Drop for Commanding {
    fn drop(&mut self) {
        self.0.change(|reasons| reasons.commands -= 1);
    }
}
