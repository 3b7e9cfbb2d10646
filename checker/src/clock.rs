//! Vector clocks that share their unchanged parts.
//!
//! Each lane of a fork has a clock with an entry for every other lane, so plain vectors would take
//! quadratic time and memory. These are trees instead. A copy shares its branches, and the join of
//! two branches is remembered, so an operation costs about the depth of the tree.

use std::sync::Arc;

pub(crate) use stream_core_ranges::Epoch;

use crate::Map;

const WIDTH: usize = 8;

/// The work before some point, as the latest such tick of each chain.
///
/// Chain `c` is in node `c / WIDTH`. The root is node 0, and node `n + 1` is node `n / WIDTH` of
/// branch `n % WIDTH`.
#[derive(Clone, Default)]
pub(crate) struct Clock {
    ticks: [u64; WIDTH],
    branches: [Option<Arc<Clock>>; WIDTH],
}

/// Compares branches by pointer, so it may say no for equal clocks.
impl PartialEq for Clock {
    fn eq(&self, other: &Self) -> bool {
        let addresses =
            |clock: &Self| clock.branches.each_ref().map(|b| b.as_ref().map(Arc::as_ptr));
        self.ticks == other.ticks && addresses(self) == addresses(other)
    }
}

impl Clock {
    /// The tick of a chain's last work before this point, or 0.
    pub(crate) fn get(&self, chain: usize) -> u64 {
        let (mut clock, mut node) = (self, chain / WIDTH);
        while let Some(below) = node.checked_sub(1) {
            let Some(branch) = &clock.branches[below % WIDTH] else { return 0 };
            (clock, node) = (branch, below / WIDTH);
        }
        clock.ticks[chain % WIDTH]
    }

    pub(crate) fn has(&self, epoch: Epoch) -> bool {
        epoch.tick <= self.get(epoch.chain)
    }

    pub(crate) fn add(&mut self, epoch: Epoch) {
        let (mut clock, mut node) = (self, epoch.chain / WIDTH);
        while let Some(below) = node.checked_sub(1) {
            clock = Arc::make_mut(clock.branches[below % WIDTH].get_or_insert_default());
            node = below / WIDTH;
        }
        let tick = &mut clock.ticks[epoch.chain % WIDTH];
        *tick = epoch.tick.max(*tick);
    }

    /// Adds all of `other`. If that had everything already, the two are `==` afterwards.
    pub(crate) fn join(&mut self, other: &Self, joins: &mut Joins) {
        for (own, theirs) in self.ticks.iter_mut().zip(other.ticks) {
            *own = theirs.max(*own);
        }
        for (own, theirs) in self.branches.iter_mut().zip(&other.branches) {
            match (own, theirs) {
                (_, None) => {}
                (Some(own), Some(theirs)) if Arc::ptr_eq(own, theirs) => {}
                (Some(own), Some(theirs)) => *own = joins.join(own, theirs),
                (own, theirs) => own.clone_from(theirs),
            }
        }
    }

    /// Visits the chains whose ticks differ from those in `old`, of which this is a later version.
    pub(crate) fn for_each_change(&self, old: &Self, visit: &mut impl FnMut(usize)) {
        self.changes_at(Position::ROOT, Some(old), visit);
    }

    fn changes_at(&self, at: Position, old: Option<&Self>, visit: &mut impl FnMut(usize)) {
        for epoch in self.epochs(at) {
            if old.is_none_or(|old| old.ticks[epoch.chain % WIDTH] < epoch.tick) {
                visit(epoch.chain);
            }
        }
        for (index, branch) in self.branches() {
            let old = old.and_then(|old| old.branches[index].as_deref());
            if !old.is_some_and(|old| std::ptr::eq(old, branch)) {
                branch.changes_at(at.branch(index), old, visit);
            }
        }
    }

    /// Visits the entries of `clocks`, and a shared one only once. Each clock has a weight, and an
    /// entry comes with the sum of the weights of the clocks that share it. Returns the count of nodes.
    pub(crate) fn for_each_entry<'a>(
        clocks: impl Iterator<Item = (&'a Self, u64)>,
        mut visit: impl FnMut(Epoch, u64),
    ) -> usize {
        let mut level: Vec<_> =
            clocks.map(|(clock, weight)| (clock, Position::ROOT, weight)).collect();
        let mut nodes = 0;
        while !level.is_empty() {
            nodes += level.len();
            let mut below = Map::default();
            for (clock, at, weight) in level {
                for epoch in clock.epochs(at) {
                    visit(epoch, weight);
                }
                for (index, branch) in clock.branches() {
                    let node = (branch, at.branch(index), 0u64);
                    let (.., sum) = below.entry(std::ptr::from_ref(branch)).or_insert(node);
                    *sum = sum.wrapping_add(weight);
                }
            }
            level = below.into_values().collect();
        }
        nodes
    }

    /// This node's own entries.
    fn epochs(&self, at: Position) -> impl Iterator<Item = Epoch> {
        let all = (at.node * WIDTH..).zip(self.ticks).map(|(chain, tick)| Epoch { chain, tick });
        all.filter(|epoch| epoch.tick > 0)
    }

    fn branches(&self) -> impl Iterator<Item = (usize, &Self)> {
        self.branches.iter().enumerate().filter_map(|(index, b)| Some((index, b.as_deref()?)))
    }
}

/// A node's number, and the difference between the numbers of its neighbouring branches.
#[derive(Clone, Copy)]
struct Position {
    node: usize,
    stride: usize,
}

impl Position {
    const ROOT: Self = Self { node: 0, stride: 1 };

    fn branch(self, index: usize) -> Self {
        Self { node: self.node + (index + 1) * self.stride, stride: self.stride * WIDTH }
    }
}

/// A memo of the joins of branches.
#[derive(Default)]
pub(crate) struct Joins {
    /// By the addresses of two branches: their join, and then the two branches. Holding those keeps
    /// them from being changed or freed, so their addresses stay valid keys.
    known: Map<[usize; 2], [Arc<Clock>; 3]>,
    /// How many joins had to be worked out.
    pub(crate) effort: usize,
}

impl Joins {
    fn join(&mut self, a: &Arc<Clock>, b: &Arc<Clock>) -> Arc<Clock> {
        let key = [a, b].map(|branch| Arc::as_ptr(branch).addr());
        // A join with a leaf goes no deeper, so it is cheaper than the memo.
        let is_leaf = a.branches().next().is_none() || b.branches().next().is_none();
        if !is_leaf && let Some([joined, ..]) = self.known.get(&key) {
            return joined.clone();
        }
        self.effort += 1;
        let mut joined = Clock::clone(a);
        joined.join(b, self);
        // Reusing an equal branch lets later joins and comparisons go by pointer.
        let same = [b, a].into_iter().find(|branch| ***branch == joined);
        let joined = same.cloned().unwrap_or_else(|| Arc::new(joined));
        if !is_leaf {
            self.known.insert(key, [joined.clone(), a.clone(), b.clone()]);
        }
        joined
    }

    pub(crate) fn clear(&mut self) {
        self.known = Map::default();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn clocks_agree_with_plain_maps() {
        let (mut rng, mut joins) = (fastrand::Rng::with_seed(1), Joins::default());
        let mut all = vec![(Clock::default(), BTreeMap::<usize, u64>::new()); 4];
        for _ in 0..400 {
            let ((other, theirs), index) = (all[rng.usize(..4)].clone(), rng.usize(..4));
            let (old, before) = all[index].clone();
            let (clock, model) = &mut all[index];
            let epoch = Epoch { chain: rng.usize(..1500) >> rng.u8(..6), tick: rng.u64(1..50) };
            clock.add(epoch);
            clock.join(&other, &mut joins);
            for (chain, tick) in theirs.into_iter().chain([(epoch.chain, epoch.tick)]) {
                model.insert(chain, tick.max(model.get(&chain).copied().unwrap_or(0)));
            }
            assert!(model.iter().all(|(&chain, &tick)| clock.get(chain) == tick));

            let (mut changed, mut entries) = (Vec::new(), BTreeMap::new());
            clock.for_each_change(&old, &mut |chain| changed.push(chain));
            changed.sort_unstable();
            assert!(changed.iter().eq(model.keys().filter(|c| before.get(c) != model.get(c))));
            Clock::for_each_entry([(&*clock, 1)].into_iter(), |e, _| {
                _ = entries.insert(e.chain, e.tick)
            });
            assert_eq!(entries, *model);

            let mut covered = old;
            covered.join(clock, &mut joins);
            assert!(covered == *clock);
        }
    }
}
