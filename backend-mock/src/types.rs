//! The plain values of the driver's interface.

use std::ops::RangeInclusive;

/// The byte that fresh memory holds. Four of them make a NaN.
pub const POISON: u8 = 0xFF;

/// A device's primary context, another context on it, or a partition. Never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Context(pub usize);

/// A stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream {
    /// Its context. The driver reads it only to tell whose default stream a reserved handle means.
    pub context: Context,
    /// Its handle. The values 0, 1 and 2 are reserved for the default streams.
    pub handle: usize,
}

impl Stream {
    pub(crate) const LEGACY: usize = 1;
    pub(crate) const PER_THREAD: usize = 2;

    /// The context's legacy default stream, which is ordered with its blocking streams.
    pub fn legacy(context: Context) -> Self {
        Self { context, handle: Self::LEGACY }
    }

    /// The default stream of whichever thread uses the handle. It is a blocking stream.
    pub fn per_thread(context: Context) -> Self {
        Self { context, handle: Self::PER_THREAD }
    }
}

/// An event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Event(pub usize);

/// A graph, captured or built node by node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Graph(pub usize);

/// A node that was added to a graph. It lives as long as the graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node(pub usize);

/// An edge into a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edge {
    /// The node that comes first.
    pub from: Node,
    /// Whether the two may overlap, which only kernels can. The mock runs them in turn regardless.
    pub overlap: bool,
}

/// An executable graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Exec(pub usize);

/// A module of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Module(pub usize);

/// A closed gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gate(pub u64);

/// What a context offers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ContextInfo {
    /// The context.
    pub context: Context,
    /// The ordinal of its device.
    pub device: usize,
    /// Its priority levels. Greater is more urgent.
    pub priorities: RangeInclusive<i32>,
    /// Its device's memory, in bytes.
    pub memory: u64,
    /// Its multiprocessors.
    pub multiprocessors: u32,
    /// Whether it is a partition, which has no default streams and no events of its own.
    pub is_partition: bool,
    /// Whether an [`Edge`] may ask to overlap two kernels.
    pub overlap: bool,
    /// Whether a graph can have nodes that record events.
    pub event_nodes: bool,
    /// Whether it has capture and graphs.
    pub graphs: bool,
}

/// What can be learnt of a stream without disturbing a capture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamInfo {
    /// The ordinal of its device.
    pub device: usize,
    /// Its context.
    pub context: Context,
    /// The priority that it was granted.
    pub priority: i32,
    /// A number that no other stream ever has. `None` while it is capturing.
    pub id: Option<u64>,
    /// Whether it is ordered with the legacy default stream. `None` while it is capturing.
    pub blocking: Option<bool>,
}

/// Which threads may not make calls that a graph would not repeat, such as a host wait, during a
/// capture. Each capture has a mode, and so has each thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum CaptureMode {
    /// A capture restricts its own thread and every thread in this mode. Threads start in it.
    #[default]
    Global,
    /// A capture restricts only its own thread. A thread is restricted only by its own captures.
    ThreadLocal,
    /// A capture restricts no thread. A thread is restricted by no capture.
    Relaxed,
}

/// Whether a stream is in a capture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CaptureStatus {
    /// Its work runs.
    None,
    /// Its work goes into a graph. No other capture ever has this number.
    Active(u64),
    /// Its capture is broken, and must still be ended.
    Invalidated,
}

/// The priorities at which an executable graph's kernels run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GraphPriority {
    /// That of the stream on which it is launched.
    OfLaunch,
    /// Those of the streams on which they were captured.
    AsCaptured,
    /// As captured, but no lower than this level.
    AtLeast(i32),
}

/// A node of a graph.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GraphNode {
    /// What it does.
    pub kind: NodeKind,
    /// The indices of the nodes that it waits for, all of which are less than its own.
    pub dependencies: Vec<usize>,
    /// Those of them whose edge asks to overlap.
    pub overlapping: Vec<usize>,
}

/// What a node of a graph does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NodeKind {
    /// Runs a kernel.
    Kernel,
    /// Runs a host function.
    Host,
    /// Copies memory.
    Copy,
    /// Fills memory with a pattern, given here as a little-endian number.
    Fill(u32),
    /// Allocates memory.
    Alloc,
    /// Frees memory.
    Free,
    /// Runs another graph.
    Child,
    /// Only orders other nodes.
    Empty,
    /// Records an event.
    Record,
}

/// Counts of the nodes that copy or allocate, in a graph and its child graphs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GraphMemory {
    /// All copies.
    pub copies: usize,
    /// The copies from or to host memory that is not pinned. Running one faults the device.
    pub unpinned_copies: usize,
    /// All allocations.
    pub allocations: usize,
    /// The allocations that the graph does not free.
    pub unfreed_allocations: usize,
}

/// A copy of rows that are a fixed distance apart on each side. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Copy2d {
    /// The first byte read.
    pub from: u64,
    /// From the start of one row that is read to that of the next; at least `width`.
    pub from_stride: usize,
    /// The first byte written.
    pub to: u64,
    /// From the start of one row that is written to that of the next; at least `width`.
    pub to_stride: usize,
    /// The size of a row; at least one.
    pub width: usize,
    /// How many rows; at least one.
    pub rows: usize,
}
