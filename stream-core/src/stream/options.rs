//! Taking a stream from the pool.

use std::panic::Location;
use std::sync::Arc;

use crate::{Device, Priority, Result, Stream, StreamKind};

/// How [`Device::stream_with`] chooses a stream. A [`Priority`] converts into one.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct StreamOptions {
    priority: Priority,
    blocking: bool,
    name: Option<Arc<str>>,
    destroy_on_drop: bool,
}

impl StreamOptions {
    /// A pooled, non-blocking stream of normal priority.
    pub fn new() -> Self {
        Self::default()
    }

    /// How urgent its work is.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = priority;
        self
    }

    /// Whether it is ordered, both ways, with the legacy default stream.
    pub fn blocking(mut self, blocking: bool) -> Self {
        self.blocking = blocking;
        self
    }

    /// A name for errors, findings and timelines.
    pub fn name(mut self, name: impl Into<Arc<str>>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Whether it bypasses the pool: created now, and destroyed when its last holder lets go.
    pub fn destroy_on_drop(mut self, destroy: bool) -> Self {
        self.destroy_on_drop = destroy;
        self
    }
}

impl From<Priority> for StreamOptions {
    fn from(priority: Priority) -> Self {
        Self::new().priority(priority)
    }
}

impl Device {
    /// A non-blocking stream of normal priority, exclusive to the caller until the last clone is
    /// dropped.
    ///
    /// It comes from the calling thread's front of the pool, so taking one for a short while is
    /// cheap. The pool prefers an idle stream. When it has only busy ones it gives the oldest,
    /// whose backlog then runs first.
    #[track_caller]
    pub fn stream(&self) -> Result<Stream> {
        self.stream_with(StreamOptions::new())
    }

    /// [`stream`](Self::stream), with a [`Priority`] or fuller [`StreamOptions`].
    ///
    /// # Errors
    ///
    /// If the device lacks an exact priority level, or has as many streams as its limit.
    #[track_caller]
    pub fn stream_with(&self, options: impl Into<StreamOptions>) -> Result<Stream> {
        self.take_stream(options.into(), Location::caller())
    }

    fn take_stream(
        &self,
        options: StreamOptions,
        location: &'static Location<'static>,
    ) -> Result<Stream> {
        const OP: &str = "stream";
        let state = self.state();
        state.engine.admit(OP)?;
        let priority = options.priority.resolve(OP, &state.info.priorities)?;
        state.engine.reap();
        let slot = if options.destroy_on_drop {
            let slot = state.create_stream(OP, priority, options.blocking)?;
            slot.tenant.lock().destroy_on_drop = true;
            slot
        } else {
            state.take_stream(OP, priority, options.blocking)?
        };
        Ok(self.wrap(slot.occupy(StreamKind::Pooled, options.name, location)))
    }
}
