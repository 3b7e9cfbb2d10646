//! The memory that the graphs of one cache share, and when it is taken away from them.
//!
//! A step [takes](Arena::take_idle) blocks out of the arena while it is recorded, and
//! [puts them back](Arena::end_step) when it ends. Its graph keeps those blocks, but the arena may
//! [revoke](Block::revoke) a block that only graphs have. Those graphs are then stale: they are not
//! replayed, and their next steps update them.
//!
//! # Why it is sound
//!
//! Steps can share blocks because their launches run one after another; see [`Arena::move_to`].
//!
//! No launch may follow the revoking of one of its blocks. While a step is recorded, its blocks are
//! not in the arena. From the moment that they are back, or that a replay checks them, until the
//! launch, the arena is marked as launching and nothing is revoked. The mark and every revoking are
//! under one lock.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Weak;
use std::sync::atomic::fence;

use super::Block;
use super::temporaries::Forecast;
use crate::Result;
use crate::base::{Arc, AtomicBool, AtomicU64, Mutex, Ordering, push_pruning};
use crate::hub::MemoryId;
use crate::queue::{Locked, Reclaim, Shortage, StreamState};

/// An arena may hold this many times the bytes that its largest step has live at once.
const HOLD_FACTOR: usize = 3;
/// An arena may always hold this many bytes, since less is not worth a stale graph.
const HOLD_FLOOR: usize = 16 << 20;

/// The blocks that the steps of one cache share, on one device and at one priority.
pub(crate) struct Arena {
    /// The ordinal of the device.
    device: usize,
    state: Mutex<State>,
}

/// A block's size and then its age, so that a repeated step finds the same blocks in the same order.
type Rank = (usize, u64);

#[derive(Default)]
struct State {
    /// The blocks of temporaries, for as long as some graph has them.
    idle: BTreeMap<Rank, Weak<Block>>,
    /// For each graph, the buffers that its step returned.
    lasting: Vec<Weak<[Arc<LastingBuffer>]>>,
    /// How many buffers the user holds that have a block far larger than themselves.
    oversized: usize,
    /// The blocks of returned buffers that neither the user nor a graph has any more. No graph
    /// writes them, so the next step can return them again.
    spare: BTreeMap<Rank, Arc<Block>>,
    /// The spare blocks that were there when the step began. It frees those that it does not take.
    offered: Vec<Rank>,
    /// An upper bound on the bytes that could be revoked. It saves counting them at each step.
    revocable_bytes: usize,
    /// The most bytes that the arena may hold.
    limit: usize,
    /// The stream of the last launch, which is ordered after every use of the arena's blocks.
    last_stream: Option<Arc<StreamState>>,
    latest_forecast: Option<Arc<Forecast>>,
    is_launching: bool,
}

fn rank(block: &Block) -> Rank {
    (block.size, block.number)
}

/// Removes the smallest and oldest entry that has one of these `sizes`.
fn take_first<T>(blocks: &mut BTreeMap<Rank, T>, sizes: &RangeInclusive<usize>) -> Option<T> {
    let (&rank, _) = blocks.range((*sizes.start(), 0)..).next()?;
    if sizes.contains(&rank.0) { blocks.remove(&rank) } else { None }
}

impl Arena {
    /// An arena on the device of `stream`. It gives its blocks back when that device runs out.
    pub(crate) fn new(stream: &StreamState) -> Arc<Self> {
        let state = Mutex::new(State { limit: HOLD_FLOOR, ..State::default() });
        let arena = Arc::new(Self { device: stream.context().ordinal, state });
        stream.runtime.reclaimable.add(&(arena.clone() as Arc<dyn Reclaim>));
        arena
    }

    /// What must be held from before a step is recorded until after its launch. Dropping it says that
    /// the launch is over, or will not happen.
    pub(crate) fn turn(self: &Arc<Self>) -> impl Sized + use<> {
        scopeguard::guard(self.clone(), |arena| arena.state.lock().is_launching = false)
    }

    /// The [turn](Self::turn) of a replay, during all of which no block is revoked.
    pub(crate) fn turn_to_launch(self: &Arc<Self>) -> impl Sized + use<> {
        self.state.lock().is_launching = true;
        self.turn()
    }

    /// Takes out the smallest block for a temporary that has one of these `sizes`.
    pub(super) fn take_idle(&self, sizes: RangeInclusive<usize>) -> Option<Arc<Block>> {
        let mut state = self.state.lock();
        loop {
            let block = take_first(&mut state.idle, &sizes)?.upgrade();
            if let Some(block) = block.filter(|block| !block.is_revoked()) {
                state.revocable_bytes -= block.size;
                return Some(block);
            }
        }
    }

    /// Takes out the smallest block that no graph has, and that has one of these `sizes`.
    pub(super) fn take_spare(&self, sizes: RangeInclusive<usize>) -> Option<Arc<Block>> {
        take_first(&mut self.state.lock().spare, &sizes)
    }

    pub(super) fn latest_forecast(&self) -> Option<Arc<Forecast>> {
        self.state.lock().latest_forecast.clone()
    }

    /// Begins a step. Returns whether a buffer that was returned unexpectedly still keeps a far larger
    /// block alive.
    pub(super) fn begin_step(&self) -> bool {
        let State { offered, spare, oversized, .. } = &mut *self.state.lock();
        offered.clear();
        offered.extend(spare.keys());
        *oversized > 0
    }

    /// Makes room for a step that has `live_bytes` at once, and returns what the arena may now hold.
    pub(super) fn raise_limit(&self, live_bytes: usize) -> usize {
        let mut state = self.state.lock();
        state.limit = state.limit.max(live_bytes.saturating_mul(HOLD_FACTOR));
        state.limit
    }

    /// Counts a buffer that a step has returned.
    pub(super) fn count_returned(&self, buffer: &LastingBuffer) {
        self.state.lock().oversized += usize::from(buffer.is_oversized);
    }

    /// Counts a returned buffer that the user has just dropped.
    pub(super) fn count_dropped(&self, buffer: &LastingBuffer) {
        let mut state = self.state.lock();
        state.revocable_bytes += buffer.block.size;
        state.oversized -= usize::from(buffer.is_oversized);
    }

    /// Takes in the blocks of a step that is about to be launched: those of its `temporaries`, and
    /// its `lasting` buffers. If the arena then holds too much, it revokes other blocks.
    pub(super) fn end_step<'a>(
        &self,
        temporaries: impl Iterator<Item = &'a Arc<Block>> + Clone,
        lasting: Option<&Arc<[Arc<LastingBuffer>]>>,
        forecast: Option<Arc<Forecast>>,
    ) -> Result<()> {
        let returned = lasting.map_or(&[][..], |lasting| lasting);
        let temporary_bytes: usize = temporaries.clone().map(|block| block.size).sum();
        let own_bytes = temporary_bytes + returned.iter().map(|it| it.block.size).sum::<usize>();

        let mut state = self.state.lock();
        state.is_launching = own_bytes > 0;
        state.latest_forecast = forecast;
        let State { offered, spare, .. } = &mut *state;
        let unused: Vec<_> = offered.drain(..).filter_map(|rank| spare.remove(&rank)).collect();
        let room = state.limit.saturating_sub(own_bytes);
        // Going a little below the limit keeps the next few steps from counting again.
        let revoked =
            (state.revocable_bytes > room).then(|| state.revoke_down_to(room - room / 16));
        for block in temporaries {
            state.idle.insert(rank(block), Arc::downgrade(block));
        }
        state.revocable_bytes += temporary_bytes;
        if let Some(lasting) = lasting {
            push_pruning(&mut state.lasting, Arc::downgrade(lasting), |it| it.strong_count() > 0);
        }
        let last_stream = lasting.and_then(|_| state.last_stream.clone());
        drop(state);
        drop((revoked, unused));

        // Earlier launches may still be using a returned buffer's block, so its users wait for them.
        let reused = returned.iter().filter(|buffer| !buffer.block.users.are_within(None));
        if let Some(stream) = last_stream
            && reused.clone().next().is_some()
            && let Some(fence) = stream.fence()?
        {
            for buffer in reused {
                buffer.block.set_ready(fence.clone());
            }
        }
        Ok(())
    }

    /// Orders `stream`, which is in no capture, after every use of the arena's blocks so far.
    /// Observers are not told of that.
    pub(crate) fn move_to(&self, stream: &Locked<'_>) -> Result<()> {
        let mut state = self.state.lock();
        if state.last_stream.as_ref().is_some_and(|last| last.serial == stream.serial) {
            return Ok(());
        }
        let Some(previous) = state.last_stream.replace(Arc::clone(stream)) else { return Ok(()) };
        drop(state);
        // The fence passes the order on to the next stream, even if this one launches nothing.
        let Err(error) = stream.follow(&previous).and_then(|()| stream.record_fence()) else {
            return Ok(());
        };
        let mut state = self.state.lock();
        state.last_stream = Some(previous);
        let _unordered = std::mem::take(&mut state.spare);
        drop(state);
        Err(error)
    }
}

impl Reclaim for Arena {
    fn reclaim(&self, shortage: Shortage) -> bool {
        let mut state = self.state.lock();
        if state.is_launching || shortage != Shortage::Device(self.device) {
            return false;
        }
        let revoked = state.revoke_down_to(0);
        let spare = std::mem::take(&mut state.spare);
        drop(state);
        !revoked.blocks.is_empty() || !spare.is_empty()
    }
}

impl State {
    /// Revokes blocks that only graphs have until at most `limit` bytes of those are left. The
    /// largest go first, which makes the fewest graphs stale.
    fn revoke_down_to(&mut self, limit: usize) -> Revoked {
        let lasting: Vec<_> = self.lasting.iter().filter_map(Weak::upgrade).collect();
        // The graph gives out no reference to its buffer, so a count of 1 stays 1.
        let (dropped, in_use): (Vec<_>, Vec<_>) =
            lasting.iter().flat_map(|all| all.iter()).partition(|it| Arc::strong_count(it) == 1);
        // Whoever dropped those buffers has recorded its uses of them.
        fence(Ordering::Acquire);

        let idle = self.idle.values().filter_map(Weak::upgrade);
        let blocks = idle.chain(dropped.iter().map(|buffer| buffer.block.clone()));
        let mut kept: BTreeMap<_, _> = blocks.map(|block| (rank(&block), block)).collect();
        // A slab may hold both a dropped buffer and one that is in use.
        for buffer in in_use {
            kept.remove(&rank(&buffer.block));
        }
        kept.retain(|_, block| !block.is_revoked());

        self.revocable_bytes = kept.values().map(|block| block.size).sum();
        let mut blocks = Vec::new();
        while self.revocable_bytes > limit
            && let Some((_, block)) = kept.pop_last()
        {
            // SAFETY: only this arena's graphs have the block, and none is about to be launched.
            unsafe { block.revoke() };
            self.revocable_bytes -= block.size;
            blocks.push(block);
        }
        self.idle.retain(|rank, _| kept.contains_key(rank));
        Revoked { blocks, _kept: kept, _lasting: lasting }
    }
}

/// Frees revoked blocks when it is dropped, which must be outside the arena's lock. Its other fields
/// may have become the last references to what they hold.
struct Revoked {
    blocks: Vec<Arc<Block>>,
    _kept: BTreeMap<Rank, Arc<Block>>,
    _lasting: Vec<Arc<[Arc<LastingBuffer>]>>,
}

impl Drop for Revoked {
    fn drop(&mut self) {
        for block in &self.blocks {
            block.free_revoked();
        }
    }
}

/// A buffer that outlived the capture that allocated it. The user's views share this with the
/// graphs that use the buffer. Once all have dropped it, its block becomes one of the arena's spares.
pub(crate) struct LastingBuffer {
    pub(super) id: Option<MemoryId>,
    pub(super) block: Arc<Block>,
    pub(super) arena: Weak<Arena>,
    /// The block is far larger than the buffer, or is a slab that other buffers may share.
    pub(super) is_oversized: bool,
    /// The end of the capture is complete, so this is an ordinary buffer from now on.
    pub(super) is_usable: AtomicBool,
    /// The id of the last graph that listed the buffer among its parts, so that it does so only once.
    pub(crate) kept_by: AtomicU64,
}

impl Drop for LastingBuffer {
    fn drop(&mut self) {
        let block = &self.block;
        block.report_freed(self.id);
        if self.is_oversized || block.runtime.driver.has_forked() {
            return;
        }
        let Some(arena) = self.arena.upgrade() else { return };
        let mut state = arena.state.lock();
        // The next launch must follow all of the block's uses.
        if !block.is_revoked() && block.users.are_within(state.last_stream.as_deref()) {
            state.spare.insert(rank(block), block.clone());
        }
    }
}
