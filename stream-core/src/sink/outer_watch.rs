//! Catching work that a cached step queues through the raw handle of its outer stream.
//!
//! The step is recorded on a stream of the cache's own, and is launched on the outer stream only
//! afterwards. Work that another library queues there meanwhile would run ahead of the step, and a
//! replay would leave it out. So the driver captures the outer stream while the step is recorded, and
//! the step fails if that catches anything.
//!
//! Other threads may go on using the outer stream through this library. The first such operation
//! ends the watch, so that it is not caught.

use crate::backend::CaptureMode;
use crate::base::{Arc, Mutex, back_off, log};
use crate::hub::GraphId;
use crate::queue::{Flags, StreamState};
use crate::{Result, StreamKind};

/// How often a watch tries for the stream's lock, which another thread may hold for a moment.
const TRIES: u32 = 200;

pub(crate) struct OuterWatch {
    stream: Arc<StreamState>,
    /// Whether anything was caught while the stream was watched.
    caught: Arc<Mutex<Result<bool>>>,
}

impl OuterWatch {
    /// Begins to watch `stream` for the open `step`, unless there is no need or it would do harm.
    ///
    /// A capture of a shared stream would take in other callers' work. One of a blocking stream would
    /// make every thread's use of the legacy stream fail, and the legacy stream cannot be captured.
    pub(crate) fn begin(
        op: &'static str,
        step: GraphId,
        stream: &Arc<StreamState>,
    ) -> Result<Option<Arc<Self>>> {
        let is_private = stream.id().kind() != StreamKind::Shared && !stream.handle.blocking;
        if !stream.is_exposed() || !is_private || !stream.context().info.graphs {
            return Ok(None);
        }
        stream.runtime.captures.reach_driver(op, step, stream.id().device())?;
        let watch = Self { stream: stream.clone(), caught: Arc::new(Mutex::new(Ok(false))) };
        watch.resume()?;
        Ok(Some(Arc::new(watch)))
    }

    /// Watches the stream until its next operation, unless another thread is using it now.
    pub(crate) fn resume(&self) -> Result<()> {
        let stream = &self.stream;
        let mut guard = stream.try_transition();
        let mut tries = 0;
        while guard.is_none() && tries < TRIES {
            back_off(&mut tries);
            guard = stream.try_transition();
        }
        // With any other flag, or with no guard to be had, another thread is using the stream now.
        let Some(guard) = guard.filter(|guard| guard.flags() == Flags::EXPOSED) else {
            return Ok(());
        };
        guard.fence_earlier_work()?;
        // Only a relaxed capture can be ended by any thread.
        stream.handle.begin_capture(CaptureMode::Relaxed)?;
        let watched = stream.clone();
        let outcome = self.caught.clone();
        stream.before_next_operation(move || {
            let caught = watched.handle.discard_capture();
            if !matches!(caught, Ok(false)) {
                *outcome.lock() = caught;
            }
        });
        Ok(())
    }

    /// Whether the watch caught something or broke before it was last interrupted.
    pub(crate) fn has_failed(&self) -> bool {
        !matches!(*self.caught.lock(), Ok(false))
    }

    /// Ends the watch, and returns whether it caught anything.
    pub(crate) fn end(&self) -> Result<bool> {
        self.stream.run_due();
        std::mem::replace(&mut *self.caught.lock(), Ok(false))
    }
}

impl Drop for OuterWatch {
    fn drop(&mut self) {
        if self.stream.runtime.driver.is_callable() {
            self.stream.run_due();
        }
        // Only a step that panicked leaves the result unread.
        if matches!(*self.caught.lock(), Ok(true)) {
            let stream = self.stream.id();
            log::warn(format_args!(
                "work that a step queued through the handle of {stream} was lost"
            ));
        }
    }
}
