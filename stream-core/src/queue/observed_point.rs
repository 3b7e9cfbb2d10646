//! Events that exist only for the checker and for observers.

use std::panic::Location;

use super::RuntimeShared;
use crate::StreamId;
use crate::base::{Arc, thread};
use crate::hub::{Action, EventId, Internal, ResourceId, Task};

/// A point in the device's work, which observers see as an event although the driver has none.
///
/// The library often gives the user order through a fence, which observers never see: for a future,
/// a pinned buffer or a callback. It then reports that order as a wait for one of these. A point is
/// made only if somebody observes the runtime, so each constructor returns an `Option`.
pub(crate) struct ObservedPoint {
    runtime: Arc<RuntimeShared>,
    pub(crate) event: EventId,
}

impl ObservedPoint {
    /// A new point. `record` gives the action that says what its event stands for.
    pub(crate) fn new<'a, A: Into<Action<'a>>>(
        runtime: &Arc<RuntimeShared>,
        location: &'static Location<'static>,
        record: impl FnOnce(EventId) -> A,
    ) -> Option<Arc<Self>> {
        let point = Self::unrecorded(runtime, location)?;
        runtime.hub.emit(None, location, || record(point.event));
        Some(point)
    }

    /// A new point that stands for nothing yet.
    pub(crate) fn unrecorded(
        runtime: &Arc<RuntimeShared>,
        location: &'static Location<'static>,
    ) -> Option<Arc<Self>> {
        if !runtime.hub.is_active() {
            return None;
        }
        let event = EventId(thread::serial());
        runtime.hub.emit(None, location, || Action::EventCreated { event });
        Some(Arc::new(Self { runtime: runtime.clone(), event }))
    }

    /// The present end of `stream`.
    pub(crate) fn after_stream(
        runtime: &Arc<RuntimeShared>,
        stream: StreamId,
        location: &'static Location<'static>,
    ) -> Option<Arc<Self>> {
        Self::new(runtime, location, |event| Action::Record { stream, event })
    }

    /// The end of the work on `resource` that conflicts with a read or a `write`.
    pub(crate) fn after_users(
        runtime: &Arc<RuntimeShared>,
        resource: ResourceId,
        write: bool,
        location: &'static Location<'static>,
    ) -> Option<Arc<Self>> {
        Self::new(runtime, location, |event| Internal::RecordUsers { event, resource, write })
    }

    /// Reports that the later work of `stream` follows this point.
    pub(crate) fn precedes(&self, stream: StreamId, location: &'static Location<'static>) {
        self.runtime.hub.emit(None, location, || Action::Wait { stream, event: self.event });
    }

    /// Reports that this thread has seen the device reach this point.
    pub(crate) fn reached(&self, location: &'static Location<'static>) {
        self.runtime.hub.host_reached(self.event, location);
    }

    /// Reports that this thread runs the callback at this point, until the result is dropped.
    pub(crate) fn begin_callback(&self, location: &'static Location<'static>) -> impl Sized + '_ {
        let task = self.runtime.hub.begin_task(Task::Callback(self.event));
        self.reached(location);
        task
    }
}

impl Drop for ObservedPoint {
    fn drop(&mut self) {
        self.runtime.emit_drop(|| Action::EventDropped { event: self.event });
    }
}
