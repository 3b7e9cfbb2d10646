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
    /// It comes from a pool, so taking one for a short while is cheap, from any number of threads.
    /// The pool prefers an idle stream. When it has only busy ones it gives the oldest,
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
        const OP: &str = "stream";
        let StreamOptions { priority, blocking, name, destroy_on_drop } = options.into();
        let pools = self.pools();
        pools.context.driver.check_callable(OP)?;
        let priority = priority.resolve(OP, &pools.context.info.priorities)?;
        pools.release_for_new_stream();
        let stream = if destroy_on_drop {
            let stream = pools.create(OP, priority, blocking)?;
            stream.state.holder.lock().destroy_on_drop = true;
            stream
        } else {
            pools.take(OP, priority, blocking)?
        };
        Ok(self.wrap(stream.lease(StreamKind::Pooled, name, Location::caller())))
    }
}
