//! A warp's side of the barriers of its block and of its cluster.

use super::Executor;
use crate::run::block::{Arrival, BARRIERS, Votes};
use crate::run::code::{Action, Barrier, Control, Reduced, Step};
use crate::run::outcome::{Fault, Faulting, ProblemKind};
use crate::run::registers::{ALL_LANES, LANES, Mask};
use crate::run::warp::{PathState, Place};

fn barrier_of(step: &Step) -> &Barrier {
    if let Action::Control(control) = &step.action
        && let Control::Barrier(barrier) = &**control
    {
        return barrier;
    }
    unreachable!("only a barrier's step makes a path wait at one")
}

impl Executor<'_, '_> {
    /// Makes lanes wait at a barrier. The warp arrives there once all its live lanes have.
    pub(super) fn reach_barrier(
        &mut self,
        barrier: &Barrier,
        lanes: Mask,
        place: Place,
    ) -> Faulting<()> {
        let registers = &self.warp.frames[place.frame].registers;
        let lane = lanes.trailing_zeros() as usize;
        let number = registers.row(barrier.number)[lane] as usize;
        if number >= BARRIERS {
            let text = format!("it uses barrier {number}, and a block has only {BARRIERS}");
            return Err(Fault::new(ProblemKind::InvalidOperand, text));
        }
        if let Some(threads) = barrier.threads.map(|slot| registers.row(slot)[lane])
            && !threads.is_multiple_of(LANES as u32)
        {
            let text = format!("its barrier is for {threads} threads, which are not whole warps");
            return Err(Fault::new(ProblemKind::InvalidOperand, text));
        }
        self.warp.add_path(lanes, place, PathState::AtBarrier(number));
        Ok(())
    }

    /// Takes the warp through the barrier that all its lanes are at, as far as the other warps
    /// allow. Returns whether its lanes can go on.
    pub(super) fn pass_barrier(&mut self) -> bool {
        let state = self.warp.paths[0].state;
        let PathState::AtBarrier(number) = state else { return false };
        if self.warp.lanes_in(state) != self.warp.live {
            return false;
        }
        if !self.warp.has_arrived {
            let arrival = self.arrival();
            self.block.arrive(number, arrival);
            self.warp.has_arrived = arrival.waits;
        }
        if self.warp.has_arrived {
            let Some(votes) = self.block.take_release(self.warp.index) else { return false };
            self.warp.has_arrived = false;
            self.write_reductions(votes);
        }
        self.warp.release(self.warp.live);
        true
    }

    fn arrival(&self) -> Arrival {
        let votes = Votes::default();
        let mut arrival = Arrival { warp: self.warp.index, threads: None, waits: false, votes };
        for path in &self.warp.paths {
            let barrier = barrier_of(self.warp.step_at(path.place));
            let registers = &self.warp.frames[path.place.frame].registers;
            let lane = path.lanes.trailing_zeros() as usize;
            // A count of zero means the whole block.
            let threads = barrier.threads.map(|slot| registers.row(slot)[lane]);
            arrival.threads = threads.filter(|&threads| threads != 0);
            arrival.waits |= barrier.waits;
            if let Some(reduction) = barrier.reduction {
                let yes = reduction.vote.read(registers);
                arrival.votes.yes += (path.lanes & yes).count_ones();
                arrival.votes.no += (path.lanes & !yes).count_ones();
            }
        }
        arrival
    }

    fn write_reductions(&mut self, votes: Votes) {
        let truth = |holds: bool| if holds { ALL_LANES } else { 0 };
        for path in &self.warp.paths {
            let Some(reduction) = barrier_of(self.warp.step_at(path.place)).reduction else {
                continue;
            };
            let registers = &mut self.warp.frames[path.place.frame].registers;
            match reduction.result {
                Reduced::Count(slot) => registers.set_row(slot, path.lanes, &[votes.yes; LANES]),
                Reduced::All(all) => registers.set_predicate(all, path.lanes, truth(votes.no == 0)),
                Reduced::Any(any) => registers.set_predicate(any, path.lanes, truth(votes.yes > 0)),
            }
        }
    }

    /// The lanes that have arrived at the cluster's barrier in its present phase.
    pub(super) fn arrived_in_cluster(&self) -> Mask {
        if self.warp.cluster_phase == self.cluster.phase { self.warp.arrived_in_cluster } else { 0 }
    }

    pub(super) fn arrive_in_cluster(&mut self, lanes: Mask) {
        let earlier = self.arrived_in_cluster();
        self.warp.arrived_in_cluster = earlier | lanes;
        self.warp.cluster_phase = self.cluster.phase;
        self.publish();
        self.cluster.arrive((lanes & !earlier).count_ones());
    }

    /// Releases the lanes whose phase of the cluster's barrier is over. Returns whether any were.
    pub(super) fn pass_cluster_barrier(&mut self) -> bool {
        let released = self.warp.lanes_in(PathState::InCluster) & !self.arrived_in_cluster();
        if released != 0 {
            self.observe();
            self.warp.release(released);
        }
        released != 0
    }
}
