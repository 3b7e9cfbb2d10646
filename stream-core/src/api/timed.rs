//! Events that note the time.

use std::time::Duration;

use crate::base::Call;
use crate::driver::EventHandle;
use crate::{Device, Error, ErrorKind, Event, Result, Stream};

/// An event that notes when the device reaches it. On the mock the time is virtual, and exact.
///
/// Recording one costs about eight times what a plain [`Event`] does, hence the separate type.
#[derive(Debug)]
pub struct TimedEvent(Event);

impl Device {
    /// A timed event that is not yet recorded.
    #[track_caller]
    pub fn timed_event(&self) -> Result<TimedEvent> {
        self.driver().check_callable("timed_event")?;
        Ok(TimedEvent(self.wrap_event(EventHandle::timed(self.context())?)))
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
        let entry = stream.target().enter_uncaptured(Call::new("record_timed"), "a timed event")?;
        entry.record(&mut self.0.state, true)
    }

    /// The same event as a plain one, to wait for or to query.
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
        let (from, to) = (&start.0.state.handle, &self.0.state.handle);
        to.context.driver.check_same(OP, &from.context.driver, "earlier event")?;
        if !to.context.is(&from.context) {
            return Err(Error::new(ErrorKind::Mismatch, OP, "the events are on different devices"));
        }
        start.0.synchronize()?;
        self.0.synchronize()?;
        to.elapsed_since(from)?.ok_or_else(|| {
            Error::invalid(OP, "the device reached this event before `start`")
                .with_help("call it on the later event")
        })
    }
}
