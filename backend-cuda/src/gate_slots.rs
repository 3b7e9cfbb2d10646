//! The words of pinned memory that gates wait on.
//!
//! The host cannot tell when the device has seen a gate open, so a word is never freed or lowered.
//! The next gate reuses it and waits for the next value. A stream that still waits for an earlier
//! value passes too, because the wait is for "at least". The driver compares cyclically, so the
//! values may wrap.

use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A closed gate in a stream.
#[derive(Debug)]
#[must_use = "the stream runs nothing more until the gate is opened"]
pub struct Gate(&'static Slot);

/// The state of one gate. It is free for a new gate while its two words are equal.
#[derive(Debug)]
pub(crate) struct Slot {
    /// The word that the device watches.
    opened: AtomicU32,
    /// The value that the latest gate waits for.
    closed: AtomicU32,
}

impl Slot {
    pub(crate) fn claim(&'static self) -> Option<Gate> {
        let value = self.opened.load(Acquire);
        let claimed = self.closed.compare_exchange(value, value.wrapping_add(1), AcqRel, Acquire);
        claimed.is_ok().then_some(Gate(self))
    }
}

impl Gate {
    /// Lets the stream go on. It takes no lock and makes no driver call, so a host function may
    /// call it.
    #[inline]
    pub fn open(self) {
        self.0.opened.store(self.value(), Release);
    }

    /// The gate as a number.
    pub fn into_raw(self) -> u64 {
        ptr::from_ref(self.0).expose_provenance() as u64
    }

    /// Undoes [`into_raw`](Self::into_raw).
    ///
    /// # Safety
    ///
    /// The number came from `into_raw`, and is not used again.
    #[inline]
    pub unsafe fn from_raw(raw: u64) -> Self {
        // SAFETY: it is the address of a slot, and those are never freed.
        Self(unsafe { &*ptr::with_exposed_provenance(raw as usize) })
    }

    /// The word that the stream must watch.
    pub(crate) fn word(&self) -> &'static AtomicU32 {
        &self.0.opened
    }

    /// The value that the stream must wait for.
    #[inline]
    pub(crate) fn value(&self) -> u32 {
        self.0.closed.load(Acquire)
    }
}

/// The slots of all devices.
#[derive(Default)]
pub(crate) struct GatePages(Mutex<Vec<&'static [Slot]>>);

impl GatePages {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Vec<&'static [Slot]>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn claim(&self) -> Option<Gate> {
        self.lock().iter().copied().flatten().find_map(Slot::claim)
    }
}
