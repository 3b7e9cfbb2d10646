//! The graph of a run of a plan's nodes.
//!
//! It is [built](PlannedGraph::build) for one step, and [patched](PlannedGraph::patch) into each later
//! one. If its kernels overlap, some of its [launches](PlannedGraph::submit) are a [`Trial`] of that.

use std::ops::Range;

use super::record_nodes::{RecordNodes, TimedNodes};
use super::trial::{Trial, or_give_up};
use super::variant::{Blueprint, Variant};
use crate::Result;
use crate::driver::GraphHandle;
use crate::plan::{Draft, Overlap, Plan};
use crate::queue::StreamState;
use crate::sink::{Entry, Log};

/// A graph that was built from all of a plan, or from one piece of it.
pub(super) struct PlannedGraph {
    pub(super) blueprint: Blueprint,
    /// The variant that was launched last, or else the only one.
    pub(super) variant: Variant,
    trial: Option<Trial>,
    launches: u64,
}

impl PlannedGraph {
    /// The graph of the nodes that have these `places` in `plan`. `outer` is the stream that will
    /// launch it.
    pub(super) fn build(
        plan: &Plan,
        places: Range<usize>,
        log: &Log,
        outer: &StreamState,
    ) -> Result<Self> {
        let context = outer.context();
        let edges = plan.infer_edges(places.clone());
        let mut blueprint = Blueprint {
            overlap: plan.choose_overlap(places.clone(), &edges),
            records: RecordNodes::new(context, log, places.clone())?,
            priority: log.topology.priority_mode(outer.handle.priority),
            places,
            edges,
        };
        let graph = GraphHandle::new(context)?.with_partitions(&log.retained.partitions);
        let mut timed = log.spans.is_some().then(|| TimedNodes::new(context));
        // SAFETY: the edges were just inferred from the plan, and the step's `Retained` keeps what its
        // nodes name.
        let mut variant = unsafe {
            Variant::build(&outer.runtime, graph, plan, &blueprint, true, timed.as_mut())
        }?;
        if let Some(timed) = timed {
            blueprint.records.set_timing(timed, &mut variant.graph, log)?;
        }
        Ok(Self { blueprint, variant, trial: None, launches: 0 })
    }

    pub(super) fn places(&self) -> Range<usize> {
        self.blueprint.places.clone()
    }

    /// The part in overlap that each node had at the latest launch.
    pub(super) fn overlap(&self) -> impl Iterator<Item = Overlap> {
        (0..self.places().len()).map(|index| self.blueprint.part(index, self.variant.overlaps))
    }

    /// Whether it has the priorities and the events that a step needs. Those are known only once the
    /// step has ended, so a piece that is launched early keeps what it has. Its nodes' priorities are
    /// unchanged, and an input with no event is free when the step is done.
    pub(super) fn suits(&self, log: &Log, outer: &StreamState) -> bool {
        self.blueprint.priority == log.topology.priority_mode(outer.handle.priority)
            && self.blueprint.records.are_enough_for(log, self.places())
    }

    /// Patches its nodes that `draft` has changed in `plan`, and returns how many those are. Returns
    /// `None` if they need a new graph. After that or an error, this one must not be launched, as it
    /// may be half changed.
    ///
    /// # Safety
    ///
    /// The graph has what `plan` had at its places before `draft` was applied to those.
    pub(super) unsafe fn patch(
        &mut self,
        plan: &Plan,
        draft: &Draft,
        log: &Log,
    ) -> Result<Option<u64>> {
        let changes = draft.changes(self.places());
        // A pointer that moved may have made or removed a conflict.
        if changes.shape
            || changes.touches && plan.infer_edges(self.places()) != self.blueprint.edges
        {
            return Ok(None);
        }
        let patch = |variant: &mut Variant| {
            variant.exec.keep_partitions(&log.retained.partitions);
            // SAFETY: the nodes have kept their shapes and their edges, and the step's `Retained` keeps
            // what they name.
            unsafe { variant.patch(plan, &self.blueprint, draft) }
        };
        if !patch(&mut self.variant)? {
            return Ok(None);
        }
        // The trial ends if its other variant cannot be patched.
        self.trial.take_if(|trial| or_give_up(patch(&mut trial.rival)) != Some(true));
        Ok(Some(draft.to_patch(self.places()).count() as u64))
    }

    /// Gives the driver a launch on the stream of `entry`.
    ///
    /// # Safety
    ///
    /// The graph has what `plan` has at its places, and no timeline's events. The stream is in no
    /// capture, and is a user of all that those nodes name.
    pub(super) unsafe fn submit(&mut self, plan: &Plan, entry: &Entry<'_>) -> Result<()> {
        self.launches += 1;
        if Trial::begins_at(self.launches) && self.trial.is_none() && self.can_overlap() {
            let rival = self.variant.exec.empty_graph().and_then(|graph| {
                let overlaps = !self.variant.overlaps;
                // SAFETY: the caller's duty is the same.
                unsafe {
                    Variant::build(&entry.runtime, graph, plan, &self.blueprint, overlaps, None)
                }
            });
            self.trial = Trial::new(self.launches, rival);
        }
        // SAFETY: the caller's duty is the same, and each patch goes to both variants.
        unsafe {
            match self.trial.take() {
                Some(trial) => self.trial = trial.launch(&mut self.variant, entry)?,
                None => self.variant.submit(entry)?,
            }
        }
        Ok(())
    }

    fn can_overlap(&self) -> bool {
        self.blueprint.overlap.iter().any(|part| part.has_early_dependent)
    }
}
