//! Streams.

mod caches;
mod current;
mod foreign;
pub(crate) mod front;
mod hold;
mod id;
pub(crate) mod latch;
mod local;
mod options;
mod progress;
mod ring;
mod slot;
mod submit;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::panic::Location;
use std::time::Duration;

pub use caches::CachedEvent;
pub use current::{DeviceGuard, StreamGuard};
pub(crate) use foreign::Borrowed;
use foreign::Loan;
pub(crate) use hold::Hold;
pub use id::{StreamId, StreamKind};
pub(crate) use local::Local;
pub use options::StreamOptions;
pub(crate) use progress::Uses;
pub(crate) use ring::Ring;
pub(crate) use slot::{Origin, Slot};
pub(crate) use submit::{Entry, Submission};

use crate::backend::{CaptureStatus, Streams as _};
use crate::observe::Scope;
use crate::runtime::Anchor;
use crate::shared::{Ref, WeakRef};
use crate::sync::Arc;
use crate::{Device, Result};

/// A queue of work that a device runs in order.
///
/// It is a cheap handle. A stream from [`Device::stream`] is exclusive to its clones, and goes back
/// to the pool after the last; dropping it never waits for its work. Unless a method says that it
/// waits, it returns as soon as the work is queued.
pub struct Stream {
    // Dropped in this order, so that the stream is back in its pool before that may close.
    pub(crate) slot: Hold<Slot>,
    loan: Option<Arc<Loan>>,
    link: Link,
}

enum Link {
    Strong(Ref<Anchor>),
    /// A lane, which the anchor may itself own. It is lent only beside a strong handle.
    Lent(WeakRef<Anchor>),
}

impl Device {
    #[inline]
    pub(crate) fn wrap(&self, slot: Hold<Slot>) -> Stream {
        Stream { slot, loan: None, link: Link::Strong(self.anchor.clone()) }
    }

    /// A stream for the library to store. The caller keeps this device while it lends it out.
    pub(crate) fn wrap_lent(&self, slot: Hold<Slot>) -> Stream {
        Stream { slot, loan: None, link: Link::Lent(self.anchor.downgrade()) }
    }
}

impl Stream {
    #[inline]
    fn anchor(&self) -> Ref<Anchor> {
        match &self.link {
            Link::Strong(anchor) => anchor.clone(),
            Link::Lent(anchor) => anchor.upgrade().expect("an open fork keeps its lanes' device"),
        }
    }

    /// The device, or the partition, that runs its work.
    #[inline]
    pub fn device(&self) -> Device {
        Device { anchor: self.anchor(), ordinal: self.slot.device.ordinal }
    }

    /// An id that no other stream ever has.
    #[inline]
    pub fn id(&self) -> StreamId {
        self.slot.id()
    }

    /// The name that it was given.
    pub fn name(&self) -> Option<String> {
        self.slot.tenant.lock().name.as_deref().map(str::to_owned)
    }

    /// The priority level that it was granted. Greater is more urgent, and 0 is normal.
    pub fn priority(&self) -> i32 {
        self.slot.priority
    }

    /// Whether it is ordered with the legacy default stream.
    pub fn is_blocking(&self) -> bool {
        self.slot.blocking
    }

    /// The driver's handle, a `CUstream` on CUDA, which is valid while this stream is held.
    ///
    /// Its receiver may begin a capture, so from now on each operation on the stream asks the
    /// driver about that. A device closure's [`raw_stream`](crate::DeviceContext::raw_stream) has
    /// no such cost, and the library knows which memory that work uses.
    pub fn raw(&self) -> usize {
        self.slot.latch.set(latch::EXPOSED);
        self.loan.as_ref().map_or(self.slot.raw.handle, |loan| loan.handle)
    }

    /// Whether it is in a capture, this library's or another's. Asking disturbs none.
    pub fn capture_status(&self) -> Result<CaptureStatus> {
        self.slot.admit("capture_status")?;
        if self.slot.is_legacy() {
            return Ok(CaptureStatus::None);
        }
        Ok(self.slot.driver_status()?.0)
    }

    /// Whether its work so far is done.
    ///
    /// # Errors
    ///
    /// As [`synchronize`](Self::synchronize).
    #[track_caller]
    pub fn query(&self) -> Result<bool> {
        self.host_wait("query", Location::caller(), || {
            let _relaxed = self.slot.engine().relax();
            // SAFETY: `self` holds the stream.
            unsafe { self.slot.engine().backend.query_stream(self.slot.raw) }
        })
    }

    /// Waits for its work so far, then releases what was dropped and is done with.
    ///
    /// # Errors
    ///
    /// If the stream is capturing, or this thread has a capture open that is not relaxed; if the
    /// device faulted; or, once, if one of the stream's callbacks panicked.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        self.synchronize_at("synchronize", Location::caller())
    }

    pub(crate) fn synchronize_at(
        &self,
        op: &'static str,
        location: &'static Location<'static>,
    ) -> Result<()> {
        let result = self.host_wait(op, location, || {
            self.slot.engine().fence_retired(None);
            self.slot.synchronize().map(|()| true)
        });
        self.slot.engine().reap();
        result.map(drop)
    }

    /// [`synchronize`](Self::synchronize), which gives up after `timeout` with an error of kind
    /// [`Timeout`](crate::ErrorKind::Timeout). The work goes on.
    #[track_caller]
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        self.completion().timeout(timeout).wait()
    }

    fn host_wait(
        &self,
        op: &'static str,
        location: &'static Location<'static>,
        wait: impl FnOnce() -> Result<bool>,
    ) -> Result<bool> {
        let engine = self.slot.engine();
        let _entry = self.slot.enter_uncaptured(op, "a wait by the host")?;
        engine.check_host_may_wait(op)?;
        let done = engine.hub.host_waits(&[Scope::Stream(self.id())], location, wait)?;
        match &self.slot.tenant.lock().failure {
            Some(failure) if done => failure.take(op).map(|()| true),
            _ => Ok(done),
        }
    }
}

impl Clone for Stream {
    #[inline]
    fn clone(&self) -> Self {
        Self { slot: self.slot.clone(), loan: self.loan.clone(), link: Link::Strong(self.anchor()) }
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Stream {}

impl Hash for Stream {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.slot.describe())
    }
}
