//! Order inside one capture.

/// How many streams a clock has room for before it allocates.
const NEAR: usize = 12;

/// For each stream of a capture, how many of its steps come before some point.
///
/// The first streams' counts are an array, so most merges are a few vector instructions.
#[derive(Default)]
pub(crate) struct Clock {
    near: [u32; NEAR],
    far: Option<Box<[u32]>>,
}

impl Clone for Clock {
    #[inline]
    fn clone(&self) -> Self {
        Self { near: self.near, far: self.far.as_deref().map(Box::from) }
    }
}

impl Clock {
    #[inline]
    fn far(&self) -> &[u32] {
        self.far.as_deref().unwrap_or_default()
    }

    #[inline]
    pub(super) fn get(&self, member: usize) -> u32 {
        self.near.get(member).or_else(|| self.far().get(member - NEAR)).copied().unwrap_or(0)
    }

    #[inline]
    fn steps_of(&mut self, member: usize) -> &mut u32 {
        match member.checked_sub(NEAR) {
            None => &mut self.near[member],
            Some(index) => &mut self.far_with(index + 1)[index],
        }
    }

    /// The far counts, of which there are then at least `len`.
    #[cold]
    fn far_with(&mut self, len: usize) -> &mut [u32] {
        let mut far = self.far.take().unwrap_or_default().into_vec();
        if far.len() < len {
            far.resize(len.next_power_of_two(), 0);
        }
        self.far.insert(far.into())
    }

    #[inline]
    pub(super) fn set(&mut self, member: usize, steps: u32) {
        *self.steps_of(member) = steps;
    }

    /// Counts one more of the member's steps, and returns how many it then has.
    #[inline]
    pub(super) fn tick(&mut self, member: usize) -> u32 {
        let steps = self.steps_of(member);
        *steps += 1;
        *steps
    }

    #[inline]
    pub(super) fn merge(&mut self, other: &Self) {
        let raise = |(ours, theirs): (&mut u32, &u32)| *ours = (*ours).max(*theirs);
        self.near.iter_mut().zip(&other.near).for_each(raise);
        if let Some(far) = &other.far {
            self.far_with(far.len()).iter_mut().zip(far).for_each(raise);
        }
    }

    /// Whether everything before `other` is before this too.
    pub(super) fn covers(&self, other: &Self) -> bool {
        self.near.iter().zip(&other.near).fold(true, |all, (ours, theirs)| all & (theirs <= ours))
            && (NEAR..).zip(other.far()).all(|(member, &steps)| steps <= self.get(member))
    }

    #[inline]
    pub(super) fn is_zero(&self) -> bool {
        self.near.iter().fold(0, |any, steps| any | steps) == 0
            && self.far().iter().all(|&steps| steps == 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streams_count_alike_wherever_they_are_kept() {
        let members = [0, NEAR - 1, NEAR, NEAR + 1, 10 * NEAR];
        for (a, b) in members.iter().flat_map(|&a| members.map(|b| (a, b))).filter(|(a, b)| a != b)
        {
            let (mut ours, mut theirs) = (Clock::default(), Clock::default());
            theirs.set(b, 0);
            assert!(theirs.is_zero() && ours.covers(&theirs));
            assert_eq!([ours.tick(a), ours.tick(a), theirs.tick(a), theirs.tick(b)], [1, 2, 1, 1]);
            assert!(!ours.is_zero() && !ours.covers(&theirs) && !theirs.covers(&ours));
            ours.merge(&theirs.clone());
            assert_eq!([ours.get(a), ours.get(b), ours.get(1), ours.get(99 * NEAR)], [2, 1, 0, 0]);
            assert!(ours.covers(&theirs));
        }
    }
}
