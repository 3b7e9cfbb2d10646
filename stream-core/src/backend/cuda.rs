//! The binding to `backend-cuda`.
//!
//! It only translates. Each `backend-cuda` method asks no more of its caller than the trait method
//! that calls it, and every [`RawContext`] that the core passes in is one that this file gave out.
//! Priorities change sign: greater is more urgent in the core, and less urgent in CUDA.

use std::any::Any;
use std::ffi::CStr;
use std::time::Duration;

use backend_cuda as cuda;
use smallvec::SmallVec;

use super::INLINE_ARGUMENTS;
use super::{
    CaptureMode, CaptureStatus, Captures, DeviceInfo, Devices, EventFlags, Events, GraphPriority,
    HostFn, KernelInfo, KernelLaunch, Memory, ModuleCode, RawContext, RawEvent, RawExec, RawGate,
    RawGraph, RawKernel, RawModule, RawStream, StreamInfo, Streams,
};
use crate::{Error, ErrorKind, Result};

/// The system's CUDA driver.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CudaBackend(&'static cuda::Driver);

impl CudaBackend {
    /// Loads the driver, or says why it cannot and what to do.
    pub(crate) fn load() -> Result<Self> {
        cuda::Driver::load().map(Self).map_err(error)
    }

    /// The `CUcontext` that [`Devices::bind`] makes current for `context`, which must be one that
    /// this backend gave out.
    #[inline]
    #[cfg(feature = "cudarc_0_19")]
    pub(crate) fn driver_context(context: RawContext) -> usize {
        to_context(context).driver_handle()
    }
}

impl Devices for CudaBackend {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn device_count(&self) -> usize {
        self.0.device_count()
    }

    fn open_device(&self, ordinal: usize) -> Result<DeviceInfo> {
        self.0.open_device(ordinal).map(device_info).map_err(error)
    }

    unsafe fn synchronize_device(&self, context: RawContext) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.synchronize_context(to_context(context)) }.map_err(error)
    }

    #[inline]
    unsafe fn bind(&self, context: RawContext) -> Result<Option<usize>> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.bind(to_context(context)) }.map_err(error)
    }

    fn binding(&self) -> Option<usize> {
        self.0.binding().ok()
    }

    #[inline]
    unsafe fn unbind(&self, previous: usize) {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.unbind(previous) }
    }

    unsafe fn split(&self, context: RawContext, count: u32) -> Result<[DeviceInfo; 2]> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.split(to_context(context), count) }
            .map(|parts| parts.map(device_info))
            .map_err(error)
    }

    unsafe fn destroy_partition(&self, context: RawContext) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.destroy_partition(to_context(context)) }.map_err(error)
    }

    unsafe fn load_module(&self, context: RawContext, code: ModuleCode<'_>) -> Result<RawModule> {
        let image = match code {
            ModuleCode::Ptx(text) => text.to_bytes_with_nul(),
            ModuleCode::CudaBinary(bytes) => bytes,
        };
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.load_module(to_context(context), image) }
            .map(|module| RawModule(module.0))
            .map_err(error)
    }

    unsafe fn unload_module(&self, context: RawContext, module: RawModule) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.unload_module(to_context(context), cuda::Module(module.0)) }.map_err(error)
    }

    unsafe fn kernel_names(
        &self,
        context: RawContext,
        module: RawModule,
    ) -> Result<Option<Vec<String>>> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.function_names(to_context(context), cuda::Module(module.0)) }.map_err(error)
    }

    unsafe fn find_kernel(
        &self,
        context: RawContext,
        module: RawModule,
        name: &CStr,
    ) -> Result<Option<RawKernel>> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.find_function(to_context(context), cuda::Module(module.0), name) }
            .map(|function| function.map(|function| RawKernel(function.0)))
            .map_err(error)
    }

    unsafe fn prepare_kernel(&self, context: RawContext, kernel: RawKernel) -> Result<KernelInfo> {
        // SAFETY: the caller's duties are the same.
        let info =
            unsafe { self.0.prepare_function(to_context(context), cuda::Function(kernel.0)) }
                .map_err(error)?;
        Ok(KernelInfo {
            parameters: info.parameters,
            max_blocks: info.max_blocks,
            max_threads: info.max_threads,
            max_threads_per_block: info.max_threads_per_block,
            max_shared_memory: info.max_shared_memory,
        })
    }
}

impl Streams for CudaBackend {
    unsafe fn create_stream(
        &self,
        context: RawContext,
        priority: i32,
        blocking: bool,
    ) -> Result<usize> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.create_stream(to_context(context), flip(priority), blocking) }
            .map(|stream| stream.handle)
            .map_err(error)
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.destroy_stream(to_stream(stream)) }.map_err(error)
    }

    #[inline]
    unsafe fn query_stream(&self, stream: RawStream) -> Result<bool> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.query_stream(to_stream(stream)) }.map_err(error)
    }

    #[inline]
    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.synchronize_stream(to_stream(stream)) }.map_err(error)
    }

    unsafe fn describe_stream(&self, handle: usize) -> Result<Option<StreamInfo>> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.describe_stream(handle) }.map(|info| info.map(stream_info)).map_err(error)
    }

    #[inline]
    unsafe fn launch_host(&self, stream: RawStream, call: HostFn) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.launch_host(to_stream(stream), call.function, call.data) }.map_err(error)
    }

    #[inline]
    unsafe fn launch_kernel(&self, stream: RawStream, launch: &KernelLaunch<'_>) -> Result<()> {
        let KernelLaunch { kernel, grid, arguments } = launch;
        let mut pointers = SmallVec::<[_; INLINE_ARGUMENTS]>::new();
        pointers.extend(arguments.iter().map(|argument| argument.bytes().as_ptr().cast()));
        let launch = cuda::Launch {
            function: cuda::Function(kernel.0),
            blocks: grid.blocks(),
            threads: grid.threads(),
            shared_memory: grid.shared_memory_bytes(),
            arguments: &pointers,
        };
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.launch_kernel(to_stream(stream), &launch) }.map_err(error)
    }

    unsafe fn close_gate(&self, stream: RawStream, _this_thread: bool) -> Result<RawGate> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.close_gate(to_stream(stream)) }
            .map(|gate| RawGate(gate.into_raw()))
            .map_err(error)
    }

    unsafe fn open_gate(&self, gate: RawGate) {
        // SAFETY: the gate came from `close_gate`, and is not used again.
        unsafe { cuda::Gate::from_raw(gate.0) }.open();
    }
}

impl Events for CudaBackend {
    unsafe fn create_event(&self, context: RawContext, flags: EventFlags) -> Result<RawEvent> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.create_event(to_context(context), flags.timed, flags.sleeping) }
            .map(|event| RawEvent(event.0))
            .map_err(error)
    }

    unsafe fn destroy_event(&self, context: RawContext, event: RawEvent) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.destroy_event(to_context(context), cuda::Event(event.0)) }.map_err(error)
    }

    #[inline]
    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.record_event(cuda::Event(event.0), to_stream(stream)) }.map_err(error)
    }

    #[inline]
    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.wait_event(to_stream(stream), cuda::Event(event.0)) }.map_err(error)
    }

    #[inline]
    unsafe fn query_event(&self, context: RawContext, event: RawEvent) -> Result<bool> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.query_event(to_context(context), cuda::Event(event.0)) }.map_err(error)
    }

    #[inline]
    unsafe fn synchronize_event(&self, context: RawContext, event: RawEvent) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.synchronize_event(to_context(context), cuda::Event(event.0)) }
            .map_err(error)
    }

    unsafe fn elapsed(
        &self,
        context: RawContext,
        start: RawEvent,
        end: RawEvent,
    ) -> Result<Option<Duration>> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.elapsed(to_context(context), cuda::Event(start.0), cuda::Event(end.0)) }
            .map_err(error)
    }
}

impl Memory for CudaBackend {
    #[inline]
    unsafe fn alloc(&self, stream: RawStream, bytes: usize) -> Result<u64> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.alloc(to_stream(stream), bytes) }.map_err(error)
    }

    #[inline]
    unsafe fn free(&self, stream: RawStream, address: u64) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.free(to_stream(stream), address) }.map_err(error)
    }

    unsafe fn trim_memory(&self, context: RawContext) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.trim_memory(to_context(context)) }.map_err(error)
    }

    unsafe fn alloc_pinned(&self, context: RawContext, bytes: usize) -> Result<*mut u8> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.alloc_pinned(to_context(context), bytes) }.map_err(error)
    }

    unsafe fn free_pinned(
        &self,
        context: RawContext,
        memory: *mut u8,
        _bytes: usize,
    ) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.free_pinned(to_context(context), memory) }.map_err(error)
    }

    #[inline]
    unsafe fn copy(&self, stream: RawStream, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.copy(to_stream(stream), from, to, bytes) }.map_err(error)
    }

    #[inline]
    unsafe fn fill(
        &self,
        stream: RawStream,
        address: u64,
        pattern: &[u8],
        stride: usize,
        count: usize,
    ) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.fill(to_stream(stream), address, pattern, stride, count) }.map_err(error)
    }
}

impl Captures for CudaBackend {
    #[inline]
    fn exchange_capture_mode(&self, mode: CaptureMode) -> CaptureMode {
        match self.0.exchange_capture_mode(to_mode(mode)) {
            Some(cuda::CaptureMode::Global) => CaptureMode::Global,
            Some(cuda::CaptureMode::ThreadLocal) => CaptureMode::ThreadLocal,
            Some(cuda::CaptureMode::Relaxed) => CaptureMode::Relaxed,
            // Nothing changed, so undoing it should leave the mode that threads start in.
            None => CaptureMode::Global,
        }
    }

    #[inline]
    unsafe fn capture_status(&self, stream: RawStream) -> Result<(CaptureStatus, u64)> {
        // SAFETY: the caller's duties are the same.
        Ok(match unsafe { self.0.capture_status(to_stream(stream)) }.map_err(error)? {
            cuda::CaptureStatus::None => (CaptureStatus::None, 0),
            cuda::CaptureStatus::Active { id } => (CaptureStatus::Active, id),
            cuda::CaptureStatus::Invalidated => (CaptureStatus::Invalidated, 0),
        })
    }

    unsafe fn begin_capture(&self, stream: RawStream, mode: CaptureMode) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.begin_capture(to_stream(stream), to_mode(mode)) }.map_err(error)
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.end_capture(to_stream(stream)) }
            .map(|graph| RawGraph(graph.0))
            .map_err(error)
    }

    unsafe fn retain_in_capture(
        &self,
        stream: RawStream,
        value: Box<dyn Any + Send>,
    ) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.retain_in_capture(to_stream(stream), value) }.map_err(error)
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.destroy_graph(cuda::Graph(graph.0)) }.map_err(error)
    }

    unsafe fn instantiate(
        &self,
        context: RawContext,
        graph: RawGraph,
        priority: GraphPriority,
    ) -> Result<RawExec> {
        // SAFETY: the caller's duties are the same.
        unsafe {
            self.0.instantiate(to_context(context), cuda::Graph(graph.0), to_priority(priority))
        }
        .map(|exec| RawExec(exec.0))
        .map_err(error)
    }

    unsafe fn update(&self, context: RawContext, exec: RawExec, graph: RawGraph) -> Result<bool> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.update(to_context(context), cuda::Exec(exec.0), cuda::Graph(graph.0)) }
            .map_err(error)
    }

    #[inline]
    unsafe fn launch(&self, exec: RawExec, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.launch(cuda::Exec(exec.0), to_stream(stream)) }.map_err(error)
    }

    unsafe fn destroy_exec(&self, exec: RawExec) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.0.destroy_exec(cuda::Exec(exec.0)) }.map_err(error)
    }
}

#[inline]
fn to_context(context: RawContext) -> cuda::Context {
    // SAFETY: the core gives a backend only that backend's contexts, and this one makes each of
    // them with `to_raw`.
    unsafe { cuda::Context::from_raw(context.0) }
}

#[inline]
fn to_stream(stream: RawStream) -> cuda::Stream {
    cuda::Stream { context: to_context(stream.context), handle: stream.handle }
}

#[inline]
fn to_mode(mode: CaptureMode) -> cuda::CaptureMode {
    match mode {
        CaptureMode::Global => cuda::CaptureMode::Global,
        CaptureMode::ThreadLocal => cuda::CaptureMode::ThreadLocal,
        CaptureMode::Relaxed => cuda::CaptureMode::Relaxed,
    }
}

fn to_priority(priority: GraphPriority) -> cuda::GraphPriority {
    match priority {
        GraphPriority::OfLaunch => cuda::GraphPriority::OfLaunch,
        GraphPriority::AsCaptured => cuda::GraphPriority::AsCaptured,
        GraphPriority::AtLeast(level) => cuda::GraphPriority::AtLeast(flip(level)),
    }
}

/// Turns one side's priority level into the other's.
fn flip(level: i32) -> i32 {
    level.saturating_neg()
}

fn device_info(info: cuda::DeviceInfo) -> DeviceInfo {
    DeviceInfo {
        context: RawContext(info.context.to_raw()),
        name: info.name,
        priorities: flip(info.least_urgent)..=flip(info.most_urgent),
        memory: info.memory,
        multiprocessors: info.multiprocessors,
        default_streams: info.default_streams,
    }
}

fn stream_info(info: cuda::StreamInfo) -> StreamInfo {
    StreamInfo {
        device: info.context.ordinal(),
        context: RawContext(info.context.to_raw()),
        priority: flip(info.priority),
        unique_id: info.unique_id,
        blocking: info.blocking,
    }
}

#[cold]
#[inline(never)]
fn error(theirs: cuda::Error) -> Error {
    use cuda::ErrorKind as Cuda;

    let kind = match theirs.kind() {
        Cuda::DriverNotFound => ErrorKind::DriverNotFound,
        Cuda::DriverStub => ErrorKind::DriverStub,
        Cuda::DriverTooOld | Cuda::MissingSymbol => ErrorKind::DriverTooOld,
        Cuda::NoDevice => ErrorKind::NoDevice,
        Cuda::Unsupported => ErrorKind::Unsupported,
        Cuda::InvalidArgument => ErrorKind::InvalidArgument,
        Cuda::OutOfMemory => ErrorKind::OutOfMemory,
        Cuda::NotReady => ErrorKind::Busy,
        Cuda::Capture => ErrorKind::Capture,
        Cuda::CaptureFailed => ErrorKind::CaptureFailed,
        Cuda::WrongThread => ErrorKind::WrongThread,
        Cuda::DeviceFault => ErrorKind::DeviceFault,
        _ => ErrorKind::Driver,
    };
    let mut ours = Error::new(kind, theirs.operation(), theirs.message().to_owned());
    if let Some(code) = theirs.code() {
        ours = ours.with_code(code);
    }
    if let Some(help) = theirs.help() {
        ours = ours.with_help(help);
    }
    ours
}
