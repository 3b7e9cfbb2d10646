//! Events that note the time.

use std::time::Duration;

use crate::base::Call;
use crate::driver::EventHandle;
use crate::{Device, Error, ErrorKind, Event, Result, Stream};

/// An event that notes when the device reaches it. On the mock the time is virtual, and exact.
///
/// Recording one costs about eight times what a plain [`Event`] does, hence the separate type.
///
/// It is [external](crate::EventOptions::external): if it is recorded in a capture or a cached step, it
/// has the time of that graph's latest launch.
///
/// ```
/// # #[cfg(feature = "mock")] {
/// # let stream = stream_core::Runtime::mock().device(0)?.stream()?;
/// let time = std::time::Duration::from_micros(40);
/// let mut cache = stream_core::GraphCache::new().planned(true);
/// let (start, end) = cache.run(&stream, |stream| {
///     let start = stream.record_timed()?;
///     stream.work("attention").simulated_time(time).submit()?;
///     stream.record_timed().map(|end| (start, end))
/// })?;
/// assert_eq!(end.elapsed_since(&start)?, time);
/// # }
/// # Ok::<(), stream_core::Error>(())
/// ```
#[derive(Debug)]
pub struct TimedEvent(Event);

impl Device {
    /// A timed event that is not yet recorded.
    #[track_caller]
    pub fn timed_event(&self) -> Result<TimedEvent> {
        self.driver().check_callable("timed_event")?;
        let mut event = self.wrap_event(EventHandle::timed(self.context())?);
        event.state.external = true;
        Ok(TimedEvent(event))
    }
}

impl Stream {
    /// A timed event that stands for this stream's work so far.
    ///
    /// # Errors
    ///
    /// In a capture, if the backend's graphs cannot record events.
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
        stream.target().enter(Call::new("record_timed"))?.record(&mut self.0.state, true)
    }

    /// The same event as a plain one, to wait for or to query.
    pub fn event(&self) -> &Event {
        &self.0
    }

    /// Waits for both events, and returns the device's time from `start` to this one.
    ///
    /// # Errors
    ///
    /// If either was never recorded or awaits its graph's launch, they are on different devices, or this one came first.
    #[track_caller]
    pub fn elapsed_since(&self, start: &TimedEvent) -> Result<Duration> {
        const OP: &str = "elapsed_since";
        let (from, to) = (&start.0.state.handle, &self.0.state.handle);
        to.context.driver.check_same(OP, &from.context.driver, "earlier event")?;
        if !to.context.is(&from.context) {
            return Err(Error::new(ErrorKind::Mismatch, OP, "the events are on different devices"));
        }
        for event in [start, self] {
            event.0.synchronize().map_err(|error| error.during(OP))?;
        }
        to.elapsed_since(from)?.ok_or_else(|| {
            Error::invalid(OP, "the device reached this event before `start`")
                .with_help("call it on the later event")
        })
    }
}
