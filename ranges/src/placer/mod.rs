//! Decides which of a capture's allocations share memory.
//!
//! The placer knows a block only by its number and the size that was asked for. So its decisions
//! depend on the step alone, and not on which blocks the cache happens to hold.
//!
//! In a real capture, a stream reuses memory only if it is already ordered after that memory's
//! uses. In a planned step any reuse is correct, as the edges are inferred from addresses.

mod packing;
mod shared_block;

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

pub use packing::Spot;
pub use shared_block::SharedBlock;

use self::packing::{Lifetime, pack};
use crate::clock::{Clock, Epoch};
use crate::{Area, AreaMap};

/// Blocks are a whole number of this many bytes.
const GRANULE: usize = 512;

/// Rounds a size up by at most a quarter, so that blocks of nearly equal sizes serve for each
/// other.
pub fn size_class(bytes: usize) -> usize {
    let step = (bytes.next_power_of_two() / 8).max(GRANULE);
    bytes.next_multiple_of(step)
}

/// A stream of a real capture, at the moment when it allocates. A planned step has no positions.
#[derive(Clone, Copy, Debug)]
pub struct Position<'a> {
    /// The stream's chain in the capture's clocks.
    pub stream: usize,
    /// The work that the stream is ordered after.
    pub clock: &'a Clock,
}

/// Where an allocation is about to go.
#[derive(Debug, Default)]
pub struct Place {
    /// The number of the block.
    pub block: usize,
    /// It is set if the block is a slab. Otherwise the allocation has the whole block.
    pub spot: Option<Spot>,
    /// An earlier allocation of the capture had some of the same bytes.
    pub is_reused: bool,
    /// The earlier work on those bytes. It is empty in a planned step.
    pub earlier_uses: Clock,
}

/// The allocations and the blocks of one capture.
#[derive(Debug, Default)]
pub struct Placer {
    /// Every allocation so far, in order.
    placed: Vec<Placed>,
    /// The size that each block was asked for with.
    pub block_sizes: Vec<usize>,
    /// The dropped allocations whose blocks are free, oldest first. The key is the block's size,
    /// and then the stream that used the block last.
    free: BTreeMap<(usize, usize), VecDeque<usize>>,
    /// The slabs in use, by their numbers in the forecast.
    slabs: BTreeMap<usize, Slab>,
    live_bytes: usize,
    /// The most that `live_bytes` has been.
    pub peak_bytes: usize,
    /// The bytes of the first allocation in each block.
    held_bytes: usize,
}

#[derive(Debug)]
struct Placed {
    /// The size that was asked for, in whole granules.
    bytes: usize,
    block: usize,
    is_packed: bool,
    /// How many allocations there were when this one was dropped.
    dropped_at: Option<usize>,
    order: Option<Box<Order>>,
}

/// How an allocation is ordered among the work of a real capture.
#[derive(Debug)]
struct Order {
    allocating_stream: usize,
    allocated_after: Clock,
    /// The work on the allocation's bytes, including that of their earlier occupants.
    uses: Clock,
    last_user: usize,
}

#[derive(Debug)]
struct Slab {
    block: usize,
    /// The allocation that had each byte last.
    occupants: AreaMap<usize>,
}

/// How some allocations fit into slabs.
#[derive(Debug, Default)]
pub struct Packing {
    /// The spot of each allocation that was packed, by the allocation's number.
    pub spots: BTreeMap<usize, Spot>,
    /// The size of each slab.
    pub slab_sizes: Vec<usize>,
    /// The sum, over the streams, of the most bytes that each has live at once.
    pub live_bytes: usize,
}

impl Placed {
    /// Whether the allocation is dropped, and `clock` is ordered after all of its uses.
    fn is_free_at(&self, clock: Option<&Clock>) -> bool {
        let order = self.order.as_ref().zip(clock);
        self.dropped_at.is_some() && order.is_none_or(|(order, clock)| clock.covers(&order.uses))
    }
}

impl Place {
    fn follow(&mut self, occupant: &Placed) {
        self.is_reused = true;
        if let Some(order) = &occupant.order {
            self.earlier_uses.join(order.uses.epochs());
        }
    }
}

impl Placer {
    /// Whether the capture would still hold at most 1.75 times its live bytes with a new block for
    /// `bytes`. That stays near twice once blocks are rounded up. A lone temporary gets two blocks.
    pub fn can_afford(&self, bytes: usize) -> bool {
        let bytes = bytes.next_multiple_of(GRANULE);
        let peak = self.peak_bytes.max(self.live_bytes + bytes);
        self.block_sizes.len() < 2 || self.held_bytes + bytes <= 2 * peak - peak / 4
    }

    /// Takes the smallest free block of one of these `sizes` that is safe to use at `clock`.
    pub fn reuse(&mut self, sizes: RangeInclusive<usize>, clock: Option<&Clock>) -> Option<Place> {
        // Only the head of each queue is tried, so the cost does not grow with the number of blocks.
        let large_enough = self.free.range_mut((*sizes.start(), 0)..);
        for (_, queue) in large_enough.take_while(|((size, _), _)| size <= sizes.end()) {
            if let Some(&head) = queue.front()
                && self.placed[head].is_free_at(clock)
            {
                queue.pop_front();
                let mut place = Place { block: self.placed[head].block, ..Place::default() };
                place.follow(&self.placed[head]);
                return Some(place);
            }
        }
        None
    }

    /// The size of the largest free block that is too small for `bytes`, or 0.
    pub fn largest_outgrown(&self, bytes: usize) -> usize {
        let outgrown = self.free.range(..(bytes, 0)).rfind(|(_, queue)| !queue.is_empty());
        outgrown.map_or(0, |(&(size, _), _)| size)
    }

    /// Adds a block of `size`, whose first allocation has `bytes`. Blocks are numbered in order.
    pub fn add_block(&mut self, size: usize, bytes: usize) -> Place {
        self.held_bytes += bytes.next_multiple_of(GRANULE);
        self.block_sizes.push(size);
        Place { block: self.block_sizes.len() - 1, ..Place::default() }
    }

    /// Whether the slab with this number has a block yet.
    pub fn has_slab(&self, slab: usize) -> bool {
        self.slabs.contains_key(&slab)
    }

    /// Whether any block is a slab.
    pub fn has_any_slab(&self) -> bool {
        !self.slabs.is_empty()
    }

    /// Makes a block the slab with this number.
    pub fn add_slab(&mut self, slab: usize, block: usize) {
        self.slabs.insert(slab, Slab { block, occupants: AreaMap::default() });
    }

    /// The place at `spot`, if it is safe to use at `clock`. It may not be, as a step need not do
    /// what the last one did.
    pub fn check_spot(&self, spot: Spot, clock: Option<&Clock>) -> Option<Place> {
        let Slab { block, occupants } = self.slabs.get(&spot.slab)?;
        let mut place = Place { block: *block, spot: Some(spot), ..Place::default() };
        let is_in_use = occupants.any(&Area::solid(spot.bytes()), |_, &occupant| {
            place.follow(&self.placed[occupant]);
            !self.placed[occupant].is_free_at(clock)
        });
        if is_in_use { None } else { Some(place) }
    }

    /// Adds the next allocation. Allocations are numbered in order.
    pub fn add_allocation(&mut self, bytes: usize, place: Place, at: Option<Position<'_>>) {
        let bytes = bytes.next_multiple_of(GRANULE);
        self.live_bytes += bytes;
        self.peak_bytes = self.peak_bytes.max(self.live_bytes);
        let order = at.map(|at| {
            Box::new(Order {
                allocating_stream: at.stream,
                allocated_after: at.clock.clone(),
                uses: place.earlier_uses,
                last_user: at.stream,
            })
        });
        if let Some(spot) = place.spot
            && let Some(slab) = self.slabs.get_mut(&spot.slab)
        {
            slab.occupants.set(&Area::solid(spot.bytes()), &self.placed.len());
        }
        let is_packed = place.spot.is_some();
        self.placed.push(Placed { bytes, block: place.block, is_packed, dropped_at: None, order });
    }

    /// The number of the block that an allocation is in.
    pub fn block_of(&self, allocation: usize) -> usize {
        self.placed[allocation].block
    }

    /// Records that `work` of a real capture uses an allocation.
    pub fn add_use(&mut self, allocation: usize, work: Epoch) {
        if let Some(order) = &mut self.placed[allocation].order {
            order.uses.add(work);
            order.last_user = work.chain;
        }
    }

    /// Makes the memory of a dropped allocation available again.
    pub fn free(&mut self, allocation: usize) {
        let now = self.placed.len();
        let placed = &mut self.placed[allocation];
        placed.dropped_at = Some(now);
        self.live_bytes -= placed.bytes;
        if !placed.is_packed {
            let last_user = placed.order.as_ref().map_or(0, |order| order.last_user);
            let queue = self.free.entry((self.block_sizes[placed.block], last_user)).or_default();
            queue.push_back(allocation);
        }
    }

    /// Packs these `allocations` by the lifetimes that they had.
    ///
    /// The streams of a real capture run side by side, so each gets slabs of its own. There a
    /// lifetime lasts until the allocating stream is ordered after the allocation's uses.
    pub fn pack(&self, allocations: impl Iterator<Item = usize>) -> Packing {
        let order = |index: usize| self.placed[index].order.as_deref();
        let mut by_stream = BTreeMap::<_, Vec<usize>>::new();
        for index in allocations {
            let stream = order(index).map(|order| order.allocating_stream);
            by_stream.entry(stream).or_default().push(index);
        }
        let mut packing = Packing::default();
        for indices in by_stream.into_values() {
            let mut lifetimes = Vec::new();
            let mut bytes_ending_at = vec![0; indices.len() + 1];
            let (mut live, mut peak) = (0, 0);
            for (start, &index) in indices.iter().enumerate() {
                let placed = &self.placed[index];
                let end = indices.partition_point(|&other| {
                    let clock = order(other).map(|order| &order.allocated_after);
                    placed.dropped_at > Some(other) || !placed.is_free_at(clock)
                });
                lifetimes.push(Lifetime { size: size_class(placed.bytes), start, end });
                bytes_ending_at[end] += placed.bytes;
                live = live + placed.bytes - bytes_ending_at[start];
                peak = peak.max(live);
            }
            let spots = pack(&lifetimes, &mut packing.slab_sizes);
            packing.spots.extend(indices.into_iter().zip(spots));
            packing.live_bytes += peak;
        }
        packing
    }

    /// Empties it for the next step, and keeps the capacity of its vectors.
    pub fn clear(&mut self) {
        self.placed.clear();
        self.block_sizes.clear();
        self.free.clear();
        self.slabs.clear();
        self.live_bytes = 0;
        self.peak_bytes = 0;
        self.held_bytes = 0;
    }
}
