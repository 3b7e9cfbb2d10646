//! Runs one warp until it finishes, has to wait, or seems to be polling.

mod access;
mod atomic;
mod barrier;
mod call;
mod collective;
mod copy;
mod effect;
mod matrix;
mod request;
mod system;
mod transfer;

use super::block::{Block, ClusterBarrier};
use super::code::{Action, Control};
use super::machine::{Machine, Site};
use super::outcome::{Fault, Faulting, Problem, ProblemKind};
use super::registers::{Mask, Registers, lanes_of};
use super::warp::{Path, PathState, Place, Warp};

/// How many times a warp may go round loops that poll memory before it lets others run.
const POLLS_IN_TURN: u32 = 16;

/// How many times it may go round any loops. Those may be waiting too, with plain loads.
const LOOPS_IN_TURN: u32 = 1 << 16;

/// Why a warp stopped running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Turn {
    Finished,
    /// All its lanes are at barriers or collectives.
    Waiting,
    /// It can go on, but may be waiting for another thread to write something.
    Polling,
}

/// One turn of one warp.
pub(super) struct Executor<'t, 'a> {
    machine: &'t mut Machine<'a>,
    cluster: &'t mut ClusterBarrier,
    block: &'t mut Block,
    warp: &'t mut Warp<'a>,
    /// The line of the latest step that could fault, and the lanes that ran it.
    line: u32,
    lanes: Mask,
    /// Whether it is in a load that may be copying the padding of a struct.
    may_read_padding: bool,
    /// Whether it has polled since it last went round a loop.
    has_polled: bool,
    polls: u32,
    loops: u32,
}

/// A step that can only run once the path's registers are back in their frame.
struct Pause<'a> {
    control: &'a Control,
    lanes: Mask,
    place: Place,
}

impl<'t, 'a> Executor<'t, 'a> {
    pub(super) fn new(
        machine: &'t mut Machine<'a>,
        cluster: &'t mut ClusterBarrier,
        block: &'t mut Block,
        warp: &'t mut Warp<'a>,
    ) -> Self {
        let (line, lanes) = (machine.kernel.steps[0].line, warp.live);
        Self {
            machine,
            cluster,
            block,
            warp,
            line,
            lanes,
            may_read_padding: false,
            has_polled: false,
            polls: 0,
            loops: 0,
        }
    }

    pub(super) fn run(mut self) -> Result<Turn, Problem> {
        self.run_paths().map_err(|fault| {
            let lane = fault.lane.unwrap_or(self.lanes.trailing_zeros() as usize);
            self.machine.problem(fault.kind, &self.site(lane), &fault.text)
        })
    }

    fn site(&self, lane: usize) -> Site {
        self.warp.site(self.block.index, lane, self.line)
    }

    fn run_paths(&mut self) -> Faulting<Turn> {
        if !self.warp.has_started {
            self.warp.has_started = true;
            self.enter(self.machine.kernel, self.warp.live, None)?;
        }
        loop {
            if let Some((path, horizon)) = self.warp.take_next() {
                let mut registers =
                    std::mem::take(&mut self.warp.frames[path.place.frame].registers);
                let pause = self.run_path(path, horizon, &mut registers)?;
                self.warp.frames[path.place.frame].registers = registers;
                if let Some(pause) = pause {
                    self.control(pause)?;
                }
            } else if self.warp.live == 0 {
                return Ok(Turn::Finished);
            } else if !(self.meet()? || self.pass_barrier() || self.pass_cluster_barrier()) {
                return Ok(if self.warp.resume_yielded() { Turn::Polling } else { Turn::Waiting });
            }
        }
    }

    /// Runs a path until it splits, waits, or reaches a step whose rank is at least `horizon`.
    /// Its lanes are then among the warp's paths again, but for those of the pause.
    fn run_path(
        &mut self,
        path: Path,
        horizon: u32,
        registers: &mut Registers,
    ) -> Faulting<Option<Pause<'a>>> {
        let steps = &self.warp.frames[path.place.frame].code.steps[..];
        let mut place = path.place;
        loop {
            let step = &steps[place.step];
            if step.rank >= horizon {
                self.warp.add_path(path.lanes, place, PathState::Ready);
                return Ok(None);
            }
            self.machine.outcome.instructions += 1;
            let lanes = path.lanes & step.guard.read(registers);
            if lanes == 0 {
                place.step += 1;
                continue;
            }
            if let Action::Compute(operation) = &step.action {
                operation.run(registers, lanes);
                place.step += 1;
                continue;
            }
            self.line = step.line;
            self.lanes = lanes;
            let skipping = path.lanes & !lanes;
            match &step.action {
                Action::Compute(_) => {}
                Action::Effect(effect) => self.apply(effect, lanes, registers)?,
                Action::Branch(target) => {
                    let target = Place { step: *target, ..place };
                    let state = self.state_after_jump(place, target)?;
                    if skipping == 0 && state == PathState::Ready {
                        place = target;
                        continue;
                    }
                    self.warp.add_path(skipping, place.next(), PathState::Ready);
                    self.warp.add_path(lanes, target, state);
                    return Ok(None);
                }
                Action::Collective(collective) => {
                    if !self.has_all_members(collective, lanes, registers) {
                        self.warp.add_path(skipping, place.next(), PathState::Ready);
                        self.warp.add_path(lanes, place, PathState::Gathering);
                        return Ok(None);
                    }
                    self.run_collective(collective, lanes, registers)?;
                }
                Action::Control(control) => {
                    self.warp.add_path(skipping, place.next(), PathState::Ready);
                    return Ok(Some(Pause { control, lanes, place }));
                }
            }
            place.step += 1;
        }
    }

    fn control(&mut self, Pause { control, lanes, place }: Pause<'a>) -> Faulting<()> {
        match control {
            Control::BranchByIndex { index, targets } => {
                let indices = *self.warp.frames[place.frame].registers.row(*index);
                for lane in lanes_of(lanes) {
                    let Some(&step) = targets.get(indices[lane] as usize) else {
                        let (index, count) = (indices[lane], targets.len());
                        let text = format!("it branches to target {index} of a list of {count}");
                        return Err(Fault::new(ProblemKind::InvalidOperand, text).in_lane(lane));
                    };
                    let target = Place { step, ..place };
                    let state = self.state_after_jump(place, target)?;
                    self.warp.add_path(1 << lane, target, state);
                }
            }
            Control::Call(call) => self.call(call, lanes, place)?,
            Control::Return => self.return_from(place.frame, lanes)?,
            Control::Exit => self.exit(place.frame, lanes)?,
            Control::Barrier(barrier) => self.reach_barrier(barrier, lanes, place)?,
            Control::WaitForCluster => self.warp.add_path(lanes, place, PathState::InCluster),
        }
        Ok(())
    }

    /// Tells whether lanes that jump should yield. Every loop has a jump backwards, so this is
    /// also where one that never ends is stopped.
    #[inline]
    fn state_after_jump(&mut self, from: Place, to: Place) -> Faulting<PathState> {
        if to.step > from.step {
            return Ok(PathState::Ready);
        }
        self.check_deadline()?;
        self.loops += 1;
        self.polls += u32::from(std::mem::take(&mut self.has_polled));
        if self.polls < POLLS_IN_TURN && self.loops < LOOPS_IN_TURN {
            return Ok(PathState::Ready);
        }
        self.polls = 0;
        self.loops = 0;
        Ok(PathState::Yielded)
    }

    #[inline]
    fn check_deadline(&self) -> Faulting<()> {
        if self.machine.outcome.instructions <= self.machine.deadline {
            return Ok(());
        }
        let limit = self.machine.launch.limits.instructions;
        let text = format!(
            "it seems never to end, as no warp has finished in {limit} instructions; if it only \
             takes long, raise the instruction limit"
        );
        Err(Fault::new(ProblemKind::NeverEnds, text))
    }
}
