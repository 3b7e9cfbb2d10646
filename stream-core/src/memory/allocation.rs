//! What one call of `alloc` returns, and what all views of a buffer share.
//!
//! An allocation outside a capture has a [`Block`] to itself. One in a capture borrows some of a
//! block that the graph keeps. If it is dropped in the capture, it tells the capture so that the
//! memory can be reused. Otherwise it gains a [`LastingBuffer`] when the capture ends.
//!
//! A graph never keeps an allocation, so it lives exactly as long as the user has a view of it.

use std::ops::Range;
use std::panic::Location;
use std::sync::{OnceLock, Weak};

use stream_core_ranges::SharedBlock;

use super::{Arena, Block, LastingBuffer, Writes, snug_size};
use crate::base::{Arc, AtomicBool, Mutex, Ordering, thread};
use crate::hub::{Action, GraphId, MemoryId};
use crate::{Error, ErrorKind, Result};

pub(crate) struct Allocation {
    /// It is `None` for adopted memory, which observers know by its address.
    pub(crate) id: Option<MemoryId>,
    pub(crate) block: Arc<Block>,
    pub(super) address: u64,
    pub(super) bytes: usize,
    /// The first name that a view of the whole allocation was given.
    name: OnceLock<Arc<str>>,
    pub(crate) origin: Option<CaptureOrigin>,
}

/// Where an allocation was made in a capture.
pub(crate) struct CaptureOrigin {
    pub(crate) graph: GraphId,
    /// The allocation's number among those of the capture.
    pub(crate) index: usize,
    pub(super) link: Arc<CaptureLink>,
    /// The block is a slab, so other allocations may be live in it at the same time.
    pub(super) is_packed: bool,
    /// It is set if an earlier temporary of the capture had some of the same bytes.
    pub(super) shared_block: Option<Mutex<SharedBlock>>,
    /// It is set if the allocation outlives the capture.
    pub(super) lasting: OnceLock<Arc<LastingBuffer>>,
}

/// What all allocations of one capture know of that capture.
pub(super) struct CaptureLink {
    /// The numbers of the allocations that were dropped since the capture last looked.
    pub(super) dropped: Mutex<Vec<usize>>,
    /// Whether `dropped` has any, so that most allocations need not lock it. It changes under that lock.
    pub(super) has_dropped: AtomicBool,
    /// The arena of the cache, if the capture is of a cached step.
    pub(super) arena: Weak<Arena>,
    /// It dies once the capture's graph can no longer be launched.
    pub(super) graph_alive: Weak<()>,
    /// The capture is another library's.
    pub(super) is_foreign: bool,
}

impl Allocation {
    /// The only allocation that `block` ever has.
    pub(crate) fn new(block: Arc<Block>, location: &'static Location<'static>) -> Arc<Self> {
        let Block { only_allocation: id, address, size: bytes, .. } = *block;
        if id.is_some() {
            block.context.accounts.add_live(bytes);
        }
        let new = Arc::new(Self { id, block, address, bytes, name: OnceLock::new(), origin: None });
        new.report(location);
        new
    }

    /// An allocation in a capture. The caller [reports](Self::report) it once it holds no lock.
    pub(super) fn in_capture(
        block: Arc<Block>,
        offset: usize,
        bytes: usize,
        origin: CaptureOrigin,
    ) -> Arc<Self> {
        let id = Some(MemoryId(thread::serial()));
        let address = block.address + offset as u64;
        Arc::new(Self { id, block, address, bytes, name: OnceLock::new(), origin: Some(origin) })
    }

    /// Tells observers that the allocation was made.
    pub(crate) fn report(&self, location: &'static Location<'static>) {
        let Some(memory) = self.id else { return };
        let bytes = &(self.address..self.address + self.bytes as u64);
        let action = || Action::Allocated { memory, bytes, initialized: false };
        let graph = self.origin.as_ref().map(|origin| origin.graph);
        self.block.runtime.hub.emit(graph, location, action);
    }

    /// What graphs keep of the allocation, if it has outlived the capture that made it.
    #[inline]
    pub(crate) fn lasting(&self) -> Option<&Arc<LastingBuffer>> {
        self.origin.as_ref()?.lasting.get()
    }

    #[inline]
    pub(crate) fn is_from(&self, capture: GraphId) -> bool {
        self.origin.as_ref().is_some_and(|origin| origin.graph == capture)
    }

    /// Turns an allocation of a capture into a lasting buffer.
    pub(super) fn outlive_capture(&self) -> &Arc<LastingBuffer> {
        let origin = self.origin.as_ref().expect("it was allocated in a capture");
        origin.lasting.get_or_init(|| {
            self.block.context.accounts.add_live(self.bytes);
            self.list_name();
            let buffer = LastingBuffer {
                id: self.id,
                block: self.block.clone(),
                arena: origin.link.arena.clone(),
                is_oversized: origin.is_packed || self.block.size > snug_size(self.bytes),
                is_usable: origin.link.is_foreign.into(),
                kept_by: 0.into(),
            };
            if let Some(arena) = buffer.arena.upgrade() {
                arena.count_returned(&buffer);
            }
            Arc::new(buffer)
        })
    }

    /// Whether the allocation counts among the device's live bytes.
    fn is_live(&self) -> bool {
        self.block.only_allocation.is_some() || self.lasting().is_some()
    }

    /// Takes the name of the view with these addresses, if that is the first to name all of it.
    pub(super) fn offer_name(&self, view: &Range<u64>, name: &Arc<str>) {
        let is_whole = view.end - view.start == self.bytes as u64;
        if is_whole && self.name.set(name.clone()).is_ok() && self.is_live() {
            self.list_name();
        }
    }

    /// Adds the allocation to the device's list of named buffers, whose lock a forked child avoids.
    fn list_name(&self) {
        if let (Some(id), Some(name)) = (self.id, self.name.get())
            && !self.block.runtime.driver.has_forked()
        {
            self.block.context.accounts.named.lock().insert(id.0, (self.bytes, name.clone()));
        }
    }

    /// Checks a use outside the capture that made the allocation, if a capture did.
    #[inline]
    pub(crate) fn use_outside_its_capture(&self, op: &'static str, writes: Writes) -> Result<()> {
        let Some(origin) = &self.origin else { return Ok(()) };
        // The end of another library's capture goes unseen, so this use is taken as the sign of it.
        if origin.link.is_foreign {
            self.outlive_capture();
        } else if !self.lasting().is_some_and(|kept| kept.is_usable.load(Ordering::Acquire)) {
            let message = "the buffer was allocated in a capture that is still open";
            return Err(Error::new(ErrorKind::Capture, op, message)
                .with_help("use it on that capture's streams, or allocate it before the capture"));
        }
        if writes == Writes::No || !origin.would_lose_values() {
            return Ok(());
        }
        if origin.link.arena.strong_count() > 0 {
            // A cache can do without the graph, so the write is allowed.
            self.block.make_graphs_stale();
            return Ok(());
        }
        if writes == Writes::Perhaps {
            return Ok(());
        }
        let message = "the graph that allocated the buffer also uses its memory for a temporary, so a \
            launch would lose what is written now";
        Err(Error::new(ErrorKind::Capture, op, message)
            .with_help("allocate the buffer before the capture, or drop the graph first"))
    }
}

impl CaptureOrigin {
    /// Whether a later launch of the graph would lose values that are written from outside it.
    fn would_lose_values(&self) -> bool {
        let Some(shared) = &self.shared_block else { return false };
        self.link.graph_alive.strong_count() > 0 && !matches!(*shared.lock(), SharedBlock::Output)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let block = &self.block;
        let is_live = self.is_live();
        if is_live {
            block.context.accounts.live.remove(self.bytes);
        } else {
            block.report_freed(self.id);
        }
        // Another thread of the parent process may have held any of the locks below.
        if block.runtime.driver.has_forked() {
            return;
        }
        if is_live && let (Some(id), Some(_)) = (self.id, self.name.get()) {
            block.context.accounts.named.lock().remove(&id.0);
        }
        let Some(origin) = &self.origin else { return };
        let Some(buffer) = origin.lasting.get() else {
            let mut dropped = origin.link.dropped.lock();
            origin.link.has_dropped.store(true, Ordering::Relaxed);
            return dropped.push(origin.index);
        };
        if let Some(arena) = buffer.arena.upgrade() {
            arena.count_dropped(buffer);
        }
    }
}
