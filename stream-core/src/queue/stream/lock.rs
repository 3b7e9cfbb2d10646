//! The lock that keeps a stream's captures from beginning or ending in the middle of an operation.
//!
//! An operation looks at the stream's flags to learn whether it is being captured, and then calls
//! the driver. If a capture began in between, its graph would use memory that it does not keep. So
//! operations share this lock, and a transition into or out of a capture takes it alone.

use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard, TryLockError, TryLockResult};

use crate::base::{AtomicBool, AtomicU64, Ordering, back_off};

bitflags::bitflags! {
    /// What an operation must know about a stream. Most streams have none of these.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Flags: u64 {
        /// It is in one of this library's captures.
        const CAPTURED = 1;
        /// It was in another library's capture when the driver was last asked.
        const FOREIGN_CAPTURE = 1 << 1;
        /// Another library has its handle, so only the driver knows whether it is capturing.
        const EXPOSED = 1 << 2;
        /// It is a default stream.
        const DEFAULT = 1 << 3;
        /// It was destroyed, or given back to its owner.
        const GONE = 1 << 4;
        /// An action is due before its next operation.
        const DUE = 1 << 5;
    }
}

pub(super) struct CaptureLock {
    /// An operation that finds this flag clear sets it, and needs no more. That is nearly every
    /// operation, and it takes half the atomic instructions that `others` does.
    first: AtomicBool,
    /// The operations that run beside the first one share this. It is only ever tried. So no transition
    /// queues for it, which would block an operation that user code nests inside another.
    others: RwLock<()>,
    flags: AtomicU64,
}

/// Clears [`CaptureLock::first`] when it is dropped.
pub(super) struct First<'a>(&'a AtomicBool);

#[allow(dead_code, reason = "the guards are only dropped")]
pub(super) enum Shared<'a> {
    First(First<'a>),
    Other(RwLockReadGuard<'a, ()>),
}

pub(super) struct Exclusive<'a> {
    _first: First<'a>,
    _others: RwLockWriteGuard<'a, ()>,
}

impl Drop for First<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(false, Ordering::Release);
    }
}

impl CaptureLock {
    pub(super) fn new(flags: Flags) -> Self {
        Self {
            first: AtomicBool::new(false),
            others: RwLock::new(()),
            flags: AtomicU64::new(flags.bits()),
        }
    }

    pub(super) fn flags(&self) -> Flags {
        Flags::from_bits_truncate(self.flags.load(Ordering::Acquire))
    }

    pub(super) fn set(&self, flags: Flags) {
        if !self.flags().contains(flags) {
            self.flags.fetch_or(flags.bits(), Ordering::AcqRel);
        }
    }

    pub(super) fn clear(&self, flags: Flags) {
        self.flags.fetch_and(!flags.bits(), Ordering::AcqRel);
    }

    /// Shares the lock, once any transition that is under way has ended.
    #[inline]
    pub(super) fn share(&self) -> Shared<'_> {
        self.try_first().map_or_else(|| self.share_with_others(), Shared::First)
    }

    #[cold]
    fn share_with_others(&self) -> Shared<'_> {
        let mut tries = 0;
        loop {
            match ignoring_poison(self.others.try_read()) {
                Some(shared) => return Shared::Other(shared),
                None => back_off(&mut tries),
            }
        }
    }

    /// Takes the lock alone, unless anyone has it.
    pub(super) fn try_exclusive(&self) -> Option<Exclusive<'_>> {
        let others = ignoring_poison(self.others.try_write())?;
        Some(Exclusive { _first: self.try_first()?, _others: others })
    }

    #[inline]
    fn try_first(&self) -> Option<First<'_>> {
        if self.first.swap(true, Ordering::Acquire) { None } else { Some(First(&self.first)) }
    }
}

fn ignoring_poison<Guard>(tried: TryLockResult<Guard>) -> Option<Guard> {
    match tried {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}
