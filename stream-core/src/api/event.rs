//! Events, and the order that they put between streams.

use std::fmt;
use std::panic::Location;
use std::time::{Duration, Instant};

use crate::base::Call;
use crate::driver::EventHandle;
use crate::hub::{EventId, Scope};
use crate::queue::poller::{Awaitable, poll_until};
use crate::sink::EventState;
use crate::{Device, Error, Result, Stream};

/// A point in a stream's work, for another stream or the host to wait for.
///
/// It comes from a pool and goes back when dropped, which does not disturb waits already queued.
/// It keeps no time; [`TimedEvent`](crate::TimedEvent) does. It can be awaited.
pub struct Event {
    pub(super) state: EventState,
    /// What keeps a borrowed event alive.
    owner: Option<Box<dyn Send + Sync>>,
}

/// How [`Device::event_with`] makes an event.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct EventOptions {
    sleeping: bool,
    destroy_on_drop: bool,
    external: bool,
}

impl EventOptions {
    /// A pooled event, for which the host spins.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether [`Event::synchronize`] sleeps. That frees a core, and wakes some tens of
    /// microseconds later.
    pub fn sleeping(mut self, sleeping: bool) -> Self {
        self.sleeping = sleeping;
        self
    }

    /// Whether dropping it destroys it, rather than returning it to the pool.
    pub fn destroy_on_drop(mut self, destroy: bool) -> Self {
        self.destroy_on_drop = destroy;
        self
    }

    /// Whether a record in a capture or a cached step is made anew by each launch of that graph, so
    /// that the host or a stream outside can wait for part of the graph. Outside a graph it changes nothing.
    ///
    /// A wait is for the latest launch so far, and is an error until there is one. So the event cannot
    /// order the streams of its own capture. The graph keeps it alive, and may record it only once. In
    /// a planned step, the record comes after all earlier work and before all later.
    ///
    /// ```
    /// # #[cfg(feature = "mock")] {
    /// # let device = stream_core::Runtime::mock().device(0)?;
    /// # let (stream, other) = (device.stream()?, device.stream()?);
    /// let (early, late) = (stream.alloc::<u32>(1)?, stream.alloc::<u32>(1)?);
    /// let mut half_way = device.event_with(stream_core::EventOptions::new().external(true))?;
    /// let graph = stream.capture(|stream| {
    ///     stream.fill(&early, 1)?;
    ///     half_way.record(stream)?;
    ///     stream.fill(&late, 2)
    /// })?;
    /// stream.launch(&graph)?;
    /// other.wait(&half_way)?;
    /// assert_eq!(other.download(&early)?, [1]);
    /// # }
    /// # Ok::<(), stream_core::Error>(())
    /// ```
    pub fn external(mut self, external: bool) -> Self {
        self.external = external;
        self
    }
}

impl Device {
    /// An event that is not yet recorded. [`Stream::record`] gives one that is.
    #[track_caller]
    pub fn event(&self) -> Result<Event> {
        self.event_with(EventOptions::new())
    }

    /// [`event`](Self::event), with options.
    #[track_caller]
    pub fn event_with(&self, options: EventOptions) -> Result<Event> {
        self.driver().check_callable("event")?;
        let take = if options.sleeping { EventHandle::sleeping } else { EventHandle::plain };
        let mut handle = take(self.context())?;
        if options.destroy_on_drop {
            handle.destroy_on_drop();
        }
        let mut event = self.wrap_event(handle);
        event.state.external = options.external;
        Ok(event)
    }

    #[track_caller]
    pub(super) fn wrap_event(&self, handle: EventHandle) -> Event {
        Event { state: EventState::new(self.shared(), handle, Location::caller()), owner: None }
    }

    /// Uses another library's event, and keeps `owner` (or `()`) until the result is dropped,
    /// or until a later call if that happens in a host callback.
    ///
    /// Whether it was recorded is unknown, so waiting for it is never refused. The checker sees
    /// only the records made through this library. A borrowed `cl_event` cannot be recorded.
    ///
    /// # Safety
    ///
    /// `raw` is a live event of this device's context, and stays so until the result is dropped.
    #[track_caller]
    pub unsafe fn borrow_event(
        &self,
        raw: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Event> {
        // SAFETY: the caller's duty is the same.
        let mut event = unsafe { self.foreign_event("borrow_event", raw, false) }?;
        event.owner = Some(Box::new(self.shared().driver.owner(owner)));
        Ok(event)
    }

    /// Takes over another library's event, and destroys it when the result is dropped.
    ///
    /// # Safety
    ///
    /// `raw` is a live event of this device's context, and nobody else destroys it.
    #[track_caller]
    pub unsafe fn adopt_event(&self, raw: usize) -> Result<Event> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.foreign_event("adopt_event", raw, true) }
    }

    /// # Safety
    ///
    /// `raw` is null, or an event of this device's context that nobody else destroys meanwhile.
    #[track_caller]
    unsafe fn foreign_event(&self, op: &'static str, raw: usize, adopt: bool) -> Result<Event> {
        self.driver().check_callable(op)?;
        if raw == 0 {
            return Err(Error::invalid(op, "the event's handle is null"));
        }
        // SAFETY: the caller's duty is the same.
        let event = self.wrap_event(unsafe { EventHandle::foreign(self.context(), raw, adopt) }?);
        event.state.expose();
        Ok(event)
    }
}

impl Stream {
    /// An event, from the pool, that stands for this stream's work so far.
    #[track_caller]
    pub fn record(&self) -> Result<Event> {
        Ok(Event { state: self.target().record_new(Call::new("record"), false)?, owner: None })
    }

    /// Makes this stream's later work wait for what `event` stands for now. The host does not wait.
    ///
    /// The event may be another device's. Waiting for an event of a capture joins that capture,
    /// unless the event is [external](EventOptions::external).
    ///
    /// # Errors
    ///
    /// If the event was never recorded, or the wait would cross the edge of a capture. The capture
    /// survives. A record does not ask the driver whether another library is capturing the stream,
    /// so for such a stream only [`wait_stream`](Self::wait_stream) can refuse a shared or default
    /// waiter.
    #[track_caller]
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.target().wait(Call::new("wait"), &event.state)
    }

    /// Makes this stream's later work wait for `other`'s work so far.
    #[track_caller]
    pub fn wait_stream(&self, other: &Stream) -> Result<()> {
        self.target().wait_stream(Call::new("wait_stream"), other.target())
    }

    /// Makes `other`'s later work wait for this stream's work so far.
    #[track_caller]
    pub fn signal(&self, other: &Stream) -> Result<()> {
        other.wait_stream(self)
    }
}

impl Event {
    /// The id by which observers know it.
    pub fn id(&self) -> EventId {
        self.state.id
    }

    /// The driver's handle, a `CUevent` on CUDA, which is valid until this is dropped. On OpenCL it
    /// is the `cl_event` of the latest record, which is valid until the next, or 0 before the first.
    ///
    /// Its receiver may record it, so from now on this library refuses no wait for it.
    pub fn raw(&self) -> usize {
        self.state.expose();
        self.state.handle.export()
    }

    /// Makes it stand for `stream`'s work so far. Waits already queued keep the earlier record.
    ///
    /// # Errors
    ///
    /// If the stream is another device's, or as [`EventOptions::external`] says.
    #[track_caller]
    pub fn record(&mut self, stream: &Stream) -> Result<()> {
        stream.target().record(Call::new("record"), &mut self.state, false)
    }

    /// Whether the work that it stands for is done.
    ///
    /// # Errors
    ///
    /// If it was never recorded, or was recorded in a capture and is not [external](EventOptions::external).
    #[track_caller]
    pub fn query(&self) -> Result<bool> {
        let _poll = self.state.runtime.poll();
        self.host_wait("Event::query", || self.state.handle.query())
    }

    /// Waits for the work that it stands for.
    ///
    /// # Errors
    ///
    /// As [`query`](Self::query).
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        self.host_wait("Event::synchronize", || self.state.handle.synchronize().map(|()| true))?;
        self.state.runtime.release_finished();
        Ok(())
    }

    /// [`synchronize`](Self::synchronize), which gives up after `timeout` with an error of kind
    /// [`Timeout`](crate::ErrorKind::Timeout). The work goes on.
    #[track_caller]
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        const OP: &str = "Event::synchronize_timeout";
        let deadline = Instant::now().checked_add(timeout);
        let poll = || poll_until(OP, &self.state.runtime, deadline, || self.state.handle.query());
        self.host_wait(OP, || poll().map(|()| true)).map(drop)
    }

    #[track_caller]
    fn host_wait(&self, op: &'static str, wait: impl FnOnce() -> Result<bool>) -> Result<bool> {
        let EventState { runtime, id, .. } = &self.state;
        self.state.check_pollable(op)?;
        runtime.captures.check_host_may_wait(op)?;
        runtime.hub.host_waits(&[Scope::Event(*id)], Call::new(op), wait)
    }
}

impl Awaitable for Event {
    fn query(&self) -> Result<bool> {
        self.state.handle.query()
    }

    fn wait(&self) -> Result<()> {
        self.state.handle.synchronize()
    }

    fn reached(&self, location: &'static Location<'static>) {
        self.state.runtime.hub.host_reached(self.id(), location);
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event")
            .field("id", &self.id().0)
            .field("device", &self.state.handle.context.ordinal)
            .field("recorded", &self.state.is_recorded())
            .finish()
    }
}
