//! Futures, and waits with a timeout.

mod poller;

use std::marker::PhantomData;
use std::panic::Location;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytemuck::Pod;
pub(crate) use poller::Poller;
use poller::{Pace, Waiter};
use smallvec::{SmallVec, smallvec};

use crate::callback::Failure;
use crate::engine::Engine;
use crate::event::Fence;
use crate::memory::{HostBlock, zeroed_vec};
use crate::observe::{Milestone, Scope};
use crate::shared::Ref;
use crate::sync::Arc;
use crate::{AsRegion, Buffer, Error, ErrorKind, Event, Result, Stream};

const OP: &str = "await";

#[derive(Clone)]
pub(crate) enum Target {
    /// While it is shared, nobody can record it again.
    Event(Arc<Event>),
    Fence(Arc<Fence>, Option<Arc<Milestone>>),
}

pub(crate) type Targets = SmallVec<[Target; 1]>;

impl Target {
    fn query(&self) -> Result<bool> {
        match self {
            Self::Event(event) => event.handle.query(),
            Self::Fence(fence, _) => fence.query(),
        }
    }

    /// Its stream, and its order among that stream's targets, where those are known.
    fn place(&self) -> Option<(u64, u64)> {
        match self {
            Self::Event(_) => None,
            Self::Fence(fence, _) => Some((fence.stream, fence.position)),
        }
    }

    /// Tells observers that the host has seen it done.
    fn reached(&self, location: &'static Location<'static>) {
        match self {
            Self::Event(event) => {
                _ = event
                    .engine()
                    .hub
                    .host_waits(&[Scope::Event(event.id())], location, || Ok(true));
            }
            Self::Fence(_, Some(milestone)) => milestone.reached(location),
            Self::Fence(_, None) => {}
        }
    }
}

#[cold]
fn timed_out(op: &'static str) -> Error {
    Error::new(ErrorKind::Timeout, op, "the work was not done in time")
        .with_help("it is still queued")
}

/// Polls on this thread until `done`, or until the deadline.
pub(crate) fn poll_until(
    op: &'static str,
    engine: &Engine,
    deadline: Option<Instant>,
    mut done: impl FnMut() -> Result<bool>,
) -> Result<()> {
    let mut pace = Pace::new(engine);
    while !done()? {
        let left = deadline.map_or(Duration::MAX, |d| d.saturating_duration_since(Instant::now()));
        match pace.pause() {
            _ if left.is_zero() => return Err(timed_out(op)),
            Some(pause) => std::thread::sleep(pause.min(left)),
            None => std::thread::yield_now(),
        }
    }
    Ok(())
}

/// A future for work that is already queued. It works on any executor.
///
/// It resolves with an error if the device faults. Dropping it abandons the wait, not the work.
#[must_use = "a future does nothing until it is awaited"]
pub struct Completion {
    engine: Ref<Engine>,
    /// What is left to wait for, the last first; or why there is nothing.
    targets: Result<Targets, Option<Error>>,
    waiter: Option<Arc<Waiter>>,
    deadline: Option<Instant>,
    failure: Option<Arc<Failure>>,
    location: &'static Location<'static>,
}

impl Completion {
    pub(crate) fn new(
        engine: &Ref<Engine>,
        targets: Result<Targets>,
        failure: Option<Arc<Failure>>,
        location: &'static Location<'static>,
    ) -> Self {
        let (engine, targets) = (engine.clone(), targets.map_err(Some));
        Self { engine, targets, waiter: None, deadline: None, failure, location }
    }

    /// Makes it give up, `timeout` from now, with an error of kind [`Timeout`](ErrorKind::Timeout).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.deadline = Instant::now().checked_add(timeout);
        self.stop_watching();
        self
    }

    /// Blocks this thread until it resolves.
    pub fn wait(mut self) -> Result<()> {
        self.stop_watching();
        while let Some(target) = self.next()? {
            self.engine.check_host_may_wait(OP)?;
            match (&target, self.deadline) {
                (Target::Event(event), None) => event.handle.synchronize()?,
                (Target::Fence(fence, _), None) => fence.wait()?,
                (_, deadline) => poll_until(OP, &self.engine, deadline, || target.query())?,
            }
            self.pass();
        }
        self.conclude()
    }

    fn next(&mut self) -> Result<Option<Target>> {
        let spent = || Error::invalid(OP, "the future has already resolved");
        let targets = self.targets.as_mut().map_err(|error| error.take().unwrap_or_else(spent))?;
        self.engine.admit(OP)?;
        Ok(targets.last().cloned())
    }

    fn pass(&mut self) {
        self.waiter = None;
        if let Some(target) = self.targets.as_mut().ok().and_then(SmallVec::pop) {
            target.reached(self.location);
        }
    }

    fn conclude(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |failure| failure.take(OP))
    }

    fn stop_watching(&mut self) {
        if let Some(waiter) = self.waiter.take().filter(|_| !self.engine.process.has_forked()) {
            waiter.cancel();
        }
    }

    fn advance(&mut self, context: &Context<'_>) -> Poll<Result<()>> {
        while let Some(target) = self.next()? {
            match &self.waiter {
                Some(waiter) => match waiter.poll(context.waker()) {
                    Some(result) => result?,
                    None => return Poll::Pending,
                },
                None if target.query()? => {}
                None => {
                    self.waiter =
                        Some(Poller::watch(&self.engine, target, self.deadline, context.waker())?);
                    return Poll::Pending;
                }
            }
            self.pass();
        }
        Poll::Ready(self.conclude())
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let result = ready!(self.advance(context));
        self.stop_watching();
        self.targets = Err(None);
        Poll::Ready(result)
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        self.stop_watching();
    }
}

impl Event {
    /// A future for the work that it stands for. An `Event` that is not shared can be awaited
    /// itself.
    ///
    /// It takes an `Arc` so that the event cannot be recorded again meanwhile.
    #[track_caller]
    pub fn completion(self: Arc<Self>) -> Completion {
        let engine = self.handle.device.engine.clone();
        let targets = self.check_pollable(OP).map(|()| smallvec![Target::Event(self)]);
        Completion::new(&engine, targets, None, Location::caller())
    }
}

impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = Completion;

    #[track_caller]
    fn into_future(self) -> Completion {
        Arc::new(self).completion()
    }
}

impl Stream {
    /// A future for this stream's work so far. It holds up nothing that is queued later.
    ///
    /// It resolves with an error if the stream is capturing, or if one of its callbacks panicked.
    #[track_caller]
    pub fn completion(&self) -> Completion {
        let (slot, engine, location) = (&self.slot, self.slot.engine(), Location::caller());
        engine.reap();
        let mut failure = None;
        let targets =
            slot.enter_uncaptured("completion", "a wait by the host").and_then(|_entry| {
                let milestone = Milestone::record(engine, self.id(), location);
                failure.clone_from(&slot.tenant.lock().failure);
                Ok(smallvec![Target::Fence(slot.seal()?, milestone)])
            });
        Completion::new(engine, targets, failure, location)
    }

    /// [`download`](Self::download) as a future. The copy is queued now, into pinned memory of the
    /// whole size, which is then kept for reuse until [`Device::trim`](crate::Device::trim).
    #[track_caller]
    pub fn download_async<T: Pod>(&self, buffer: &Buffer<T>) -> Download<T> {
        let location = Location::caller();
        let (staging, completion) =
            match self.stage_download("download_async", buffer.region(), location) {
                Ok(staging) => (Some(staging), self.completion()),
                Err(error) => {
                    (None, Completion::new(self.slot.engine(), Err(error), None, location))
                }
            };
        Download { completion, staging, len: buffer.len(), _values: PhantomData }
    }
}

/// A future for a buffer's values. See [`Stream::download_async`].
#[must_use = "a future does nothing until it is awaited"]
pub struct Download<T> {
    completion: Completion,
    staging: Option<Arc<HostBlock>>,
    len: usize,
    _values: PhantomData<fn() -> T>,
}

impl<T> Download<T> {
    /// As [`Completion::timeout`].
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { completion: self.completion.timeout(timeout), ..self }
    }
}

impl<T: Pod> Future for Download<T> {
    type Output = Result<Vec<T>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        ready!(Pin::new(&mut self.completion).poll(context))?;
        let mut values = zeroed_vec("download_async", self.len)?;
        if let Some(staging) = self.staging.take() {
            // SAFETY: the completion follows the copy in its stream, and has resolved.
            unsafe { staging.read_into(bytemuck::cast_slice_mut(&mut values)) };
        }
        Poll::Ready(Ok(values))
    }
}

impl<T> std::fmt::Debug for Download<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Download").field("len", &self.len).finish_non_exhaustive()
    }
}

opaque_debug!(Completion);
