//! The backend traits, in terms of the driver's own methods.
//!
//! Those stay apart because few of them are unsafe, which suits tests that play another library.

use std::any::Any;
use std::ffi::CStr;
use std::ops::Range;
use std::time::Duration;

use stream_core_types::{
    Backend, CaptureMode, CaptureStatus, Captures, Copy2d, DeviceInfo, Devices, EventFlags, Events,
    GraphMemory, GraphPriority, Grid, HostFn, KernelInfo, Memory, MemoryUsage, ModuleCode,
    NodeEdge, NodeWork, RawContext, RawEvent, RawExec, RawGate, RawGraph, RawKernel, RawModule,
    RawNode, RawStream, Result, SimulatedWork, StreamInfo, Streams,
};

use crate::Driver;

/// Implements unsafe trait methods that each make one call of the driver's own.
///
/// ```text
/// fn method(parameters) -> Output;
/// fn method(parameters) -> Output = driver_method(arguments).convert();
/// ```
///
/// The first form calls the driver's method of the same name, with the same arguments. A row is
/// sound only if the driver's method requires no more of its caller than the trait's method does.
macro_rules! forward {
    ($(
        fn $name:ident($($parameter:tt: $type:ty),* $(,)?) $(-> $output:ty)?
            $(= $($method:ident($($argument:expr),*)).+)?;
    )*) => {$(
        #[allow(unused_unsafe, reason = "most of the driver's methods are safe")]
        unsafe fn $name(&self, $($parameter: $type),*) $(-> $output)? {
            // SAFETY: the caller meets the trait method's conditions, which cover the driver's.
            unsafe { forward!(@call self, $name($($parameter),*) $($(.$method($($argument),*))+)?) }
        }
    )*};
    (@call $self:ident, $name:ident $arguments:tt) => { $self.$name $arguments };
    (@call $self:ident, $name:ident $arguments:tt $($calls:tt)+) => { $self $($calls)+ };
}

// SAFETY: the simulation runs each stream's work in order, reports work as done only once it has
// run, and drops the work of a device that has faulted.
unsafe impl Backend for Driver {}

impl Devices for Driver {
    forward! {
        fn synchronize_device(context: RawContext) -> Result<()> = synchronize_context(context);
        fn split(context: RawContext, count: u32) -> Result<[DeviceInfo; 2]>;
        fn destroy_partition(context: RawContext) -> Result<()> = destroy_context(context);
        fn load_module(context: RawContext, code: ModuleCode<'_>) -> Result<RawModule>;
        fn find_kernel(_: RawContext, module: RawModule, name: &CStr) -> Result<Option<RawKernel>>
            = find_kernel(module, name);
        fn find_variable(_: RawContext, module: RawModule, name: &CStr)
            -> Result<Option<Range<u64>>> = find_variable(module, name);
        fn prepare_kernel(_: RawContext, kernel: RawKernel) -> Result<KernelInfo>
            = kernel_info(kernel);
        fn blocks_per_multiprocessor(_: RawContext, kernel: RawKernel, grid: &Grid) -> Result<u32>
            = blocks_per_multiprocessor(kernel, grid);
        fn unload_module(_: RawContext, module: RawModule) -> Result<()> = unload_module(module);
    }

    fn name(&self) -> &'static str {
        "mock"
    }

    fn device_count(&self) -> usize {
        self.mock().world.lock().config.devices
    }

    fn open_device(&self, ordinal: usize) -> Result<DeviceInfo> {
        self.open_device(ordinal)
    }

    // No context's handle is zero, so zero stands for a thread that had none.
    unsafe fn bind(&self, context: RawContext) -> Result<Option<usize>> {
        let previous = self.bind(context)?.map_or(0, |context| context.0);
        Ok((previous != context.0).then_some(previous))
    }

    unsafe fn unbind(&self, previous: usize) {
        self.unbind((previous != 0).then_some(RawContext(previous)));
    }

    fn virtual_time(&self) -> Option<Duration> {
        Some(self.mock().now())
    }

    fn has_stalled(&self, waited: Duration) -> bool {
        self.mock().world.lock().patience_left(waited).is_err()
    }

    fn is_simulated(&self) -> bool {
        true
    }
}

impl Streams for Driver {
    forward! {
        fn create_stream(context: RawContext, priority: i32, blocking: bool) -> Result<usize>
            = create_stream(context, priority, blocking).map(|stream| stream.handle);
        fn destroy_stream(stream: RawStream) -> Result<()>;
        fn query_stream(stream: RawStream) -> Result<bool>;
        fn peek_stream(stream: RawStream) -> Result<bool>;
        fn synchronize_stream(stream: RawStream) -> Result<()>;
        fn describe_stream(handle: usize) -> Result<Option<StreamInfo>>;
        fn launch_host(stream: RawStream, call: HostFn) -> Result<()>
            = launch_host(stream, call.into_closure());
        fn simulate(stream: RawStream, work: SimulatedWork<'_>) -> Result<()>;
        fn close_gate(stream: RawStream, this_thread: bool) -> Result<RawGate>;
        fn open_gate(gate: RawGate);
    }
}

impl Events for Driver {
    forward! {
        fn create_event(context: RawContext, flags: EventFlags) -> Result<RawEvent>
            = create_event(context, flags.timed);
        fn destroy_event(_: RawContext, event: RawEvent) -> Result<()> = destroy_event(event);
        fn record_event(event: RawEvent, stream: RawStream) -> Result<()>;
        fn wait_event(stream: RawStream, event: RawEvent) -> Result<()>;
        fn query_event(_: RawContext, event: RawEvent) -> Result<bool> = query_event(event);
        fn peek_event(_: RawContext, event: RawEvent) -> Result<bool> = peek_event(event);
        fn synchronize_event(_: RawContext, event: RawEvent) -> Result<()>
            = synchronize_event(event);
        fn elapsed(_: RawContext, start: RawEvent, end: RawEvent) -> Result<Option<Duration>>
            = elapsed(start, end);
    }
}

impl Memory for Driver {
    forward! {
        fn alloc(stream: RawStream, bytes: usize) -> Result<u64>;
        fn free(stream: RawStream, address: u64) -> Result<()>;
        fn trim_memory(context: RawContext) -> Result<()>;
        fn memory_usage(context: RawContext) -> Result<Option<MemoryUsage>>
            = memory_usage(context).map(Some);
        fn alloc_pinned(context: RawContext, bytes: usize) -> Result<*mut u8>;
        fn free_pinned(context: RawContext, memory: *mut u8, _: usize) -> Result<()>
            = free_pinned(context, memory);
        fn copy(stream: RawStream, from: u64, to: u64, bytes: usize) -> Result<()>;
        fn copy_2d(stream: RawStream, copy: Copy2d) -> Result<()>;
        fn copy_peer(
            stream: RawStream, from: (RawContext, u64), to: (RawContext, u64), bytes: usize,
        ) -> Result<()>;
        fn fill(stream: RawStream, address: u64, pattern: &[u8], stride: usize, count: usize)
            -> Result<()>;
    }
}

impl Captures for Driver {
    forward! {
        fn capture_status(stream: RawStream) -> Result<(CaptureStatus, u64)>;
        fn begin_capture(stream: RawStream, mode: CaptureMode) -> Result<()>;
        fn end_capture(stream: RawStream) -> Result<RawGraph>;
        fn retain_in_capture(stream: RawStream, value: Box<dyn Any + Send>) -> Result<()>;
        fn capture_record(event: RawEvent, stream: RawStream) -> Result<()>;
        fn record_nodes(_: RawContext, graph: RawGraph) -> Result<Vec<(RawEvent, RawNode)>>
            = record_nodes(graph);
        fn create_graph(context: RawContext) -> Result<RawGraph>;
        fn add_node(
            context: RawContext,
            graph: RawGraph,
            work: NodeWork<'_>,
            priority: i32,
            after: &[NodeEdge],
        ) -> Result<RawNode>;
        fn patch_node(context: RawContext, exec: RawExec, node: RawNode, work: NodeWork<'_>)
            -> Result<bool>;
        fn count_nodes(graph: RawGraph) -> Result<usize>;
        fn count_captured(stream: RawStream) -> Result<usize>;
        fn fixed_attributes(_: RawContext, graph: RawGraph) -> Result<Option<Vec<u32>>>
            = fixed_attributes(graph).map(Some);
        fn graph_memory(_: RawContext, graph: RawGraph) -> Result<GraphMemory>
            = graph_memory(graph);
        fn destroy_graph(graph: RawGraph) -> Result<()>;
        fn instantiate(context: RawContext, graph: RawGraph, priority: GraphPriority)
            -> Result<RawExec>;
        fn update(_: RawContext, exec: RawExec, graph: RawGraph) -> Result<bool>
            = update(exec, graph);
        fn launch(exec: RawExec, stream: RawStream) -> Result<()> = launch_graph(exec, stream);
        fn destroy_exec(exec: RawExec) -> Result<()>;
    }

    fn exchange_capture_mode(&self, mode: CaptureMode) -> CaptureMode {
        self.exchange_capture_mode(mode)
    }
}
