//! The graph of one key's latest step.
//!
//! Each step of the key [builds](StepGraph::build) a new one, from the last one where that can be
//! changed in place. It is launched once, and may then be replayed until the next step replaces it.

use super::captured_step::CapturedStep;
use super::mistakes::Strictness;
use super::pieces::Pieces;
use super::planned_step::{PlannedStep, Runner};
use crate::Result;
use crate::backend::GraphMemory;
use crate::driver::GraphHandle;
use crate::memory::Temporaries;
use crate::op::Retained;
use crate::plan::Draft;
use crate::queue::StreamState;
use crate::sink::{Log, Recorded};

pub(crate) struct StepGraph {
    pub(super) form: Form,
    pub(crate) retained: Retained,
}

#[allow(clippy::large_enum_variant, reason = "there is one for each key")]
pub(super) enum Form {
    Captured(CapturedStep),
    Planned(PlannedStep),
}

/// A step's graph, and how it came about.
pub(crate) struct Built {
    pub(crate) graph: StepGraph,
    /// If the last step's executable graph was changed in place, how many nodes were patched.
    pub(crate) patched: Option<u64>,
    pub(crate) leftovers: Leftovers,
}

/// What is no longer needed once a graph is built. It is dropped after the launch, so that the device
/// need not wait for that.
#[derive(Default)]
pub(crate) struct Leftovers {
    capture: Option<GraphHandle>,
    /// What the key's last step kept alive.
    replaced: Option<Retained>,
    pub(super) draft: Draft,
    pub(super) temporaries: Temporaries,
}

impl StepGraph {
    /// Makes the graph of a step that was just recorded, and takes `previous`, the latest step of the
    /// same key. A step that is refused for a mistake leaves `previous` as it was. `outer` is the stream
    /// that will launch the graph.
    pub(crate) fn build(
        recorded: Recorded,
        mut log: Log,
        previous: &mut Option<Self>,
        outer: &StreamState,
        strictness: Strictness,
    ) -> Result<Built> {
        let mut leftovers = Leftovers::default();
        let (form, patched) = match recorded {
            Recorded::Graph(mut graph) => {
                let contents = graph.contents()?;
                let earlier = match previous {
                    Some(Self { form: Form::Captured(step), .. }) => step.contents.memory,
                    _ => GraphMemory::default(),
                };
                strictness.check("the step", contents.memory, earlier)?;
                let mut earlier = None;
                if let Some(Self { form: Form::Captured(step), retained }) = previous.take() {
                    earlier = Some(step);
                    leftovers.replaced = Some(retained);
                }
                let (mut step, is_updated) =
                    CapturedStep::new(graph, contents, &mut log, earlier, outer.handle.priority)?;
                leftovers.capture = step.spent_capture.take();
                (Form::Captured(step), is_updated.then_some(0))
            }
            Recorded::Plan(draft) => {
                strictness.check_closures(&draft)?;
                leftovers.draft = draft;
                let (mut step, earlier) = match previous.take() {
                    Some(Self { form: Form::Planned(step), retained }) => {
                        (step, Some(leftovers.replaced.insert(retained)))
                    }
                    _ => (PlannedStep::new(outer), None),
                };
                let patched = step.update(&mut leftovers.draft, &mut log, earlier, outer)?;
                (Form::Planned(step), patched)
            }
        };
        leftovers.temporaries = log.temporaries;
        Ok(Built { graph: Self { form, retained: log.retained }, patched, leftovers })
    }

    /// Its graphs, if it is a planned step that has any.
    pub(super) fn pieces(&mut self) -> Option<&mut Pieces> {
        match &mut self.form {
            Form::Planned(PlannedStep { runner: Runner::Graphs(pieces), .. }) => Some(pieces),
            _ => None,
        }
    }

    /// Why another launch would not do what a new step would, if that is so.
    pub(super) fn obstacle_to_replay(&self) -> Option<&'static str> {
        if let Form::Planned(step) = &self.form
            && let Runner::Lanes { launched_early: 1.., .. } = step.runner
        {
            Some(
                "the device has no graphs, and some of the step ran as it was called: it has a device \
                 closure, or another library has its stream's handle",
            )
        } else if self.retained.own_memory.is_stale() {
            Some(
                "some of the step's memory was given back, or now holds values of yours that a \
                 launch would overwrite",
            )
        } else if self.retained.would_repeat_a_set_up() {
            Some("the step set up a `local` value, and a launch would do that again")
        } else if self.retained.has_outlived_its_thread() {
            Some("the step was captured on the default stream of a thread that has exited")
        } else {
            None
        }
    }

    pub(crate) fn to_dot(&self) -> String {
        match &self.form {
            Form::Captured(step) => step.topology.to_dot(),
            Form::Planned(step) => step.to_dot(),
        }
    }
}
