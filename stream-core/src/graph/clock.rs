//! Order inside one capture.

use smallvec::SmallVec;

/// For each stream of a capture, how many of its steps come before some point.
#[derive(Default)]
pub(crate) struct Clock(SmallVec<[u32; 12]>);

impl Clone for Clock {
    fn clone(&self) -> Self {
        // One `memcpy`, where a derived clone would go value by value.
        Self::from_steps(&self.0)
    }
}

impl Clock {
    pub(super) fn from_steps(steps: &[u32]) -> Self {
        Self(SmallVec::from_slice(steps))
    }

    pub(super) fn steps(&self) -> &[u32] {
        &self.0
    }

    pub(super) fn get(&self, member: usize) -> u32 {
        self.0.get(member).copied().unwrap_or(0)
    }

    pub(super) fn set(&mut self, member: usize, steps: u32) {
        while self.0.len() <= member {
            self.0.push(0);
        }
        self.0[member] = steps;
    }

    /// Counts one more of the member's steps, and returns how many it then has.
    #[inline]
    pub(super) fn tick(&mut self, member: usize) -> u32 {
        let Some(steps) = self.0.get_mut(member) else {
            self.set(member, 1);
            return 1;
        };
        *steps += 1;
        *steps
    }

    pub(super) fn merge(&mut self, other: &Self) {
        let (shared, more) = other.0.split_at(self.0.len().min(other.0.len()));
        self.0.iter_mut().zip(shared).for_each(|(ours, theirs)| *ours = (*ours).max(*theirs));
        more.iter().for_each(|&steps| self.0.push(steps));
    }

    /// Whether everything before `other` is before this too.
    pub(super) fn covers(&self, other: &Self) -> bool {
        other.0.iter().enumerate().all(|(member, &steps)| steps <= self.get(member))
    }

    pub(super) fn is_zero(&self) -> bool {
        self.0.iter().all(|&steps| steps == 0)
    }
}
