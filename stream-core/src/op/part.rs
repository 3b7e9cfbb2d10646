//! The things that a graph keeps alive, one variant for each kind.

use std::sync::Weak;

use super::{Callback, Code, Kind, Op};
use crate::base::Arc;
use crate::memory::{Allocation, Backing, Block, HostBlock, LastingBuffer, Pinned, Writes};
use crate::queue::{GraphEvent, Local};

/// Something that a graph's work refers to.
#[derive(Clone)]
pub(crate) enum Part {
    /// Device memory that the work touches.
    Buffer(KeptBuffer),
    /// Pinned memory that the work touches. Each launch reserves it against the host.
    Pinned { buffer: Arc<Pinned>, writes: Writes },
    /// Pinned memory that is lent to a graph which another library launches. The host is barred from
    /// it until the graph is gone.
    Loan(Arc<Pinned>),
    /// The values of an upload.
    Staging(Arc<HostBlock>),
    /// The module of a kernel.
    Code(Arc<Code>),
    /// A host callback, whose panics go to the stream of the latest launch.
    Callback(Arc<Callback>),
    /// An event that each launch records.
    Event(Arc<GraphEvent>),
    /// A stream's value that the work uses. With `sets_up`, the graph has the work that builds it.
    Local { local: Arc<Local>, sets_up: bool },
}

impl Part {
    /// The code, the callback or the event that `op` has besides its memory.
    pub(super) fn besides_memory(op: &Op<'_>) -> Option<Self> {
        match op.kind {
            Kind::Kernel(ref launch) => Some(Self::Code(launch.function.code.clone())),
            Kind::Host(callback) => Some(Self::Callback(callback.clone())),
            Kind::Record(event) => Some(Self::Event(event.clone())),
            Kind::Copy | Kind::Fill(_) | Kind::Closure { .. } => None,
        }
    }

    /// Everything that `op` refers to, but for its kept values.
    pub(crate) fn all_of(op: &Op<'_>) -> impl Iterator<Item = Self> {
        let memory = op.uses.iter().filter_map(|used| match &used.region.backing {
            Backing::Device(allocation) => Some(Self::Buffer(KeptBuffer::of(allocation))),
            Backing::Pinned(pinned) => {
                Some(Self::Pinned { buffer: pinned.clone(), writes: used.writes() })
            }
            Backing::Staging(block) => Some(Self::Staging(block.clone())),
            Backing::Foreign(_) => None,
        });
        memory.chain(Self::besides_memory(op))
    }

    /// Keeps it for ever, as work that cannot be waited for may be using it.
    pub(crate) fn leak(&self) {
        match self {
            Self::Buffer(buffer) => return buffer.block.leak(),
            Self::Pinned { buffer, .. } => buffer.abandon(),
            _ => {}
        }
        std::mem::forget(self.clone());
    }
}

/// A device buffer as a graph keeps it. The memory stays, but the [`Allocation`] does not.
#[derive(Clone)]
pub(crate) struct KeptBuffer {
    pub(crate) block: Arc<Block>,
    /// Set if a capture allocated the buffer. It keeps the block from serving another allocation.
    pub(super) lasting: Option<Arc<LastingBuffer>>,
    /// It dies with the user's last view of the buffer.
    pub(super) allocation: Weak<Allocation>,
}

impl KeptBuffer {
    pub(crate) fn of(allocation: &Arc<Allocation>) -> Self {
        Self {
            block: allocation.block.clone(),
            lasting: allocation.lasting().cloned(),
            allocation: Arc::downgrade(allocation),
        }
    }

    /// Whether it is the buffer of `allocation`. The weak reference keeps that address from being reused.
    #[inline]
    pub(crate) fn is(&self, allocation: &Arc<Allocation>) -> bool {
        self.allocation.as_ptr() == Arc::as_ptr(allocation)
    }
}

impl PartialEq for KeptBuffer {
    fn eq(&self, other: &Self) -> bool {
        self.allocation.ptr_eq(&other.allocation)
    }
}
