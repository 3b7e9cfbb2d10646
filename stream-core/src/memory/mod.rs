//! Device and pinned memory: who may touch it, and when it is freed.

mod allocation;
mod arena;
mod block;
mod buffer;
mod pinned;
mod pinned_buffer;
mod region;
mod staging;
mod strided;
mod temporaries;
mod uses;
mod view;

pub(crate) use allocation::Allocation;
pub(crate) use arena::{Arena, LastingBuffer};
pub(crate) use block::{Block, VariableKind};
pub use buffer::Buffer;
pub(crate) use pinned::{Pinned, Reservation};
pub use pinned_buffer::{PinnedBuffer, PinnedMut, PinnedRef};
pub use region::{AsRegion, Elements, Region};
pub(crate) use region::{Backing, Layout, Uncapturable};
pub(crate) use staging::{HostBlock, PinnedCache, SMALL_BLOCK};
pub use strided::Strided;
pub(crate) use temporaries::{GraphBlocks, NeedsBlock, Request, Temporaries};
pub(crate) use uses::Use;

use stream_core_ranges::size_class;

use crate::driver::Context;
use crate::queue::{RuntimeShared, Shortage};
use crate::{Error, ErrorKind, Result};

/// The strictest alignment that both kinds of memory give.
const ALIGN: usize = 256;

/// Whether work writes some memory.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Writes {
    No,
    /// A kernel is not said to, but its code may. The work is ordered as a write, and is refused only
    /// where a read would be.
    Perhaps,
    Yes,
}

/// The size of `len` values.
pub(crate) fn bytes_of<T>(op: &'static str, len: usize) -> Result<usize> {
    if align_of::<T>() > ALIGN {
        return Err(Error::invalid(op, format!("values may be aligned to at most {ALIGN} bytes")));
    }
    let size = size_of::<T>();
    match len.checked_mul(size) {
        Some(bytes) if bytes <= isize::MAX as usize => Ok(bytes),
        _ => Err(Error::invalid(op, format!("the size of {len} values of {size} bytes overflows"))),
    }
}

/// The largest block for `bytes` that wastes at most as much again.
fn snug_size(bytes: usize) -> usize {
    size_class(bytes).saturating_mul(2)
}

/// Runs `allocate`. If memory has run out, it waits for what was dropped and tries again. As a last
/// resort, caches give back what only their graphs hold.
pub(crate) fn with_room<T>(
    runtime: &RuntimeShared,
    device: &Context,
    shortage: Shortage,
    mut allocate: impl FnMut() -> Result<T>,
) -> Result<T> {
    let has_run_out =
        |result: &Result<T>| matches!(result, Err(error) if error.kind() == ErrorKind::OutOfMemory);
    let mut result = allocate();
    if has_run_out(&result) {
        wait_for_dropped(runtime, device)?;
        result = allocate();
    }
    if has_run_out(&result) {
        let mut has_reclaimed = false;
        for holder in runtime.reclaimable.alive() {
            has_reclaimed |= holder.reclaim(shortage);
        }
        if has_reclaimed {
            wait_for_dropped(runtime, device)?;
            result = allocate();
        }
    }
    result
}

fn wait_for_dropped(runtime: &RuntimeShared, device: &Context) -> Result<()> {
    // A value that is released may drop a buffer, whose free the next round waits for.
    for _ in 0..3 {
        for stream in runtime.streams.alive() {
            stream.retire_frees();
        }
        runtime.drain();
    }
    device.synchronize_housekeeping()
}
