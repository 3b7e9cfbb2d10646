//! Memory that is allocated in a capture.
//!
//! It comes from outside the capture, so a graph has no allocation nodes: it can be updated in
//! place, and launched again while its buffers are alive. A buffer that is dropped in the capture is
//! a *temporary*. Its block serves later allocations that are ordered after its uses and then,
//! through an [`Arena`], later captures. A buffer that outlives the capture is *lasting*.
//!
//! Nobody can tell at allocation which a buffer will be. So the last capture's pattern is the
//! guess, and a buffer that is expected to last gets a block that no other graph writes. When one
//! lasts unexpectedly its block is *promoted*, which bars those graphs from running again.

use std::sync::Weak;

use super::{Entry, Log, Member};
use crate::Result;
use crate::base::{Arc, AtomicBool, Clock, Epoch, Mutex, Ordering};
use crate::driver::EventHandle;
use crate::memory::{Allocation, Arena, Block, CaptureOrigin, size_class};

/// One capture's allocations.
#[derive(Default)]
pub(crate) struct Temporaries {
    placed: Vec<Placed>,
    /// The places in `placed` of allocations that were dropped, and are not yet in `free`.
    dropped: Option<Arc<Mutex<Vec<usize>>>>,
    free: Vec<Free>,
    /// Blocks for the allocations that are expected to last.
    spare: Vec<Free>,
    /// For each allocation in turn, whether it is expected to last.
    expect_lasting: Vec<bool>,
    /// Whether that guess is too weak to risk a block far larger than what is asked for.
    frugal: bool,
    arena: Weak<Arena>,
}

struct Free {
    block: Arc<Block>,
    /// Its uses in this capture.
    used: Clock,
}

impl From<Arc<Block>> for Free {
    fn from(block: Arc<Block>) -> Self {
        Self { block, used: Clock::default() }
    }
}

struct Placed {
    allocation: Weak<Allocation>,
    block: Arc<Block>,
    bytes: usize,
    /// The block's uses in this capture, those of earlier allocations included.
    used: Clock,
    /// For a block that earlier allocations used: those uses, and an event that follows them.
    earlier: Option<(Clock, EventHandle)>,
}

/// Whether the block holds `bytes`, and wastes at most as much again.
fn is_snug(block: &Block, bytes: usize) -> bool {
    block.size >= bytes && block.size / 2 <= size_class(bytes)
}

/// The size of a new block for `bytes`. Rounding helps only a block that later steps may want at
/// another size, and would waste much of a large one.
fn block_size(bytes: usize) -> usize {
    if bytes > 64 << 20 { bytes } else { size_class(bytes) }
}

impl Temporaries {
    pub(crate) fn from_arena(arena: &Arc<Arena>, expect_lasting: Vec<bool>) -> Self {
        let mut state = arena.0.lock();
        Self {
            placed: Vec::with_capacity(expect_lasting.len()),
            dropped: None,
            free: state.scratch.iter().filter_map(Weak::upgrade).map(Free::from).collect(),
            spare: state.spare.drain(..).map(Free::from).collect(),
            frugal: state.misjudged || expect_lasting.is_empty(),
            expect_lasting,
            arena: Arc::downgrade(arena),
        }
    }

    /// A block for the next allocation, whose uses so far all come before `now`: the first that is
    /// no larger than a new one would be, or else the smallest.
    fn reuse(&mut self, bytes: usize, now: &Clock) -> Option<Free> {
        for index in self.dropped.get_or_insert_default().lock().drain(..) {
            let Placed { block, used, .. } = &self.placed[index];
            self.free.push(Free { block: block.clone(), used: used.clone() });
        }
        let will_last = self.expect_lasting.get(self.placed.len()) == Some(&true);
        let (blocks, snug) =
            if will_last { (&mut self.spare, true) } else { (&mut self.free, self.frugal) };
        let fits = |Free { block, used }: &Free| {
            (if snug { is_snug(block, bytes) } else { block.size >= bytes }) && now.covers(used)
        };
        let fitting = || (0..blocks.len()).filter(|&index| fits(&blocks[index]));
        let index = fitting()
            .find(|&index| blocks[index].block.size <= block_size(bytes))
            .or_else(|| fitting().min_by_key(|&index| blocks[index].block.size))?;
        Some(blocks.remove(index))
    }

    pub(super) fn note_use(&mut self, origin: &CaptureOrigin, epoch: Epoch) {
        self.placed[origin.index].used.join([&epoch]);
    }

    /// Gives the arena the blocks of the capture's temporaries, and takes away those of `lasting`.
    fn update_arena(&self, arena: &Arena, lasting: &[Arc<Allocation>]) -> Result<()> {
        let lasts =
            |block: *const Block| lasting.iter().any(|kept| Arc::as_ptr(&kept.block) == block);
        let mut state = arena.0.lock();
        state.scratch.retain(|block| block.strong_count() > 0 && !lasts(block.as_ptr()));
        for Placed { block, bytes, allocation, .. } in &self.placed {
            let address = Arc::as_ptr(block);
            if !lasts(address) && !state.scratch.iter().any(|known| known.as_ptr() == address) {
                state.scratch.push(Arc::downgrade(block));
            }
            state.misjudged |= allocation.strong_count() > 0 && !is_snug(block, *bytes);
        }
        let last_stream = state.last_stream.clone();
        drop(state);
        // Earlier launches may still be using a lasting buffer's block.
        let reused: Vec<_> =
            lasting.iter().filter(|kept| !kept.block.users.are_within(None)).collect();
        if let Some(stream) = last_stream.filter(|_| !reused.is_empty())
            && let Some(fence) = stream.fence()?
        {
            reused.iter().for_each(|kept| kept.block.set_ready(fence.clone()));
        }
        Ok(())
    }
}

impl Log {
    /// Orders a member that is about to use a temporary after the earlier uses of its block.
    pub(super) fn wait_for_block(
        &mut self,
        entry: &Entry<'_>,
        member: usize,
        origin: &CaptureOrigin,
    ) -> Result<()> {
        if let Some((uses, event)) = &self.temporaries.placed[origin.index].earlier
            && !self.clocks[member].covers(uses)
        {
            entry.wait(entry.call.op, event)?;
            self.note_wait(member, &uses.clone());
        }
        Ok(())
    }

    /// Once the capture is over, sorts its allocations into temporaries and lasting buffers. It
    /// returns for each whether it lasted.
    pub(crate) fn settle_temporaries(&mut self) -> Result<Vec<bool>> {
        let temporaries = &self.temporaries;
        let alive: Vec<_> =
            temporaries.placed.iter().map(|placed| placed.allocation.upgrade()).collect();
        let pattern = alive.iter().map(Option::is_some).collect();
        let lasting: Vec<_> = alive.into_iter().flatten().collect();
        let arena = temporaries.arena.upgrade().filter(|_| !temporaries.placed.is_empty());
        let updated = arena.map_or(Ok(()), |arena| temporaries.update_arena(&arena, &lasting));
        for allocation in lasting {
            allocation.block.promotions.fetch_add(1, Ordering::Relaxed);
            allocation
                .origin
                .iter()
                .for_each(|origin| origin.lasting.store(true, Ordering::Release));
            self.retained.allocations.push(allocation);
        }
        for (block, promotions) in &mut self.retained.scratch {
            *promotions = block.promotions.load(Ordering::Relaxed);
        }
        updated.map(|()| pattern)
    }
}

impl Member {
    pub(super) fn allocate(&self, entry: &Entry<'_>, bytes: usize) -> Result<Arc<Allocation>> {
        let (recording, op) = (&self.recording, entry.call.op);
        let reused = recording.edit(op, |log| {
            log.temporaries.reuse(bytes, log.clocks.get(self.index).unwrap_or(&Clock::default()))
        })?;
        let Free { block, used } = match reused {
            Some(free) => free,
            None => {
                Block::outside_streams(&entry.runtime, entry.context(), block_size(bytes))?.into()
            }
        };
        let mut earlier = None;
        if !used.is_empty() {
            let event = EventHandle::plain(entry.context())?;
            entry.handle.record(op, &event)?;
            earlier = Some((used.clone(), event));
        }
        let needs_no_wait = earlier.is_none();
        let placed = Placed { allocation: Weak::new(), block: block.clone(), bytes, used, earlier };
        let origin = recording.edit(op, |Log { temporaries, retained, .. }| {
            if !retained.scratch.iter().any(|(known, _)| Arc::ptr_eq(known, &block)) {
                retained.scratch.push((block.clone(), 0));
            }
            temporaries.placed.push(placed);
            CaptureOrigin {
                graph: recording.id,
                index: temporaries.placed.len() - 1,
                dropped: Arc::downgrade(temporaries.dropped.get_or_insert_default()),
                arena: temporaries.arena.clone(),
                foreign: recording.is_foreign(),
                lasting: AtomicBool::new(false),
            }
        })?;
        let index = origin.index;
        let allocation = Allocation::new(block, bytes, Some(origin), entry.call.location);
        if needs_no_wait {
            allocation.kept_by.store(recording.id.0, Ordering::Relaxed);
        }
        recording.edit(op, |log| {
            log.temporaries.placed[index].allocation = Arc::downgrade(&allocation)
        })?;
        Ok(allocation)
    }
}
