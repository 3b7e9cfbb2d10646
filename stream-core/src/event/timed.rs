//! Events that note the time.

use std::panic::Location;
use std::time::Duration;

use super::{Event, EventHandle};
use crate::backend::{EventFlags, Events as _};
use crate::{Device, Error, ErrorKind, Result, Stream};

const TIMED: EventFlags = EventFlags { timed: true, sleeping: false };

/// An event that notes when the device reaches it. On the mock the time is virtual, and exact.
///
/// Recording one costs about eight times what a plain [`Event`] does, hence the separate type.
#[derive(Debug)]
pub struct TimedEvent(Event);

impl Device {
    /// A timed event that is not yet recorded.
    #[track_caller]
    pub fn timed_event(&self) -> Result<TimedEvent> {
        self.engine().admit("timed_event")?;
        Ok(TimedEvent(Event::new(EventHandle::take(self.state(), TIMED)?, Location::caller())))
    }
}

impl Stream {
    /// A timed event that stands for this stream's work so far.
    ///
    /// # Errors
    ///
    /// In a capture, where an event is only an edge of the graph and has no time.
    #[track_caller]
    pub fn record_timed(&self) -> Result<TimedEvent> {
        let mut event = self.device().timed_event()?;
        event.record(self)?;
        Ok(event)
    }
}

impl TimedEvent {
    /// Records it again; see [`Stream::record_timed`].
    #[track_caller]
    pub fn record(&mut self, stream: &Stream) -> Result<()> {
        const OP: &str = "record_timed";
        let _entry = stream.slot.enter_uncaptured(OP, "a timed event")?;
        self.0.record_at(OP, &stream.slot, true, Location::caller())
    }

    /// It as a plain event, to wait for or to query.
    pub fn event(&self) -> &Event {
        &self.0
    }

    /// Waits for both events, and returns the device's time from `start` to this one.
    ///
    /// # Errors
    ///
    /// If either was never recorded, they are on different devices, or this one came first.
    #[track_caller]
    pub fn elapsed_since(&self, start: &TimedEvent) -> Result<Duration> {
        const OP: &str = "elapsed_since";
        let (from, to) = (&start.0.handle, &self.0.handle);
        to.device.engine.check_same(OP, &from.device.engine, "earlier event")?;
        if !to.device.is(&from.device) {
            return Err(Error::new(ErrorKind::Mismatch, OP, "the events are on different devices"));
        }
        start.0.synchronize()?;
        self.0.synchronize()?;
        let _relaxed = to.device.engine.relax();
        // SAFETY: both events are live, and in this context.
        unsafe { to.device.engine.backend.elapsed(to.device.info.context, from.raw, to.raw) }?
            .ok_or_else(|| {
                Error::invalid(OP, "the device reached this event before `start`")
                    .with_help("call it on the later event")
            })
    }
}
