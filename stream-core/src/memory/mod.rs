//! Device and pinned memory.

mod block;
mod buffer;
mod fill;
mod pinned;
mod region;
mod staging;
mod transfer;

pub(crate) use block::{Allocation, Block};
pub use buffer::Buffer;
pub(crate) use pinned::{Claim, Pinned};
pub use pinned::{PinnedBuffer, PinnedMut, PinnedRef};
pub use region::{AsRegion, Elements, Region};
pub(crate) use region::{Backing, Use};
pub(crate) use staging::{HostBlock, PinnedCache};
pub(crate) use transfer::zeroed_vec;

use crate::device::DeviceState;
use crate::shared::Ref;
use crate::{Error, ErrorKind, Result};

/// The strictest alignment that both kinds of memory give.
const ALIGN: usize = 256;

/// The size of `len` values.
fn bytes_of<T>(op: &'static str, len: usize) -> Result<usize> {
    if align_of::<T>() > ALIGN {
        return Err(Error::invalid(op, format!("values may be aligned to at most {ALIGN} bytes")));
    }
    len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize).ok_or_else(|| {
        Error::invalid(
            op,
            format!("the size of {len} values of {} bytes overflows", size_of::<T>()),
        )
    })
}

/// Rounds a size up by at most a quarter, so that blocks of nearly equal sizes serve for each
/// other.
pub(crate) fn size_class(bytes: usize) -> usize {
    let step = (bytes.next_power_of_two() / 8).max(2 * ALIGN);
    bytes.next_multiple_of(step)
}

impl Ref<DeviceState> {
    /// Runs `allocate`. If memory ran out, waits for what was dropped and tries once more.
    pub(crate) fn with_room<T>(&self, mut allocate: impl FnMut() -> Result<T>) -> Result<T> {
        match allocate() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                // A value that is released may drop a buffer, whose free the next round waits for.
                for _ in 0..3 {
                    self.engine.slots().iter().for_each(|slot| slot.retire_frees());
                    self.engine.drain();
                }
                self.primary().settle_housekeeping()?;
                allocate()
            }
            result => result,
        }
    }
}
