//! The cache of pinned host memory, for users' pinned buffers and for staging transfers.
//!
//! Pinning takes the driver milliseconds, and unpinning makes it wait for the whole device. So
//! blocks are kept for reuse, and small ones are cut from larger slabs.

use std::collections::HashMap;

use super::{Backing, Region, size_class, with_room};
use crate::base::{Arc, Mutex, Ref};
use crate::driver::{Context, PinnedHandle};
use crate::queue::RuntimeShared;
use crate::{ErrorKind, Result};

/// The size of the slabs that small blocks are cut from.
const SLAB: usize = 256 << 10;
/// When more than this is idle and none of it fits, it is freed before more is pinned.
const IDLE_LIMIT: usize = 256 << 20;

#[derive(Clone)]
struct Piece {
    slab: Arc<PinnedHandle>,
    offset: usize,
}

/// One device's idle pinned memory.
pub(crate) struct PinnedCache {
    pub(super) runtime: Ref<RuntimeShared>,
    context: Ref<Context>,
    /// By size.
    idle: Mutex<HashMap<usize, Vec<Piece>>>,
}

fn block_size(bytes: usize) -> usize {
    if bytes <= SLAB / 4 { size_class(bytes).next_power_of_two() } else { size_class(bytes) }
}

impl PinnedCache {
    pub(crate) fn new(runtime: &Ref<RuntimeShared>, context: &Ref<Context>) -> Arc<Self> {
        Arc::new(Self {
            runtime: runtime.clone(),
            context: context.clone(),
            idle: Mutex::default(),
        })
    }

    pub(crate) fn idle_bytes(&self) -> usize {
        self.idle.lock().iter().map(|(size, pieces)| size * pieces.len()).sum()
    }

    /// Frees the idle memory, for which the driver may wait for the whole device.
    pub(crate) fn unpin_idle(&self) {
        let pieces = std::mem::take(&mut *self.idle.lock());
        drop(pieces);
        self.runtime.release_finished_disruptively();
    }

    /// Bounds the cache before a user's buffer of `bytes` is pinned. Staging never does this, as an
    /// upload must not wait for the device; it has few sizes, which bound it well enough.
    pub(super) fn make_room(&self, bytes: usize) {
        let fits = self.idle.lock().get(&block_size(bytes)).is_some_and(|idle| !idle.is_empty());
        if !fits && self.idle_bytes() > IDLE_LIMIT {
            self.unpin_idle();
        }
    }

    /// A block of at least `bytes`. It may release what was dropped, so the caller holds no guard.
    pub(crate) fn take(self: &Arc<Self>, bytes: usize) -> Result<HostBlock> {
        let size = block_size(bytes);
        let cached = || self.idle.lock().get_mut(&size)?.pop();
        let allocate = || match cached().map_or_else(|| self.pin(size), Ok) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && self.idle_bytes() > 0 => {
                self.unpin_idle();
                self.pin(size)
            }
            result => result,
        };
        let piece = cached().map(Ok).unwrap_or_else(|| {
            self.runtime.release_finished();
            with_room(&self.runtime, &self.context, allocate)
        })?;
        Ok(HostBlock { piece, size, cache: self.clone() })
    }

    /// A copy of `bytes` in a block of its own, for the device to read.
    pub(crate) fn stage(self: &Arc<Self>, bytes: &[u8]) -> Result<Region> {
        let block = self.take(bytes.len())?;
        // SAFETY: the block has that many bytes, and nobody else has it.
        unsafe { block.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(Arc::new(block).region(bytes.len()))
    }

    /// Pins a slab, caches all but the first of its pieces, and returns that one.
    fn pin(&self, size: usize) -> Result<Piece> {
        let bytes = if size <= SLAB / 4 { SLAB } else { size };
        let slab = Arc::new(PinnedHandle::allocate(&self.context, bytes)?);
        let rest =
            (1..bytes / size).map(|index| Piece { slab: slab.clone(), offset: index * size });
        self.idle.lock().entry(size).or_default().extend(rest);
        Ok(Piece { slab, offset: 0 })
    }
}

/// Initialised pinned bytes, aligned to 256, that nobody else has. It goes back to the cache when
/// dropped, so its holder keeps it until the device is done.
pub(crate) struct HostBlock {
    piece: Piece,
    size: usize,
    cache: Arc<PinnedCache>,
}

impl HostBlock {
    /// Its first `bytes`, as one side of a copy.
    pub(crate) fn region(self: &Arc<Self>, bytes: usize) -> Region {
        assert!(bytes <= self.size);
        let addresses = self.address()..self.address() + bytes as u64;
        Region { addresses, backing: Backing::Staging(self.clone()), name: None }
    }

    /// Copies the block's first bytes into `bytes`.
    ///
    /// # Safety
    ///
    /// The device is done writing the block.
    pub(crate) unsafe fn read_into(&self, bytes: &mut [u8]) {
        assert!(bytes.len() <= self.size);
        // SAFETY: the block has that many initialised bytes, and nothing writes them now.
        unsafe { self.as_ptr().copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
    }

    pub(super) fn address(&self) -> u64 {
        self.as_ptr().addr() as u64
    }

    pub(super) fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.piece.slab.address + self.piece.offset)
    }
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        if !self.cache.runtime.driver.has_forked() {
            self.cache.idle.lock().entry(self.size).or_default().push(self.piece.clone());
        }
    }
}
