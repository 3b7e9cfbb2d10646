//! Another library in the same process: raw driver calls, on the mock or on CUDA.

use backend_mock as sim;
use cudarc::driver::{CudaContext, sys};
use integration_tests::harness::unobserved;

use crate::prelude::*;

/// Like `on_both!`, for tests that also take an [`Other`].
macro_rules! beside_other {
    ($($name:ident),+ $(,)?) => {
        mod mock {$(
            #[test]
            fn $name() {
                crate::other_library::on_mock(super::$name);
            }
        )+}
        mod cuda {
            use integration_tests::harness::{on_cuda, unobserved};

            use crate::other_library::Other;
            $(
                #[test]
                #[ignore = "needs a GPU: cargo xtask test-gpu"]
                fn $name() {
                    on_cuda(|runtime| super::$name(runtime, &Other::on_cuda()?));
                }
            )+

            mod unobserved {$(
                #[test]
                #[ignore = "needs a GPU: cargo xtask test-gpu"]
                fn $name() {
                    super::on_cuda(|runtime| {
                        let other = super::Other::on_cuda()?;
                        super::unobserved(runtime, |runtime| super::super::$name(runtime, &other))
                    });
                }
            )+}
        }
    };
}
pub(crate) use beside_other;

pub(crate) fn on_mock(test: fn(&Runtime, &Other) -> Result<()>) {
    for seed in 0..3 {
        let config = Config::new().seed(seed);
        with_mock(&config, |runtime, mock| test(runtime, &Other::on_mock(mock, 0)?));
        with_mock(&config, |runtime, mock| {
            unobserved(runtime, |runtime| test(runtime, &Other::on_mock(mock, 0)?))
        });
    }
}

/// It works in a device's primary context, which it makes current. Its methods take only handles
/// and addresses that are live.
#[derive(Clone)]
pub(crate) enum Other {
    Mock(sim::Driver, sim::Context),
    Cuda { _context: Arc<CudaContext> },
}

/// Makes a CUDA call, or one that writes its result through `&mut $out`.
macro_rules! cu {
    ($out:ident => $function:ident($($argument:expr),*)) => {{
        let mut $out = Default::default();
        cu!($function($($argument),*));
        $out
    }};
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: the tests pass live handles, and results go to locals.
        unsafe { sys::$function($($argument),*) }.result()?
    };
}

fn at(context: &sim::Context, handle: usize) -> sim::Stream {
    sim::Stream { context: *context, handle }
}

impl Other {
    pub(crate) fn on_mock(mock: &Mock, ordinal: usize) -> Result<Self> {
        // SAFETY: the tests destroy, record and capture only what is this library's or lent to it.
        let driver = unsafe { sim::Driver::of(mock) };
        let context = driver.open_device(ordinal)?.context;
        driver.bind(context)?;
        Ok(Self::Mock(driver, context))
    }

    pub(crate) fn on_cuda() -> Result<Self> {
        let context = CudaContext::new(0)?;
        context.bind_to_thread()?;
        Ok(Self::Cuda { _context: context })
    }

    /// The handle of this thread's current context, or 0.
    pub(crate) fn current_context(&self) -> Result<usize> {
        Ok(match self {
            Self::Mock(driver, _) => driver.current_context().map_or(0, |context| context.0),
            Self::Cuda { .. } => cu!(out => cuCtxGetCurrent(&mut out)) as usize,
        })
    }

    /// A stream that the caller must destroy. Greater levels are more urgent.
    pub(crate) fn create_stream(&self, level: i32, blocking: bool) -> Result<usize> {
        Ok(match self {
            Self::Mock(driver, context) => driver.create_stream(*context, level, blocking)?.handle,
            Self::Cuda { .. } => {
                let flags = u32::from(!blocking);
                cu!(out => cuStreamCreateWithPriority(&mut out, flags, -level)) as usize
            }
        })
    }

    /// A non-blocking stream of normal priority, which is destroyed when dropped.
    pub(crate) fn stream(&self) -> Result<Owned> {
        Ok(self.own_stream(self.create_stream(0, false)?))
    }

    pub(crate) fn own_stream(&self, raw: usize) -> Owned {
        self.own(raw, |other, raw| {
            match other {
                Self::Mock(driver, context) => driver.destroy_stream(at(context, raw))?,
                Self::Cuda { .. } => cu!(cuStreamDestroy_v2(raw as _)),
            }
            Ok(())
        })
    }

    /// The level and the blocking flag that the driver has for a stream.
    pub(crate) fn describe(&self, stream: usize) -> Result<(i32, bool)> {
        Ok(match self {
            Self::Mock(driver, context) => {
                let stream = at(context, stream);
                (driver.stream_priority(stream)?, driver.stream_is_blocking(stream)?)
            }
            Self::Cuda { .. } => (
                -cu!(out => cuStreamGetPriority(stream as _, &mut out)),
                cu!(out => cuStreamGetFlags(stream as _, &mut out)) & 1 == 0,
            ),
        })
    }

    pub(crate) fn synchronize(&self, stream: usize) -> Result<()> {
        match self {
            Self::Mock(driver, context) => driver.synchronize_stream(at(context, stream))?,
            Self::Cuda { .. } => cu!(cuStreamSynchronize(stream as _)),
        }
        Ok(())
    }

    pub(crate) fn fill(&self, stream: usize, buffer: &Buffer<u32>, value: u32) -> Result<()> {
        let (address, len) = (buffer.addresses().start, buffer.len());
        match self {
            Self::Mock(driver, context) => {
                driver.fill(at(context, stream), address, &value.to_le_bytes(), 4, len)?;
            }
            Self::Cuda { .. } => cu!(cuMemsetD32Async(address, value, len, stream as _)),
        }
        Ok(())
    }

    /// An event that the caller must destroy.
    pub(crate) fn create_event(&self) -> Result<usize> {
        Ok(match self {
            Self::Mock(driver, context) => driver.create_event(*context, true)?.0,
            Self::Cuda { .. } => cu!(out => cuEventCreate(&mut out, 0)) as usize,
        })
    }

    pub(crate) fn event(&self) -> Result<Owned> {
        Ok(self.own(self.create_event()?, |other, raw| {
            match other {
                Self::Mock(driver, _) => driver.destroy_event(sim::Event(raw))?,
                Self::Cuda { .. } => cu!(cuEventDestroy_v2(raw as _)),
            }
            Ok(())
        }))
    }

    pub(crate) fn record(&self, event: usize, stream: usize) -> Result<()> {
        match self {
            Self::Mock(driver, on) => driver.record_event(sim::Event(event), at(on, stream))?,
            Self::Cuda { .. } => cu!(cuEventRecord(event as _, stream as _)),
        }
        Ok(())
    }

    pub(crate) fn wait(&self, stream: usize, event: usize) -> Result<()> {
        match self {
            Self::Mock(driver, on) => driver.wait_event(at(on, stream), sim::Event(event))?,
            Self::Cuda { .. } => cu!(cuStreamWaitEvent(stream as _, event as _, 0)),
        }
        Ok(())
    }

    /// Captures what `body` queues, in global mode, the strictest.
    pub(crate) fn capture<T>(
        &self,
        stream: usize,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<(Owned, T)> {
        let global = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        match self {
            Self::Mock(driver, context) => {
                driver.begin_capture(at(context, stream), sim::CaptureMode::Global)?;
            }
            Self::Cuda { .. } => cu!(cuStreamBeginCapture_v2(stream as _, global)),
        }
        let value = body()?;
        let graph = match self {
            Self::Mock(driver, context) => driver.end_capture(at(context, stream))?.0,
            Self::Cuda { .. } => cu!(out => cuStreamEndCapture(stream as _, &mut out)) as usize,
        };
        Ok((self.own_graph(graph), value))
    }

    pub(crate) fn own_graph(&self, raw: usize) -> Owned {
        self.own(raw, |other, raw| {
            match other {
                Self::Mock(driver, _) => driver.destroy_graph(sim::Graph(raw))?,
                Self::Cuda { .. } => cu!(cuGraphDestroy(raw as _)),
            }
            Ok(())
        })
    }

    /// Instantiates a graph, launches it, and waits for it.
    pub(crate) fn run(&self, graph: &Owned, stream: usize) -> Result<()> {
        match self {
            Self::Mock(driver, context) => {
                let priority = sim::GraphPriority::OfLaunch;
                let exec = driver.instantiate(*context, sim::Graph(graph.raw), priority)?;
                // SAFETY: the host touches no memory until the wait below.
                unsafe { driver.launch_graph(exec, at(context, stream)) }?;
                self.synchronize(stream)?;
                driver.destroy_exec(exec)?;
            }
            Self::Cuda { .. } => {
                let exec = cu!(out => cuGraphInstantiateWithFlags(&mut out, graph.raw as _, 0));
                cu!(cuGraphLaunch(exec, stream as _));
                self.synchronize(stream)?;
                cu!(cuGraphExecDestroy(exec));
            }
        }
        Ok(())
    }

    fn own(&self, raw: usize, destroy: fn(&Self, usize) -> Result<()>) -> Owned {
        Owned { raw, other: self.clone(), destroy }
    }
}

/// One of the other library's objects, which it destroys when this is dropped.
pub(crate) struct Owned {
    pub(crate) raw: usize,
    other: Other,
    destroy: fn(&Other, usize) -> Result<()>,
}

impl Drop for Owned {
    fn drop(&mut self) {
        let result = (self.destroy)(&self.other, self.raw);
        assert!(result.is_ok() || std::thread::panicking(), "{result:?}");
    }
}

/// Borrows a stream that the test keeps until the result is dropped.
#[track_caller]
pub(crate) fn borrow(runtime: &Runtime, raw: usize) -> stream_core::Result<Stream> {
    // SAFETY: the tests drop a stream's owner after its borrows.
    unsafe { runtime.borrow_stream(raw, ()) }
}
