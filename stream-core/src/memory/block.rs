//! Device memory, from allocation to free.
//!
//! A [`Block`] is the driver's memory. An [`Allocation`] is one life of it, which buffers share.
//! The two differ only for a graph's temporaries, where one block has many lives.

use std::panic::Location;

use crate::backend::Memory as _;
use crate::device::DeviceState;
use crate::engine::Engine;
use crate::event::Fence;
use crate::graph::Birth;
use crate::observe::{Action, GraphId, MemoryId};
use crate::retire::Thing;
use crate::shared::Ref;
use crate::stream::{Hold, Slot, Uses};
use crate::sync::{Arc, AtomicU64, Mutex};
use crate::{Error, ErrorKind, Result, thread};

pub(crate) struct Block {
    pub(crate) device: Ref<DeviceState>,
    pub(crate) address: u64,
    pub(crate) size: usize,
    pub(crate) uses: Uses,
    /// The point in one stream from which the memory is ours. Until then that stream's earlier work
    /// may still be using it, so other streams wait for this before their first use.
    ready: Mutex<Option<Arc<Fence>>>,
    /// How often it has passed from a graph's temporaries to a lasting buffer. A graph captured
    /// before the last time may not run again.
    pub(crate) promotions: AtomicU64,
    /// What keeps foreign memory alive.
    owner: Option<Box<dyn Send + Sync>>,
}

impl Block {
    pub(super) fn new(
        device: &Ref<DeviceState>,
        address: u64,
        size: usize,
        owner: Option<Box<dyn Send + Sync>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            device: device.primary().clone(),
            address,
            size,
            uses: Uses::default(),
            ready: Mutex::default(),
            promotions: AtomicU64::new(0),
            owner,
        })
    }

    /// Allocates in the order of a stream on which the caller holds an uncaptured pass.
    pub(super) fn on_stream(slot: &Hold<Slot>, size: usize) -> Result<Arc<Self>> {
        let engine = slot.engine();
        let reused = engine.retired.reuse(slot, size);
        let address = match reused {
            Some(address) => address,
            None => {
                let _relaxed = engine.relax();
                if Self::reaps(engine, size) {
                    engine.fence_retired(Some(slot));
                }
                // SAFETY: the stream is held, and the pass keeps it out of captures.
                unsafe { engine.backend.alloc(slot.raw, size) }?
            }
        };
        let block = Self::new(&slot.device, address, size, None);
        block.uses.add(slot);
        // A reused block's earlier uses are behind the stream's last fence, if no work followed
        // that. Launches through a raw handle are not seen, though.
        if reused.is_none() || slot.latch.flags() != 0 {
            slot.note_work();
        }
        match slot.seal_if_needed() {
            Ok(fence) => *block.ready.lock() = Some(fence),
            Err(error) => {
                slot.wait_instead_of_fence();
                return Err(error);
            }
        }
        Ok(block)
    }

    /// Whether an allocation of `size` releases what was dropped. Small ones seldom do, so that
    /// a loop's dropped blocks are still there to be reused.
    pub(super) fn reaps(engine: &Engine, size: usize) -> bool {
        size > 1 << 20 || engine.retired.has_backlog()
    }

    /// Allocates memory that is ready for any stream, and for a graph, at once.
    pub(crate) fn outside_streams(device: &Ref<DeviceState>, size: usize) -> Result<Arc<Self>> {
        let (device, engine) = (device.primary(), &device.engine);
        let _relaxed = engine.relax();
        // SAFETY: the housekeeping stream lives as long as the device, and never captures.
        let address = unsafe { engine.backend.alloc(device.housekeeping()?, size) }?;
        let block = Self::new(device, address, size, None);
        device.settle_housekeeping()?;
        Ok(block)
    }

    /// Begins a new life, for which every stream but the fence's must wait.
    pub(crate) fn set_ready(&self, fence: Arc<Fence>) {
        let _previous = self.ready.lock().replace(fence);
        self.uses.forget_seen();
    }

    /// Waits on the host until the memory is ours, for a graph whose launches we will not see.
    pub(crate) fn wait_until_ready(&self) -> Result<()> {
        let ready = self.ready.lock().clone();
        ready.map_or(Ok(()), |fence| fence.wait())
    }

    /// Notes a use by a stream on which the caller holds an uncaptured pass.
    #[inline]
    pub(crate) fn track(&self, slot: &Hold<Slot>) -> Result<()> {
        if self.uses.has(slot) { Ok(()) } else { self.track_first(slot) }
    }

    fn track_first(&self, slot: &Hold<Slot>) -> Result<()> {
        let ready = self.ready.lock().clone();
        if let Some(fence) = ready.filter(|fence| fence.stream != slot.serial) {
            if fence.has_passed() {
                self.ready.lock().take_if(|ready| Arc::ptr_eq(ready, &fence));
            } else {
                slot.wait_for(&fence.event)?;
            }
        }
        self.uses.add(slot);
        Ok(())
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let thing = match self.owner.take() {
            Some(owner) => Thing::Value(owner),
            None if self.size == 0 => return,
            None => Thing::Memory {
                device: self.device.clone(),
                address: self.address,
                size: self.size,
            },
        };
        self.device.engine.retire(self.uses.take(), thing);
    }
}

pub(crate) struct Allocation {
    /// `None` for adopted memory, which observers know by address.
    pub(crate) id: Option<MemoryId>,
    pub(crate) block: Arc<Block>,
    /// Set if it was allocated in a capture.
    pub(crate) birth: Option<Birth>,
    /// A capture that keeps it already, and need not prepare for its further uses.
    pub(crate) kept_by: AtomicU64,
}

impl Allocation {
    pub(crate) fn new(
        block: Arc<Block>,
        bytes: usize,
        birth: Option<Birth>,
        location: &'static Location<'static>,
    ) -> Arc<Self> {
        let id = (block.owner.is_none() && bytes > 0).then(|| MemoryId(thread::serial()));
        if let Some(memory) = id {
            let capture: Option<GraphId> = birth.as_ref().map(|birth| birth.graph);
            let bytes = &(block.address..block.address + bytes as u64);
            let action = || Action::Allocated { memory, bytes, initialized: false };
            block.device.engine.hub.emit(capture, location, action);
        }
        Arc::new(Self { id, block, birth, kept_by: AtomicU64::new(0) })
    }

    /// Notes a use by a stream on which the caller holds an uncaptured pass.
    #[inline]
    pub(crate) fn track(&self, op: &'static str, slot: &Hold<Slot>) -> Result<()> {
        self.check_usable_outside_its_capture(op)?;
        self.block.track(slot)
    }

    #[inline]
    pub(crate) fn check_usable_outside_its_capture(&self, op: &'static str) -> Result<()> {
        match &self.birth {
            Some(birth) if !birth.try_outlive() => Err(unborn(op)),
            _ => Ok(()),
        }
    }
}

#[cold]
fn unborn(op: &'static str) -> Error {
    Error::new(ErrorKind::Capture, op, "the buffer was allocated in a capture that is still open")
        .with_help("use it on that capture's streams, or allocate it before the capture")
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let engine = &self.block.device.engine;
        if engine.process.has_forked() {
            return;
        }
        if let Some(memory) = self.id {
            engine.hub.emit(None, Location::caller(), || Action::Freed { memory });
        }
        if let Some(birth) = &self.birth {
            birth.give_back(&self.block);
        }
    }
}
