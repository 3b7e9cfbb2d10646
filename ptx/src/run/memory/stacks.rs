//! The stacks of a warp's threads, which hold local memory and the parameters of calls.

use super::{Budget, POISON};
use crate::run::address::{KERNEL_PARAMETERS, STACK_START};
use crate::run::code::align_up;
use crate::run::outcome::{Fault, Faulting, ProblemKind};
use crate::run::registers::{LANES, Row};

#[derive(Debug, Default)]
pub(in crate::run) struct Stacks {
    /// Each lane's bytes, from address 0. They only grow.
    bytes: [Vec<u8>; LANES],
    /// The address after the last byte that each lane has in use. Lowering it frees the bytes above
    /// it, and only [`push`](Self::push) may raise it.
    pub(in crate::run) tops: Row,
}

impl Stacks {
    pub(in crate::run) fn clear(&mut self) {
        self.tops = [STACK_START; LANES];
    }

    /// Adds bytes to a lane's stack, and returns their address.
    pub(in crate::run) fn push(
        &mut self,
        lane: usize,
        bytes: u64,
        align: u64,
        limit: u32,
        budget: &mut Budget,
    ) -> Faulting<u32> {
        let start = align_up(self.tops[lane].into(), align);
        let end = start.saturating_add(bytes);
        if end > u64::from(limit.saturating_add(STACK_START).min(KERNEL_PARAMETERS)) {
            let text = format!("its stack needs more than the limit of {limit} bytes");
            return Err(Fault::new(ProblemKind::StackOverflow, text).in_lane(lane));
        }
        let stack = &mut self.bytes[lane];
        if end as usize > stack.len() {
            budget.spend(end as usize - stack.len())?;
            stack.resize(end as usize, POISON);
        }
        self.tops[lane] = end as u32;
        Ok(start as u32)
    }

    /// Some bytes of a lane's stack, if all are in use.
    #[inline]
    pub(in crate::run) fn get(
        &mut self,
        lane: usize,
        address: u32,
        len: usize,
    ) -> Option<&mut [u8]> {
        let end = address as usize + len;
        if address < STACK_START || end > self.tops[lane] as usize {
            return None;
        }
        self.bytes[lane].get_mut(address as usize..end)
    }
}
