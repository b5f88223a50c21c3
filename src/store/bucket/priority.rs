//! Whose requests go first when the bucket cannot take them all.
//!
//! A priority belongs to a thread, so that the code between a caller and the bucket need not
//! carry it. Whoever hands work to another thread hands over the priority too.

use std::cell::Cell;

thread_local! {
    static CURRENT: Cell<Priority> = const { Cell::new(Priority::Fault) };
}

/// The most urgent sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// A guest or a client is waiting.
    Fault,
    Suspend,
    Checkpoint,
    Collection,
}

impl Priority {
    pub const ALL: [Self; 4] = [
        Self::Fault,
        Self::Suspend,
        Self::Checkpoint,
        Self::Collection,
    ];

    /// Gives this priority to the requests that this thread starts inside `work`.
    pub fn apply<T>(self, work: impl FnOnce() -> T) -> T {
        let _restore = Restore(CURRENT.replace(self));
        work()
    }

    pub fn current() -> Self {
        CURRENT.get()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Fault => "fault",
            Self::Suspend => "suspend",
            Self::Checkpoint => "checkpoint",
            Self::Collection => "collection",
        }
    }
}

/// Threads are pooled, so even a panic must not leave its priority behind.
struct Restore(Priority);

impl Drop for Restore {
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_priority_lasts_as_long_as_its_work() {
        Priority::Collection.apply(|| {
            let inner = Priority::Suspend.apply(Priority::current);
            assert_eq!(inner, Priority::Suspend);
            assert_eq!(Priority::current(), Priority::Collection);
        });
        assert_eq!(Priority::current(), Priority::Fault);
    }
}
