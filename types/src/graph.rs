//! Captures, and the nodes and edges of graphs.

use crate::{Copy2d, HostFn, KernelLaunch, RawEvent, RawGraph, RawNode, SimulatedWork};

/// Which calls the driver forbids while a capture is under way: those, such as a plain allocation
/// or a host wait, whose effect the graph would not repeat.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CaptureMode {
    /// Forbidden on every thread.
    Global,
    /// Forbidden on the capturing thread.
    #[default]
    ThreadLocal,
    /// Allowed.
    Relaxed,
}

/// Whether a stream is in a capture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CaptureStatus {
    /// Its work runs.
    None,
    /// Its work goes into a graph.
    Active,
    /// Its capture was broken, and must still be ended.
    Invalidated,
}

/// The priorities at which an executable graph's work runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GraphPriority {
    /// That of the stream on which it is launched.
    OfLaunch,
    /// Those of the streams on which it was captured.
    AsCaptured,
    /// As captured, but raised to this level where they are below it.
    AtLeast(i32),
}

/// Counts of the nodes that copy or allocate, in a graph and its child graphs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GraphMemory {
    /// All copies.
    pub copies: usize,
    /// The copies from or to host memory that is not pinned.
    pub unpinned_copies: usize,
    /// All allocations.
    pub allocations: usize,
    /// The allocations that the graph does not free.
    pub unfreed_allocations: usize,
}

/// What a node of a graph does.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum NodeWork<'a> {
    /// Runs a kernel.
    Kernel(KernelLaunch<'a>),
    /// Runs a kernel on a simulated device.
    Simulated(SimulatedWork<'a>),
    /// Copies memory. Each side is device or pinned memory, and they do not overlap.
    Copy {
        /// The first byte read.
        from: u64,
        /// The first byte written.
        to: u64,
        /// How many bytes; at least one.
        bytes: usize,
    },
    /// Copies rows, as `Memory::copy_2d` does.
    Copy2d(Copy2d),
    /// Writes a pattern, as `Memory::fill` does.
    Fill {
        /// The first byte written.
        address: u64,
        /// 1, 2 or 4 bytes.
        pattern: &'a [u8],
        /// The bytes from the start of one write to that of the next.
        stride: usize,
        /// How many writes; at least one.
        count: usize,
    },
    /// Runs a host function.
    Host(HostFn),
    /// Runs a graph, which may be empty. The call that is given it makes a clone.
    Child(RawGraph),
    /// Records an event, on a device with `DeviceInfo::event_nodes`. From the call that queues a
    /// launch, the event stands for the work before this node in that launch.
    Record(RawEvent),
    /// Only orders other nodes.
    Empty,
}

/// An edge into a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeEdge {
    /// The node that comes first.
    pub from: RawNode,
    /// Whether the later node may start early, as it waits for the earlier one itself. Only between
    /// two kernels, on a device with `DeviceInfo::overlap`. A backend may ignore it.
    pub overlap: bool,
}
