//! The plan of a key's latest step, and what runs it.

use stream_core_ranges::Schedule;

use super::pieces::Pieces;
use crate::Result;
use crate::base::Arc;
use crate::op::Retained;
use crate::plan::{Draft, Plan};
use crate::queue::StreamState;
use crate::sink::Log;

pub(super) struct PlannedStep {
    pub(super) plan: Arc<Plan>,
    pub(super) runner: Runner,
}

pub(super) enum Runner {
    Graphs(Pieces),
    /// The driver has no graphs.
    Lanes {
        schedule: Schedule,
        /// How many nodes were launched while the step was recorded.
        launched_early: usize,
    },
}

impl PlannedStep {
    /// A step with no nodes, which is updated into a key's first. `outer` is the stream that will launch
    /// that.
    pub(super) fn new(outer: &StreamState) -> Self {
        let plan = Arc::<Plan>::default();
        let runner = if outer.context().info.graphs {
            Runner::Graphs(Pieces::default())
        } else {
            Runner::Lanes { schedule: plan.schedule(outer.handle.priority), launched_early: 0 }
        };
        Self { plan, runner }
    }

    /// Makes it into the next step, which was drafted from it. `earlier` is what it has kept alive so
    /// far. Returns how many nodes were patched, or `None` if a graph had to be built anew.
    pub(super) fn update(
        &mut self,
        draft: &mut Draft,
        log: &mut Log,
        earlier: Option<&mut Retained>,
        outer: &StreamState,
    ) -> Result<Option<u64>> {
        let changes = draft.apply(&mut self.plan);
        let plan = &*self.plan;
        match earlier {
            Some(earlier) if !changes.kept => log.retained.inherit(earlier),
            _ => plan.retain_in(&mut log.retained),
        }
        match &mut self.runner {
            // SAFETY: the graphs are those of this plan, and only `draft` has changed that since.
            Runner::Graphs(pieces) => unsafe { pieces.update(plan, draft, log, outer) },
            Runner::Lanes { schedule, launched_early } => {
                *launched_early = draft.launched;
                if changes.shape || changes.touches {
                    *schedule = plan.schedule(outer.handle.priority);
                }
                Ok(Some(0))
            }
        }
    }

    pub(super) fn to_dot(&self) -> String {
        match &self.runner {
            Runner::Graphs(pieces) => self.plan.to_dot(&pieces.overlap()),
            Runner::Lanes { .. } => self.plan.to_dot(&[]),
        }
    }
}
