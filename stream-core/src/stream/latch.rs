//! A stream's state flags, and the count of operations under way on it, in one word.
//!
//! An operation looks at the flags to learn whether it is being captured, then calls the driver. A
//! capture must not begin or end in between, or the graph would use memory that it does not keep.
//! So operations hold a [`Pass`], which never excludes another, and such a change waits until there
//! is none. `tests/loom.rs` models this file.

use crate::sync::{AtomicU64, Ordering, back_off};

/// In one of this library's captures.
pub(crate) const CAPTURED: u64 = 1;
/// In another library's capture when last asked.
pub(crate) const FOREIGN: u64 = 2;
/// Another library can reach it, so only the driver knows whether it is capturing.
pub(crate) const EXPOSED: u64 = 4;
/// A default stream.
pub(crate) const DEFAULT: u64 = 8;
/// Destroyed, or given back to its owner.
pub(crate) const GONE: u64 = 16;

const CHANGING: u64 = 32;
const PASS: u64 = 64;
const FLAGS: u64 = CHANGING - 1;

pub(crate) struct Latch(AtomicU64);

impl Latch {
    pub(crate) fn new(flags: u64) -> Self {
        Self(AtomicU64::new(flags))
    }

    #[inline]
    pub(crate) fn flags(&self) -> u64 {
        self.0.load(Ordering::Acquire) & FLAGS
    }

    #[inline]
    pub(crate) fn set(&self, flags: u64) {
        if self.flags() & flags != flags {
            self.0.fetch_or(flags, Ordering::AcqRel);
        }
    }

    pub(crate) fn clear(&self, flags: u64) {
        self.0.fetch_and(!flags, Ordering::AcqRel);
    }

    #[inline(always)]
    pub(crate) fn pass(&self) -> Pass<'_> {
        // The count stays raised during the wait, so no further change can overtake it.
        let mut state = self.0.fetch_add(PASS, Ordering::AcqRel);
        if state & CHANGING != 0 {
            state = self.after_change();
        }
        Pass { latch: self, flags: state & FLAGS }
    }

    #[cold]
    fn after_change(&self) -> u64 {
        let mut tries = 0;
        loop {
            back_off(&mut tries);
            let state = self.0.load(Ordering::Acquire);
            if state & CHANGING == 0 {
                return state;
            }
        }
    }

    /// Excludes every operation, unless one is under way.
    pub(crate) fn try_change(&self) -> Option<Change<'_>> {
        let idle = |state: u64| (state & !FLAGS == 0).then_some(state | CHANGING);
        self.0.fetch_update(Ordering::AcqRel, Ordering::Acquire, idle).ok()?;
        Some(Change(self))
    }
}

pub(crate) struct Pass<'a> {
    latch: &'a Latch,
    pub(crate) flags: u64,
}

impl Drop for Pass<'_> {
    #[inline]
    fn drop(&mut self) {
        self.latch.0.fetch_sub(PASS, Ordering::AcqRel);
    }
}

pub(crate) struct Change<'a>(&'a Latch);

impl Drop for Change<'_> {
    fn drop(&mut self) {
        self.0.clear(CHANGING);
    }
}
