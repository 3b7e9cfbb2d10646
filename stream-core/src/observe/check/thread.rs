//! Telling threads apart.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

/// Names a thread. `std::thread::current` may panic late in a thread's exit, and this cannot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Thread(u64);

impl Thread {
    pub(super) fn current() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        // With no destructor, it stays readable while those of other thread-locals run.
        thread_local!(static ID: Cell<u64> = const { Cell::new(0) });
        let id = ID.try_with(|id| {
            if id.get() == 0 {
                id.set(NEXT.fetch_add(1, Ordering::Relaxed));
            }
            id.get()
        });
        Self(id.unwrap_or(0))
    }
}
