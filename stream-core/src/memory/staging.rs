//! The cache of pinned host memory.
//!
//! Pinning takes the driver milliseconds, and unpinning makes it wait for the whole device. So
//! blocks are kept for reuse, and small ones are cut from larger slabs.

use std::collections::HashMap;

use super::size_class;
use crate::backend::{Memory as _, RawContext};
use crate::device::DeviceState;
use crate::engine::{Engine, log_failure};
use crate::retire::Thing;
use crate::shared::Ref;
use crate::sync::{Arc, Mutex};
use crate::{ErrorKind, Result};

/// The size of the slabs that small blocks are cut from.
const SLAB: usize = 256 << 10;
/// When more than this is idle and none of it fits, it is freed before more is pinned.
const IDLE_LIMIT: usize = 256 << 20;

struct Slab {
    address: usize,
    bytes: usize,
    context: RawContext,
    engine: Ref<Engine>,
}

impl Drop for Slab {
    fn drop(&mut self) {
        let Self { address, bytes, context, .. } = *self;
        let free = move |engine: &Engine| {
            let memory = std::ptr::with_exposed_provenance_mut(address);
            // SAFETY: it came from `alloc_pinned`, and every block cut from it is gone.
            log_failure(unsafe { engine.backend.free_pinned(context, memory, bytes) });
        };
        self.engine.retire([], Thing::Disruptive(Box::new(free)));
    }
}

#[derive(Clone)]
struct Piece {
    slab: Arc<Slab>,
    offset: usize,
}

/// Idle pieces, by size.
#[derive(Default)]
pub(crate) struct PinnedCache(Mutex<HashMap<usize, Vec<Piece>>>);

impl PinnedCache {
    pub(crate) fn idle_bytes(&self) -> usize {
        self.0.lock().iter().map(|(size, pieces)| size * pieces.len()).sum()
    }

    pub(crate) fn clear(&self) {
        let pieces = std::mem::take(&mut *self.0.lock());
        drop(pieces);
    }

    fn take(&self, size: usize) -> Option<Piece> {
        self.0.lock().get_mut(&size)?.pop()
    }
}

/// Initialised pinned bytes, aligned to 256, that nobody else has. It goes back to the cache when
/// dropped, so its holder keeps it until the device is done.
pub(crate) struct HostBlock {
    piece: Piece,
    size: usize,
    device: Ref<DeviceState>,
}

impl HostBlock {
    /// At least `bytes` bytes. The caller holds no pass.
    pub(crate) fn take(device: &Ref<DeviceState>, bytes: usize) -> Result<Self> {
        let (device, engine) = (device.primary(), &device.engine);
        let size = block_size(bytes);
        let cached = || device.pinned.take(size);
        let allocate = || match cached().map_or_else(|| pin(device, size), Ok) {
            Err(error)
                if error.kind() == ErrorKind::OutOfMemory && device.pinned.idle_bytes() > 0 =>
            {
                device.unpin_idle();
                pin(device, size)
            }
            result => result,
        };
        let piece = match cached() {
            Some(piece) => piece,
            None => {
                engine.reap();
                device.with_room(allocate)?
            }
        };
        Ok(Self { piece, size, device: device.clone() })
    }

    /// A block that begins with a copy of `bytes`.
    pub(crate) fn holding(device: &Ref<DeviceState>, bytes: &[u8]) -> Result<Self> {
        let block = Self::take(device, bytes.len())?;
        // SAFETY: the block has that many bytes, and nobody else has it.
        unsafe { block.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(block)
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

    pub(crate) fn address(&self) -> u64 {
        (self.piece.slab.address + self.piece.offset) as u64
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.piece.slab.address + self.piece.offset)
    }
}

fn block_size(bytes: usize) -> usize {
    if bytes <= SLAB / 4 { size_class(bytes).next_power_of_two() } else { size_class(bytes) }
}

impl DeviceState {
    fn unpin_idle(&self) {
        self.pinned.clear();
        self.engine.reap_disruptive();
    }

    /// Bounds the cache before a user's buffer of `bytes` is pinned. Staging never does this, as an
    /// upload must not wait for the device; its few sizes bound it well enough.
    pub(super) fn make_pinned_room(&self, bytes: usize) {
        let fits =
            self.pinned.0.lock().get(&block_size(bytes)).is_some_and(|idle| !idle.is_empty());
        if !fits && self.pinned.idle_bytes() > IDLE_LIMIT {
            self.unpin_idle();
        }
    }
}

/// Pins a slab, caches all but the first of its pieces, and returns that one.
fn pin(device: &DeviceState, size: usize) -> Result<Piece> {
    let bytes = if size <= SLAB / 4 { SLAB } else { size };
    let (engine, context) = (device.engine.clone(), device.info.context);
    let relaxed = device.engine.relax();
    // SAFETY: the context lives as long as the device.
    let address = unsafe { engine.backend.alloc_pinned(context, bytes) }?.expose_provenance();
    drop(relaxed);
    let slab = Arc::new(Slab { address, bytes, context, engine });
    let rest = (1..bytes / size).map(|index| Piece { slab: slab.clone(), offset: index * size });
    device.pinned.0.lock().entry(size).or_default().extend(rest);
    Ok(Piece { slab, offset: 0 })
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        if !self.device.engine.process.has_forked() {
            self.device.pinned.0.lock().entry(self.size).or_default().push(self.piece.clone());
        }
    }
}
