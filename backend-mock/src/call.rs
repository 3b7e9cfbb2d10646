//! The kinds of driver call, and counts of them.

use std::fmt;

macro_rules! calls {
    ($($(#[$doc:meta])* $variant:ident,)*) => {
        /// A kind of driver call, to count or to fail.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Call {
            $($(#[$doc])* $variant,)*
        }

        impl Call {
            /// Every kind.
            const ALL: &'static [Self] = &[$(Self::$variant,)*];
        }
    };
}

calls! {
    /// Opening a device.
    OpenDevice,
    /// Creating a context that is not the primary one.
    CreateContext,
    /// Destroying a partition, or a context that is not the primary one.
    DestroyContext,
    /// Splitting a context into partitions.
    Split,
    /// Waiting for a whole context.
    SynchronizeContext,
    /// Making a context current.
    Bind,
    /// Restoring the current context. It never fails.
    Unbind,
    /// Creating a stream.
    CreateStream,
    /// Destroying a stream.
    DestroyStream,
    /// Asking whether a stream is done, by a query or a peek.
    QueryStream,
    /// Waiting for a stream.
    SynchronizeStream,
    /// Asking for a stream's context, priority, id or flags.
    DescribeStream,
    /// Queueing a host function.
    LaunchHost,
    /// Queueing a kernel.
    LaunchKernel,
    /// Closing a gate.
    CloseGate,
    /// Opening a gate. It never fails.
    OpenGate,
    /// Creating an event.
    CreateEvent,
    /// Destroying an event.
    DestroyEvent,
    /// Recording an event.
    RecordEvent,
    /// Making a stream wait for an event.
    WaitEvent,
    /// Asking whether an event is done, by a query or a peek.
    QueryEvent,
    /// Waiting for an event.
    SynchronizeEvent,
    /// Asking for the time between two events.
    Elapsed,
    /// Allocating device memory.
    Alloc,
    /// Freeing device memory.
    Free,
    /// Giving back memory that is kept for reuse.
    TrimMemory,
    /// Allocating pinned memory.
    AllocPinned,
    /// Freeing pinned memory.
    FreePinned,
    /// Queueing a copy.
    Copy,
    /// Queueing a fill.
    Fill,
    /// Setting the thread's capture mode. It never fails.
    ExchangeCaptureMode,
    /// Asking whether a stream is capturing.
    CaptureStatus,
    /// Beginning a capture.
    BeginCapture,
    /// Ending a capture.
    EndCapture,
    /// Tying a value to the graph that is being captured.
    RetainInCapture,
    /// Listing or counting a graph's nodes.
    DescribeGraph,
    /// Destroying a graph.
    DestroyGraph,
    /// Making an executable graph.
    Instantiate,
    /// Updating an executable graph.
    Update,
    /// Launching an executable graph.
    LaunchGraph,
    /// Destroying an executable graph.
    DestroyExec,
    /// Loading a module.
    LoadModule,
    /// Unloading a module.
    UnloadModule,
    /// Creating a graph with no nodes.
    CreateGraph,
    /// Adding a node to a graph.
    AddNode,
    /// Giving one node of an executable graph new work.
    PatchNode,
    /// Asking how much memory is free.
    MemoryUsage,
}

impl Call {
    /// Whether a call of this kind can fail.
    pub(crate) fn is_fallible(self) -> bool {
        !matches!(self, Self::Unbind | Self::OpenGate | Self::ExchangeCaptureMode)
    }
}

/// How many calls of each kind were made, failed ones included.
#[derive(Clone, PartialEq, Eq)]
pub struct Calls([u64; Call::ALL.len()]);

impl Calls {
    pub(crate) fn new() -> Self {
        Self([0; Call::ALL.len()])
    }

    pub(crate) fn add(&mut self, call: Call) {
        self.0[call as usize] += 1;
    }

    /// The count of one kind.
    pub fn of(&self, call: Call) -> u64 {
        self.0[call as usize]
    }

    /// The count of all kinds.
    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }

    /// The calls made after the `earlier` counts were taken.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        Self(std::array::from_fn(|kind| self.0[kind].saturating_sub(earlier.0[kind])))
    }
}

impl fmt::Debug for Calls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let called = Call::ALL.iter().zip(self.0).filter(|&(_, count)| count > 0);
        f.debug_map().entries(called).finish()
    }
}
