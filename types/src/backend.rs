//! The traits that a backend implements. `stream_core::backend` re-exports them.

use std::any::Any;
use std::ffi::CStr;
use std::ops::Range;
use std::time::Duration;

use crate::{
    CaptureMode, CaptureStatus, Copy2d, DeviceInfo, Error, EventFlags, GraphMemory, GraphPriority,
    Grid, HostFn, KernelInfo, KernelLaunch, MemoryUsage, ModuleCode, NodeEdge, NodeWork,
    RawContext, RawEvent, RawExec, RawGate, RawGraph, RawKernel, RawModule, RawNode, RawStream,
    Result, SimulatedWork, StreamInfo,
};

/// A whole backend.
///
/// # Safety
///
/// The core frees memory, and lets the host touch it, as soon as a backend reports the work done.
/// So each method must do what it documents: streams run their work in order, an event or a stream
/// is reported done only when it is, and an error of kind
/// [`DeviceFault`](crate::ErrorKind::DeviceFault) means that the device will run nothing more.
pub unsafe trait Backend:
    Devices + Streams + Events + Memory + Captures + Send + Sync + Any
{
}

/// Devices, and their contexts, partitions and modules.
pub trait Devices {
    /// The backend's name, in lower case.
    fn name(&self) -> &'static str;

    /// How many devices there are.
    fn device_count(&self) -> usize;

    /// Makes a device ready for use. Opening it again gives the same context.
    fn open_device(&self, ordinal: usize) -> Result<DeviceInfo>;

    /// Waits for all work in the context.
    ///
    /// # Safety
    ///
    /// The context is live.
    unsafe fn synchronize_device(&self, context: RawContext) -> Result<()>;

    /// Makes the context current on this thread, for other libraries' calls on its streams. Returns
    /// what [`unbind`](Self::unbind) needs to undo that, or `None` if nothing changed.
    ///
    /// # Safety
    ///
    /// The context is live.
    unsafe fn bind(&self, _context: RawContext) -> Result<Option<usize>> {
        Ok(None)
    }

    /// What [`unbind`](Self::unbind) needs to bring this thread back to how it is now, whatever
    /// another library's destructors bind meanwhile.
    fn binding(&self) -> Option<usize> {
        None
    }

    /// Undoes [`bind`](Self::bind).
    ///
    /// # Safety
    ///
    /// `previous` came from this thread's latest `bind` or `binding` that is not yet undone.
    unsafe fn unbind(&self, _previous: usize) {}

    /// Splits a context's multiprocessors into a partition with at least `count` of them and one
    /// with the rest. Both use the events and memory of their device.
    ///
    /// # Safety
    ///
    /// The context is live.
    unsafe fn split(&self, _context: RawContext, _count: u32) -> Result<[DeviceInfo; 2]> {
        Err(Error::unsupported("split", "partitions"))
    }

    /// Destroys a partition. It is gone even if this fails.
    ///
    /// # Safety
    ///
    /// It came from [`split`](Self::split), its streams are destroyed, and it is not used again.
    unsafe fn destroy_partition(&self, _context: RawContext) -> Result<()> {
        Ok(())
    }

    /// Loads a module, which the context's partitions use too. If the code does not compile, the
    /// error has the compiler's log.
    ///
    /// # Safety
    ///
    /// The context is live and is not a partition, and `code` is what [`ModuleCode`] says.
    unsafe fn load_module(&self, _context: RawContext, _code: ModuleCode<'_>) -> Result<RawModule> {
        Err(Error::unsupported("module", "kernels"))
    }

    /// Unloads a module. It may wait for the device. The module is gone even if this fails.
    ///
    /// # Safety
    ///
    /// It is live in that context, its kernels' launches are done, and it is not used again.
    unsafe fn unload_module(&self, _context: RawContext, _module: RawModule) -> Result<()> {
        Ok(())
    }

    /// The names of a module's kernels, if the driver can list them.
    ///
    /// # Safety
    ///
    /// The module is live in that context.
    unsafe fn kernel_names(
        &self,
        _context: RawContext,
        _module: RawModule,
    ) -> Result<Option<Vec<String>>> {
        Ok(None)
    }

    /// The module's kernel of that name, if it has one. It lives as long as the module.
    ///
    /// # Safety
    ///
    /// The module is live in that context.
    unsafe fn find_kernel(
        &self,
        _context: RawContext,
        _module: RawModule,
        _name: &CStr,
    ) -> Result<Option<RawKernel>> {
        Err(Error::unsupported("kernel", "kernels"))
    }

    /// The addresses of the module's variable of that name, if it has one. They stay valid until the
    /// module is unloaded.
    ///
    /// # Safety
    ///
    /// The module is live in that context.
    unsafe fn find_variable(
        &self,
        _context: RawContext,
        _module: RawModule,
        _name: &CStr,
    ) -> Result<Option<Range<u64>>> {
        Ok(None)
    }

    /// How many blocks with the threads and the shared memory of `grid` one multiprocessor can run at
    /// the same time. A backend that answers also launches grids that are cooperative.
    ///
    /// # Safety
    ///
    /// Both are live, and the kernel was prepared.
    unsafe fn blocks_per_multiprocessor(
        &self,
        _context: RawContext,
        _kernel: RawKernel,
        _grid: &Grid,
    ) -> Result<u32> {
        Err(Error::unsupported("launch", "cooperative launches"))
    }

    /// The size of each of a kernel's parameters, if the driver tells, with 0 for one that it does
    /// not. It is asked after [`prepare_kernel`](Self::prepare_kernel), and only about a kernel whose
    /// PTX the library has not read.
    ///
    /// # Safety
    ///
    /// Both are live. Another library may have loaded the kernel.
    unsafe fn parameter_sizes(
        &self,
        _context: RawContext,
        _kernel: RawKernel,
    ) -> Result<Option<Vec<usize>>> {
        Ok(None)
    }

    /// Describes a kernel, and prepares it for any launch within the limits that it returns.
    ///
    /// # Safety
    ///
    /// Both are live. Another library may have loaded the kernel.
    unsafe fn prepare_kernel(
        &self,
        _context: RawContext,
        _kernel: RawKernel,
    ) -> Result<KernelInfo> {
        Err(Error::unsupported("kernel", "kernels"))
    }

    /// Whether work is simulated: its host twin goes to [`Streams::simulate`], and its device
    /// closure is skipped.
    fn is_simulated(&self) -> bool {
        false
    }

    /// The current time, if the backend simulates time. Timed events then measure this clock.
    fn virtual_time(&self) -> Option<Duration> {
        None
    }

    /// Whether a simulation can run nothing more, so that polls which have been in vain for `waited`
    /// should give up. Pending futures with no timeout then resolve as a deadlock.
    fn has_stalled(&self, _waited: Duration) -> bool {
        false
    }
}

/// Streams and their priorities.
pub trait Streams {
    /// Creates a stream and returns its handle, which is none of the reserved ones.
    ///
    /// # Safety
    ///
    /// The context is live, and has that priority level.
    unsafe fn create_stream(
        &self,
        context: RawContext,
        priority: i32,
        blocking: bool,
    ) -> Result<usize>;

    /// Destroys a stream without waiting; its work still runs. It is gone even if this fails.
    ///
    /// # Safety
    ///
    /// The stream is live, is in no capture, and is not used again.
    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()>;

    /// Whether all of the stream's work is done.
    ///
    /// # Safety
    ///
    /// The stream is live.
    unsafe fn query_stream(&self, stream: RawStream) -> Result<bool>;

    /// [`query_stream`](Self::query_stream) for the core's own housekeeping, which should not
    /// advance a simulation.
    ///
    /// # Safety
    ///
    /// The stream is live.
    unsafe fn peek_stream(&self, stream: RawStream) -> Result<bool> {
        // SAFETY: both methods have the same safety conditions.
        unsafe { self.query_stream(stream) }
    }

    /// Says that another library may have queued work through the stream's handle, for a backend
    /// that answers queries from its own records. It is called after each device closure, and before
    /// each query of a stream whose handle was given out.
    ///
    /// # Safety
    ///
    /// The stream is live.
    unsafe fn note_foreign_work(&self, _stream: RawStream) {}

    /// Waits for all of the stream's work.
    ///
    /// # Safety
    ///
    /// The stream is live.
    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()>;

    /// Asks the driver about a stream, without disturbing a capture that it is in. A reserved
    /// handle means a stream of this thread's current context, and gives `None` if there is none.
    ///
    /// # Safety
    ///
    /// The handle is a live stream's, or a reserved one.
    unsafe fn describe_stream(&self, _handle: usize) -> Result<Option<StreamInfo>> {
        Err(Error::unsupported("borrow_stream", "foreign streams"))
    }

    /// Says that the core is done with one description of a borrowed stream, for a backend that keeps
    /// something for it. `unique_id` is that description's. The stream's owner may have destroyed it.
    fn forget_stream(&self, _stream: RawStream, _unique_id: u64) {}

    /// Queues a host function. In a graph it runs at each launch.
    ///
    /// # Safety
    ///
    /// The stream is live, and the function may be called with its argument for as long as the
    /// stream or such a graph can reach it.
    unsafe fn launch_host(&self, _stream: RawStream, _call: HostFn) -> Result<()> {
        Err(Error::unsupported("callback", "host callbacks"))
    }

    /// Queues a kernel. A simulated backend gets [`simulate`](Self::simulate) instead.
    ///
    /// # Safety
    ///
    /// The stream is live, and so is the kernel until it has run. The arguments are its
    /// parameters, and it is sound to run with them.
    unsafe fn launch_kernel(&self, _stream: RawStream, _launch: &KernelLaunch<'_>) -> Result<()> {
        Err(Error::unsupported("launch", "kernels"))
    }

    /// Queues a simulated kernel.
    ///
    /// # Safety
    ///
    /// The stream is live, and the host does not touch the kernel's pinned memory until it has run.
    unsafe fn simulate(&self, _stream: RawStream, _work: SimulatedWork<'_>) -> Result<()> {
        Err(Error::unsupported("submit", "host twins"))
    }

    /// Holds back the stream's later work until [`open_gate`](Self::open_gate). With `this_thread`,
    /// only the calling thread will open it, which lets a simulation detect a deadlock at once.
    ///
    /// # Safety
    ///
    /// The stream is live and in no capture.
    unsafe fn close_gate(&self, _stream: RawStream, _this_thread: bool) -> Result<RawGate> {
        Err(Error::unsupported("gate", "gates"))
    }

    /// Opens a gate. It may be called from a host function.
    ///
    /// # Safety
    ///
    /// The gate came from [`close_gate`](Self::close_gate) and is not used again.
    unsafe fn open_gate(&self, _gate: RawGate) {}
}

/// Events.
pub trait Events {
    /// Creates an event. A backend with no timing refuses a timed one as unsupported.
    ///
    /// # Safety
    ///
    /// The context is live, and is not a partition.
    unsafe fn create_event(&self, context: RawContext, flags: EventFlags) -> Result<RawEvent>;

    /// Makes an event that stands for another library's `handle`, or returns `None` if that handle is
    /// a [`RawEvent`] as it is. With `adopt`, destroying the result destroys that event too.
    ///
    /// # Safety
    ///
    /// The context is live, and is not a partition. `handle` is a live event of the driver's.
    unsafe fn import_event(
        &self,
        _context: RawContext,
        _handle: usize,
        _adopt: bool,
    ) -> Result<Option<RawEvent>> {
        Ok(None)
    }

    /// The handle by which other libraries know the event.
    ///
    /// # Safety
    ///
    /// The event is live.
    unsafe fn export_event(&self, event: RawEvent) -> usize {
        event.0
    }

    /// Destroys an event; waits already queued are not disturbed. It is gone even if this fails.
    ///
    /// # Safety
    ///
    /// The event is live in that context, and is not used again.
    unsafe fn destroy_event(&self, context: RawContext, event: RawEvent) -> Result<()>;

    /// Makes the event stand for the stream's work so far.
    ///
    /// # Safety
    ///
    /// Both are live, and the stream is of the event's context or of a partition of that.
    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()>;

    /// Makes the stream's later work wait for what the event stands for now. The event may be
    /// another device's.
    ///
    /// # Safety
    ///
    /// Both are live.
    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()>;

    /// Whether the work that the event stands for is done.
    ///
    /// # Safety
    ///
    /// The event is live in that context.
    unsafe fn query_event(&self, context: RawContext, event: RawEvent) -> Result<bool>;

    /// [`query_event`](Self::query_event) for the core's own housekeeping, which should not advance
    /// a simulation.
    ///
    /// # Safety
    ///
    /// The event is live in that context.
    unsafe fn peek_event(&self, context: RawContext, event: RawEvent) -> Result<bool> {
        // SAFETY: both methods have the same safety conditions.
        unsafe { self.query_event(context, event) }
    }

    /// Waits for the work that the event stands for.
    ///
    /// # Safety
    ///
    /// The event is live in that context.
    unsafe fn synchronize_event(&self, context: RawContext, event: RawEvent) -> Result<()>;

    /// The time from one finished timed event to another, or `None` if `end` came first.
    ///
    /// # Safety
    ///
    /// Both are live in that context.
    unsafe fn elapsed(
        &self,
        _context: RawContext,
        _start: RawEvent,
        _end: RawEvent,
    ) -> Result<Option<Duration>> {
        Err(Error::unsupported("elapsed_since", "timed events"))
    }
}

/// Device and pinned memory, in one address space. No size is zero.
pub trait Memory {
    /// Allocates device memory, aligned to 256 bytes, for use after this point in the stream. It
    /// adds no wait between streams.
    ///
    /// # Safety
    ///
    /// The stream is live and in no capture.
    unsafe fn alloc(&self, stream: RawStream, bytes: usize) -> Result<u64>;

    /// Frees device memory once the stream reaches this point. It is gone even if this fails.
    ///
    /// # Safety
    ///
    /// The stream is live, in no capture, on the memory's device, and ordered after every use of
    /// the memory, which came from [`alloc`](Self::alloc).
    unsafe fn free(&self, stream: RawStream, address: u64) -> Result<()>;

    /// Gives back to the system the device memory that is free but kept for reuse.
    ///
    /// # Safety
    ///
    /// The context is live.
    unsafe fn trim_memory(&self, _context: RawContext) -> Result<()> {
        Ok(())
    }

    /// How much of the device's memory is free, and how much is kept for reuse, if the driver tells.
    ///
    /// # Safety
    ///
    /// The context is live, and is a whole device's.
    unsafe fn memory_usage(&self, _context: RawContext) -> Result<Option<MemoryUsage>> {
        Ok(None)
    }

    /// Allocates pinned host memory, aligned to 4,096 bytes, that every device can reach at the
    /// same address. The host may read every byte of it at once.
    ///
    /// # Safety
    ///
    /// The context is live.
    unsafe fn alloc_pinned(&self, context: RawContext, bytes: usize) -> Result<*mut u8>;

    /// Frees pinned memory. It may wait for the device. The memory is gone even if this fails.
    ///
    /// # Safety
    ///
    /// The memory came from [`alloc_pinned`](Self::alloc_pinned) with that context and size, and
    /// nothing uses it any more.
    unsafe fn free_pinned(&self, context: RawContext, memory: *mut u8, bytes: usize) -> Result<()>;

    /// Queues a copy. Each side is pinned memory, or memory of the stream's device.
    ///
    /// # Safety
    ///
    /// The stream is live. The ranges do not overlap, and until the copy is done they stay
    /// allocated and the host makes no access that conflicts with it.
    unsafe fn copy(&self, stream: RawStream, from: u64, to: u64, bytes: usize) -> Result<()>;

    /// Queues a copy of rows, whose sides are as for [`copy`](Self::copy). By default each row is a
    /// copy of its own.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy), for the rows. Those of one side may lie between the other's.
    unsafe fn copy_2d(&self, stream: RawStream, copy: Copy2d) -> Result<()> {
        for row in copy.each_row() {
            // SAFETY: the caller meets the conditions of `copy` for each row.
            unsafe { self.copy(stream, row.from, row.to, row.width) }?;
        }
        Ok(())
    }

    /// Queues a copy of device memory of which a side, or both, is on another device than the
    /// stream. Each address comes with its device's context. By default it is a plain copy.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy). The contexts are live, and the stream is in no capture.
    unsafe fn copy_peer(
        &self,
        stream: RawStream,
        from: (RawContext, u64),
        to: (RawContext, u64),
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the caller meets the conditions of `copy`.
        unsafe { self.copy(stream, from.1, to.1, bytes) }
    }

    /// Queues `count` writes of `pattern`, which is 1, 2 or 4 bytes long, `stride` bytes apart.
    ///
    /// # Safety
    ///
    /// The stream is live. `address` and `stride` are multiples of the pattern's length, and the
    /// range is device memory that stays allocated until the writes are done.
    unsafe fn fill(
        &self,
        stream: RawStream,
        address: u64,
        pattern: &[u8],
        stride: usize,
        count: usize,
    ) -> Result<()>;
}

/// Capture and graphs. All of it is optional.
pub trait Captures {
    /// Sets which captures forbid this thread's calls, and returns the earlier setting.
    fn exchange_capture_mode(&self, mode: CaptureMode) -> CaptureMode {
        mode
    }

    /// Whether the stream is in a capture and, if that is active, a number that no other capture
    /// has. Asking does not disturb any capture. For the legacy default stream it fails, with kind
    /// [`Capture`](crate::ErrorKind::Capture), while a blocking stream is capturing.
    ///
    /// # Safety
    ///
    /// The stream is live.
    unsafe fn capture_status(&self, _stream: RawStream) -> Result<(CaptureStatus, u64)> {
        Ok((CaptureStatus::None, 0))
    }

    /// Begins a capture.
    ///
    /// # Safety
    ///
    /// The stream is live.
    unsafe fn begin_capture(&self, _stream: RawStream, _mode: CaptureMode) -> Result<()> {
        Err(Error::unsupported("capture", "graph capture"))
    }

    /// Ends the capture that began on this stream. It is over even if this fails.
    ///
    /// # Safety
    ///
    /// The stream is live.
    unsafe fn end_capture(&self, _stream: RawStream) -> Result<RawGraph> {
        Err(Error::unsupported("capture", "graph capture"))
    }

    /// Keeps `value` until the graph that the stream is capturing, every executable graph made
    /// from it, and their launches are gone. It may be dropped on any thread, and its `Drop` makes
    /// no backend call and never unwinds.
    ///
    /// # Safety
    ///
    /// The stream is live and in an active capture.
    unsafe fn retain_in_capture(
        &self,
        _stream: RawStream,
        _value: Box<dyn Any + Send>,
    ) -> Result<()> {
        Err(Error::unsupported("capture", "way to tie memory to another library's graph"))
    }

    /// Adds a [`NodeWork::Record`] to the stream's capture. Until a launch, the event stays as it is.
    ///
    /// # Safety
    ///
    /// As for [`Events::record_event`]. The stream is in a capture, and the event outlives the graph's
    /// launches.
    unsafe fn capture_record(&self, _event: RawEvent, _stream: RawStream) -> Result<()> {
        Err(Error::unsupported("record", "events in graphs"))
    }

    /// Each [`NodeWork::Record`] of a graph, with its event, for [`patch_node`](Self::patch_node).
    ///
    /// # Safety
    ///
    /// Both are live, and no other thread is using the graph.
    unsafe fn record_nodes(
        &self,
        _context: RawContext,
        _graph: RawGraph,
    ) -> Result<Vec<(RawEvent, RawNode)>> {
        Err(Error::unsupported("record_nodes", "events in graphs"))
    }

    /// Creates a graph with no nodes.
    ///
    /// # Safety
    ///
    /// The context is live.
    unsafe fn create_graph(&self, _context: RawContext) -> Result<RawGraph> {
        Err(Error::unsupported("create_graph", "way to build a graph node by node"))
    }

    /// Adds a node that runs after those in `after`. A kernel's `priority` counts as that of a
    /// stream on which it was captured would; other work ignores it. If this fails, the graph is
    /// fit only to be destroyed.
    ///
    /// # Safety
    ///
    /// The context, the graph and what `work` names are live, and no other thread is using a graph
    /// among them. The edges come from distinct nodes of `graph`. A kernel's context is no
    /// partition. No capture forbids this thread's calls. Each launch has the duties of the call
    /// that would queue `work` on a stream.
    unsafe fn add_node(
        &self,
        _context: RawContext,
        _graph: RawGraph,
        _work: NodeWork<'_>,
        _priority: i32,
        _after: &[NodeEdge],
    ) -> Result<RawNode> {
        Err(Error::unsupported("add_node", "way to build a graph node by node"))
    }

    /// Gives one node of an executable graph new work, or returns `false` if it cannot. Launches
    /// that are pending keep what they had, and so does the graph that the node is in.
    ///
    /// # Safety
    ///
    /// As for [`add_node`](Self::add_node). The executable graph is live, no other thread is using
    /// it, and the node is in the live graph from which it was made.
    unsafe fn patch_node(
        &self,
        _context: RawContext,
        _exec: RawExec,
        _node: RawNode,
        _work: NodeWork<'_>,
    ) -> Result<bool> {
        Ok(false)
    }

    /// How many nodes a graph has. A child graph counts as one.
    ///
    /// # Safety
    ///
    /// The graph is live, and no other thread is using it.
    unsafe fn count_nodes(&self, _graph: RawGraph) -> Result<usize> {
        Err(Error::unsupported("count_nodes", "way to count a graph's nodes"))
    }

    /// How many nodes the graph has that the stream is capturing, so that the core can tell whether
    /// another library has added any. The answer is 0 with no active capture, and by default.
    ///
    /// # Safety
    ///
    /// The stream is live.
    unsafe fn count_captured(&self, _stream: RawStream) -> Result<usize> {
        Ok(0)
    }

    /// Describes what [`update`](Self::update), or the patch of a child graph, would leave as it was
    /// although it succeeds. On CUDA that is the cluster shape of each kernel.
    ///
    /// The core replaces one captured graph with another only if their descriptions are equal, and
    /// never if one is `None`. By default there is nothing to describe.
    ///
    /// # Safety
    ///
    /// Both are live, and no other thread is using the graph.
    unsafe fn fixed_attributes(
        &self,
        _context: RawContext,
        _graph: RawGraph,
    ) -> Result<Option<Vec<u32>>> {
        Ok(Some(Vec::new()))
    }

    /// Counts a graph's copies and allocations, so that the core can report other libraries'
    /// mistakes. By default it finds none.
    ///
    /// # Safety
    ///
    /// Both are live, and no other thread is using the graph.
    unsafe fn graph_memory(&self, _context: RawContext, _graph: RawGraph) -> Result<GraphMemory> {
        Ok(GraphMemory::default())
    }

    /// Destroys a graph; executable graphs made from it live on. It is gone even if this fails.
    ///
    /// # Safety
    ///
    /// The graph is live, and is not used again.
    unsafe fn destroy_graph(&self, _graph: RawGraph) -> Result<()> {
        Ok(())
    }

    /// Makes an executable graph, and leaves `graph` as it was. If graphs can allocate, each launch
    /// should first free what the last one allocated and nobody has freed.
    ///
    /// # Safety
    ///
    /// Both are live, and no other thread is using the graph.
    unsafe fn instantiate(
        &self,
        _context: RawContext,
        _graph: RawGraph,
        _priority: GraphPriority,
    ) -> Result<RawExec> {
        Err(Error::unsupported("instantiate", "graph capture"))
    }

    /// Gives an executable graph the arguments of `graph`, or returns `false` if it cannot. Pending
    /// launches keep the old arguments.
    ///
    /// # Safety
    ///
    /// All three are live, and no other thread is using either graph.
    unsafe fn update(
        &self,
        _context: RawContext,
        _exec: RawExec,
        _graph: RawGraph,
    ) -> Result<bool> {
        Ok(false)
    }

    /// Queues a launch. The launches of one executable graph run one after another, whatever their
    /// streams.
    ///
    /// # Safety
    ///
    /// Both are live, no other thread is using the graph, and the safety conditions of each call
    /// that was captured in it hold until the launch is done.
    unsafe fn launch(&self, _exec: RawExec, _stream: RawStream) -> Result<()> {
        Err(Error::unsupported("launch", "graph capture"))
    }

    /// Destroys an executable graph. It is gone even if this fails.
    ///
    /// # Safety
    ///
    /// It is live, its launches are done, and it is not used again.
    unsafe fn destroy_exec(&self, _exec: RawExec) -> Result<()> {
        Ok(())
    }
}
