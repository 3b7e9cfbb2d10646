//! What the steps of one device and priority share, and launching those steps.
//!
//! They share the blocks of their temporaries, and the local values of the streams that they are
//! recorded on. Steps that use either run one after another, and so do steps that are cut into pieces.

use super::pieces::Pieces;
use super::planned_step::{PlannedStep, Runner};
use super::step::{Form, Leftovers, StepGraph};
use super::timing;
use crate::base::{Arc, Call};
use crate::memory::{Arena, Temporaries};
use crate::plan::{Draft, LaneStreams};
use crate::queue::{ObservedPoint, StreamState};
use crate::sink::{Entry, Method, Outer, RunsOn, Target};
use crate::{Error, ErrorKind, Result};

pub(crate) struct StepMemory {
    pub(crate) arena: Arc<Arena>,
    /// The end of the last step that may have used local values, if anyone observes the runtime. The
    /// user cannot order those uses, so observers are told that the library does.
    pub(crate) last_use_of_locals: Option<Arc<ObservedPoint>>,
    lanes: LaneStreams,
    /// The last step's, emptied. Their vectors spare the next step an allocation for each operation.
    draft: Draft,
    temporaries: Temporaries,
}

/// The error of a replay that launched nothing, for this `reason`.
pub(crate) fn declined(reason: &str) -> Error {
    let message = format!("nothing was launched, as {reason}");
    Error::new(ErrorKind::NoGraph, "GraphCache::replay", message)
        .with_help("use `try_replay`, and `run` the step when that returns `false`")
}

impl StepMemory {
    /// The memory for steps on the device of `stream`.
    pub(crate) fn new(stream: &StreamState) -> Self {
        Self {
            arena: Arena::new(stream),
            last_use_of_locals: None,
            lanes: LaneStreams::default(),
            draft: Draft::default(),
            temporaries: Temporaries::default(),
        }
    }

    /// The temporaries of a new step, of the key whose latest step is `previous`.
    pub(crate) fn start_temporaries(&mut self, previous: Option<&StepGraph>) -> Temporaries {
        let mut temporaries = std::mem::take(&mut self.temporaries);
        temporaries.start(&self.arena, previous.map(|step| &step.retained.own_memory));
        temporaries
    }

    /// How to plan a new step for `outer`, of the key whose latest step is `previous`.
    pub(crate) fn start_plan(
        &mut self,
        previous: Option<&StepGraph>,
        outer: &Arc<Target>,
        launches_early: bool,
    ) -> Method {
        let mut draft = std::mem::take(&mut self.draft);
        draft.launches_early = launches_early;
        if let Some(StepGraph { form: Form::Planned(step), .. }) = previous {
            draft.base = Some(step.plan.clone());
        }
        let runs_on = if outer.state.context().info.graphs {
            RunsOn::Graph
        } else {
            RunsOn::Lanes(self.outer(outer))
        };
        Method::Plan { draft, runs_on }
    }

    /// What a step needs to launch some of its nodes on `target` before it has ended.
    pub(crate) fn outer(&self, target: &Arc<Target>) -> Outer {
        Outer { target: target.clone(), arena: self.arena.clone() }
    }

    /// Drops what a step left over, but for the vectors that the next step can use.
    pub(crate) fn discard(&mut self, mut leftovers: Leftovers) {
        leftovers.draft.clear();
        self.draft = leftovers.draft;
        self.temporaries = leftovers.temporaries;
    }

    /// Launches `step` again. It fails with [`declined`] if that would not do what a new step would.
    pub(crate) fn replay(
        &mut self,
        call: Call,
        step: &mut StepGraph,
        target: &Arc<Target>,
    ) -> Result<()> {
        let _turn = step.retained.has_temporaries().then(|| self.arena.turn_to_launch());
        match step.obstacle_to_replay() {
            Some(obstacle) => Err(declined(obstacle)),
            None => self.launch(call, step, target),
        }
    }

    /// Launches a step that was built or checked in the present [turn](Arena::turn).
    pub(crate) fn launch(
        &mut self,
        call: Call,
        step: &mut StepGraph,
        target: &Arc<Target>,
    ) -> Result<()> {
        let first_piece = step.pieces().map_or(0, Pieces::take_first_unlaunched);
        // The driver orders the launches of each piece, but one launch's first piece could still run
        // beside the last piece of the launch before it.
        let is_cut = step.pieces().is_some_and(|pieces| pieces.is_cut());
        let StepGraph { form, retained } = step;
        retained.wait_for_staging(&target.state);
        let entry = target.enter_uncaptured(call, "a launch")?;
        let uses_locals = retained.uses_locals();
        if uses_locals || retained.has_temporaries() || is_cut {
            self.arena.move_to(&entry)?;
        }
        if uses_locals && let Some(point) = &self.last_use_of_locals {
            point.precedes(entry.id(), call.location);
        }
        // SAFETY: a `StepGraph` is made only with the capture or the plan that its executable graph or
        // its schedule has, and the steps that share this memory are of one context.
        unsafe {
            match form {
                Form::Captured(step) => {
                    timing::launch(&entry, &mut step.exec, retained, step.timing.as_deref_mut())
                }
                Form::Planned(PlannedStep { plan, runner: Runner::Graphs(pieces) }) => {
                    pieces.launch(first_piece, plan, &entry, retained)
                }
                Form::Planned(PlannedStep {
                    plan,
                    runner: Runner::Lanes { schedule, launched_early },
                }) => {
                    let run =
                        || self.lanes.run(&entry.handle, plan, schedule, *launched_early, retained);
                    entry.launch(retained, run)
                }
            }
        }?;
        if uses_locals {
            self.release_locals(&entry);
        }
        Ok(())
    }

    /// Marks the stream's work so far as the last to use the shared values.
    pub(crate) fn release_locals(&mut self, entry: &Entry<'_>) {
        self.last_use_of_locals =
            ObservedPoint::after_stream(&entry.runtime, entry.id(), entry.call.location);
    }
}
