//! Memory allocated in a capture.
//!
//! It comes from outside the capture, so a graph has no allocation nodes: it can be updated in
//! place and launched again with its buffers alive. A block whose buffer is dropped in the capture
//! serves later allocations that are ordered after its uses, and then, through an [`Arena`], later
//! captures.
//!
//! Nobody can tell at allocation whether a buffer will be dropped or returned. So the last
//! capture's pattern is the guess, and a buffer expected to last gets memory that no other graph
//! scribbles on. When one lasts unexpectedly its block is *promoted*, which bars those graphs from
//! running again.

use std::panic::Location;
use std::sync::Weak;

use super::Clock;
use super::recording::{Log, Member, Recording, ended};
use crate::Result;
use crate::backend::EventFlags;
use crate::event::EventHandle;
use crate::memory::{Allocation, Block, size_class};
use crate::observe::GraphId;
use crate::stream::{Hold, Slot};
use crate::sync::{Arc, AtomicBool, Mutex, Ordering};

/// The memory that one cache's graphs share. Their launches run one after another.
#[derive(Default)]
pub(super) struct Arena(Mutex<ArenaState>);

#[derive(Default)]
struct ArenaState {
    /// Temporaries, for as long as some graph has them.
    scratch: Vec<Weak<Block>>,
    /// The blocks of returned buffers that were dropped since the last capture.
    spare: Vec<Arc<Block>>,
    /// The stream of the last launch, which is ordered after every use of the blocks above.
    tail: Option<Arc<Slot>>,
    /// A small buffer has once lasted unexpectedly, and taken a large block with it.
    distrust: bool,
}

impl Arena {
    /// Makes `slot`, on which the caller holds a pass, the one that the arena's blocks follow.
    pub(super) fn move_to(&self, slot: &Hold<Slot>) -> Result<()> {
        let mut state = self.0.lock();
        if state.tail.as_ref().is_some_and(|tail| tail.serial == slot.serial) {
            return Ok(());
        }
        let Some(previous) = state.tail.replace(slot.to_arc()) else { return Ok(()) };
        drop(state);
        // The fence carries the order on to the next stream, even if nothing is launched on this
        // one.
        slot.follow(&previous).and_then(|()| slot.seal().map(drop)).inspect_err(|_| {
            let mut state = self.0.lock();
            state.tail = Some(previous.clone());
            let unordered = std::mem::take(&mut state.spare);
            drop(state);
            drop(unordered);
        })
    }
}

/// Where and when an allocation was made in a capture.
pub(crate) struct Birth {
    pub(crate) graph: GraphId,
    index: usize,
    recording: Weak<Recording>,
    foreign: bool,
    arena: Weak<Arena>,
    /// It outlived the capture, and is an ordinary buffer from then on.
    lasting: AtomicBool,
}

impl Birth {
    /// Whether the buffer may be used outside its capture. The end of another library's capture
    /// goes unseen, so there the use itself is taken as the sign of it.
    #[inline]
    pub(crate) fn try_outlive(&self) -> bool {
        if self.foreign {
            self.lasting.store(true, Ordering::Release);
        }
        self.lasting.load(Ordering::Acquire)
    }

    /// The allocation's last view was dropped.
    pub(crate) fn give_back(&self, block: &Arc<Block>) {
        if !self.lasting.load(Ordering::Acquire) {
            if let Some(recording) = self.recording.upgrade() {
                recording.edit(|log| log.temporaries.free(self.index));
            }
        } else if let Some(arena) = self.arena.upgrade() {
            let mut state = arena.0.lock();
            if block.uses.are_within(state.tail.as_deref()) {
                state.spare.push(block.clone());
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Temporaries {
    free: Vec<Free>,
    spare: Vec<Arc<Block>>,
    born: Vec<Born>,
    /// For each allocation in turn, whether it is expected to outlive the capture.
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

struct Born {
    allocation: Weak<Allocation>,
    block: Arc<Block>,
    bytes: usize,
    /// Its uses in this capture, earlier lives included.
    used: Clock,
    /// For a block in a later life: the earlier lives' uses, and an event that follows them.
    ready: Option<(Clock, EventHandle)>,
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

/// Takes out the first item that `fits` and is no larger than a new block for `bytes`, or else the
/// smallest that fits.
fn smallest<T>(
    items: &mut Vec<T>,
    bytes: usize,
    size: impl Fn(&T) -> usize,
    fits: impl Fn(&T) -> bool,
) -> Option<T> {
    let new = block_size(bytes);
    let index = items.iter().position(|item| size(item) <= new && fits(item)).or_else(|| {
        (0..items.len()).filter(|&i| fits(&items[i])).min_by_key(|&i| size(&items[i]))
    })?;
    Some(items.remove(index))
}

impl Temporaries {
    pub(super) fn from_arena(arena: &Arc<Arena>, expect_lasting: Vec<bool>) -> Self {
        let mut state = arena.0.lock();
        let scratch = state.scratch.iter().filter_map(Weak::upgrade);
        let mut free = Vec::with_capacity(state.scratch.len());
        free.extend(scratch.map(|block| Free { block, used: Clock::default() }));
        Self {
            free,
            spare: std::mem::take(&mut state.spare),
            born: Vec::with_capacity(expect_lasting.len()),
            frugal: state.distrust || expect_lasting.is_empty(),
            expect_lasting,
            arena: Arc::downgrade(arena),
        }
    }

    fn reuse(&mut self, bytes: usize, now: &Clock) -> Option<Free> {
        if self.expect_lasting.get(self.born.len()) == Some(&true) {
            let block = smallest(
                &mut self.spare,
                bytes,
                |block| block.size,
                |block| is_snug(block, bytes),
            )?;
            return Some(Free { block, used: Clock::default() });
        }
        let holds =
            |block: &Block| if self.frugal { is_snug(block, bytes) } else { block.size >= bytes };
        smallest(
            &mut self.free,
            bytes,
            |free| free.block.size,
            |free| holds(&free.block) && now.covers(&free.used),
        )
    }

    fn free(&mut self, index: usize) {
        if let Some(Born { block, used, .. }) = self.born.get(index) {
            self.free.push(Free { block: block.clone(), used: used.clone() });
        }
    }

    pub(super) fn note_use(&mut self, birth: &Birth, member: usize, steps: u32) {
        if let Some(born) = self.born.get_mut(birth.index) {
            born.used.set(member, steps);
        }
    }
}

impl Log {
    /// Orders a stream that is about to use a temporary after the block's earlier lives.
    pub(super) fn await_birth(&mut self, birth: &Birth, member: usize, slot: &Slot) -> Result<()> {
        if let Some((earlier, event)) =
            self.temporaries.born.get(birth.index).and_then(|b| b.ready.as_ref())
            && !self.clocks[member].covers(earlier)
        {
            slot.wait_for(event)?;
            self.clocks[member].merge(earlier);
            self.contents.outline.wait(member, earlier);
        }
        Ok(())
    }

    /// Sorts the capture's memory into what lasts and what is scratch, and returns for each
    /// allocation whether it lasted. The log is no longer shared.
    pub(super) fn settle_temporaries(&mut self) -> (Vec<bool>, Result<()>) {
        let Temporaries { born, arena, .. } = &self.temporaries;
        let survivors: Vec<Option<Arc<Allocation>>> =
            born.iter().map(|b| b.allocation.upgrade()).collect();
        let lasting: Vec<bool> = survivors.iter().map(Option::is_some).collect();
        let survivors: Vec<Arc<Allocation>> = survivors.into_iter().flatten().collect();
        let mut result = Ok(());
        if let Some(arena) = arena.upgrade().filter(|_| !born.is_empty()) {
            let lasts =
                |block: *const Block| survivors.iter().any(|a| Arc::as_ptr(&a.block) == block);
            let mut state = arena.0.lock();
            state.scratch.retain(|block| block.strong_count() > 0 && !lasts(block.as_ptr()));
            for (block, _) in &self.contents.blocks {
                let address = Arc::as_ptr(block);
                if !lasts(address) && !state.scratch.iter().any(|known| known.as_ptr() == address) {
                    state.scratch.push(Arc::downgrade(block));
                }
            }
            state.distrust |=
                born.iter().zip(&lasting).any(|(b, &lasts)| lasts && !is_snug(&b.block, b.bytes));
            let tail = state.tail.clone();
            drop(state);
            // Earlier launches may still be using a survivor's block.
            let reused: Vec<_> =
                survivors.iter().filter(|a| !a.block.uses.are_within(None)).collect();
            match tail.filter(|_| !reused.is_empty()).map_or(Ok(None), |tail| tail.fence()) {
                Ok(Some(fence)) => reused.iter().for_each(|a| a.block.set_ready(fence.clone())),
                Ok(None) => {}
                Err(error) => result = Err(error),
            }
        }
        for allocation in survivors {
            allocation.block.promotions.fetch_add(1, Ordering::Relaxed);
            if let Some(birth) = &allocation.birth {
                birth.lasting.store(true, Ordering::Release);
            }
            self.contents.allocations.push(allocation);
        }
        for (block, promotions) in &mut self.contents.blocks {
            *promotions = block.promotions.load(Ordering::Relaxed);
        }
        (lasting, result)
    }
}

impl Member {
    /// The caller holds a pass on `slot`, which is this member's.
    pub(crate) fn allocate(
        &self,
        slot: &Hold<Slot>,
        bytes: usize,
        location: &'static Location<'static>,
    ) -> Result<Arc<Allocation>> {
        let recording = &self.recording;
        let over = || ended("alloc");
        let reused = recording.edit(|log| log.temporaries.reuse(bytes, &log.clocks[self.index]));
        let Free { block, used } = match reused.ok_or_else(over)? {
            Some(free) => free,
            None => {
                let block = Block::outside_streams(&slot.device, block_size(bytes))?;
                Free { block, used: Clock::default() }
            }
        };
        let mut ready = None;
        if !used.is_zero() {
            let event = EventHandle::take(&slot.device, EventFlags::default())?;
            slot.record(&event)?;
            ready = Some((used.clone(), event));
        }
        let needs_no_wait = ready.is_none();
        let born = Born { allocation: Weak::new(), block: block.clone(), bytes, used, ready };
        let (index, arena) = recording
            .edit(|Log { temporaries, contents, .. }| {
                if !contents.blocks.iter().any(|(known, _)| Arc::ptr_eq(known, &block)) {
                    contents.blocks.push((block.clone(), 0));
                }
                temporaries.born.push(born);
                (temporaries.born.len() - 1, temporaries.arena.clone())
            })
            .ok_or_else(over)?;
        let birth = Birth {
            graph: recording.id,
            index,
            recording: Arc::downgrade(recording),
            foreign: recording.is_foreign(),
            arena,
            lasting: AtomicBool::new(false),
        };
        let allocation = Allocation::new(block, bytes, Some(birth), location);
        if needs_no_wait {
            allocation.kept_by.store(recording.id.0, Ordering::Relaxed);
        }
        recording.edit(|log| log.temporaries.born[index].allocation = Arc::downgrade(&allocation));
        Ok(allocation)
    }
}
