//! The public handles, and the pools and caches behind them.
//!
//! This file defines the three handles that all else hangs on, and its children give them their
//! methods. A [`Runtime`], a [`Device`] and a [`Stream`] each keep an [`Owner`] alive, which has the
//! streams that the library holds on the user's behalf. Nothing that the library holds keeps an owner
//! alive, so a mock is torn down with its last handle. A handle inside a value that the library keeps
//! for the user counts as the user's.

mod alloc;
mod arguments;
mod audit;
mod cache;
mod callback;
mod capture;
mod checking;
mod closure;
mod copy_2d;
mod device;
mod event;
mod fork;
mod future;
mod kernel;
mod local;
mod module;
mod pools;
mod runtime;
mod step;
mod stream;
mod thread_cache;
mod timed;
mod transfer;
mod work;

pub use arguments::{Argument, ArgumentList, Arguments, In, InOut, Indirect, Nullable, Out};
pub use cache::{CacheStats, GraphCache};
pub use capture::Capture;
pub use checking::OrderToken;
pub use closure::{DeviceContext, GpuOnly};
pub use device::PoolStats;
pub use event::{Event, EventOptions};
pub use fork::{Fork, ForkOptions, Lanes};
pub use future::{Completion, Download};
pub use kernel::Kernel;
pub use module::Module;
pub use stream::{CachedEvent, DeviceGuard, StreamGuard, StreamOptions};
pub use timed::TimedEvent;
pub use work::Work;

use self::device::DeviceInner;
use self::pools::StreamInner;
use self::runtime::RuntimeInner;
use crate::base::{Arc, Lease};
use crate::queue::Loan;

/// A backend with its devices and pools.
///
/// It is a cheap handle, and its devices and streams keep it alive. It never falls back from one
/// backend to another.
#[derive(Clone)]
pub struct Runtime {
    owner: Arc<Owner>,
}

/// A GPU, or a partition of one. It hands out streams and events.
#[derive(Clone)]
pub struct Device {
    owner: Arc<Owner>,
    ordinal: usize,
}

/// A queue of work that a device runs in order.
///
/// It is a cheap handle. A stream from [`Device::stream`] is exclusive to its clones, and goes back
/// to the pool after the last; dropping it never waits for its work. Unless a method says that it
/// waits, it returns as soon as the work is queued.
///
/// | Kind of stream | From | Use it for |
/// |---|---|---|
/// | Exclusive | [`Device::stream`], [`Device::stream_with`] | Nearly everything |
/// | Shared | [`Device::shared_stream`] | Any number of callers on a bounded set of streams |
/// | Side | [`Stream::side`] | Generated code that numbers its streams |
/// | Current | [`Device::current_stream`] | Libraries that take no stream argument |
/// | Default | [`Device::default_stream`], [`Device::per_thread_stream`] | Working beside code that uses those |
/// | Foreign | [`Device::borrow_stream`], [`Runtime::adopt_stream`] | Another library's stream |
pub struct Stream {
    // Dropped in this order, so that the stream is back in its pool before the device may close.
    pub(crate) inner: Lease<StreamInner>,
    /// What keeps another library's stream alive.
    loan: Option<Arc<Loan>>,
    /// It is `None` if the owner lives for ever. It is also `None` in a fork's lane, which the owner
    /// may itself be holding. Users reach a lane only through its fork, which keeps the owner.
    owner: Option<Arc<Owner>>,
}

/// What a user's handle keeps alive.
enum Owner {
    /// For the runtime and its whole devices.
    Runtime(RuntimeInner),
    /// For a partition, or another library's context, on `parent`.
    Context { device: DeviceInner, parent: Device },
}

impl Owner {
    fn runtime(&self) -> &RuntimeInner {
        match self {
            Self::Runtime(runtime) => runtime,
            Self::Context { parent, .. } => parent.owner.runtime(),
        }
    }
}

/// How long an [`Owner`] lives.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lifetime {
    /// Until the user's last handle is dropped.
    Handles,
    /// For ever, as a static holds the runtime of a real driver. Streams then need not keep the owner
    /// alive, so threads that look streams up do not contend for its count.
    #[cfg_attr(not(any(feature = "cuda", feature = "opencl")), allow(dead_code))]
    Process,
}
