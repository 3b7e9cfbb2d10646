//! Guards of a stream's [capture lock](super::lock). What needs that lock is a method of a guard.

use std::ops::Deref;

use smallvec::SmallVec;

use super::lock::{Exclusive, Shared};
use super::{Flags, StreamState};
use crate::base::thread::{self, HoldsLock, InOperation};
use crate::base::{Arc, Ordering, back_off, log_failure};
use crate::driver::EventHandle;
use crate::{Error, ErrorKind, Result};

/// How often a transition tries for the lock before it looks whether it is waiting for itself.
/// This decides only when an error is returned; nothing is ever done without the lock.
const PATIENCE: u32 = 300;

/// A stream that cannot enter or leave one of this library's captures under the caller. Both guards
/// dereference to it.
pub(crate) struct Locked<'a>(&'a Arc<StreamState>);

/// Held for an operation. Any number may be held at once.
pub(crate) struct OpGuard<'a> {
    stream: Locked<'a>,
    /// The flags at the moment that the lock was taken.
    pub(crate) flags: Flags,
    // In this order, as leaving the operation may end a capture, which needs the lock.
    _lock: Shared<'a>,
    _in_operation: InOperation,
}

/// Held while a stream enters or leaves a capture, or is destroyed. It excludes every other guard.
pub(crate) struct TransitionGuard<'a> {
    stream: Locked<'a>,
    _lock: Exclusive<'a>,
    _mark: HoldsLock,
}

impl StreamState {
    #[inline]
    pub(crate) fn guard(self: &Arc<Self>) -> OpGuard<'_> {
        let lock = self.lock.share();
        let flags = self.flags();
        OpGuard { stream: Locked(self), flags, _lock: lock, _in_operation: InOperation::begin() }
    }

    /// A guard for an operation of the user's, which must come after the actions that are due.
    #[inline(always)]
    pub(crate) fn guard_after_due(self: &Arc<Self>) -> OpGuard<'_> {
        loop {
            let guard = self.guard();
            if !guard.flags.contains(Flags::DUE) || self.is_running_due() {
                return guard;
            }
            drop(guard);
            self.run_due();
        }
    }

    pub(crate) fn try_transition(self: &Arc<Self>) -> Option<TransitionGuard<'_>> {
        Some(TransitionGuard {
            stream: Locked(self),
            _lock: self.lock.try_exclusive()?,
            _mark: HoldsLock::begin(),
        })
    }

    /// Waits for the operations under way, so that the stream can enter a capture. It gives up on
    /// one that may be waiting for this very thread.
    pub(crate) fn transition(self: &Arc<Self>, op: &'static str) -> Result<TransitionGuard<'_>> {
        let mut tries = 0;
        let busy = |when: &str| {
            Error::new(ErrorKind::Busy, op, format!("{} cannot enter a capture {when}", self.id()))
                .with_help("use `GraphCache`, which captures on a stream of its own")
        };
        loop {
            if let Some(guard) = self.try_transition() {
                return Ok(guard);
            }
            if tries > PATIENCE && thread::in_operation() {
                return Err(busy("from inside one of its own operations"));
            }
            if tries > PATIENCE && self.host_waits.load(Ordering::Relaxed) > 0 {
                return Err(busy("while another thread is waiting for it"));
            }
            back_off(&mut tries);
        }
    }
}

impl<'a> TransitionGuard<'a> {
    /// Guards of all the streams at once, so that they can leave a capture. It gives up if this
    /// thread is inside an operation, which may be the one that it is waiting for.
    pub(crate) fn all(
        streams: impl Iterator<Item = &'a Arc<StreamState>> + Clone,
    ) -> Option<SmallVec<[Self; 8]>> {
        let mut tries = 0;
        loop {
            let guards: Option<_> = streams.clone().map(StreamState::try_transition).collect();
            if guards.is_some() || (tries > PATIENCE && thread::in_operation()) {
                return guards;
            }
            back_off(&mut tries);
        }
    }

    /// Destroys an owned stream that nobody holds. Returns `false` if that must wait.
    pub(crate) fn destroy(self) -> bool {
        if self.is_capturing() || log_failure(self.fence_earlier_work()).is_none() {
            return false;
        }
        let stream = self.stream.0;
        stream.lock.set(Flags::GONE);
        drop(self);
        // SAFETY: nobody holds it and it is in no capture. Calls that need no holder look at `GONE`
        // under a guard first.
        log_failure(unsafe { stream.handle.destroy() });
        stream.retire_frees();
        true
    }
}

impl Locked<'_> {
    /// Makes the stream's later work wait for what `event` stands for now.
    #[inline]
    pub(crate) fn wait(&self, op: &'static str, event: &EventHandle) -> Result<()> {
        self.mark_busy();
        self.handle.wait(op, event)
    }

    /// Makes the host wait for the stream, which is in no capture.
    pub(crate) fn synchronize(&self) -> Result<()> {
        self.host_waits.fetch_add(1, Ordering::Relaxed);
        let result = self.handle.synchronize();
        self.host_waits.fetch_sub(1, Ordering::Relaxed);
        self.busy.store(result.is_err(), Ordering::Relaxed);
        result
    }
}

impl Deref for Locked<'_> {
    type Target = Arc<StreamState>;

    fn deref(&self) -> &Self::Target {
        self.0
    }
}

impl<'a> Deref for OpGuard<'a> {
    type Target = Locked<'a>;

    fn deref(&self) -> &Self::Target {
        &self.stream
    }
}

impl<'a> Deref for TransitionGuard<'a> {
    type Target = Locked<'a>;

    fn deref(&self) -> &Self::Target {
        &self.stream
    }
}
