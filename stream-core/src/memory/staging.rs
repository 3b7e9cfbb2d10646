//! The cache of pinned host memory, for users' pinned buffers and for staging transfers.
//!
//! Pinning takes the driver milliseconds, and unpinning makes it wait for the whole device, which
//! must not happen during a capture. So blocks are kept for reuse, and small ones are cut from
//! larger slabs.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::{size_class, with_room};
use crate::base::{Arc, Mutex, copy_past_caches};
use crate::driver::{Context, PinnedHandle};
use crate::queue::{Deferred, RuntimeShared, STAGING_WINDOW, Shortage, Users};
use crate::{ErrorKind, Result};

/// The size of the slabs that small blocks are cut from.
const SLAB: usize = 256 << 10;
/// The largest block that counts as small.
pub(crate) const SMALL_BLOCK: usize = SLAB / 4;
/// A download's piece of this size is not worth keeping in the processor's caches.
const UNCACHED_COPY: usize = 2 << 20;
/// When more than this is idle and none of it fits, it is freed before more is pinned.
const IDLE_LIMIT: usize = 256 << 20;

/// Some bytes of a slab, which is one pinned allocation of the driver's.
#[derive(Clone)]
struct Piece {
    slab: Arc<PinnedHandle>,
    offset: usize,
    size: usize,
}

/// One device's idle pinned memory.
pub(crate) struct PinnedCache {
    pub(crate) runtime: Arc<RuntimeShared>,
    context: Arc<Context>,
    /// The idle pieces of each size.
    idle: Mutex<BTreeMap<usize, Vec<Piece>>>,
}

impl PinnedCache {
    pub(crate) fn new(runtime: &Arc<RuntimeShared>, context: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self {
            runtime: runtime.clone(),
            context: context.clone(),
            idle: Mutex::default(),
        })
    }

    pub(crate) fn idle_bytes(&self) -> usize {
        self.idle.lock().iter().map(|(size, pieces)| size * pieces.len()).sum()
    }

    /// Frees the idle memory, for which the driver may wait for the whole device. While anything
    /// captures, the memory stays in the cache instead.
    pub(crate) fn unpin_idle(&self) {
        self.runtime.destroy_disruptively(|| self.take_idle_slabs());
    }

    /// Takes out the pieces of each slab that is wholly idle. The other slabs stay pinned in any
    /// case, so their pieces are still worth having.
    fn take_idle_slabs(&self) -> Vec<Piece> {
        let mut idle = self.idle.lock();
        let mut idle_bytes = BTreeMap::<usize, usize>::new();
        for piece in idle.values().flatten() {
            *idle_bytes.entry(piece.slab.address).or_default() += piece.size;
        }
        let is_unused = |piece: &mut Piece| idle_bytes[&piece.slab.address] == piece.slab.bytes;
        idle.values_mut().flat_map(|pieces| pieces.extract_if(.., is_unused)).collect()
    }

    /// A block of at least `bytes` for a user's buffer. The caller holds no guard.
    pub(super) fn take_for_buffer(self: &Arc<Self>, bytes: usize) -> Result<HostBlock> {
        let size = size_class(bytes);
        let size = if size <= SMALL_BLOCK { size.next_power_of_two() } else { size };
        if let Some(piece) = self.reuse(size) {
            return Ok(self.block(piece));
        }
        if self.idle_bytes() > IDLE_LIMIT {
            self.unpin_idle();
        }
        // While a capture is open, idle blocks of the wrong sizes cannot be unpinned. If new blocks
        // are powers of two, all sizes together take less than twice the largest.
        if !size.is_power_of_two()
            && self.idle_bytes() > size / 2
            && self.runtime.pause_captures("pinned", None).is_err()
            && let Ok(piece) = self.pin(size.next_power_of_two())
        {
            return Ok(self.block(piece));
        }
        Ok(self.block(self.pin_with_room(size)?))
    }

    /// A block of at least `bytes` for one piece of a transfer. The caller holds no guard.
    ///
    /// It unpins only if memory runs out, as a transfer must not wait for the whole device. Pieces
    /// have few sizes, which bound the cache well enough.
    pub(crate) fn take_for_staging(self: &Arc<Self>, bytes: usize) -> Result<HostBlock> {
        let size = size_class(bytes).next_power_of_two();
        Ok(self.block(self.reuse(size).map_or_else(|| self.pin_with_room(size), Ok)?))
    }

    /// A copy of `bytes` in a block of its own, for the device to read.
    pub(crate) fn stage(self: &Arc<Self>, bytes: &[u8]) -> Result<Arc<HostBlock>> {
        let mut block = self.take_for_staging(bytes.len())?;
        block.uploaded_bytes = block.piece.size;
        // SAFETY: the block has that many bytes, and nobody else has it.
        unsafe { block.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(Arc::new(block))
    }

    fn block(self: &Arc<Self>, piece: Piece) -> HostBlock {
        HostBlock {
            piece,
            cache: self.clone(),
            users: Users::default(),
            uploaded_bytes: 0,
            unpin_if_spare: false,
        }
    }

    /// Takes the smallest idle piece of one of these sizes.
    fn take_idle(&self, sizes: RangeInclusive<usize>) -> Option<Piece> {
        self.idle.lock().range_mut(sizes).find_map(|(_, pieces)| pieces.pop())
    }

    /// A piece of up to twice `size` that is idle, or that the device has just finished with.
    fn reuse(&self, size: usize) -> Option<Piece> {
        let sizes = size..=size.saturating_mul(2);
        self.take_idle(sizes.clone()).or_else(|| {
            self.runtime.release_memory(None);
            self.take_idle(sizes)
        })
    }

    /// Pins a piece. If memory has run out, an idle one of any larger size will do.
    fn pin_with_room(&self, size: usize) -> Result<Piece> {
        with_room(&self.runtime, &self.context, Shortage::Pinned, || match self.pin(size) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && self.idle_bytes() > 0 => {
                self.unpin_idle();
                self.take_idle(size..=usize::MAX).map_or_else(|| self.pin(size), Ok)
            }
            result => result,
        })
        .map_err(|error| self.context.explain_shortage(error, size))
    }

    /// Pins a slab, caches all but the first of its pieces, and returns that one.
    fn pin(&self, size: usize) -> Result<Piece> {
        let bytes = if size <= SMALL_BLOCK { SLAB } else { size };
        let slab = Arc::new(PinnedHandle::allocate(&self.context, bytes)?);
        let piece = |index| Piece { slab: slab.clone(), offset: index * size, size };
        self.idle.lock().entry(size).or_default().extend((1..bytes / size).map(piece));
        Ok(piece(0))
    }

    /// Keeps a piece for reuse. With `unpin_if_spare`, a piece that has a slab to itself is left to be
    /// unpinned instead, if a whole window of such pieces is idle already.
    fn put(&self, piece: Piece, unpin_if_spare: bool) {
        let mut idle = self.idle.lock();
        let alike = idle.entry(piece.size).or_default();
        let is_spare = piece.size > SMALL_BLOCK && alike.len() * piece.size >= STAGING_WINDOW;
        if !(unpin_if_spare && is_spare) {
            alike.push(piece);
        }
    }
}

/// Initialised pinned bytes, aligned to 256, that nobody else has. After it is dropped, it goes back
/// to the cache once its users are done.
pub(crate) struct HostBlock {
    piece: Piece,
    cache: Arc<PinnedCache>,
    /// A graph is not among them: it keeps the block itself until its launches are done.
    pub(crate) users: Users,
    /// What the block counts for among a stream's pending uploads: its size, or 0 if it holds none.
    uploaded_bytes: usize,
    /// The block is one of a number that has no bound, so the cache must not keep them all.
    pub(crate) unpin_if_spare: bool,
}

impl HostBlock {
    pub(super) fn size(&self) -> usize {
        self.piece.size
    }

    /// Copies the block's first bytes into `bytes`, and forgets its users.
    ///
    /// # Safety
    ///
    /// The device is done with the block.
    pub(crate) unsafe fn read_into(&self, bytes: &mut [u8]) {
        assert!(bytes.len() <= self.piece.size);
        // SAFETY: the block has that many initialised bytes, and nothing writes them now.
        let staged = unsafe { std::slice::from_raw_parts(self.as_ptr(), bytes.len()) };
        if bytes.len() < UNCACHED_COPY {
            bytes.copy_from_slice(staged);
        } else {
            copy_past_caches(staged, bytes);
        }
        self.users.clear();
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
        let runtime = &self.cache.runtime;
        let piece = self.piece.clone();
        let users = self.users.take();
        if runtime.driver.has_forked() {
            std::mem::forget((piece, users));
        } else if users.is_empty() {
            self.cache.put(piece, self.unpin_if_spare);
        } else {
            let (cache, unpin_if_spare) = (self.cache.clone(), self.unpin_if_spare);
            let put_back = Box::new(move || cache.put(piece, unpin_if_spare));
            runtime.retire(users, Deferred::Recycle { put_back, staged: self.uploaded_bytes });
        }
    }
}
