//! What OpenCL lacks, and skipping the tests that need it.

use stream_core::{Error, Graph, GraphCache, Result, Runtime, Stream};

/// An ability of CUDA and the mock that OpenCL does not have. No other excuses a test.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lack {
    /// Capture, and graphs.
    Graphs,
    /// The legacy and the per-thread default stream.
    DefaultStreams,
    /// `Device::split`.
    Partitions,
    /// More than one priority level.
    Priorities,
    /// PTX, libcuda, a library on top of it, or a habit of its driver.
    Cuda,
    /// Events that have a handle before they are recorded, and that two libraries can record.
    SharedEvents,
    /// Pinned memory as a kernel's argument. Only some OpenCL devices lack it.
    PinnedArguments,
    /// Allocations that take no memory until they are used. NVIDIA's OpenCL driver takes the same amount
    /// of the host's memory at once, so a test that fills the device could exhaust the host.
    LazyAllocation,
}

impl Lack {
    /// The words by which the library reports each.
    const REFUSALS: [(Self, &str); 7] = [
        (Self::Graphs, "has no graph capture"),
        (Self::DefaultStreams, "has no default stream"),
        (Self::Partitions, "has no partitions"),
        (Self::Cuda, "has no way to load CUDA's code"),
        (Self::Cuda, "cudarc works only with `Runtime::cuda`"),
        (Self::SharedEvents, "has no way to record another library's event"),
        (Self::PinnedArguments, "has no kernels that reach pinned memory"),
    ];

    /// Skips the test on OpenCL. A test that returns the library's own refusal need not call this.
    pub fn skip_on(self, runtime: &Runtime) {
        if is_opencl(runtime) {
            self.skip();
        }
    }

    /// Skips the test if it failed because the library refused it for a lack.
    pub(crate) fn skip_if_cause(error: &anyhow::Error) {
        let text = error.downcast_ref::<Error>().map(Error::to_string).unwrap_or_default();
        if let Some((lack, _)) = Self::REFUSALS.iter().find(|(_, words)| text.contains(words)) {
            lack.skip();
        }
    }

    /// `xtask/src/test-gpu.sh` looks for this line.
    pub(crate) fn skip(self) -> ! {
        panic!("SKIPPED: needs {self:?}");
    }
}

/// Whether the runtime is OpenCL's, for a test that leaves out only a part of itself there.
pub fn is_opencl(runtime: &Runtime) -> bool {
    runtime.backend_name() == "opencl"
}

/// `count` of what a cache does with graphs, or none on OpenCL.
pub fn with_graphs<T: Default>(runtime: &Runtime, count: T) -> T {
    if is_opencl(runtime) { T::default() } else { count }
}

/// A graph of `step`, or `None` on OpenCL.
pub fn try_capture(
    stream: &Stream,
    step: impl FnOnce(&Stream) -> Result<()>,
) -> Result<Option<Graph>> {
    (!is_opencl(&stream.device().runtime())).then(|| stream.capture(step)).transpose()
}

/// Captures `step` and launches it once. OpenCL's nearest is a planned step.
#[track_caller]
pub fn launch_once(stream: &Stream, step: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
    if is_opencl(&stream.device().runtime()) {
        return GraphCache::new().planned(true).run(stream, step);
    }
    stream.launch(&stream.capture(step)?)
}
