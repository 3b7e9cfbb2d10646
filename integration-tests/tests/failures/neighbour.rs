//! Another library in the process, which calls the driver itself.

use std::sync::Arc;

use anyhow::Result;
use backend_mock as sim;
use cudarc::driver::{CudaContext, result as cu, sys};
use stream_core::mock::Mock;
use stream_core::{CaptureMode, Device, cudarc_0_19};

#[derive(Clone)]
pub(crate) enum Neighbour {
    Mock(sim::Driver, sim::Context),
    Cuda(Arc<CudaContext>),
}

/// One of the neighbour's objects, which is destroyed with this.
pub(crate) struct Owned {
    pub(crate) raw: usize,
    is_stream: bool,
    neighbour: Neighbour,
}

impl Neighbour {
    pub(crate) fn new(device: &Device, mock: Option<&Mock>) -> Result<Self> {
        let Some(mock) = mock else { return Ok(Self::Cuda(cudarc_0_19::context(device)?)) };
        // SAFETY: it destroys only its own objects, and captures only when a test asks it to.
        let driver = unsafe { sim::Driver::of(mock) };
        let context = driver.open_device(device.ordinal())?.context;
        Ok(Self::Mock(driver, context))
    }

    /// The handle of a new, non-blocking stream.
    pub(crate) fn create_stream(&self, level: i32) -> Result<usize> {
        Ok(match self {
            Self::Mock(driver, context) => driver.create_stream(*context, level, false)?.handle,
            Self::Cuda(context) => {
                context.bind_to_thread()?;
                cu::stream::create_with_priority(cu::stream::StreamKind::NonBlocking, -level)?
                    as usize
            }
        })
    }

    pub(crate) fn stream(&self, level: i32) -> Result<Owned> {
        Ok(Owned { raw: self.create_stream(level)?, is_stream: true, neighbour: self.clone() })
    }

    /// An event that was never recorded.
    pub(crate) fn event(&self) -> Result<Owned> {
        let raw = match self {
            Self::Mock(driver, context) => driver.create_event(*context, false)?.0,
            Self::Cuda(context) => {
                context.bind_to_thread()?;
                cu::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)? as usize
            }
        };
        Ok(Owned { raw, is_stream: false, neighbour: self.clone() })
    }

    /// Captures what `body` queues on a stream and, if it succeeds, runs the graph to its end.
    ///
    /// # Safety
    ///
    /// `handle` is a live stream's.
    pub(crate) unsafe fn capture_and_run(
        &self,
        handle: usize,
        mode: CaptureMode,
        body: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::Mock(driver, context) => {
                let stream = sim::Stream { context: *context, handle };
                let mode = match mode {
                    CaptureMode::Global => sim::CaptureMode::Global,
                    CaptureMode::Relaxed => sim::CaptureMode::Relaxed,
                    _ => sim::CaptureMode::ThreadLocal,
                };
                driver.begin_capture(stream, mode)?;
                let outcome = body();
                let graph = driver.end_capture(stream)?;
                if outcome.is_ok() {
                    let exec = driver.instantiate(*context, graph, sim::GraphPriority::OfLaunch)?;
                    // SAFETY: the library ties all that the graph uses to it.
                    unsafe { driver.launch_graph(exec, stream) }?;
                    driver.synchronize_stream(stream)?;
                    driver.destroy_exec(exec)?;
                }
                driver.destroy_graph(graph)?;
                outcome
            }
            // SAFETY: the stream is live, and the library ties all that the graph uses to it.
            Self::Cuda(context) => unsafe {
                use sys::CUstreamCaptureMode as Mode;
                let stream = handle as sys::CUstream;
                let mode = match mode {
                    CaptureMode::Global => Mode::CU_STREAM_CAPTURE_MODE_GLOBAL,
                    CaptureMode::Relaxed => Mode::CU_STREAM_CAPTURE_MODE_RELAXED,
                    _ => Mode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
                };
                context.bind_to_thread()?;
                cu::stream::begin_capture(stream, mode)?;
                let outcome = body();
                let graph = cu::stream::end_capture(stream)?;
                if outcome.is_ok() {
                    let exec = cu::graph::instantiate(graph, sys::CUgraphInstantiate_flags(0))?;
                    cu::graph::launch(exec, stream)?;
                    cu::stream::synchronize(stream)?;
                    cu::graph::exec_destroy(exec)?;
                }
                cu::graph::destroy(graph)?;
                outcome
            },
        }
    }
}

impl Drop for Owned {
    // The sweep makes these calls fail. The mock destroys the object all the same, and counts
    // leaks.
    fn drop(&mut self) {
        let handle = self.raw;
        match (&self.neighbour, self.is_stream) {
            (Neighbour::Mock(driver, context), true) => {
                _ = driver.destroy_stream(sim::Stream { context: *context, handle });
            }
            (Neighbour::Mock(driver, _), false) => _ = driver.destroy_event(sim::Event(handle)),
            // SAFETY: it is the neighbour's own, and no borrow outlives its owner.
            (Neighbour::Cuda(_), true) => _ = unsafe { cu::stream::destroy(handle as _) },
            // SAFETY: likewise.
            (Neighbour::Cuda(_), false) => _ = unsafe { cu::event::destroy(handle as _) },
        }
    }
}
