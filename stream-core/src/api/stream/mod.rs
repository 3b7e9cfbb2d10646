//! What every stream can do: tell about itself, and be waited for.
//!
//! Each child of this module has one way to get a stream.

mod current;
mod foreign;
mod options;
mod shared;
mod side;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::time::Duration;

pub use current::{DeviceGuard, StreamGuard};
pub(super) use foreign::Borrowed;
pub use options::StreamOptions;
pub(super) use shared::SharedStreams;
pub use side::CachedEvent;

use super::pools::StreamInner;
use super::{Lifetime, Owner};
use crate::backend::CaptureStatus;
use crate::base::{Arc, Call, Lease, thread};
use crate::driver::Context;
use crate::hub::Scope;
use crate::queue::{Flags, RuntimeShared, StreamState};
use crate::sink::{Entry, Target};
use crate::{Device, Result, Stream, StreamId};

impl Device {
    /// A handle of one of its streams.
    pub(super) fn wrap(&self, inner: Lease<StreamInner>) -> Stream {
        let owner = (self.pools().lifetime == Lifetime::Handles).then(|| self.owner.clone());
        Stream { inner, loan: None, owner }
    }
}

impl Stream {
    fn owner(&self) -> Arc<Owner> {
        let owner = self.owner.clone().or_else(|| self.inner.pools.owner.upgrade());
        owner.expect("a static or an open fork keeps the owner")
    }

    /// The owner, if a further handle on this stream's device must keep it alive.
    fn owner_to_keep(&self) -> Option<Arc<Owner>> {
        (self.inner.pools.lifetime == Lifetime::Handles).then(|| self.owner())
    }

    pub(crate) fn target(&self) -> &Arc<Target> {
        &self.inner.target
    }

    pub(crate) fn state(&self) -> &Arc<StreamState> {
        &self.inner.state
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        self.state().context()
    }

    pub(super) fn runtime(&self) -> &Arc<RuntimeShared> {
        &self.state().runtime
    }

    /// The device, or the partition, that runs its work.
    pub fn device(&self) -> Device {
        Device { owner: self.owner(), ordinal: self.id().device() }
    }

    /// An id that no other stream ever has.
    pub fn id(&self) -> StreamId {
        self.state().id()
    }

    /// The name that it was given.
    pub fn name(&self) -> Option<String> {
        self.state().holder.lock().name.as_deref().map(str::to_owned)
    }

    /// The priority level that it was granted. Greater is more urgent, and 0 is normal.
    pub fn priority(&self) -> i32 {
        self.state().handle.priority
    }

    /// Whether it is ordered with the legacy default stream.
    pub fn is_blocking(&self) -> bool {
        self.state().handle.blocking
    }

    /// The driver's handle, a `CUstream` or a `cl_command_queue`, which is valid while this stream is held.
    ///
    /// Its receiver may begin a capture, so from now on each operation on the stream asks the
    /// driver about that. A device closure's [`raw_stream`](crate::DeviceContext::raw_stream) has
    /// no such cost, and the library knows which memory that work uses.
    ///
    /// A cached step fails if it asks for the handle of the stream that it is run on, or queues work
    /// through it. See [`GraphCache::run`](crate::GraphCache::run).
    pub fn raw(&self) -> usize {
        if self.state().is_outer_stream() {
            thread::with(|thread| thread.took_outer_handle.set(true));
        } else if self.context().driver.is_callable() {
            self.state().run_due();
        }
        // A step need not hear of it again, unless it has no graph and so must check each such use.
        let is_news = !self.state().is_exposed() || !self.context().info.graphs;
        self.state().expose();
        if is_news
            && self.state().flags().contains(Flags::CAPTURED)
            && let Ok(Some(member)) = self.target().member(Call::new("raw"))
        {
            member.recording.guard_against_stray_work(self.state());
        }
        self.loan.as_ref().map_or(self.state().handle.raw(), |loan| loan.handle)
    }

    /// Whether it is in a capture, this library's or another's, or in a planned step. Asking
    /// disturbs none.
    pub fn capture_status(&self) -> Result<CaptureStatus> {
        self.state().check_usable("capture_status")?;
        if self.state().is_legacy() {
            return Ok(CaptureStatus::None);
        }
        self.state().run_due();
        Ok(match self.state().handle.capture_status()?.0 {
            CaptureStatus::None if self.target().is_in_planned_step() => CaptureStatus::Active,
            status => status,
        })
    }

    /// Whether its work so far is done.
    ///
    /// # Errors
    ///
    /// As [`synchronize`](Self::synchronize).
    #[track_caller]
    pub fn query(&self) -> Result<bool> {
        let _poll = self.runtime().poll();
        self.host_wait(Call::new("query"), |entry| entry.to_poll().query())
    }

    /// Waits for its work so far, then releases what was dropped and is done with.
    ///
    /// # Errors
    ///
    /// If the stream is capturing, or this thread has a capture open that is not relaxed; if the
    /// device faulted; or, once, if one of the stream's callbacks panicked.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        self.synchronize_for(Call::new("synchronize"))
    }

    pub(super) fn synchronize_for(&self, call: Call) -> Result<()> {
        let result = self.host_wait(call, |entry| {
            entry.runtime.fence_retired(None);
            entry.synchronize().map(|()| true)
        });
        self.runtime().release_finished_on(Some(self.state()));
        result.map(drop)
    }

    /// [`synchronize`](Self::synchronize), which gives up after `timeout` with an error of kind
    /// [`Timeout`](crate::ErrorKind::Timeout). The work goes on.
    #[track_caller]
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        self.completion()
            .timeout(timeout)
            .wait()
            .map_err(|error| error.during("synchronize_timeout"))
    }

    /// Runs a wait or a poll by the host, which says whether the stream's work is done.
    fn host_wait(&self, call: Call, wait: impl FnOnce(&Entry<'_>) -> Result<bool>) -> Result<bool> {
        let entry = self.target().enter_uncaptured(call, "a wait by the host")?;
        entry.runtime.captures.check_host_may_wait(call.op)?;
        let scopes = [Scope::Stream(self.id())];
        let done = entry.runtime.hub.host_waits(&scopes, call, || wait(&entry))?;
        match &self.state().holder.lock().panics {
            Some(panics) if done => panics.take(call.op).map(|()| true),
            _ => Ok(done),
        }
    }
}

impl Clone for Stream {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), loan: self.loan.clone(), owner: self.owner_to_keep() }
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
        f.write_str(&self.state().describe())
    }
}
