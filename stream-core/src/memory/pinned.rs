//! Keeping the host and the device out of each other's way in pinned memory.
//!
//! # Why it is sound
//!
//! The host gets a reference only through a [`HostLock`]. The device gets the address only through
//! a [`Reservation`], or a loan to another library's graph. All of those go through one mutex, which
//! admits a writer only when nobody else is there, and a reader when no writer is. A reservation
//! turns into a fence that the host must see pass. None of this depends on a destructor: a
//! forgotten lock bars the device for good, and a forgotten buffer leaks its memory.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::panic::Location;

use smallvec::SmallVec;
use stream_core_ranges::{Area, AreaMap};

use super::{ALIGN, HostBlock, PinnedCache, Writes};
use crate::base::{Arc, Mutex, back_off, thread};
use crate::hub::{Action, GraphId, MemoryId};
use crate::queue::poller::Awaitable as _;
use crate::queue::{Checkpoint, GraphEvent, Locked, RuntimeShared};
use crate::{Error, ErrorKind, Result};

/// One allocation of pinned memory, which a user's buffers share.
pub(crate) struct Pinned {
    pub(crate) id: MemoryId,
    /// `None` if it has no bytes.
    block: Option<HostBlock>,
    pub(crate) runtime: Arc<RuntimeShared>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The references that the host holds.
    host: Counts,
    /// Work that is being queued, and has no fence yet.
    reservations: Counts,
    /// The end of each user's latest work on the memory.
    pending: BTreeMap<User, Checkpoint>,
    /// How many of `pending` were left when the finished ones were last removed.
    unfinished: usize,
    /// Users whose end the library will not see: other libraries' graphs, and work that no fence
    /// could follow.
    loans: usize,
    claims: HashMap<GraphId, Claim>,
    /// How many graphs keep the memory. Each of them has one reference to it.
    graphs: usize,
}

/// A reader or a writer on the device. Writers sort after readers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct User {
    writes: bool,
    /// The serial of a stream, or the id of an event in a graph.
    id: u64,
}

/// The bytes that a capture or a step has recorded work on, until it ends or is launched.
///
/// In the program, a host access to them comes after that work. But it would happen before that
/// work, on whichever thread it is made, so it is refused.
#[derive(Default)]
struct Claim {
    read: AreaMap<()>,
    written: AreaMap<()>,
}

#[derive(Default)]
struct Counts {
    readers: usize,
    writers: usize,
}

impl Counts {
    fn of(&mut self, write: bool) -> &mut usize {
        if write { &mut self.writers } else { &mut self.readers }
    }

    fn conflict_with(&self, write: bool) -> bool {
        self.writers > 0 || write && self.readers > 0
    }
}

fn busy(op: &'static str, message: &'static str, help: &'static str) -> Error {
    Error::new(ErrorKind::Busy, op, message).with_help(help)
}

impl State {
    fn check_host_allows(&self, op: &'static str, write: bool) -> Result<()> {
        if !self.host.conflict_with(write) {
            return Ok(());
        }
        let help = "drop its `PinnedRef` or `PinnedMut` first";
        Err(busy(op, "the host is using the pinned buffer", help))
    }

    fn check_unclaimed(&self, op: &'static str, bytes: &Range<u64>, write: bool) -> Result<()> {
        let area = Area::solid(bytes.clone());
        let conflicts =
            |claim: &Claim| claim.written.overlaps(&area) || write && claim.read.overlaps(&area);
        if !self.claims.values().any(conflicts) {
            return Ok(());
        }
        let message = "an open capture or step copies that pinned memory, and has not run";
        Err(Error::new(ErrorKind::Capture, op, message)
            .with_help("touch it before the copy is captured, or after the capture has ended"))
    }
}

impl Pinned {
    /// Pins `bytes` of zeros.
    #[track_caller]
    pub(crate) fn new(cache: &Arc<PinnedCache>, bytes: usize) -> Result<Arc<Self>> {
        let block = if bytes > 0 { Some(cache.take_for_buffer(bytes)?) } else { None };
        let memory = MemoryId(thread::serial());
        if let Some(block) = &block {
            // SAFETY: the block has that many bytes, and nobody else has it.
            unsafe { block.as_ptr().write_bytes(0, bytes) };
            let bytes = &(block.address()..block.address() + bytes as u64);
            let action = || Action::Allocated { memory, bytes, initialized: true };
            cache.runtime.hub.emit(None, Location::caller(), action);
        }
        let runtime = cache.runtime.clone();
        Ok(Arc::new(Self { id: memory, block, runtime, state: Mutex::default() }))
    }

    pub(crate) fn address(&self) -> u64 {
        self.block.as_ref().map_or(ALIGN as u64, HostBlock::address)
    }

    /// Reserves it for work that is about to be queued on `stream`.
    pub(crate) fn reserve(
        self: &Arc<Self>,
        op: &'static str,
        stream: &Locked<'_>,
        writes: Writes,
    ) -> Result<Reservation> {
        if let Some(block) = &self.block {
            block.users.add(stream);
        }
        let mut state = self.state.lock();
        state.check_host_allows(op, writes == Writes::Yes)?;
        let write = writes > Writes::No;
        *state.reservations.of(write) += 1;
        Ok(Reservation { pinned: self.clone(), write, ends: SmallVec::new() })
    }

    /// Bars the host from `bytes`, which the open `capture` uses, until [`end_claim`](Self::end_claim).
    pub(crate) fn claim(
        &self,
        op: &'static str,
        capture: GraphId,
        bytes: &Range<u64>,
        writes: Writes,
    ) -> Result<()> {
        let write = writes == Writes::Yes;
        let mut state = self.state.lock();
        state.check_host_allows(op, write)?;
        let claim = state.claims.entry(capture).or_default();
        let claimed = if write { &mut claim.written } else { &mut claim.read };
        claimed.set(&Area::solid(bytes.clone()), &());
        Ok(())
    }

    pub(crate) fn end_claim(&self, capture: GraphId) {
        self.state.lock().claims.remove(&capture);
    }

    /// Counts a graph that keeps the memory, until [`remove_graph`](Self::remove_graph).
    pub(crate) fn add_graph(&self) {
        self.state.lock().graphs += 1;
    }

    pub(crate) fn remove_graph(&self, graph: GraphId) {
        self.end_claim(graph);
        self.state.lock().graphs -= 1;
    }

    /// Whether the user has dropped every view of the memory.
    pub(crate) fn is_kept_only_by_graphs(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) == self.state.lock().graphs
    }

    /// Bars the host until [`end_loan`](Self::end_loan), for a graph that others will launch.
    pub(crate) fn lend(&self, op: &'static str) -> Result<()> {
        let mut state = self.state.lock();
        state.check_host_allows(op, true)?;
        state.loans += 1;
        Ok(())
    }

    /// Bars the host for good, as work may be using the memory and nothing will tell when it is done.
    pub(crate) fn abandon(&self) {
        self.state.lock().loans += 1;
    }

    pub(crate) fn end_loan(&self) {
        self.state.lock().loans -= 1;
    }

    /// The ends of the work on it that is pending now.
    pub(crate) fn pending(&self) -> Vec<Checkpoint> {
        self.state.lock().pending.values().cloned().collect()
    }

    /// Forgets the work that has finished, if there is much more than when this last did so.
    fn prune_pending(&self) {
        let state = self.state.lock();
        if state.pending.len() < (2 * state.unfinished).max(64) {
            return;
        }
        drop(state);
        // The polls are made without the lock, and each fence remembers that it has passed.
        for end in self.pending() {
            end.fence.has_passed();
        }
        let mut state = self.state.lock();
        let (_finished, unfinished): (BTreeMap<_, _>, _) = std::mem::take(&mut state.pending)
            .into_iter()
            .partition(|(_, end)| end.fence.is_known_passed());
        state.pending = unfinished;
        state.unfinished = state.pending.len();
        drop(state);
    }

    /// Gives the host access for `bytes`. With `wait`, it waits for conflicting work rather than failing.
    #[track_caller]
    pub(super) fn lock(
        &self,
        op: &'static str,
        bytes: &Range<u64>,
        write: bool,
        wait: bool,
    ) -> Result<HostLock<'_>> {
        let in_flight =
            || busy(op, "the device is using the pinned buffer", "wait for it, or await `ready`");
        let mut tries = 0;
        loop {
            let mut state = self.state.lock();
            state.check_unclaimed(op, bytes, write)?;
            state.check_host_allows(op, write)?;
            if state.loans > 0 {
                let message =
                    "work that this library cannot wait for may be using the pinned buffer";
                return Err(busy(op, message, "destroy the other library's graph that holds it"));
            }
            if state.reservations.conflict_with(write) {
                drop(state);
                // Inside an operation, the reservation may be this very thread's.
                if !wait || thread::in_operation() {
                    return Err(in_flight());
                }
                back_off(&mut tries);
                continue;
            }
            // A write conflicts with every user, and a read only with the writers.
            let conflict = state.pending.range(User { writes: !write, id: 0 }..).next();
            let Some((key, end)) = conflict.map(|(key, end)| (*key, end.clone())) else {
                *state.host.of(write) += 1;
                return Ok(HostLock { pinned: self, write });
            };
            drop(state);
            if wait {
                end.wait()?;
                end.reached(Location::caller());
            } else if !end.query()? {
                return Err(in_flight());
            }
            let mut state = self.state.lock();
            if state.pending.get(&key).is_some_and(|known| Arc::ptr_eq(&known.fence, &end.fence)) {
                state.pending.remove(&key);
            }
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.block.is_some() {
            self.runtime.emit_drop(|| Action::Freed { memory: self.id });
        }
    }
}

/// Keeps the host away while work is being queued. Dropping it says that nothing was queued.
pub(crate) struct Reservation {
    pub(crate) pinned: Arc<Pinned>,
    write: bool,
    /// For a launch, the events in its graph that follow every use, if it has any. Each comes with
    /// the count of launches that it will then have.
    ends: SmallVec<[(Arc<GraphEvent>, u64); 1]>,
}

impl Reservation {
    /// Notes that the work is a launch, which only reads the memory, and does so before `ends`.
    pub(crate) fn end_at<'a>(&mut self, ends: impl Iterator<Item = &'a Arc<GraphEvent>>) {
        self.ends.extend(ends.map(|event| (event.clone(), event.launches() + 1)));
    }

    /// Turns the reservation into pending work, which is queued and comes before `end`.
    pub(crate) fn queued(mut self, end: &Checkpoint) {
        self.pinned.prune_pending();
        let mut state = self.pinned.state.lock();
        let pending = &mut state.pending;
        // What is replaced is dropped outside the lock.
        let mut obsolete = Vec::new();
        // A launch that failed is not ordered after the graph's earlier ones, and must not replace them.
        self.ends.retain(|(event, launches)| event.launches() == *launches);
        if self.ends.is_empty() {
            // Threads that share a stream may get here out of order.
            for key in [false, self.write].map(|writes| User { writes, id: end.fence.stream }) {
                if pending.get(&key).is_some_and(|known| known.fence.position <= end.fence.position)
                {
                    obsolete.extend(pending.remove(&key));
                }
            }
            let user = User { writes: self.write, id: end.fence.stream };
            pending.entry(user).or_insert_with(|| end.clone());
        }
        // The launches that record one such event run one after another, and get here in order.
        for (event, launches) in self.ends.drain(..) {
            let user = User { writes: false, id: event.id.0 };
            obsolete.extend(pending.insert(user, end.inside(event, launches)));
        }
        drop(state);
        drop(obsolete);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        *self.pinned.state.lock().reservations.of(self.write) -= 1;
    }
}

/// Keeps conflicting work away while the host has a reference to the memory.
pub(super) struct HostLock<'a> {
    pinned: &'a Pinned,
    write: bool,
}

impl Drop for HostLock<'_> {
    fn drop(&mut self) {
        if !self.pinned.runtime.driver.has_forked() {
            *self.pinned.state.lock().host.of(self.write) -= 1;
        }
    }
}
