//! Events.
//!
//! An [`EventHandle`] is taken from its context's pool, or wraps another library's event. It can be
//! recorded any number of times. When it is dropped, its [`OnDrop`] says what becomes of the event.

use std::time::Duration;

use super::Context;
use crate::Result;
use crate::backend::{EventFlags, RawEvent, RawStream};
use crate::base::{Arc, Ordering, log_failure};

const PLAIN: EventFlags = EventFlags { timed: false, sleeping: false };

/// An event of the driver's, which lives as long as this does.
pub(crate) struct EventHandle {
    pub(crate) raw: RawEvent,
    /// The context that it was made in, which is never a partition.
    pub(crate) context: Arc<Context>,
    on_drop: OnDrop,
}

#[derive(Clone, Copy, PartialEq)]
enum OnDrop {
    /// The event goes back to the pool.
    Recycle(EventFlags),
    /// The event is from the pool, but is destroyed.
    Discard,
    /// The event was adopted or imported, and is destroyed.
    Destroy,
    /// The event belongs to another library, or to another handle.
    Nothing,
}

impl EventHandle {
    /// An event with no timing that `context`'s streams can record.
    #[inline(always)]
    pub(crate) fn plain(context: &Arc<Context>) -> Result<Self> {
        Self::pooled(context, PLAIN)
    }

    pub(crate) fn timed(context: &Arc<Context>) -> Result<Self> {
        Self::pooled(context, EventFlags { timed: true, ..PLAIN })
    }

    /// An event for which the host sleeps rather than spins.
    pub(crate) fn sleeping(context: &Arc<Context>) -> Result<Self> {
        Self::pooled(context, EventFlags { sleeping: true, ..PLAIN })
    }

    #[inline(always)]
    fn pooled(context: &Arc<Context>, flags: EventFlags) -> Result<Self> {
        let context = context.unpartitioned().clone();
        Ok(Self { raw: context.take_event(flags)?, context, on_drop: OnDrop::Recycle(flags) })
    }

    /// Another library's event. With `adopt`, it is destroyed when this is dropped.
    ///
    /// # Safety
    ///
    /// `raw` is an event of that context, which nobody else destroys while this lives.
    pub(crate) unsafe fn foreign(context: &Arc<Context>, raw: usize, adopt: bool) -> Result<Self> {
        let context = context.unpartitioned().clone();
        // SAFETY: the context is live and is not a partition, and the event is the caller's duty.
        let imported = unsafe { context.driver.backend.import_event(context.raw(), raw, adopt) }?;
        let is_ours = adopt || imported.is_some();
        if is_ours {
            context.events.live.fetch_add(1, Ordering::Relaxed);
        }
        let on_drop = if is_ours { OnDrop::Destroy } else { OnDrop::Nothing };
        Ok(Self { raw: imported.unwrap_or(RawEvent(raw)), context, on_drop })
    }

    /// The handle by which other libraries know it.
    pub(crate) fn export(&self) -> usize {
        // SAFETY: the event is live.
        unsafe { self.context.driver.backend.export_event(self.raw) }
    }

    /// Keeps one of the pool's events from going back to it.
    pub(crate) fn destroy_on_drop(&mut self) {
        if let OnDrop::Recycle(_) = self.on_drop {
            self.on_drop = OnDrop::Discard;
        }
    }

    /// Returns a new handle that owns the event. This handle then only borrows it.
    ///
    /// # Safety
    ///
    /// This handle is not used once the new one is dropped.
    pub(crate) unsafe fn give_away(&mut self) -> Self {
        let on_drop = std::mem::replace(&mut self.on_drop, OnDrop::Nothing);
        Self { raw: self.raw, context: self.context.clone(), on_drop }
    }

    /// Whether an earlier user of this event, from the pool, may have recorded it in a capture.
    pub(crate) fn may_have_been_captured(&self) -> bool {
        matches!(self.on_drop, OnDrop::Recycle(_) | OnDrop::Discard)
            && self.context.events.any_capture.load(Ordering::Relaxed)
    }

    pub(crate) fn query(&self) -> Result<bool> {
        // SAFETY: the event is live in that context.
        self.context.relaxed(|backend| unsafe { backend.query_event(self.context.raw(), self.raw) })
    }

    /// A query for the library's own ends, which does not move a simulation on.
    pub(crate) fn peek(&self) -> Result<bool> {
        // SAFETY: the event is live in that context.
        self.context.relaxed(|backend| unsafe { backend.peek_event(self.context.raw(), self.raw) })
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        let context = self.context.raw();
        // SAFETY: the event is live in that context.
        self.context.relaxed(|backend| unsafe { backend.synchronize_event(context, self.raw) })
    }

    /// The time from `start`, of the same context, to this event, or `None` if this came first.
    pub(crate) fn elapsed_since(&self, start: &Self) -> Result<Option<Duration>> {
        assert!(self.context.is(&start.context), "the events are of different contexts");
        let context = self.context.raw();
        // SAFETY: both events are live in that context.
        self.context.relaxed(|backend| unsafe { backend.elapsed(context, start.raw, self.raw) })
    }

    /// Records the event on a stream that has no work to wait for, so that it marks the present.
    pub(crate) fn record_now(&self) -> Result<()> {
        let stream = self.context.housekeeping_stream()?;
        // SAFETY: both are live, and of one context.
        unsafe { self.context.driver.backend.record_event(self.raw, stream) }
    }

    /// Replaces the event's last record with one on a new stream, which is in no capture.
    #[cold]
    pub(crate) fn forget_last_record(&self) -> Result<()> {
        let backend = &self.context.driver.backend;
        let context = self.context.raw();
        // SAFETY: the event and its context are live, every context has level 0, and nobody else
        // sees the stream.
        unsafe {
            let stream = RawStream { context, handle: backend.create_stream(context, 0, false)? };
            let recorded = backend.record_event(self.raw, stream);
            log_failure(backend.destroy_stream(stream));
            recorded
        }
    }
}

impl Drop for EventHandle {
    fn drop(&mut self) {
        if self.context.driver.has_forked() {
            return;
        }
        match self.on_drop {
            OnDrop::Recycle(flags) => self.context.events.put(flags, self.raw),
            OnDrop::Discard | OnDrop::Destroy => self.context.destroy_event(self.raw),
            OnDrop::Nothing => {}
        }
    }
}

impl Context {
    /// How many events it has, and how many of them are idle.
    pub(crate) fn event_counts(self: &Arc<Self>) -> (usize, usize) {
        let events = &self.unpartitioned().events;
        (events.live.load(Ordering::Relaxed), events.idle_count())
    }

    /// From now on, each event from the pool counts as one that a capture may have recorded.
    pub(crate) fn mark_events_as_capturable(self: &Arc<Self>) {
        self.unpartitioned().events.any_capture.store(true, Ordering::Relaxed);
    }

    pub(crate) fn destroy_idle_events(self: &Arc<Self>) {
        let context = self.unpartitioned();
        for event in context.events.drain() {
            context.destroy_event(event);
        }
    }

    /// An idle event of this context, which is no partition, or else a new one.
    #[inline]
    fn take_event(&self, flags: EventFlags) -> Result<RawEvent> {
        self.events.take(flags).map_or_else(|| self.create_event(flags), Ok)
    }

    #[cold]
    fn create_event(&self, flags: EventFlags) -> Result<RawEvent> {
        // SAFETY: the context is live, and is not a partition.
        let raw = unsafe { self.driver.backend.create_event(self.raw(), flags) }
            .inspect_err(|error| self.driver.remember_fault(error))?;
        self.events.live.fetch_add(1, Ordering::Relaxed);
        Ok(raw)
    }

    #[cold]
    fn destroy_event(self: &Arc<Self>, event: RawEvent) {
        self.events.live.fetch_sub(1, Ordering::Relaxed);
        let context = self.clone();
        // SAFETY: the event's only owner gave it up, and the closure keeps its context alive.
        self.driver
            .clean_up(move |driver| unsafe { driver.backend.destroy_event(context.raw(), event) });
    }
}
