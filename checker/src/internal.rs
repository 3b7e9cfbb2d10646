//! What the library does for its own ends, where that gives the program order.
//!
//! The checker must hear of these actions, or it would raise false alarms. Observers do not.

use stream_core_types::{EventId, GraphId, MemoryId, StreamId};

use crate::FindingKind;

/// Names something whose *users* the host can wait for, even after their streams are gone: a pinned
/// buffer, a partition of a device, or values that the library keeps alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ResourceId(pub u64);

impl From<MemoryId> for ResourceId {
    fn from(pinned: MemoryId) -> Self {
        Self(pinned.0)
    }
}

/// An action that only the checker hears of.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum Internal<'a> {
    /// The stream's work so far joins the users of the resource. In a capture, this happens at each
    /// launch.
    Used { stream: StreamId, resource: ResourceId, write: bool },
    /// Nobody will wait for the users of the resource again. `Freed` implies this for a buffer.
    ResourceDropped { resource: ResourceId },
    /// The event now stands for the users of the resource that conflict with a read or a `write`.
    RecordUsers { event: EventId, resource: ResourceId, write: bool },
    /// The event now stands for the work that this thread knows to be done.
    RecordHost { event: EventId },
    /// A callback is about to be queued. It goes by the id of an event, until that is dropped.
    QueuingCallback { stream: StreamId, callback: EventId },
    /// A graph with callbacks is about to be queued, and they may run before its `Launch` is reported.
    Launching { stream: StreamId, graph: GraphId },
    /// The graph that was just launched records `events`, and tells when it has read the pinned
    /// `inputs`. If the checker missed the capture, it takes all that to happen as the launch ends.
    Launched { stream: StreamId, graph: GraphId, events: &'a [EventId], inputs: &'a [MemoryId] },
    /// The capture that has just begun is of a cached step, whose code runs again for each launch.
    StepBegan { graph: GraphId },
    /// Some of a step was queued, and the rest may never be.
    PartlyLaunched { graph: GraphId },
    /// The program may not count on the stream's later work following its work so far.
    OrderForgotten { stream: StreamId },
    /// This thread begins a task. In strict mode, what it learns there is forgotten at `TaskEnded`.
    TaskBegan(Task),
    /// This thread's innermost task is over.
    TaskEnded,
    /// A simulated device ran the kernel `name`, and saw a mistake. `text` says what and where.
    KernelMistake { kind: FindingKind, name: &'a str, stream: StreamId, text: &'a str },
}

/// Something that a thread does at a moment of luck, so that its later work cannot count on it.
#[derive(Clone, Copy, Debug)]
pub enum Task {
    /// It polls a stream, an event or a pinned buffer.
    Poll,
    /// It runs this callback, which comes after the work that was queued before the callback.
    Callback(EventId),
    /// It drops the kept values of this resource, which comes after all their users.
    Drop(ResourceId),
}
