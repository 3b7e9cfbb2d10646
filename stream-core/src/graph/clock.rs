//! Order inside one capture.

use smallvec::SmallVec;

/// For each stream of a capture, how many of its steps come before some point.
#[derive(Clone, Default)]
pub(crate) struct Clock(SmallVec<[u32; 12]>);

impl Clock {
    pub(super) fn get(&self, member: usize) -> u32 {
        self.0.get(member).copied().unwrap_or(0)
    }

    pub(super) fn set(&mut self, member: usize, steps: u32) {
        if self.0.len() <= member {
            self.0.resize(member + 1, 0);
        }
        self.0[member] = steps;
    }

    pub(super) fn merge(&mut self, other: &Self) {
        if self.0.len() < other.0.len() {
            self.0.resize(other.0.len(), 0);
        }
        self.0.iter_mut().zip(&other.0).for_each(|(ours, theirs)| *ours = (*ours).max(*theirs));
    }

    /// Whether everything before `other` is before this too.
    pub(super) fn covers(&self, other: &Self) -> bool {
        other.0.iter().enumerate().all(|(member, &steps)| steps <= self.get(member))
    }

    pub(super) fn is_zero(&self) -> bool {
        self.0.iter().all(|&steps| steps == 0)
    }
}
