//! The binding to `backend-mock`.

use std::any::Any;
use std::ffi::CStr;
use std::time::Duration;

use backend_mock::{self as sim, Code, Driver};

use super::{
    CaptureMode, CaptureStatus, Captures, DeviceInfo, Devices, EventFlags, Events, GraphPriority,
    HostFn, KernelInfo, Memory, ModuleCode, RawContext, RawEvent, RawExec, RawGate, RawGraph,
    RawKernel, RawModule, RawStream, SimulatedMemory, SimulatedWork, StreamInfo, Streams,
};
use crate::{Error, ErrorKind, Result};

pub(crate) struct MockBackend(pub(crate) Driver);

impl MockBackend {
    pub(crate) fn new(config: &sim::Config) -> Result<Self> {
        let invalid = |error: sim::Error| Error::invalid("mock", error.message().to_owned());
        Driver::new(config).map(Self).map_err(invalid)
    }
}

impl Devices for MockBackend {
    fn name(&self) -> &'static str {
        "mock"
    }

    fn device_count(&self) -> usize {
        self.0.device_count()
    }

    fn open_device(&self, ordinal: usize) -> Result<DeviceInfo> {
        self.0.open_device(ordinal).map(device_info).during("open_device")
    }

    unsafe fn synchronize_device(&self, context: RawContext) -> Result<()> {
        self.0.synchronize_context(context.sim()).during("synchronize_device")
    }

    // No context's handle is zero, so zero stands for a thread that had none.
    unsafe fn bind(&self, context: RawContext) -> Result<Option<usize>> {
        let previous = self.0.bind(context.sim()).during("bind")?.map_or(0, |context| context.0);
        Ok((previous != context.0).then_some(previous))
    }

    unsafe fn unbind(&self, previous: usize) {
        self.0.unbind((previous != 0).then_some(sim::Context(previous)));
    }

    unsafe fn split(&self, context: RawContext, count: u32) -> Result<[DeviceInfo; 2]> {
        Ok(self.0.split(context.sim(), count).during("split")?.map(device_info))
    }

    unsafe fn destroy_partition(&self, context: RawContext) -> Result<()> {
        self.0.destroy_context(context.sim()).during("destroy_partition")
    }

    unsafe fn load_module(&self, context: RawContext, _: ModuleCode<'_>) -> Result<RawModule> {
        Ok(RawModule(self.0.load_module(context.sim()).during("load_module")?.0))
    }

    unsafe fn unload_module(&self, _: RawContext, module: RawModule) -> Result<()> {
        self.0.unload_module(sim::Module(module.0)).during("unload_module")
    }

    // The mock reads no code, so it has a kernel of every name. The core checks names in PTX.
    unsafe fn find_kernel(
        &self,
        _: RawContext,
        module: RawModule,
        _: &CStr,
    ) -> Result<Option<RawKernel>> {
        Ok(Some(RawKernel(module.0)))
    }

    // The limits are a Hopper GPU's.
    unsafe fn prepare_kernel(&self, _: RawContext, _: RawKernel) -> Result<KernelInfo> {
        Ok(KernelInfo {
            parameters: None,
            max_blocks: [i32::MAX.unsigned_abs(), 65_535, 65_535],
            max_threads: [1024, 1024, 64],
            max_threads_per_block: 1024,
            max_shared_memory: 227 << 10,
        })
    }

    fn virtual_time(&self) -> Option<Duration> {
        Some(self.0.mock().now())
    }

    fn is_simulated(&self) -> bool {
        true
    }
}

impl Streams for MockBackend {
    unsafe fn create_stream(
        &self,
        context: RawContext,
        priority: i32,
        blocking: bool,
    ) -> Result<usize> {
        Ok(self.0.create_stream(context.sim(), priority, blocking).during("create_stream")?.handle)
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        self.0.destroy_stream(stream.sim()).during("destroy_stream")
    }

    unsafe fn query_stream(&self, stream: RawStream) -> Result<bool> {
        self.0.query_stream(stream.sim()).during("query_stream")
    }

    unsafe fn peek_stream(&self, stream: RawStream) -> Result<bool> {
        self.0.peek_stream(stream.sim()).during("query_stream")
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        self.0.synchronize_stream(stream.sim()).during("synchronize_stream")
    }

    unsafe fn describe_stream(&self, handle: usize) -> Result<Option<StreamInfo>> {
        let info = self.0.describe_stream(handle).during("describe_stream")?;
        Ok(info.map(|info| StreamInfo {
            device: info.device,
            context: RawContext(info.context.0),
            priority: info.priority,
            unique_id: info.id,
            blocking: info.blocking,
        }))
    }

    unsafe fn launch_host(&self, stream: RawStream, call: HostFn) -> Result<()> {
        let call = SharedHostFn(call);
        // SAFETY: the caller keeps it callable for as long as the stream or a graph can reach it.
        let function = move || unsafe { call.run() };
        self.0.launch_host(stream.sim(), function).during("launch_host")
    }

    unsafe fn simulate(&self, stream: RawStream, work: SimulatedWork<'_>) -> Result<()> {
        let (stream, SimulatedWork { name, duration, body, module }) = (stream.sim(), work);
        if body.is_none() && module.is_none() {
            return self.0.delay(stream, duration).during("simulate");
        }
        let run = move |memory: &mut sim::DeviceMemory<'_>| {
            body.as_ref().map_or(Ok(()), |body| body(memory))
        };
        // SAFETY: the caller leaves alone the pinned memory that the kernel touches.
        unsafe {
            match module {
                Some(module) => {
                    self.0.launch_from_module(stream, sim::Module(module.0), name, duration, run)
                }
                None => self.0.launch_kernel(stream, name, duration, run),
            }
        }
        .during("simulate")
    }

    unsafe fn close_gate(&self, stream: RawStream, this_thread: bool) -> Result<RawGate> {
        Ok(RawGate(self.0.close_gate(stream.sim(), this_thread).during("close_gate")?.0))
    }

    unsafe fn open_gate(&self, gate: RawGate) {
        self.0.open_gate(sim::Gate(gate.0));
    }
}

impl Events for MockBackend {
    unsafe fn create_event(&self, context: RawContext, flags: EventFlags) -> Result<RawEvent> {
        Ok(RawEvent(self.0.create_event(context.sim(), flags.timed).during("create_event")?.0))
    }

    unsafe fn destroy_event(&self, _: RawContext, event: RawEvent) -> Result<()> {
        self.0.destroy_event(event.sim()).during("destroy_event")
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        self.0.record_event(event.sim(), stream.sim()).during("record_event")
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        self.0.wait_event(stream.sim(), event.sim()).during("wait_event")
    }

    unsafe fn query_event(&self, _: RawContext, event: RawEvent) -> Result<bool> {
        self.0.query_event(event.sim()).during("query_event")
    }

    unsafe fn peek_event(&self, _: RawContext, event: RawEvent) -> Result<bool> {
        self.0.peek_event(event.sim()).during("query_event")
    }

    unsafe fn synchronize_event(&self, _: RawContext, event: RawEvent) -> Result<()> {
        self.0.synchronize_event(event.sim()).during("synchronize_event")
    }

    unsafe fn elapsed(
        &self,
        _: RawContext,
        start: RawEvent,
        end: RawEvent,
    ) -> Result<Option<Duration>> {
        self.0.elapsed(start.sim(), end.sim()).during("elapsed")
    }
}

impl Memory for MockBackend {
    unsafe fn alloc(&self, stream: RawStream, bytes: usize) -> Result<u64> {
        self.0.alloc(stream.sim(), bytes).during("alloc")
    }

    unsafe fn free(&self, stream: RawStream, address: u64) -> Result<()> {
        self.0.free(stream.sim(), address).during("free")
    }

    unsafe fn trim_memory(&self, context: RawContext) -> Result<()> {
        self.0.trim_memory(context.sim()).during("trim_memory")
    }

    unsafe fn alloc_pinned(&self, context: RawContext, bytes: usize) -> Result<*mut u8> {
        self.0.alloc_pinned(context.sim(), bytes).during("alloc_pinned")
    }

    unsafe fn free_pinned(&self, context: RawContext, memory: *mut u8, _: usize) -> Result<()> {
        // SAFETY: the caller promises that nothing uses the memory any more.
        unsafe { self.0.free_pinned(context.sim(), memory) }.during("free_pinned")
    }

    unsafe fn copy(&self, stream: RawStream, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller makes no access that conflicts with the copy until it is done.
        unsafe { self.0.copy(stream.sim(), from, to, bytes) }.during("copy")
    }

    unsafe fn fill(
        &self,
        stream: RawStream,
        address: u64,
        pattern: &[u8],
        stride: usize,
        count: usize,
    ) -> Result<()> {
        self.0.fill(stream.sim(), address, pattern, stride, count).during("fill")
    }
}

impl Captures for MockBackend {
    fn exchange_capture_mode(&self, mode: CaptureMode) -> CaptureMode {
        match self.0.exchange_capture_mode(mode.sim()) {
            sim::CaptureMode::Global => CaptureMode::Global,
            sim::CaptureMode::ThreadLocal => CaptureMode::ThreadLocal,
            sim::CaptureMode::Relaxed => CaptureMode::Relaxed,
        }
    }

    unsafe fn capture_status(&self, stream: RawStream) -> Result<(CaptureStatus, u64)> {
        Ok(match self.0.capture_status(stream.sim()).during("capture_status")? {
            sim::CaptureStatus::None => (CaptureStatus::None, 0),
            sim::CaptureStatus::Active(id) => (CaptureStatus::Active, id),
            sim::CaptureStatus::Invalidated => (CaptureStatus::Invalidated, 0),
        })
    }

    unsafe fn begin_capture(&self, stream: RawStream, mode: CaptureMode) -> Result<()> {
        self.0.begin_capture(stream.sim(), mode.sim()).during("begin_capture")
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        Ok(RawGraph(self.0.end_capture(stream.sim()).during("end_capture")?.0))
    }

    unsafe fn retain_in_capture(
        &self,
        stream: RawStream,
        value: Box<dyn Any + Send>,
    ) -> Result<()> {
        self.0.retain_in_capture(stream.sim(), value).during("retain_in_capture")
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        self.0.destroy_graph(sim::Graph(graph.0)).during("destroy_graph")
    }

    unsafe fn instantiate(
        &self,
        context: RawContext,
        graph: RawGraph,
        priority: GraphPriority,
    ) -> Result<RawExec> {
        let priority = match priority {
            GraphPriority::OfLaunch => sim::GraphPriority::OfLaunch,
            GraphPriority::AsCaptured => sim::GraphPriority::AsCaptured,
            GraphPriority::AtLeast(level) => sim::GraphPriority::AtLeast(level),
        };
        let exec = self.0.instantiate(context.sim(), sim::Graph(graph.0), priority);
        Ok(RawExec(exec.during("instantiate")?.0))
    }

    unsafe fn update(&self, _: RawContext, exec: RawExec, graph: RawGraph) -> Result<bool> {
        self.0.update(sim::Exec(exec.0), sim::Graph(graph.0)).during("update")
    }

    unsafe fn launch(&self, exec: RawExec, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.0.launch_graph(sim::Exec(exec.0), stream.sim()) }.during("launch")
    }

    unsafe fn destroy_exec(&self, exec: RawExec) -> Result<()> {
        self.0.destroy_exec(sim::Exec(exec.0)).during("destroy_exec")
    }
}

impl SimulatedMemory for sim::DeviceMemory<'_> {
    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<()> {
        sim::DeviceMemory::read(self, address, bytes).during("read")
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        sim::DeviceMemory::write(self, address, bytes).during("write")
    }
}

struct SharedHostFn(HostFn);

// SAFETY: a host function's argument may be used from any thread.
unsafe impl Send for SharedHostFn {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedHostFn {}

impl SharedHostFn {
    /// # Safety
    ///
    /// The function may still be called with its argument.
    unsafe fn run(&self) {
        // SAFETY: the caller's duty.
        unsafe { (self.0.function)(self.0.data) }
    }
}

/// A value's counterpart in the mock. Not `From`, as that would be part of the public API.
trait ToSim<T> {
    fn sim(self) -> T;
}

impl ToSim<sim::Context> for RawContext {
    fn sim(self) -> sim::Context {
        sim::Context(self.0)
    }
}

impl ToSim<sim::Stream> for RawStream {
    fn sim(self) -> sim::Stream {
        sim::Stream { context: self.context.sim(), handle: self.handle }
    }
}

impl ToSim<sim::Event> for RawEvent {
    fn sim(self) -> sim::Event {
        sim::Event(self.0)
    }
}

impl ToSim<sim::CaptureMode> for CaptureMode {
    fn sim(self) -> sim::CaptureMode {
        match self {
            Self::Global => sim::CaptureMode::Global,
            Self::ThreadLocal => sim::CaptureMode::ThreadLocal,
            Self::Relaxed => sim::CaptureMode::Relaxed,
        }
    }
}

fn device_info(info: sim::ContextInfo) -> DeviceInfo {
    DeviceInfo {
        context: RawContext(info.context.0),
        name: "Mock GPU".to_owned(),
        priorities: info.priorities,
        memory: info.memory,
        multiprocessors: info.multiprocessors,
        default_streams: !info.is_partition,
    }
}

trait During<T> {
    /// Translates a failure of `operation`.
    fn during(self, operation: &'static str) -> Result<T>;
}

impl<T> During<T> for sim::Result<T> {
    fn during(self, operation: &'static str) -> Result<T> {
        self.map_err(|cause| {
            let (kind, help) = classify(cause.code());
            let mut error = Error::new(kind, operation, cause.to_string());
            if let Some(number) = cause.code().number() {
                error = error.with_code(number);
            }
            if let Some(help) = help {
                error = error.with_help(help);
            }
            error
        })
    }
}

fn classify(code: Code) -> (ErrorKind, Option<&'static str>) {
    let (kind, help) = match code {
        Code::InvalidValue => return (ErrorKind::InvalidArgument, None),
        Code::IllegalState | Code::CaptureMerge | Code::CapturedEvent => {
            return (ErrorKind::Capture, None);
        }
        Code::OutOfMemory => {
            (ErrorKind::OutOfMemory, "free some memory, or raise the limit in the mock's `Config`")
        }
        Code::InvalidDevice => (ErrorKind::NoDevice, "add devices with `Config::devices`"),
        Code::NotReady => (ErrorKind::Busy, "synchronise the events first"),
        Code::IllegalAddress | Code::LaunchFailed => {
            (ErrorKind::DeviceFault, "the device runs nothing more; make a new mock")
        }
        Code::NotPermitted => (ErrorKind::Callback, "hand the call to another thread"),
        Code::CaptureUnsupported => {
            (ErrorKind::Capture, "make the call before the capture begins or after it ends")
        }
        Code::CaptureUnmatched => (ErrorKind::Capture, "end it on the stream where it began"),
        Code::CaptureIsolation => {
            (ErrorKind::Capture, "wait for the event before the capture begins")
        }
        Code::CaptureImplicit => {
            (ErrorKind::Capture, "use a non-blocking stream instead of the default or blocking one")
        }
        Code::CaptureInvalidated => {
            (ErrorKind::CaptureFailed, "look for the first call that failed during the capture")
        }
        Code::CaptureUnjoined => {
            (ErrorKind::CaptureFailed, "make the capturing stream wait for each stream it forked")
        }
        Code::CaptureWrongThread => {
            (ErrorKind::WrongThread, "end it on the thread that began it, or use relaxed mode")
        }
        Code::Deadlock => (ErrorKind::Deadlock, "open the gate before waiting"),
        _ => return (ErrorKind::Driver, None),
    };
    (kind, Some(help))
}
