//! Pinned host buffers.
//!
//! # Why it is sound
//!
//! The host gets a reference only through a guard, and the device gets the address only through a
//! [`Claim`] or a loan to a graph. Both go through one mutex, which admits a writer only when
//! nothing else is there, and a reader when no writer is. A claim turns into a fence that the host
//! must see pass. None of this depends on a destructor: a forgotten guard bars the device for good,
//! and a forgotten buffer leaks its memory.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, RangeBounds};
use std::panic::Location;

use bytemuck::Pod;

use super::region::sealed::Sealed;
use super::{ALIGN, AsRegion, Backing, Elements, HostBlock, Region, bytes_of};
use crate::engine::Engine;
use crate::event::Fence;
use crate::future::Target;
use crate::observe::{Action, MemoryId, Milestone};
use crate::retire::Thing;
use crate::shared::Ref;
use crate::stream::{Hold, Slot, Uses};
use crate::sync::{Arc, Mutex, back_off};
use crate::{Completion, Device, Error, ErrorKind, Result, thread};

pub(crate) struct Pinned {
    pub(crate) engine: Ref<Engine>,
    pub(crate) id: MemoryId,
    /// `None` if it has no bytes.
    block: Option<HostBlock>,
    uses: Uses,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    host: Users,
    /// Work that is being queued, and has no fence yet.
    claims: Users,
    /// Work that is queued: at most one read and one write for each stream.
    pending: Vec<Pending>,
    /// Graphs whose launches the library does not see.
    loans: usize,
    /// Work was queued and no fence could follow it.
    abandoned: bool,
}

#[derive(Default)]
struct Users {
    readers: usize,
    writers: usize,
}

impl Users {
    fn count(&mut self, write: bool) -> &mut usize {
        if write { &mut self.writers } else { &mut self.readers }
    }

    fn exclude(&self, write: bool) -> bool {
        self.writers > 0 || write && self.readers > 0
    }
}

#[derive(Clone)]
struct Pending {
    fence: Arc<Fence>,
    write: bool,
    milestone: Option<Arc<Milestone>>,
}

fn busy(op: &'static str, message: &'static str, help: &'static str) -> Error {
    Error::new(ErrorKind::Busy, op, message).with_help(help)
}

fn host_is_using(op: &'static str) -> Error {
    busy(op, "the host is using the pinned buffer", "drop its `PinnedRef` or `PinnedMut` first")
}

impl Pinned {
    /// Reserves it for work that is about to be queued on `slot`.
    pub(crate) fn claim(
        self: &Arc<Self>,
        op: &'static str,
        slot: &Hold<Slot>,
        write: bool,
    ) -> Result<Claim> {
        self.uses.add(slot);
        let mut state = self.state.lock();
        if state.host.exclude(write) {
            return Err(host_is_using(op));
        }
        *state.claims.count(write) += 1;
        Ok(Claim { pinned: self.clone(), write })
    }

    /// Bars the host until [`end_loan`](Self::end_loan), for a graph that others will launch.
    pub(crate) fn lend(&self, op: &'static str) -> Result<()> {
        let mut state = self.state.lock();
        if state.host.exclude(true) {
            return Err(host_is_using(op));
        }
        state.loans += 1;
        Ok(())
    }

    pub(crate) fn end_loan(&self) {
        self.state.lock().loans -= 1;
    }

    #[track_caller]
    fn lock(&self, op: &'static str, write: bool, wait: bool) -> Result<HostLock<'_>> {
        let in_flight =
            || busy(op, "the device is using the pinned buffer", "wait for it, or await `ready`");
        let mut tries = 0;
        loop {
            let mut state = self.state.lock();
            if state.host.exclude(write) {
                return Err(host_is_using(op));
            }
            if state.loans > 0 || state.abandoned {
                let message =
                    "work that this library cannot wait for may be using the pinned buffer";
                return Err(busy(op, message, "destroy the other library's graph that holds it"));
            }
            if state.claims.exclude(write) {
                drop(state);
                // Inside an operation the claim may be this very thread's.
                if !wait || thread::in_operation() {
                    return Err(in_flight());
                }
                back_off(&mut tries);
                continue;
            }
            let Some(pending) = state.pending.iter().find(|p| p.write || write).cloned() else {
                *state.host.count(write) += 1;
                return Ok(HostLock { pinned: self, write });
            };
            drop(state);
            if wait {
                pending.fence.wait()?;
            } else if !pending.fence.query()? {
                return Err(in_flight());
            }
            if let Some(milestone) = &pending.milestone {
                milestone.reached(Location::caller());
            }
            let passed = |p: &mut Pending| Arc::ptr_eq(&p.fence, &pending.fence);
            let passed: Vec<_> = self.state.lock().pending.extract_if(.., passed).collect();
            drop(passed);
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let Some(block) = self.block.take() else { return };
        if self.engine.process.has_forked() || self.state.get_mut().abandoned {
            return std::mem::forget(block);
        }
        self.engine.hub.emit(None, Location::caller(), || Action::Freed { memory: self.id });
        self.engine.retire(self.uses.take(), Thing::Value(Box::new(block)));
    }
}

/// Keeps the host away while work is being queued. Dropping it says that nothing was.
pub(crate) struct Claim {
    pinned: Arc<Pinned>,
    write: bool,
}

impl Claim {
    /// The work is queued, before `fence`.
    pub(crate) fn pending(self, fence: &Arc<Fence>, milestone: &Option<Arc<Milestone>>) {
        let (new, write) = (fence.clone(), self.write);
        let mut state = self.pinned.state.lock();
        // Threads that share a stream may get here out of order.
        let same_stream = |p: &Pending| p.fence.stream == new.stream;
        let covered =
            |p: &Pending| same_stream(p) && p.write <= write && p.fence.position <= new.position;
        let crowded = state.pending.len() >= 64;
        let obsolete = |p: &mut Pending| covered(p) || crowded && p.fence.has_passed();
        let obsolete: Vec<_> = state.pending.extract_if(.., obsolete).collect();
        state.pending.push(Pending { fence: new, write, milestone: milestone.clone() });
        drop(state);
        drop(obsolete);
    }

    /// The work may be queued, and nothing will tell when it is done.
    pub(crate) fn abandon(self) {
        self.pinned.state.lock().abandoned = true;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        *self.pinned.state.lock().claims.count(self.write) -= 1;
    }
}

struct HostLock<'a> {
    pinned: &'a Pinned,
    write: bool,
}

impl Drop for HostLock<'_> {
    fn drop(&mut self) {
        if !self.pinned.engine.process.has_forked() {
            *self.pinned.state.lock().host.count(self.write) -= 1;
        }
    }
}

/// Values in page-locked host memory, which [`Stream::copy`](crate::Stream::copy) moves while the
/// host goes on.
///
/// It knows its pending copies, a graph's launches included, so the host cannot touch it meanwhile:
/// [`read`](Self::read) and [`write`](Self::write) wait for them, and queuing a copy is an error
/// while the host has access that conflicts. Clones and slices are views of the same memory, and
/// share that one lock; use two buffers to fill one while the other is copied.
pub struct PinnedBuffer<T> {
    /// Always backed by pinned memory.
    region: Region,
    len: usize,
    _values: PhantomData<fn() -> T>,
}

impl Device {
    /// A pinned buffer of `len` zeros, which every device of the runtime can use.
    ///
    /// Pinning is slow, so dropped buffers are kept for reuse. When over 256 MiB of them are idle
    /// and none fits, they are freed here, for which the driver waits for the whole device.
    ///
    /// # Errors
    ///
    /// If the size overflows, or that much memory cannot be pinned.
    #[track_caller]
    pub fn pinned<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        let engine = self.engine();
        engine.admit("pinned")?;
        let bytes = bytes_of::<T>("pinned", len)?;
        self.state().primary().make_pinned_room(bytes);
        let block = (bytes > 0).then(|| HostBlock::take(self.state(), bytes)).transpose()?;
        let (memory, mut address) = (MemoryId(thread::serial()), ALIGN as u64);
        if let Some(block) = &block {
            // SAFETY: the block has that many bytes, and nobody else has it.
            unsafe { block.as_ptr().write_bytes(0, bytes) };
            address = block.address();
            let bytes = &(address..address + bytes as u64);
            let action = || Action::Allocated { memory, bytes, initialized: true };
            engine.hub.emit(None, Location::caller(), action);
        }
        let (uses, state) = (Uses::default(), Mutex::default());
        let pinned = Arc::new(Pinned { engine: engine.clone(), id: memory, block, uses, state });
        let addresses = address..address + bytes as u64;
        let region = Region { addresses, backing: Backing::Pinned(pinned), name: None };
        Ok(PinnedBuffer { region, len, _values: PhantomData })
    }
}

impl<T: Pod> PinnedBuffer<T> {
    fn pinned(&self) -> &Pinned {
        let Backing::Pinned(pinned) = &self.region.backing else {
            unreachable!("a pinned buffer is made only by `Device::pinned`")
        };
        pinned
    }

    /// This view with a name, as from [`Buffer::named`](crate::Buffer::named).
    #[must_use]
    pub fn named(mut self, name: impl Into<Arc<str>>) -> Self {
        self.region.name = Some(name.into());
        self
    }

    /// The name that it was given.
    pub fn name(&self) -> Option<&str> {
        self.region.name.as_deref()
    }

    /// How many values it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A view of some of the values.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds, as indexing a slice does. See [`try_slice`](Self::try_slice).
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        match self.try_slice(range) {
            Ok(view) => view,
            Err(error) => panic!("{error}"),
        }
    }

    /// [`slice`](Self::slice), with an error for a range that is out of bounds.
    pub fn try_slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (region, len) = self.region.slice::<T>(range, self.len)?;
        Ok(Self { region, len, _values: PhantomData })
    }

    /// Waits for pending copies into it, and lends the values.
    ///
    /// # Errors
    ///
    /// If the host is writing it, or a graph that another library launches holds it.
    #[track_caller]
    pub fn read(&self) -> Result<PinnedRef<'_, T>> {
        self.access("read", false, true)
    }

    /// Waits for all pending copies, and lends the values for writing.
    ///
    /// # Errors
    ///
    /// If the host is using it, or a graph that another library launches holds it.
    #[track_caller]
    pub fn write(&self) -> Result<PinnedMut<'_, T>> {
        self.access("write", true, true).map(PinnedMut)
    }

    /// [`read`](Self::read), with an error of kind [`Busy`](ErrorKind::Busy) in place of a wait.
    #[track_caller]
    pub fn try_read(&self) -> Result<PinnedRef<'_, T>> {
        self.access("try_read", false, false)
    }

    /// [`write`](Self::write), with an error of kind [`Busy`](ErrorKind::Busy) in place of a wait.
    #[track_caller]
    pub fn try_write(&self) -> Result<PinnedMut<'_, T>> {
        self.access("try_write", true, false).map(PinnedMut)
    }

    #[track_caller]
    fn access(&self, op: &'static str, write: bool, wait: bool) -> Result<PinnedRef<'_, T>> {
        self.pinned().engine.admit(op)?;
        self.pinned().engine.check_host_may_touch(op, &self.addresses(), write)?;
        let lock = self.pinned().lock(op, write, wait).map_err(|error| self.region.blame(error))?;
        if self.pinned().engine.hub.is_active()
            && let Some(access) = &self.region.access(write)
        {
            self.pinned()
                .engine
                .hub
                .emit(None, Location::caller(), || Action::HostAccess { access });
        }
        Ok(PinnedRef { buffer: self, _lock: lock })
    }

    /// A future for the copies that are pending now. After it, `read` and `write` do not wait,
    /// unless more were queued.
    #[track_caller]
    pub fn ready(&self) -> Completion {
        let engine = &self.pinned().engine;
        let targets = engine.admit("ready").map(|()| {
            let pending = self.pinned().state.lock().pending.clone();
            pending.into_iter().map(|p| Target::Fence(p.fence, p.milestone)).collect()
        });
        Completion::new(engine, targets, None, Location::caller())
    }

    fn values(&self) -> *mut [T] {
        let start = std::ptr::with_exposed_provenance_mut(self.region.addresses.start as usize);
        std::ptr::slice_from_raw_parts_mut(start, self.len)
    }
}

impl<T> AsRegion for PinnedBuffer<T> {
    fn region(&self) -> Region {
        self.region.clone()
    }

    fn borrow_region(&self) -> Cow<'_, Region> {
        Cow::Borrowed(&self.region)
    }
}

impl<T> Sealed for PinnedBuffer<T> {}

impl<T> Elements<T> for PinnedBuffer<T> {
    fn len(&self) -> usize {
        self.len
    }
}

impl<T> Clone for PinnedBuffer<T> {
    fn clone(&self) -> Self {
        Self { region: self.region.clone(), ..*self }
    }
}

impl<T> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PinnedBuffer").field("len", &self.len).finish_non_exhaustive()
    }
}

/// The host's leave to read a [`PinnedBuffer`]. Until it is dropped, no copy into it can be queued.
pub struct PinnedRef<'a, T> {
    buffer: &'a PinnedBuffer<T>,
    _lock: HostLock<'a>,
}

/// The host's leave to write a [`PinnedBuffer`]. Until it is dropped, no copy of it can be queued.
pub struct PinnedMut<'a, T>(PinnedRef<'a, T>);

impl<T: Pod> Deref for PinnedRef<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the bytes are initialised, aligned and kept by the buffer; any bytes are `T`s;
        // and the lock admits no other writer.
        unsafe { &*self.buffer.values() }
    }
}

impl<T: Pod> Deref for PinnedMut<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T: Pod> DerefMut for PinnedMut<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `PinnedRef`, and this lock admits no reader either.
        unsafe { &mut *self.0.buffer.values() }
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for PinnedRef<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for PinnedMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
