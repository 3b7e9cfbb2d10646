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
//!
//! The [`Placer`] says which allocations share a block.

use std::sync::{OnceLock, Weak};

use super::placer::{Placer, block_size, snug_size};
use super::{Entry, Log, Member};
use crate::base::{Arc, Clock, Epoch, Mutex, Ordering};
use crate::driver::EventHandle;
use crate::memory::{
    Allocation, Arena, Block, CaptureOrigin, Lasting, Returns, Spares, StepBlocks,
};
use crate::{Error, ErrorKind, Result};

/// For each allocation of a capture in turn, whether it outlived the capture. Those of a local
/// value's set-up are left out, as the next step will not make them. It is `None` if there are none.
pub(crate) type Pattern = Option<Arc<[bool]>>;

/// One capture's allocations.
#[derive(Default)]
pub(crate) struct Temporaries {
    placed: Vec<Placed>,
    /// Made with the first allocation. It lists those that `placer` still thinks live.
    returns: Option<Arc<Returns>>,
    placer: Placer,
    /// Blocks for the allocations that are expected to last.
    spare: Spares,
    expected: Pattern,
    /// The next allocation's place in `expected`.
    next: usize,
    /// How many local values are being built.
    pub(super) setting_up: usize,
    /// A wrong guess has cost the arena a block far larger than what was asked for.
    misjudged: bool,
    /// It has made a new block.
    grew: bool,
    /// The device's memory has run out, so it takes no block that it can do without.
    short_of_memory: bool,
    arena: Weak<Arena>,
}

struct Placed {
    allocation: Weak<Allocation>,
    /// Its place in the placer, and its block's in the graph's `scratch`.
    slot: usize,
    bytes: usize,
    is_set_up: bool,
    /// For a block that earlier allocations used: those uses, and an event that follows them.
    earlier: Option<Box<(Clock, EventHandle)>>,
}

/// Where an allocation's block comes from.
enum Source {
    /// The capture has it already, in this slot.
    Slot(usize),
    /// With the bytes that its slot should hold.
    Arena(Arc<Block>, usize),
    Driver(usize),
}

impl Temporaries {
    pub(crate) fn from_arena(arena: &Arc<Arena>, expected: Pattern) -> Self {
        let mut state = arena.0.lock();
        Self {
            placed: Vec::with_capacity(expected.as_deref().map_or(0, <[bool]>::len)),
            spare: std::mem::take(&mut state.spare),
            misjudged: state.misjudged,
            expected,
            arena: Arc::downgrade(arena),
            ..Self::default()
        }
    }

    /// Finds a block for the next allocation, which is made at the point `now` of a capture, or
    /// else in a planned step.
    fn find(&mut self, bytes: usize, now: Option<&Clock>) -> Source {
        let new = || Arc::new(Returns { dropped: Mutex::default(), arena: self.arena.clone() });
        for index in self.returns.get_or_insert_with(new).dropped.lock().drain(..) {
            let placed = &mut self.placed[index];
            // The next allocation can then have the same bytes of the heap, which are in cache.
            placed.allocation = Weak::new();
            self.placer.free(placed.slot, placed.bytes);
        }
        let is_expected =
            self.expected.as_ref().is_some_and(|all| all.get(self.next) == Some(&true));
        if self.setting_up > 0 || is_expected && !self.short_of_memory {
            let snug = (bytes, 0)..=(snug_size(bytes), u64::MAX);
            let rank = self.spare.range(snug).next().map(|(rank, _)| *rank);
            return rank
                .and_then(|rank| self.spare.remove(&rank))
                .map_or(Source::Driver(bytes), |block| Source::Arena(block, bytes));
        }
        // If the guess is unsure, this buffer may outlive the step, and must not then take a block far
        // larger than itself.
        let most = |bytes, frugal| {
            if frugal && !self.short_of_memory { snug_size(bytes) } else { usize::MAX }
        };
        let frugal = self.misjudged || self.expected.is_none();
        let slot = match now {
            Some(now) => self.placer.reuse(bytes, most(bytes, frugal), now),
            None if self.placer.can_afford(bytes) && !self.short_of_memory => None,
            // The first step is placed as the second will be, or that would need other edges.
            None => self.placer.reuse(bytes, most(bytes, self.misjudged), &Clock::default()),
        };
        if let Some(slot) = slot {
            return Source::Slot(slot);
        }
        let room = if self.short_of_memory { bytes } else { self.placer.room_for(bytes) };
        let idle = self.arena.upgrade().and_then(|arena| arena.take(room, most(room, frugal)));
        idle.map_or(Source::Driver(room), |block| Source::Arena(block, room))
    }

    pub(super) fn note_use(&mut self, origin: &CaptureOrigin, epoch: Epoch) {
        self.placer.note_use(self.placed[origin.index].slot, epoch);
    }

    fn pattern(&self, lasts: &[bool]) -> Pattern {
        let all = self.placed.iter().zip(lasts);
        let pattern = all.filter(|(placed, _)| !placed.is_set_up).map(|(_, &lasts)| lasts);
        if pattern.clone().eq(self.expected.as_deref().unwrap_or_default().iter().copied()) {
            return self.expected.clone();
        }
        pattern.clone().next().map(|_| pattern.collect())
    }
}

/// Makes the uses of `lasting` wait for the arena's earlier launches, which may be using their blocks.
fn follow_earlier_launches(arena: &Arena, lasting: &Lasting) -> Result<()> {
    let mut reused = lasting.iter().filter(|kept| !kept.block.users.are_within(None)).peekable();
    let last_stream = reused.peek().and_then(|_| arena.0.lock().last_stream.clone());
    if let Some(stream) = last_stream
        && let Some(fence) = stream.fence()?
    {
        reused.for_each(|kept| kept.block.set_ready(fence.clone()));
    }
    Ok(())
}

impl Log {
    /// Orders a member that is about to use a temporary after the earlier uses of its block.
    #[inline]
    pub(super) fn wait_for_block(
        &mut self,
        entry: &Entry<'_>,
        member: usize,
        origin: &CaptureOrigin,
    ) -> Result<()> {
        if let Some((uses, event)) = self.temporaries.placed[origin.index].earlier.as_deref()
            && !self.clocks[member].covers(uses)
        {
            entry.wait(entry.call.op, event)?;
            self.note_wait(member, &uses.clone());
        }
        Ok(())
    }

    /// Once the capture is over, sorts its allocations into temporaries and lasting buffers.
    pub(crate) fn settle_temporaries(&mut self) -> Result<Pattern> {
        let Self { temporaries, retained, planner, .. } = self;
        if retained.scratch.is_empty() {
            return Ok(None);
        }
        let (mut lasting, mut misjudged) = (Lasting::new(), false);
        let mut lasts = vec![false; temporaries.placed.len()];
        let mut is_scratch = vec![true; retained.scratch.len()];
        for (placed, lasts) in temporaries.placed.iter().zip(&mut lasts) {
            if let Some(allocation) = placed.allocation.upgrade() {
                (*lasts, is_scratch[placed.slot]) = (true, false);
                misjudged |= allocation.block.size > snug_size(placed.bytes);
                lasting.push(allocation.outlive_capture().clone());
            }
        }
        retained.lasting = (!lasting.is_empty()).then(|| Arc::new(lasting));

        let mut followed = Ok(());
        if let Some(arena) = temporaries.arena.upgrade() {
            let blocks = retained.scratch.iter().map(|(block, _)| block);
            arena.settle(StepBlocks {
                grown_to: temporaries.grew.then(|| blocks.clone().map(|block| block.size).sum()),
                scratch: blocks.zip(is_scratch).filter_map(|(block, is)| is.then_some(block)),
                lasting: retained.lasting.as_ref(),
                need: temporaries.placer.need(planner.is_some()),
            });
            if let Some(lasting) = &retained.lasting {
                arena.0.lock().misjudged |= misjudged;
                followed = follow_earlier_launches(&arena, lasting);
            }
        }
        for buffer in retained.lasting.iter().flat_map(|all| all.iter()) {
            buffer.block.promotions.fetch_add(1, Ordering::Relaxed);
            buffer.usable.store(true, Ordering::Release);
        }
        for (block, promotions) in &mut retained.scratch {
            *promotions = block.promotions.load(Ordering::Relaxed);
        }
        followed.map(|()| temporaries.pattern(&lasts))
    }
}

impl Member {
    pub(super) fn allocate(&self, entry: &Entry<'_>, bytes: usize) -> Result<Arc<Allocation>> {
        let (recording, op) = (&self.recording, entry.call.op);
        let source = recording.edit(op, |log| {
            log.check_not_nested(op, false)?;
            Ok::<_, Error>(log.temporaries.find(bytes, log.clocks.get(self.index)))
        })??;
        let slot = self.take_slot(entry, source, bytes)?;
        let earlier = if recording.is_planned() { None } else { self.mark_uses(entry, slot)? };
        let (block, origin) = recording.edit(op, |Log { temporaries, retained, .. }| {
            let (allocation, is_set_up) = (Weak::new(), temporaries.setting_up > 0);
            temporaries.placed.push(Placed { allocation, slot, bytes, is_set_up, earlier });
            temporaries.next += usize::from(!is_set_up);
            let origin = CaptureOrigin {
                graph: recording.id,
                index: temporaries.placed.len() - 1,
                returns: temporaries.returns.clone().expect("`find` made it"),
                foreign: recording.is_foreign(),
                lasting: OnceLock::new(),
            };
            (retained.scratch[slot].0.clone(), origin)
        })?;
        let index = origin.index;
        let allocation = Allocation::new(block, bytes, Some(origin), entry.call.location);
        recording.edit(op, |log| {
            log.temporaries.placed[index].allocation = Arc::downgrade(&allocation)
        })?;
        Ok(allocation)
    }

    /// The uses of a slot so far, if it has any, and an event that follows them.
    fn mark_uses(
        &self,
        entry: &Entry<'_>,
        slot: usize,
    ) -> Result<Option<Box<(Clock, EventHandle)>>> {
        let uses = |log: &mut Log| {
            Some(log.temporaries.placer.uses(slot)).filter(|uses| !uses.is_empty()).cloned()
        };
        let Some(uses) = self.recording.edit(entry.call.op, uses)? else { return Ok(None) };
        let event = EventHandle::plain(entry.context())?;
        entry.handle.record(entry.call.op, &event)?;
        Ok(Some(Box::new((uses, event))))
    }

    /// A slot for the next allocation, whose block the graph keeps.
    #[inline]
    fn take_slot(&self, entry: &Entry<'_>, source: Source, bytes: usize) -> Result<usize> {
        let (recording, op) = (&self.recording, entry.call.op);
        let (block, room, is_new) = match source {
            Source::Slot(slot) => return Ok(slot),
            Source::Arena(block, room) => (block, room, false),
            Source::Driver(room) => {
                let new = Block::outside_streams(&entry.runtime, entry.context(), block_size(room));
                if new.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory) {
                    drop(recording.note(|Log { temporaries, .. }| {
                        temporaries.short_of_memory = true;
                        std::mem::take(&mut temporaries.spare)
                    }));
                }
                (new?, room, true)
            }
        };
        recording.edit(op, |Log { temporaries, retained, .. }| {
            temporaries.grew |= is_new;
            retained.scratch.push((block.clone(), 0));
            temporaries.placer.add(bytes, block_size(room).min(block.size))
        })
    }
}
