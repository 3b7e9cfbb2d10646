//! Merging epochs that nothing can tell apart any more.
//!
//! Every future clock is a join of clocks that exist now, plus later work. So two epochs that lie
//! in exactly the same clocks now will do so for ever, and one can stand for both. Renaming them
//! lets neighbouring runs of bytes merge and frees the chains of dropped streams, even in a program
//! that never synchronises.

use std::cmp::Reverse;

use super::Map;
use super::chains::Chains;
use crate::base::clock::{Clock, Epoch};

/// Consecutive work of one chain that lies in exactly the same clocks. It ends at `end`, and begins
/// after the end of the chain's next earlier stretch.
struct Stretch {
    end: Epoch,
    /// The index of the stretch that stands for this one.
    stand_in: usize,
    /// Whether some access has been renamed to `end`.
    used: bool,
}

/// Maps each pending epoch to the one that stands for it.
pub(super) struct Renaming {
    /// By chain, and latest first within a chain.
    stretches: Vec<Stretch>,
    /// For each of those chains, in order, the latest work that the host knows to be done.
    done: Vec<Epoch>,
}

fn latest_first(epoch: Epoch) -> (usize, Reverse<u64>) {
    (epoch.chain, Reverse(epoch.tick))
}

impl Renaming {
    pub(super) fn new<'a>(clocks: impl Iterator<Item = &'a Clock>, chains: &Chains) -> Self {
        let mut entries = Vec::new();
        for (index, clock) in clocks.enumerate() {
            entries.extend(chains.pending(clock.epochs()).map(|&epoch| (epoch, index)));
        }
        entries.sort_unstable_by_key(|&(epoch, clock)| (latest_first(epoch), clock));

        // Going back along a chain, each stretch lies in the clocks of the one before and some more.
        // Those lists are interned a clock at a time, as a trie whose root is 0.
        let mut lists = Map::default();
        let mut stand_ins = Map::default();
        let (mut stretches, mut done) = (Vec::new(), Vec::new());
        for chain in entries.chunk_by(|a, b| a.0.chain == b.0.chain) {
            done.push(chains.done(chain[0].0.chain));
            let mut list = 0;
            for tied in chain.chunk_by(|a, b| a.0 == b.0) {
                for &(_, clock) in tied {
                    let new = lists.len() + 1;
                    list = *lists.entry((list, clock)).or_insert(new);
                }
                let stand_in = *stand_ins.entry(list).or_insert(stretches.len());
                stretches.push(Stretch { end: tied[0].0, stand_in, used: false });
            }
        }
        Self { stretches, done }
    }

    /// What stands for `epoch`, or `None` if it is done. Pending work is in its device's clock at
    /// least, so a chain that is in no clock is all done.
    pub(super) fn rename(&mut self, epoch: Epoch) -> Option<Epoch> {
        let chain = self.done.binary_search_by_key(&epoch.chain, |done| done.chain).ok()?;
        if epoch.tick <= self.done[chain].tick {
            return None;
        }
        let past = self.stretches.partition_point(|s| latest_first(s.end) <= latest_first(epoch));
        let stand_in = self.stretches[past.checked_sub(1)?].stand_in;
        let stand_in = &mut self.stretches[stand_in];
        stand_in.used = true;
        Some(stand_in.end)
    }

    /// The chains with work pending that `rename` has never returned.
    pub(super) fn unused_chains(&self) -> impl Iterator<Item = usize> {
        self.stretches
            .chunk_by(|a, b| a.end.chain == b.end.chain)
            .filter(|chain| chain.iter().all(|stretch| !stretch.used))
            .map(|chain| chain[0].end.chain)
    }
}
