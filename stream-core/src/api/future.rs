//! Futures, and waits with a timeout.

use std::marker::PhantomData;
use std::panic::Location;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytemuck::Pod;
use smallvec::{SmallVec, smallvec};

use super::transfer::{PIECE, zeroed_vec};
use crate::base::{Arc, Call};
use crate::memory::HostBlock;
use crate::queue::poller::{Awaitable, Poller, Waiter, poll_until};
use crate::queue::{ObservedPoint, PanicReport, RuntimeShared};
use crate::{Buffer, Error, Event, PinnedBuffer, Result, Stream};

const OP: &str = "await";

type Targets = SmallVec<[Arc<dyn Awaitable>; 1]>;

/// A future for work that is already queued. It works on any executor.
///
/// It resolves with an error if the device faults. Dropping it abandons the wait, not the work.
/// It puts nothing in the stream but an event, and one thread polls the events of all futures.
#[must_use = "a future does nothing until it is awaited"]
pub struct Completion {
    runtime: Arc<RuntimeShared>,
    /// What is left to wait for, the last target first. Otherwise it is the error to resolve with, or
    /// `Err(None)` once the future has resolved.
    targets: Result<Targets, Option<Error>>,
    /// The wait for the last target, once the polling thread has it.
    waiter: Option<Arc<Waiter>>,
    deadline: Option<Instant>,
    panics: Option<Arc<PanicReport>>,
    /// What observers are told that the host has seen, once every target is done.
    observed: Option<Arc<ObservedPoint>>,
    location: &'static Location<'static>,
}

impl Completion {
    #[track_caller]
    fn new(
        runtime: &Arc<RuntimeShared>,
        targets: Result<Targets>,
        panics: Option<Arc<PanicReport>>,
    ) -> Self {
        Self {
            runtime: runtime.clone(),
            targets: targets.map_err(Some),
            waiter: None,
            deadline: None,
            panics,
            observed: None,
            location: Location::caller(),
        }
    }

    /// Makes it give up, `timeout` from now, with an error of kind [`Timeout`](crate::ErrorKind::Timeout).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.deadline = Instant::now().checked_add(timeout);
        self.stop_watching();
        self
    }

    /// Blocks this thread until it resolves.
    pub fn wait(mut self) -> Result<()> {
        self.stop_watching();
        while let Some(target) = self.next_target()? {
            self.runtime.captures.check_host_may_wait(OP)?;
            match self.deadline {
                None => target.wait(),
                deadline => poll_until(OP, &self.runtime, deadline, || target.query()),
            }
            .map_err(|error| error.during(OP))?;
            self.finish_target();
        }
        self.finish()
    }

    fn next_target(&mut self) -> Result<Option<Arc<dyn Awaitable>>> {
        let spent = || Error::invalid(OP, "the future has already resolved");
        let targets = self.targets.as_mut().map_err(|error| error.take().unwrap_or_else(spent))?;
        self.runtime.driver.check_callable(OP)?;
        Ok(targets.last().cloned())
    }

    fn finish_target(&mut self) {
        self.waiter = None;
        if let Some(target) = self.targets.as_mut().ok().and_then(SmallVec::pop) {
            target.reached(self.location);
        }
    }

    fn finish(&self) -> Result<()> {
        if let Some(point) = &self.observed {
            point.reached(self.location);
        }
        self.panics.as_ref().map_or(Ok(()), |panics| panics.take(OP))
    }

    fn stop_watching(&mut self) {
        if let Some(waiter) = self.waiter.take().filter(|_| !self.runtime.driver.has_forked()) {
            waiter.cancel();
        }
    }

    fn advance(&mut self, context: &Context<'_>) -> Poll<Result<()>> {
        while let Some(target) = self.next_target()? {
            ready!(self.poll_target(target, context)).map_err(|error| error.during(OP))?;
            self.finish_target();
        }
        Poll::Ready(self.finish())
    }

    fn poll_target(
        &mut self,
        target: Arc<dyn Awaitable>,
        context: &Context<'_>,
    ) -> Poll<Result<()>> {
        if let Some(waiter) = &self.waiter {
            return waiter.poll(context.waker()).map_or(Poll::Pending, Poll::Ready);
        }
        if target.query()? {
            return Poll::Ready(Ok(()));
        }
        self.waiter = Some(Poller::watch(&self.runtime, target, self.deadline, context.waker())?);
        Poll::Pending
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
        let runtime = self.state.runtime.clone();
        let targets = self.state.check_pollable(OP).map(|()| smallvec![self as _]);
        Completion::new(&runtime, targets, None)
    }
}

impl<T: Pod> PinnedBuffer<T> {
    /// A future for the copies that are pending now. After it, `read` and `write` do not wait,
    /// unless more were queued.
    #[track_caller]
    pub fn ready(&self) -> Completion {
        let pinned = self.pinned();
        let runtime = &pinned.runtime;
        if let Err(error) = runtime.driver.check_callable("ready") {
            return Completion::new(runtime, Err(error), None);
        }
        let users = ObservedPoint::after_users(runtime, pinned.id.into(), true, Location::caller());
        let targets = pinned.pending().into_iter().map(|end| Arc::new(end) as _).collect();
        let mut completion = Completion::new(runtime, Ok(targets), None);
        completion.observed = users;
        completion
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
        let call = Call::new("completion");
        self.runtime().release_finished();
        let entry = match self.target().enter_uncaptured(call, "a wait by the host") {
            Ok(entry) => entry,
            Err(error) => return Completion::new(self.runtime(), Err(error), None),
        };
        let panics = entry.holder.lock().panics.clone();
        let end = entry.record_checkpoint(call.location);
        Completion::new(self.runtime(), end.map(|end| smallvec![Arc::new(end) as _]), panics)
    }

    /// [`download`](Self::download) as a future. The copy is queued now, into pinned memory of the
    /// whole size.
    ///
    /// Afterwards 32 MiB of that stay pinned for reuse. The driver waits for the whole device to unpin
    /// the rest, so that is left to [`Device::synchronize`](crate::Device::synchronize) or, once about
    /// 128 MiB have built up, to the next call that drops [kept](crate::Work::keep) values.
    #[track_caller]
    pub fn download_async<T: Pod>(&self, buffer: &Buffer<T>) -> Download<T> {
        let (staging, completion) =
            match self.stage_download(Call::new("download_async"), &buffer.region) {
                Ok(staging) => (staging, self.completion()),
                Err(error) => (Vec::new(), Completion::new(self.runtime(), Err(error), None)),
            };
        Download { completion, staging, len: buffer.len(), _values: PhantomData }
    }
}

/// A future for a buffer's values. See [`Stream::download_async`].
#[must_use = "a future does nothing until it is awaited"]
pub struct Download<T> {
    completion: Completion,
    /// The block into which each piece is being copied.
    staging: Vec<Arc<HostBlock>>,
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
        let pieces = bytemuck::cast_slice_mut(&mut values).chunks_mut(PIECE);
        for (block, piece) in self.staging.drain(..).zip(pieces) {
            // SAFETY: the completion follows the copy, which was the block's only use, and has resolved.
            unsafe { block.read_into(piece) };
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
