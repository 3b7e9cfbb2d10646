//! The state of one warp: where each of its lanes is, and the functions that they are in.
//!
//! Lanes that are at the same step form a [`Path`]. A branch splits a path, and paths merge when
//! they reach the same step again. Lanes that entered a function from the same call share a
//! [`Frame`], even if they did so at different times, so they can also meet inside it.

use std::cmp::Reverse;
use std::collections::VecDeque;

use super::code::{Code, Step};
use super::machine::Site;
use super::memory::Stacks;
use super::program::MAX_CALLS;
use super::registers::{LANES, Mask, Registers, Row};

/// The index of one of [`Warp::frames`].
pub(super) type FrameId = usize;

/// One activation of a function.
#[derive(Debug)]
pub(super) struct Frame<'a> {
    pub(super) code: &'a Code,
    pub(super) registers: Registers,
    /// The lanes that are in it, or in a function that it called.
    pub(super) lanes: Mask,
    /// The call that made it. The kernel's own frame has none.
    pub(super) caller: Option<Place>,
    /// The frames that its calls have made, and that still have lanes.
    pub(super) callees: Vec<FrameId>,
    pub(super) depth: u32,
    /// The address of each lane's variables.
    pub(super) bases: Row,
    /// The top of each lane's stack before it entered.
    pub(super) outer_tops: Row,
}

/// A step in a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) frame: FrameId,
    pub(super) step: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Path {
    pub(super) lanes: Mask,
    pub(super) place: Place,
    pub(super) state: PathState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PathState {
    Ready,
    /// It seems to be waiting in a loop, and lets everything else run first.
    Yielded,
    /// It is at a collective, and waits for the other members.
    Gathering,
    /// It is at the block's barrier with this number.
    AtBarrier(usize),
    /// It waits for the cluster's barrier.
    InCluster,
}

/// A `cp.async` of one thread, whose bytes have been read but are not yet in shared memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct PendingCopy {
    /// How many groups the thread had committed before it.
    pub(super) group: u64,
    pub(super) to: u32,
    pub(super) bytes: [u8; 16],
    pub(super) len: usize,
    pub(super) line: u32,
}

/// One thread's asynchronous copies.
#[derive(Debug, Default)]
pub(super) struct Copies {
    pub(super) pending: VecDeque<PendingCopy>,
    pub(super) committed_groups: u64,
}

#[derive(Debug, Default)]
pub(super) struct Warp<'a> {
    /// Its number in its block.
    pub(super) index: usize,
    /// The lanes that have not exited.
    pub(super) live: Mask,
    pub(super) has_started: bool,
    /// Where its live lanes are, but for those that are running.
    pub(super) paths: Vec<Path>,
    pub(super) frames: Vec<Frame<'a>>,
    /// The `frames` that have no lanes, and can be replaced.
    pub(super) unused_frames: Vec<FrameId>,
    pub(super) stacks: Stacks,
    /// Whether the block's barrier has counted its arrival, and has yet to release it.
    pub(super) has_arrived: bool,
    /// The lanes that arrived at the cluster's barrier in `cluster_phase`.
    pub(super) arrived_in_cluster: Mask,
    pub(super) cluster_phase: u64,
    /// Each lane's copies. It is empty until the warp makes one.
    pub(super) copies: Vec<Copies>,
}

impl Place {
    /// The step after it.
    pub(super) fn next(self) -> Self {
        Self { step: self.step + 1, ..self }
    }
}

impl<'a> Warp<'a> {
    /// Makes it the warp with this number in a new block.
    pub(super) fn reset(&mut self, index: usize, threads_in_block: u32) {
        let threads = (threads_in_block as usize - index * LANES).min(LANES);
        self.index = index;
        self.live = Mask::MAX >> (LANES - threads);
        self.has_started = false;
        self.arrived_in_cluster = 0;
        self.stacks.clear();
    }

    pub(super) fn step_at(&self, place: Place) -> &'a Step {
        &self.frames[place.frame].code.steps[place.step]
    }

    /// The site of one of its lanes, which is at `line`. `block` is the index of its block.
    pub(super) fn site(&self, block: [u32; 3], lane: usize, line: u32) -> Site {
        Site { line, calls: self.calls_of(lane), block, thread: self.index * LANES + lane }
    }

    /// The lines of the innermost calls that a lane is in. A recursion counts once.
    fn calls_of(&self, lane: usize) -> Vec<u32> {
        let entered = self.frames.iter().filter(|frame| frame.lanes >> lane & 1 != 0);
        let mut caller = entered.max_by_key(|frame| frame.depth).and_then(|frame| frame.caller);
        let mut lines = Vec::new();
        while let Some(place) = caller
            && lines.len() < MAX_CALLS
        {
            let line = self.step_at(place).line;
            if !lines.contains(&line) {
                lines.push(line);
            }
            caller = self.frames[place.frame].caller;
        }
        lines
    }

    /// Notes where some lanes are, and merges them with any others that are there.
    pub(super) fn add_path(&mut self, lanes: Mask, place: Place, state: PathState) {
        if lanes == 0 {
            return;
        }
        let can_run = |state| matches!(state, PathState::Ready | PathState::Yielded);
        for path in &mut self.paths {
            if path.place == place && (path.state == state || can_run(path.state) && can_run(state))
            {
                path.lanes |= lanes;
                path.state = state;
                return;
            }
        }
        self.paths.push(Path { lanes, place, state });
    }

    /// Removes the path that should run next: of those in the deepest call, the one that is
    /// furthest behind. Also returns the rank at which it may meet another path.
    pub(super) fn take_next(&mut self) -> Option<(Path, u32)> {
        let is_ready = |path: &Path| path.state == PathState::Ready;
        let ready = self.paths.iter().enumerate().filter(|(_, path)| is_ready(path));
        let (index, _) = ready.min_by_key(|(_, path)| {
            (Reverse(self.frames[path.place.frame].depth), self.step_at(path.place).rank)
        })?;
        let next = self.paths.swap_remove(index);
        let mut horizon = u32::MAX;
        for path in &self.paths {
            if is_ready(path) && path.place.frame == next.place.frame {
                horizon = horizon.min(self.step_at(path.place).rank);
            }
        }
        Some((next, horizon))
    }

    /// Makes the paths that yielded ready again. Returns whether there were any.
    pub(super) fn resume_yielded(&mut self) -> bool {
        let mut has_yielded = false;
        for path in &mut self.paths {
            if path.state == PathState::Yielded {
                path.state = PathState::Ready;
                has_yielded = true;
            }
        }
        has_yielded
    }

    /// Sends some waiting lanes on to the step after the one that they wait at.
    pub(super) fn release(&mut self, lanes: Mask) {
        while let Some(index) = self.paths.iter().position(|path| {
            path.lanes & lanes != 0 && !matches!(path.state, PathState::Ready | PathState::Yielded)
        }) {
            let path = self.paths.swap_remove(index);
            self.add_path(path.lanes & !lanes, path.place, path.state);
            self.add_path(path.lanes & lanes, path.place.next(), PathState::Ready);
        }
    }

    /// The lanes whose paths are in this state.
    pub(super) fn lanes_in(&self, state: PathState) -> Mask {
        let paths = self.paths.iter().filter(|path| path.state == state);
        paths.fold(0, |lanes, path| lanes | path.lanes)
    }
}
