//! Which of a capture's blocks serves its next allocation, if any does.
//!
//! A block is known here as a *slot*, whose size is that of a new block for its first allocation.
//! So which allocations share a block depends on the step alone, and not on what the cache holds.
//!
//! In a captured step a slot is reused only by a stream that is already ordered after its uses. In
//! a planned step any reuse is correct, but makes an edge. So such a step takes new slots until it
//! has nearly twice the bytes that were live at once, and then the slot that was freed longest ago.

use crate::base::{Clock, Epoch};
use crate::memory::size_class;

/// The size of a new block for `bytes`. Rounding helps only a block that later steps may want at
/// another size, and would waste much of a large one.
pub(super) fn block_size(bytes: usize) -> usize {
    if bytes > 64 << 20 { bytes } else { size_class(bytes) }
}

/// The largest block for `bytes` that wastes at most as much again.
pub(super) fn snug_size(bytes: usize) -> usize {
    size_class(bytes).saturating_mul(2)
}

#[derive(Default)]
pub(super) struct Placer {
    slots: Vec<Slot>,
    /// The free slots, sorted by their size and the chain of their last use. A queue stays when it
    /// is empty.
    free: Vec<((usize, usize), Queue)>,
    /// The size of the largest slot.
    largest: usize,
    /// Bytes as they were asked for: of the live allocations, the most that those have been, and of
    /// each slot's first.
    live: usize,
    peak: usize,
    held: usize,
}

struct Slot {
    size: usize,
    /// Its uses in the capture, and the chain of the last. A planned step notes none.
    used: Clock,
    last_chain: usize,
    /// The slot after it in its queue.
    next: Option<usize>,
}

/// Free slots in the order of freeing: the first and the last, unless there are none. It is linked
/// through the slots, so that it allocates nothing.
type Queue = Option<(usize, usize)>;

impl Placer {
    /// Whether a new slot for `bytes` would leave it with at most 1.75 times the bytes live at once.
    /// The rest, up to twice, is room for rounding the blocks up. A lone temporary gets two slots.
    pub(super) fn can_afford(&self, bytes: usize) -> bool {
        let peak = self.peak.max(self.live + bytes);
        self.slots.len() < 2 || self.held + bytes <= 2 * peak - peak / 4
    }

    /// The bytes that the step cannot do without.
    pub(super) fn need(&self, planned: bool) -> usize {
        if planned { self.peak.max(self.held / 2) } else { self.peak.max(self.held) }
    }

    /// Takes the smallest free slot of `bytes..=most` whose uses all come before `now`.
    ///
    /// Of one size and chain it tries only the first to be freed, so the cost does not grow with the
    /// number of slots.
    pub(super) fn reuse(&mut self, bytes: usize, most: usize, now: &Clock) -> Option<usize> {
        let mut from = (bytes, 0);
        loop {
            let at = self.free.partition_point(|(class, _)| *class < from);
            let ((size, chain), queue) =
                self.free.get_mut(at).filter(|(class, _)| class.0 <= most)?;
            if let Some((first, last)) = *queue
                && now.covers(&self.slots[first].used)
            {
                *queue = self.slots[first].next.take().map(|next| (next, last));
                self.note_live(bytes);
                return Some(first);
            }
            let known = now.epochs();
            from = match known.get(known.partition_point(|epoch| epoch.chain <= *chain)) {
                Some(next) => (*size, next.chain),
                None => (*size + 1, 0),
            };
        }
    }

    /// How many bytes a new slot for `bytes` should hold. Once a step holds too much, a slot that
    /// outgrows all others is twice the largest, or rising sizes would add up.
    pub(super) fn room_for(&self, bytes: usize) -> usize {
        let largest = self.free.iter().rev().take_while(|((size, _), _)| *size == self.largest);
        let is_outgrown = || largest.clone().any(|(_, queue)| queue.is_some());
        let doubles = !self.can_afford(bytes) && self.largest < bytes && is_outgrown();
        if doubles { bytes.max(2 * self.largest) } else { bytes }
    }

    /// Takes a new slot of `size` for `bytes`. Slots are numbered in order.
    pub(super) fn add(&mut self, bytes: usize, size: usize) -> usize {
        self.largest = self.largest.max(size);
        self.slots.push(Slot { size, used: Clock::default(), last_chain: 0, next: None });
        self.held += bytes;
        self.note_live(bytes);
        self.slots.len() - 1
    }

    fn note_live(&mut self, bytes: usize) {
        self.live += bytes;
        self.peak = self.peak.max(self.live);
    }

    /// Frees the slot of an allocation of `bytes`.
    pub(super) fn free(&mut self, slot: usize, bytes: usize) {
        let class = (self.slots[slot].size, self.slots[slot].last_chain);
        let at = self.free.binary_search_by_key(&class, |(class, _)| *class).unwrap_or_else(|at| {
            self.free.insert(at, (class, None));
            at
        });
        match &mut self.free[at].1 {
            Some((_, last)) => self.slots[std::mem::replace(last, slot)].next = Some(slot),
            empty => *empty = Some((slot, slot)),
        }
        self.live -= bytes;
    }

    #[inline]
    pub(super) fn note_use(&mut self, slot: usize, epoch: Epoch) {
        self.slots[slot].used.add(epoch);
        self.slots[slot].last_chain = epoch.chain;
    }

    pub(super) fn uses(&self, slot: usize) -> &Clock {
        &self.slots[slot].used
    }

    pub(super) fn clear(&mut self) {
        self.slots.clear();
        self.free.clear();
        (self.largest, self.live, self.peak, self.held) = (0, 0, 0, 0);
    }
}
