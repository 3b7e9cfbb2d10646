//! Vector clocks, which say what work is ordered before some point.
//!
//! Work is arranged in *chains*, in which each piece is ordered after the one before. A stream's
//! work is a chain.

use smallvec::SmallVec;

/// One piece of work. Along a chain, ticks rise from at least 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Epoch {
    pub(crate) chain: usize,
    pub(crate) tick: u64,
}

/// The work before some point, as the latest such epoch of each chain, sorted by chain.
#[derive(Default)]
pub(crate) struct Clock(SmallVec<[Epoch; 8]>);

impl Clone for Clock {
    fn clone(&self) -> Self {
        Self(SmallVec::from_slice(&self.0))
    }
}

impl Clock {
    pub(crate) fn epochs(&self) -> &[Epoch] {
        &self.0
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The tick of a chain's last work before this point, or 0.
    #[inline]
    pub(crate) fn get(&self, chain: usize) -> u64 {
        self.0.binary_search_by_key(&chain, |own| own.chain).map_or(0, |at| self.0[at].tick)
    }

    /// Adds a piece of work, and so all before it in its chain.
    #[inline]
    pub(crate) fn add(&mut self, epoch: Epoch) {
        match self.0.last_mut() {
            Some(last) if last.chain == epoch.chain => last.tick = last.tick.max(epoch.tick),
            Some(last) if last.chain > epoch.chain => self.join(&[epoch]),
            _ => self.0.push(epoch),
        }
    }

    /// Adds `epochs`, which are sorted by chain.
    pub(crate) fn join(&mut self, epochs: &[Epoch]) {
        let mut at = 0;
        for &epoch in epochs {
            if self.0.get(at).is_some_and(|own| own.chain < epoch.chain) {
                at += self.0[at..].partition_point(|own| own.chain < epoch.chain);
            }
            match self.0.get_mut(at) {
                Some(own) if own.chain == epoch.chain => own.tick = own.tick.max(epoch.tick),
                _ => self.0.insert(at, epoch),
            }
            at += 1;
        }
    }

    /// Whether everything before `other` is before this point too.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|epoch| epoch.tick <= self.get(epoch.chain))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chains_count_alike_in_whatever_order_they_are_added() {
        let chains = [0, 11, 12, 13, 120];
        for (a, b) in chains.iter().flat_map(|&a| chains.map(|b| (a, b))).filter(|(a, b)| a != b) {
            let (mut ours, mut theirs) = (Clock::default(), Clock::default());
            assert!(theirs.is_empty() && ours.covers(&theirs));
            for tick in [1, 2, 1] {
                ours.add(Epoch { chain: a, tick });
            }
            for chain in [a, b] {
                theirs.add(Epoch { chain, tick: 1 });
            }
            assert!(!ours.is_empty() && !ours.covers(&theirs) && !theirs.covers(&ours));
            ours.join(theirs.clone().epochs());
            assert_eq!([ours.get(a), ours.get(b), ours.get(1), ours.get(999)], [2, 1, 0, 0]);
            assert!(ours.covers(&theirs));
        }
    }
}
