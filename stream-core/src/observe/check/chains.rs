//! Assigns streams to chains. A vector clock has one entry for each chain, so chains are reused.
//!
//! A stream adds its work to one chain until it is dropped. Another stream may then continue that
//! chain, if it is ordered after all the work in it. Ticks never restart, so old clocks stay valid.
//! Work that the host knows to be done precedes all later work, so clocks leave it out.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::base::clock::{Clock, Epoch};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Holder {
    Stream,
    /// Its stream was dropped with work pending.
    Orphan,
    /// It is on the free list.
    Nobody,
}

struct Chain {
    last: u64,
    /// The host's clock: it knows that the work up to this tick is done.
    done: u64,
    holder: Holder,
}

/// Every chain, and what the host knows of each.
#[derive(Default)]
pub(super) struct Chains {
    chains: Vec<Chain>,
    /// Lowest first, so that a run of new streams appends to a clock and does not shift it.
    free: BinaryHeap<Reverse<usize>>,
}

impl Chains {
    /// Picks a chain for a stream that is ordered after `clock`: an orphan that the stream can
    /// continue, or else a free or a new one.
    pub(super) fn acquire(&mut self, clock: &Clock) -> usize {
        let ends_orphan = |epoch: &&Epoch| {
            let chain = &self.chains[epoch.chain];
            chain.holder == Holder::Orphan && chain.last == epoch.tick
        };
        let orphan = clock.epochs().iter().find(ends_orphan).map(|epoch| epoch.chain);
        let chain = orphan.or_else(|| self.free.pop().map(|free| free.0)).unwrap_or_else(|| {
            self.chains.push(Chain { last: 0, done: 0, holder: Holder::Nobody });
            self.chains.len() - 1
        });
        self.chains[chain].holder = Holder::Stream;
        chain
    }

    pub(super) fn release(&mut self, chain: usize) {
        self.chains[chain].holder = Holder::Orphan;
        self.mark_done(Epoch { chain, tick: 0 });
    }

    pub(super) fn tick(&mut self, chain: usize) -> Epoch {
        self.chains[chain].last += 1;
        Epoch { chain, tick: self.chains[chain].last }
    }

    /// The latest work of `chain` that the host knows to be done.
    pub(super) fn done(&self, chain: usize) -> Epoch {
        Epoch { chain, tick: self.chains[chain].done }
    }

    pub(super) fn is_done(&self, epoch: Epoch) -> bool {
        epoch.tick <= self.chains[epoch.chain].done
    }

    /// Those of `epochs` that the host does not know to be done.
    pub(super) fn pending<'a>(&self, epochs: &'a [Epoch]) -> impl Iterator<Item = &'a Epoch> {
        epochs.iter().filter(|&&epoch| !self.is_done(epoch))
    }

    pub(super) fn mark_done(&mut self, epoch: Epoch) {
        let chain = &mut self.chains[epoch.chain];
        chain.done = chain.done.max(epoch.tick);
        if chain.holder == Holder::Orphan && chain.done == chain.last {
            chain.holder = Holder::Nobody;
            self.free.push(Reverse(epoch.chain));
        }
    }

    /// Counts a chain's work so far as done, which is sound once no stored access is in that chain.
    pub(super) fn write_off(&mut self, chain: usize) {
        self.mark_done(Epoch { chain, tick: self.chains[chain].last });
    }

    #[cfg(test)]
    pub(super) fn count(&self) -> usize {
        self.chains.len()
    }
}

/// Where the operation being checked stands in the order.
pub(super) struct Now<'a> {
    /// `None` on the host, whose accesses finish immediately.
    pub(super) epoch: Option<Epoch>,
    pub(super) after: &'a [Epoch],
    pub(super) chains: &'a Chains,
}

impl Now<'_> {
    /// Whether `earlier` is this operation, or is ordered before it.
    pub(super) fn follows(&self, earlier: Epoch) -> bool {
        self.epoch.is_some_and(|own| own.chain == earlier.chain)
            || self.chains.is_done(earlier)
            || self
                .after
                .binary_search_by_key(&earlier.chain, |epoch| epoch.chain)
                .is_ok_and(|at| earlier.tick <= self.after[at].tick)
    }
}
