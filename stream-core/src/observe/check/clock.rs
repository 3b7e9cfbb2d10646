//! Sparse vector clocks.
//!
//! A *slot* is a chain of work, each piece ordered after the last. A stream holds one from its
//! first work until it is dropped. Another stream may then continue the chain, provided that it is
//! ordered after all of it. Ticks never restart, so old clocks stay true.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use smallvec::SmallVec;

/// One piece of work: the `tick`th of its slot, counting from 1.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Epoch {
    pub(super) slot: usize,
    pub(super) tick: u64,
}

/// A set of work closed under "is ordered before": the latest epoch of each slot, sorted by slot.
/// What the host knows to be done precedes everything to come, so a clock may leave it out.
#[derive(Default)]
pub(super) struct Clock(SmallVec<[Epoch; 8]>);

impl Clone for Clock {
    fn clone(&self) -> Self {
        Self(SmallVec::from_slice(&self.0))
    }
}

impl Clock {
    pub(super) fn epochs(&self) -> &[Epoch] {
        &self.0
    }

    /// Adds `epochs`, which are sorted by slot.
    pub(super) fn join(&mut self, epochs: &[Epoch], slots: &Slots) {
        let mut at = 0;
        for &epoch in epochs.iter().filter(|&&epoch| !slots.is_done(epoch)) {
            if self.0.get(at).is_some_and(|own| own.slot < epoch.slot) {
                at += self.0[at..].partition_point(|own| own.slot < epoch.slot);
            }
            match self.0.get_mut(at) {
                Some(own) if own.slot == epoch.slot => own.tick = own.tick.max(epoch.tick),
                _ => self.0.insert(at, epoch),
            }
            at += 1;
        }
    }

    pub(super) fn drop_done(&mut self, slots: &Slots) {
        self.0.retain(|epoch| !slots.is_done(*epoch));
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Holder {
    Stream,
    /// Its stream was dropped with work pending.
    Orphan,
    /// It is on the free list.
    Nobody,
}

struct Slot {
    last: u64,
    /// The host's clock: it knows that the work up to this tick is done.
    done: u64,
    holder: Holder,
}

/// Every slot, and what the host knows of each.
#[derive(Default)]
pub(super) struct Slots {
    slots: Vec<Slot>,
    /// Lowest first, so that a run of new streams appends to a clock and does not shift it.
    free: BinaryHeap<Reverse<usize>>,
}

impl Slots {
    /// A slot for a stream that is ordered after `clock`.
    pub(super) fn acquire(&mut self, clock: &Clock) -> usize {
        let ends_orphan = |epoch: &&Epoch| {
            let slot = &self.slots[epoch.slot];
            slot.holder == Holder::Orphan && slot.last == epoch.tick
        };
        let orphan = clock.epochs().iter().find(ends_orphan).map(|epoch| epoch.slot);
        let slot = orphan.or_else(|| self.free.pop().map(|free| free.0)).unwrap_or_else(|| {
            self.slots.push(Slot { last: 0, done: 0, holder: Holder::Nobody });
            self.slots.len() - 1
        });
        self.slots[slot].holder = Holder::Stream;
        slot
    }

    pub(super) fn release(&mut self, slot: usize) {
        self.slots[slot].holder = Holder::Orphan;
        self.mark_done(Epoch { slot, tick: 0 });
    }

    pub(super) fn tick(&mut self, slot: usize) -> Epoch {
        self.slots[slot].last += 1;
        Epoch { slot, tick: self.slots[slot].last }
    }

    /// The latest work of `slot` that the host knows to be done.
    pub(super) fn done(&self, slot: usize) -> Epoch {
        Epoch { slot, tick: self.slots[slot].done }
    }

    pub(super) fn is_done(&self, epoch: Epoch) -> bool {
        epoch.tick <= self.slots[epoch.slot].done
    }

    pub(super) fn mark_done(&mut self, epoch: Epoch) {
        let slot = &mut self.slots[epoch.slot];
        slot.done = slot.done.max(epoch.tick);
        if slot.holder == Holder::Orphan && slot.done == slot.last {
            slot.holder = Holder::Nobody;
            self.free.push(Reverse(epoch.slot));
        }
    }

    /// Counts a slot's work so far as done, which is sound once no access names the slot.
    pub(super) fn write_off(&mut self, slot: usize) {
        self.mark_done(Epoch { slot, tick: self.slots[slot].last });
    }

    #[cfg(test)]
    pub(super) fn count(&self) -> usize {
        self.slots.len()
    }
}

/// The place in the order of the operation being checked.
pub(super) struct Now<'a> {
    /// `None` on the host, whose accesses are over at once.
    pub(super) epoch: Option<Epoch>,
    pub(super) after: &'a [Epoch],
    pub(super) slots: &'a Slots,
}

impl Now<'_> {
    /// Whether `earlier` is this operation, or is ordered before it.
    pub(super) fn follows(&self, earlier: Epoch) -> bool {
        self.epoch.is_some_and(|own| own.slot == earlier.slot)
            || self.slots.is_done(earlier)
            || self
                .after
                .binary_search_by_key(&earlier.slot, |epoch| epoch.slot)
                .is_ok_and(|at| earlier.tick <= self.after[at].tick)
    }
}
