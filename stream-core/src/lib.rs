//! GPU streams that cost what the raw driver costs, and whose ordering can be tested without a GPU.
//!
//! ```
//! # #[cfg(feature = "mock")] {
//! use stream_core::{GraphCache, Runtime};
//!
//! let runtime = Runtime::mock(); // or Runtime::cuda()?
//! let stream = runtime.device(0)?.stream()?;
//! let out = stream.alloc::<u32>(4)?;
//!
//! let mut cache = GraphCache::new();
//! for step in 0..3 {
//!     // Ordinary forked code, run as a graph.
//!     cache.run(&stream, |stream| {
//!         stream.fork(4, |lanes| {
//!             (0..4).try_for_each(|i| lanes.get(i)?.fill(&out.slice(i..=i), step + i as u32))
//!         })
//!     })?;
//! }
//! assert_eq!(stream.download(&out)?, [2, 3, 4, 5]);
//! runtime.assert_clean(); // No two accesses raced.
//! # }
//! # Ok::<(), stream_core::Error>(())
//! ```
//!
//! # Design
//!
//! - **One API, any backend.** No type is generic over the backend, so code is written once. Start
//!   at [`Runtime`], take a [`Device`], and from that a [`Stream`].
//! - **The library reads the kernel.** It learns from a [`Kernel`]'s PTX what each launch touches,
//!   so a [planned step](GraphCache::planned) can run sequential code as a parallel graph. For other
//!   code, you declare that with [`In`], [`Out`] and [`InOut`]. For another library's calls, such as
//!   cuBLAS's, [`Work`] declares the same and lends the raw stream.
//! - **Order is yours, lifetime is ours.** No wait is added to hide a race; the [checker](observe)
//!   finds it instead. But nothing is freed or reused while the device may need it, so any object
//!   can be dropped at any time, also in a capture or a callback.
//! - **The core validates, once.** A misuse that it can see is refused before it reaches the
//!   driver, with an [`Error`] that says what to do, and streams and captures survive it. Nothing
//!   that the library does on its own breaks a capture, on any thread.
//! - **The thread's CUDA context is left as it was found.**
//!
//! # Features
//!
//! None is on by default.
//!
//! | Feature | Gives |
//! |---|---|
//! | `cuda` | `Runtime::cuda`. It builds with no toolkit, and loads the driver at run time. |
//! | `cudarc_0_19` | The module of that name: cudarc's kernels, libraries and slices. Implies `cuda`. |
//! | `opencl` | `Runtime::opencl`. It builds with no OpenCL, and loads the system's at run time. |
//! | `mock` | `Runtime::mock` and the `mock` module. Implies `testing`. |
//! | `nvtx` | Operations and cached steps as NVTX ranges, for NVIDIA's profilers. It needs a C compiler, and no toolkit. |
//! | `testing` | The `testing` module: gates, and a conformance suite for backends. |
//! | `proptest` | Strategies for stream programs, in `testing`. |
//!
//! # Environment variables
//!
//! | Variable | Effect |
//! |---|---|
//! | `STREAM_CORE_CHECK` | Turns the checker on, and prints each finding. |
//! | `STREAM_CORE_NO_GRAPHS` | Runs cached steps [with no graph](GraphCache::bypass). |
//! | `STREAM_CORE_AUDIT` | [Audits](GraphCache::audit) what kernels declare. |
//! | `STREAM_CORE_SEED` | Names the only schedule that `mock::explore` runs. |
//!
//! The first three are switches. A blank value, `0`, `false`, `f`, `off`, `no` and `n` mean off, in any
//! letter case and with any spaces or quotes around them. Anything else means on.

/// `Debug` for types whose fields would tell a user nothing.
macro_rules! opaque_debug {
    ($($name:ident $(<$lifetime:lifetime>)?),+) => {$(
        impl std::fmt::Debug for $name $(<$lifetime>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )+};
}

// The layers, from the bottom up. Each uses only those before it; see ARCHITECTURE.md.
mod base;

pub mod backend;

mod hub;

mod driver;

mod memory;
mod queue;

mod op;
mod plan;

mod sink;

mod graph;

mod api;

pub mod observe;

#[cfg(feature = "cudarc_0_19")]
pub mod cudarc_0_19;
#[cfg(feature = "mock")]
pub mod mock;
#[cfg(feature = "testing")]
pub mod testing;

#[cfg(doc)]
#[doc = include_str!("coming-from-cpp.md")]
pub mod coming_from_cpp {}

pub use api::{
    Argument, ArgumentList, Arguments, CacheStats, CachedEvent, Capture, Completion, Device,
    DeviceContext, DeviceGuard, Download, Event, EventOptions, Fork, ForkOptions, GpuOnly,
    GraphCache, In, InOut, Indirect, Kernel, Lanes, Module, Nullable, Out, PoolStats, Runtime,
    Stream, StreamGuard, StreamOptions, TimedEvent, Work,
};
pub use backend::{CaptureMode, CaptureStatus};
pub use base::limits::Limits;
pub use bytemuck::Pod;
pub use driver::{MemoryStats, Source};
pub use graph::{CaptureOptions, Graph};
pub use memory::{AsRegion, Buffer, Elements, PinnedBuffer, PinnedMut, PinnedRef, Region, Strided};
pub use op::TwinContext;
pub use stream_core_checker::{Finding, FindingKind};
pub use stream_core_ptx::effects;
pub use stream_core_types::{BoxError, Error, ErrorKind, Result};
pub use stream_core_types::{Dimensions, Grid, Priority};
pub use stream_core_types::{StreamId, StreamKind};
