//! Memory that is allocated in a capture or a planned step.
//!
//! The memory comes from outside the capture, so a graph has no allocation nodes. It can therefore
//! be updated in place, and launched again while its buffers are alive. A buffer that is dropped in
//! the capture is a *temporary*, and its memory serves later allocations. A buffer that outlives
//! the capture is *lasting*.
//!
//! 1. A cache [starts](Temporaries::start) a step with its [`Arena`], and with a [`Forecast`] from
//!    the step before. A plain capture has neither.
//! 2. Each allocation [finds a place](Temporaries::find_place). Nobody can tell yet whether the
//!    buffer will last, so it gets a whole block of about its own size. Only the forecast can say
//!    that the buffer should have a block that no other graph writes, or a spot in a shared slab.
//! 3. The capture [finishes](Temporaries::finish), and the blocks of its temporaries go back to the
//!    arena. If they are more than the arena may hold, the lifetimes that were just seen are
//!    [packed](Placer::pack) into slabs for the next step.

mod forecast;
mod graph_blocks;

use std::sync::{OnceLock, Weak};

pub(super) use forecast::Forecast;
pub(crate) use graph_blocks::GraphBlocks;
use stream_core_ranges::{Packing, Place, Placer, Position, SharedBlock};

use self::forecast::Expected;
use super::allocation::{CaptureLink, CaptureOrigin};
use super::{Allocation, Arena, Block, size_class, snug_size};
use crate::Result;
use crate::base::{Arc, Mutex, Ordering};
use crate::hub::GraphId;

/// One capture's allocations. A cache uses the same value again for its next step.
#[derive(Default)]
pub(crate) struct Temporaries {
    allocations: Vec<Tracked>,
    pub(crate) placer: Placer,
    /// The first allocation makes this.
    link: Option<Arc<CaptureLink>>,
    arena: Option<Arc<Arena>>,
    forecast: Option<Arc<Forecast>>,
    /// The next allocation's place in the forecast.
    next_expected: usize,
    /// Whether an expected temporary may go in a block that is far larger than itself. If the buffer
    /// lasts after all, it keeps that whole block alive.
    trusts_forecast: bool,
    /// The device's memory has run out, so the capture takes no block that it can do without.
    pub(crate) is_short_of_memory: bool,
    /// How many local values are being built.
    pub(crate) setting_up: usize,
}

struct Tracked {
    allocation: Weak<Allocation>,
    is_set_up: bool,
    lasts: bool,
}

/// One call of `alloc` in a capture.
pub(crate) struct Request<'a> {
    pub(crate) bytes: usize,
    pub(crate) graph: GraphId,
    /// The capture is another library's.
    pub(crate) is_foreign: bool,
    pub(crate) position: Option<Position<'a>>,
}

/// An allocation has no place until the caller gets a block of this size from the driver.
pub(crate) struct NeedsBlock(pub(crate) usize);

/// The size of a new block for `bytes`. Rounding helps only if a later step wants the block at
/// another size, and would waste much of a large block.
fn block_size(bytes: usize) -> usize {
    if bytes > 64 << 20 { bytes } else { size_class(bytes) }
}

impl Temporaries {
    /// Begins a cached step. `previous` belongs to the last graph of the same key.
    pub(crate) fn start(&mut self, arena: &Arc<Arena>, previous: Option<&GraphBlocks>) {
        self.forecast = match previous {
            Some(previous) => previous.forecast.clone(),
            None => arena.latest_forecast().map(|latest| Arc::new(latest.for_new_key())),
        };
        let has_oversized_buffer = arena.begin_step();
        self.trusts_forecast = self.forecast.is_some() && !has_oversized_buffer;
        self.arena = Some(arena.clone());
    }

    pub(crate) fn is_for_cache(&self) -> bool {
        self.arena.is_some()
    }

    /// Finds a place for the next allocation, and adds any block that it takes to `graph`.
    ///
    /// A new block takes a blocking call, which the caller must make with no lock held. It then asks
    /// again, with that block in `new_block`.
    pub(crate) fn find_place(
        &mut self,
        request: &Request<'_>,
        graph: &mut GraphBlocks,
        new_block: &mut Option<Arc<Block>>,
    ) -> Result<Place, NeedsBlock> {
        self.free_dropped();
        let Self { placer, arena, forecast, .. } = self;
        let is_short = self.is_short_of_memory;
        let bytes = request.bytes;
        let clock = request.position.map(|position| position.clock);
        let mut add_block = |placer: &mut Placer, size, idle: Option<Arc<Block>>| {
            let block = idle.or_else(|| new_block.take_if(|block| block.size == size));
            graph.blocks.push(block.ok_or(NeedsBlock(size))?);
            Ok(placer.add_block(size, bytes))
        };
        let take_idle = |sizes| arena.as_ref()?.take_idle(sizes);

        // A buffer that will last, such as a local value's, needs a block that no other graph writes.
        let expected = forecast.as_ref().and_then(|it| it.allocations.get(self.next_expected));
        if self.setting_up > 0 || expected == Some(&Expected::Lasting) && !is_short {
            let size = block_size(bytes);
            let spare = arena.as_ref().and_then(|arena| arena.take_spare(size..=snug_size(bytes)));
            return add_block(placer, size, spare);
        }

        if let (Some(forecast), Some(&Expected::Packed(spot))) = (&forecast, expected)
            && bytes <= spot.size
            && self.trusts_forecast
        {
            if !placer.has_slab(spot.slab) && !is_short {
                let size = forecast.slab_sizes[spot.slab];
                let slab = add_block(placer, size, take_idle(size..=size))?;
                placer.add_slab(spot.slab, slab.block);
            }
            if let Some(place) = placer.check_spot(spot, clock) {
                return Ok(place);
            }
        }

        // In a planned step each reuse makes an edge, so new blocks come first while they are affordable.
        let can_afford = placer.can_afford(bytes);
        let prefers_new = clock.is_none() && can_afford && !is_short;
        let mut largest = if is_short { usize::MAX } else { snug_size(bytes) };
        if !prefers_new && let Some(place) = placer.reuse(bytes..=largest, clock) {
            return Ok(place);
        }

        let mut size = block_size(bytes);
        if !can_afford && !is_short {
            // Without this doubling, rising sizes would each take a block.
            size = size.max(2 * placer.largest_outgrown(bytes));
        }
        // The arena's larger blocks may serve too, so that keys of all sizes share the same ones.
        if !is_short && forecast.as_ref().is_some_and(|forecast| forecast.wants_exact_blocks) {
            largest = size;
        } else if self.trusts_forecast {
            largest = usize::MAX;
        }
        add_block(placer, size, take_idle(size..=largest))
    }

    /// The number that the next allocation will have.
    pub(crate) fn next_index(&self) -> usize {
        self.allocations.len()
    }

    /// Makes the next allocation, in the place that was just found for it.
    pub(crate) fn allocate(
        &mut self,
        request: &Request<'_>,
        place: Place,
        graph: &mut GraphBlocks,
    ) -> Arc<Allocation> {
        let index = self.next_index();
        let link = self.link.get_or_insert_with(|| {
            Arc::new(CaptureLink {
                dropped: Mutex::default(),
                has_dropped: false.into(),
                arena: self.arena.as_ref().map_or_else(Weak::new, Arc::downgrade),
                graph_alive: Arc::downgrade(graph.alive.insert(Arc::new(()))),
                is_foreign: request.is_foreign,
            })
        });
        let origin = CaptureOrigin {
            graph: request.graph,
            index,
            link: link.clone(),
            is_packed: place.spot.is_some(),
            shared_block: place.is_reused.then(|| Mutex::new(SharedBlock::new(request.bytes))),
            lasting: OnceLock::new(),
        };
        let block = graph.blocks[place.block].clone();
        let offset = place.spot.map_or(0, |spot| spot.offset);
        let new = Allocation::in_capture(block, offset, request.bytes, origin);
        let is_set_up = self.setting_up > 0;
        self.allocations.push(Tracked {
            allocation: Arc::downgrade(&new),
            is_set_up,
            lasts: false,
        });
        self.placer.add_allocation(request.bytes, place, request.position);
        if !is_set_up {
            self.next_expected += 1;
        }
        new
    }

    fn free_dropped(&mut self) {
        let Some(link) = &self.link else { return };
        if !link.has_dropped.load(Ordering::Relaxed) {
            return;
        }
        let mut dropped = link.dropped.lock();
        link.has_dropped.store(false, Ordering::Relaxed);
        for index in dropped.drain(..) {
            // The next allocation can then have the same bytes of the heap, which are in cache.
            self.allocations[index].allocation = Weak::new();
            self.placer.free(index);
        }
    }

    /// Ends the capture, and leaves this value empty. The buffers that are still alive become
    /// ordinary buffers, even if this fails.
    pub(crate) fn finish(&mut self, graph: &mut GraphBlocks) -> Result<()> {
        self.free_dropped();
        let mut lasting = Vec::new();
        let mut holds_lasting = vec![false; graph.blocks.len()];
        for (index, tracked) in self.allocations.iter_mut().enumerate() {
            if let Some(allocation) = tracked.allocation.upgrade() {
                tracked.lasts = true;
                holds_lasting[self.placer.block_of(index)] = true;
                lasting.push(allocation.outlive_capture().clone());
            }
        }
        graph.lasting = (!lasting.is_empty()).then(|| lasting.into());

        let mut result = Ok(());
        if let Some(arena) = self.arena.take() {
            let scratch = (0..graph.blocks.len()).filter(|&block| !holds_lasting[block]);
            let asked = scratch.clone().map(|block| self.placer.block_sizes[block]).sum();
            let scratch = scratch.map(|block| &graph.blocks[block]);
            let held = scratch.clone().map(|block| block.size).sum();
            graph.forecast = self.next_forecast(&arena, asked, held);
            result = arena.end_step(scratch, graph.lasting.as_ref(), graph.forecast.clone());
        }
        // Earlier graphs that use the block of a lasting buffer may not run again. This graph notes the
        // generations before the user can write any buffer, so that each such write makes it stale.
        let lasting = graph.lasting.as_deref().unwrap_or_default();
        for buffer in lasting {
            buffer.block.make_graphs_stale();
        }
        graph.generations.extend(graph.blocks.iter().map(|block| block.generation()));
        for buffer in lasting {
            buffer.is_usable.store(true, Ordering::Release);
        }

        self.allocations.clear();
        self.placer.clear();
        self.link = None;
        self.next_expected = 0;
        self.is_short_of_memory = false;
        self.setting_up = 0;
        result
    }

    /// What the key's next step should expect. This step's temporaries `asked` for blocks of so many
    /// bytes, and `held` so many, as the arena may have given them larger blocks.
    fn next_forecast(&mut self, arena: &Arena, asked: usize, held: usize) -> Option<Arc<Forecast>> {
        let last = self.forecast.take();
        if self.allocations.is_empty() {
            return None;
        }
        let last = last.unwrap_or_default();
        let repeated = self.allocations.iter().enumerate().filter(|(_, it)| !it.is_set_up);
        let is_as_expected = repeated.clone().map(|(_, it)| it.lasts).eq(last.lasts());
        let was_packed = self.placer.has_any_slab();
        let mut limit = arena.raise_limit(self.placer.peak_bytes);
        let mut packing = Packing::default();
        if asked > limit || was_packed && !is_as_expected {
            let temporaries = repeated.clone().filter(|(_, it)| !it.lasts).map(|(index, _)| index);
            let candidate = self.placer.pack(temporaries);
            // Streams that run side by side need more than the peak in the order of the calls.
            limit = arena.raise_limit(candidate.live_bytes);
            if asked > limit || was_packed {
                packing = candidate;
            }
        }
        let wants_exact_blocks = last.wants_exact_blocks || held > limit;
        if is_as_expected
            && packing.spots.is_empty()
            && wants_exact_blocks == last.wants_exact_blocks
        {
            return Some(last);
        }
        let expect = |(index, tracked): (usize, &Tracked)| match packing.spots.get(&index) {
            Some(&spot) => Expected::Packed(spot),
            None => Expected::unpacked(tracked.lasts),
        };
        let allocations = repeated.map(expect).collect();
        Some(Arc::new(Forecast { allocations, slab_sizes: packing.slab_sizes, wants_exact_blocks }))
    }
}
