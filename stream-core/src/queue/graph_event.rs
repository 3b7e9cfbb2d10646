//! Events that graphs record.

use stream_core_trace::GraphSpan;

use super::{InUse, RuntimeShared};
use crate::StreamId;
use crate::base::{Arc, AtomicU64, Mutex, Ordering, log_failure, thread};
use crate::driver::EventHandle;
use crate::hub::{Action, EventId, GraphId};

/// An event that is a node of some graphs. Each launch of one records it anew.
pub(crate) struct GraphEvent {
    pub(crate) handle: InUse<EventHandle>,
    pub(crate) id: EventId,
    /// Observers know of it, and are told when it is dropped.
    pub(crate) is_observed: bool,
    /// The launches that have recorded it since it last became a node.
    launches: AtomicU64,
    /// The id of the last graph that it became a node of.
    pub(crate) kept_by: AtomicU64,
}

impl GraphEvent {
    /// `id` is that of the user's event, or `None` for an event of the library's own.
    pub(crate) fn new(
        runtime: &Arc<RuntimeShared>,
        handle: EventHandle,
        id: Option<EventId>,
    ) -> Arc<Self> {
        Arc::new(Self {
            handle: InUse::new(runtime, handle),
            id: id.unwrap_or_else(|| EventId(thread::serial())),
            is_observed: id.is_some(),
            launches: AtomicU64::new(0),
            kept_by: AtomicU64::new(0),
        })
    }

    pub(crate) fn launches(&self) -> u64 {
        self.launches.load(Ordering::Acquire)
    }

    pub(crate) fn note_launch(&self) {
        self.launches.fetch_add(1, Ordering::AcqRel);
    }

    pub(crate) fn forget_launches(&self) {
        self.launches.store(0, Ordering::Release);
    }

    /// Has it count as recorded, since another library will launch its graph unseen.
    pub(crate) fn assume_launched(&self) {
        // Until the launch, the driver has a pooled event's last record, which may be in a capture.
        let is_stale = self.handle.may_have_been_captured();
        if !is_stale || log_failure(self.handle.forget_last_record()).is_some() {
            self.note_launch();
        }
    }
}

impl Drop for GraphEvent {
    fn drop(&mut self) {
        if self.is_observed {
            self.handle.runtime.emit_drop(|| Action::EventDropped { event: self.id });
        }
    }
}

/// The events between a graph's operations. No launch records them again while a timeline has them.
pub(crate) type SpanEvents = Arc<InUse<Vec<EventHandle>>>;

pub(crate) struct TimedLaunch {
    pub(crate) stream: StreamId,
    pub(crate) graph: GraphId,
    pub(crate) spans: Arc<[GraphSpan]>,
    pub(crate) events: SpanEvents,
}

/// Where a timeline is handed launches.
pub(crate) type TimedLaunches = Mutex<Vec<TimedLaunch>>;
