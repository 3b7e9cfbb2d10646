//! Events.

mod fence;
mod handle;
mod order;
mod timed;

use std::fmt;
use std::panic::Location;
use std::time::{Duration, Instant};

pub(crate) use fence::Fence;
pub(crate) use handle::EventHandle;
use handle::Fate;
use order::Mark;
pub use timed::TimedEvent;

use crate::backend::{EventFlags, RawEvent};
use crate::engine::Engine;
use crate::future::poll_until;
use crate::observe::{Action, EventId, Scope};
use crate::sync::{AtomicBool, Ordering};
use crate::{Device, Error, Result, Stream, thread};

/// A point in a stream's work, for another stream or the host to wait for.
///
/// It comes from a pool and goes back when dropped, which does not disturb waits already queued.
/// It keeps no time; [`TimedEvent`] does. It can be awaited.
pub struct Event {
    pub(crate) handle: EventHandle,
    id: EventId,
    mark: Mark,
    /// Another library has the handle, and may record it.
    exposed: AtomicBool,
    /// What keeps a borrowed event alive. It is thin, as events are moved on the hottest path.
    owner: Option<Box<Box<dyn Send + Sync>>>,
}

/// How [`Device::event_with`] makes an event.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct EventOptions {
    sleeping: bool,
    destroy_on_drop: bool,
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
        self.engine().admit("event")?;
        let flags = EventFlags { timed: false, sleeping: options.sleeping };
        let mut handle = EventHandle::take(self.state(), flags)?;
        if options.destroy_on_drop {
            handle.fate = Fate::Destroy;
        }
        Ok(Event::new(handle, Location::caller()))
    }

    /// Uses another library's event, and keeps `owner` (or `()`) until the result is dropped.
    ///
    /// Whether it was recorded is unknown, so waiting for it is never refused. The checker sees
    /// only the records made through this library.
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
        let mut event = self.foreign_event("borrow_event", raw, Fate::Return)?;
        event.owner = Some(Box::new(Box::new(owner)));
        Ok(event)
    }

    /// Takes over another library's event, and destroys it when the result is dropped.
    ///
    /// # Safety
    ///
    /// `raw` is a live event of this device's context, and nobody else destroys it.
    #[track_caller]
    pub unsafe fn adopt_event(&self, raw: usize) -> Result<Event> {
        let event = self.foreign_event("adopt_event", raw, Fate::Destroy)?;
        event.handle.device.live_events.fetch_add(1, Ordering::Relaxed);
        Ok(event)
    }

    #[track_caller]
    fn foreign_event(&self, op: &'static str, raw: usize, fate: Fate) -> Result<Event> {
        self.engine().admit(op)?;
        if raw == 0 {
            return Err(Error::invalid(op, "the event's handle is null"));
        }
        let device = self.state().event_owner().clone();
        let mut event =
            Event::new(EventHandle { raw: RawEvent(raw), device, fate }, Location::caller());
        *event.exposed.get_mut() = true;
        Ok(event)
    }
}

impl Event {
    #[inline]
    pub(crate) fn new(handle: EventHandle, location: &'static Location<'static>) -> Self {
        let id = EventId(thread::serial());
        handle.device.engine.hub.emit(None, location, || Action::EventCreated { event: id });
        Self { handle, id, mark: Mark::Unrecorded, exposed: AtomicBool::new(false), owner: None }
    }

    #[inline]
    pub(crate) fn engine(&self) -> &Engine {
        &self.handle.device.engine
    }

    /// The id by which observers know it.
    pub fn id(&self) -> EventId {
        self.id
    }

    /// The driver's handle, a `CUevent` on CUDA, which is valid until this is dropped.
    ///
    /// Its receiver may record it, so from now on this library refuses no wait for it.
    pub fn raw(&self) -> usize {
        self.exposed.store(true, Ordering::Relaxed);
        self.handle.raw.0
    }

    /// Makes it stand for `stream`'s work so far. Waits already queued keep the earlier record.
    ///
    /// # Errors
    ///
    /// If the stream is another device's.
    #[inline]
    #[track_caller]
    pub fn record(&mut self, stream: &Stream) -> Result<()> {
        stream.slot.admit("record")?;
        self.record_at("record", &stream.slot, false, Location::caller())
    }

    /// Whether the work that it stands for is done.
    ///
    /// # Errors
    ///
    /// If it was never recorded, or was recorded in a capture.
    #[track_caller]
    pub fn query(&self) -> Result<bool> {
        self.host_wait("Event::query", || self.handle.query())
    }

    /// Waits for the work that it stands for.
    ///
    /// # Errors
    ///
    /// As [`query`](Self::query).
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        self.host_wait("Event::synchronize", || self.handle.synchronize().map(|()| true))?;
        self.engine().reap();
        Ok(())
    }

    /// [`synchronize`](Self::synchronize), which gives up after `timeout` with an error of kind
    /// [`Timeout`](crate::ErrorKind::Timeout). The work goes on.
    #[track_caller]
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        const OP: &str = "Event::synchronize_timeout";
        let deadline = Instant::now().checked_add(timeout);
        let poll = || poll_until(OP, self.engine(), deadline, || self.handle.query());
        self.host_wait(OP, || poll().map(|()| true)).map(drop)
    }

    #[track_caller]
    fn host_wait(&self, op: &'static str, wait: impl FnOnce() -> Result<bool>) -> Result<bool> {
        self.check_pollable(op)?;
        self.engine().check_host_may_wait(op)?;
        self.engine().hub.host_waits(&[Scope::Event(self.id)], Location::caller(), wait)
    }
}

impl Drop for Event {
    #[inline]
    fn drop(&mut self) {
        let engine = &self.handle.device.engine;
        if engine.hub.is_active() && !engine.process.has_forked() {
            engine.hub.emit(None, Location::caller(), || Action::EventDropped { event: self.id });
        }
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event")
            .field("id", &self.id.0)
            .field("device", &self.handle.device.ordinal)
            .field("recorded", &!matches!(self.mark, Mark::Unrecorded))
            .finish()
    }
}
