//! The graphs of one planned step.
//!
//! A step is one graph, unless it launches early. Then it is cut into *pieces* of rising size, which
//! are launched one after another on its stream. The device runs each while the host records the next.

use std::iter::successors;
use std::ops::Range;

use super::planned_graph::PlannedGraph;
use super::timing;
use crate::Result;
use crate::base::Arc;
use crate::op::{Part, Retained};
use crate::plan::{Draft, Overlap, Plan};
use crate::queue::StreamState;
use crate::sink::{Entry, Log};

/// How many nodes the first piece has. The device idles until those are recorded.
const FIRST_CUT: usize = 12;
/// The size that pieces double up to. The device idles if the host takes longer to record a piece than
/// the device has work left. But nothing overlaps across a cut, so each costs a few microseconds.
const USUAL_PIECE: usize = 48;
/// In a long step the host gets far ahead, so a piece may be larger: as large as the number of nodes
/// before it, divided by this.
const LONG_STEP_SHARE: usize = 8;

#[derive(Default)]
pub(super) struct Pieces {
    graphs: Vec<PlannedGraph>,
    /// How many of the graphs were launched while the present step was recorded.
    launched: usize,
    /// How many nodes were patched for those launches.
    patched: u64,
    /// Some of the graphs or of their plan are of a step that has not ended.
    pub(super) is_half_changed: bool,
}

/// The places of the nodes of each piece, in a plan that has so many `nodes`.
fn places(nodes: usize, is_cut: bool) -> impl Iterator<Item = Range<usize>> {
    let first = 0..if is_cut { FIRST_CUT.min(nodes) } else { nodes };
    successors(Some(first), move |&Range { end: cut, .. }| {
        let size = cut.min(USUAL_PIECE).max(cut / LONG_STEP_SHARE);
        (cut < nodes).then(|| cut..nodes.min(cut + size))
    })
}

impl Pieces {
    /// How many pieces of the present step were launched early.
    pub(super) fn launched(&self) -> usize {
        self.launched
    }

    /// Each node's part in overlap.
    pub(super) fn overlap(&self) -> Vec<Overlap> {
        self.graphs.iter().flat_map(PlannedGraph::overlap).collect()
    }

    /// Whether the step has more than one piece.
    pub(super) fn is_cut(&self) -> bool {
        self.graphs.len() > 1
    }

    /// Where the next piece to launch ends, unless that is the last piece.
    pub(super) fn next_cut(&self) -> Option<usize> {
        self.graphs.get(self.launched + 1).map(|next| next.places().start)
    }

    /// Patches the piece before the [next cut](Self::next_cut), which `draft` has passed. Returns the
    /// buffers, code and events of which `outer` must yet become a user to launch it, or `None` if it
    /// must be built anew when the step ends.
    ///
    /// # Safety
    ///
    /// The graphs are those of `plan`, which is the base of `draft`.
    pub(super) unsafe fn patch_next(
        &mut self,
        plan: &mut Arc<Plan>,
        draft: &mut Draft,
        log: &Log,
        outer: &StreamState,
    ) -> Result<Option<Vec<Part>>> {
        self.is_half_changed = true;
        let graph = &mut self.graphs[self.launched];
        draft.apply_before(plan, graph.places().end);
        // SAFETY: the caller's duty is the same.
        let Some(count) = unsafe { graph.patch(plan, draft, log) }? else { return Ok(None) };
        self.patched += count;
        let mut parts = plan.needs(graph.places(), outer);
        parts.extend(graph.blueprint.records.events());
        Ok(Some(parts))
    }

    /// Launches the piece that was just [patched](Self::patch_next).
    ///
    /// # Safety
    ///
    /// It was patched from `plan`. The stream of `outer` is in no capture, and is a user of all that
    /// the piece needs.
    pub(super) unsafe fn launch_next(&mut self, plan: &Plan, outer: &Entry<'_>) -> Result<()> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.graphs[self.launched].submit(plan, outer) }?;
        self.launched += 1;
        Ok(())
    }

    /// Patches or builds each piece of a step that has ended, but for those that were launched.
    /// Returns how many nodes were patched, or `None` if some graph was built.
    ///
    /// # Safety
    ///
    /// The graphs, if there are any, are those of `plan` as it was before `draft` was applied.
    pub(super) unsafe fn update(
        &mut self,
        plan: &Plan,
        draft: &Draft,
        log: &mut Log,
        outer: &StreamState,
    ) -> Result<Option<u64>> {
        // A timeline's events are renewed for one graph at a time.
        let places = places(plan.nodes.len(), draft.launches_early && log.spans.is_none());
        let mut total = Some(std::mem::take(&mut self.patched));
        let mut count = self.launched;
        for places in places.skip(self.launched) {
            let patched = match self.graphs.get_mut(count) {
                Some(graph) if graph.places() == places && graph.suits(log, outer) => {
                    // SAFETY: the caller's duty is the same.
                    unsafe { graph.patch(plan, draft, log) }?
                }
                _ => None,
            };
            if patched.is_none() {
                let graph = PlannedGraph::build(plan, places, log, outer)?;
                match self.graphs.get_mut(count) {
                    Some(old) => *old = graph,
                    None => self.graphs.push(graph),
                }
            }
            total = total.zip(patched).map(|(total, patched)| total + patched);
            count += 1;
        }
        self.graphs.truncate(count);
        for graph in &mut self.graphs {
            graph.blueprint.records.assign_to(log);
        }
        self.is_half_changed = false;
        Ok(total)
    }

    /// Says where the step's last launch starts. Any later launch is a replay of every piece.
    pub(super) fn take_first_unlaunched(&mut self) -> usize {
        std::mem::take(&mut self.launched)
    }

    /// Launches the pieces from `first` on, on the stream of `entry`.
    ///
    /// # Safety
    ///
    /// `plan` and `retained` are those of the step which the graphs were last updated for.
    pub(super) unsafe fn launch(
        &mut self,
        first: usize,
        plan: &Plan,
        entry: &Entry<'_>,
        retained: &Retained,
    ) -> Result<()> {
        let graphs = &mut self.graphs[first..];
        // A step that a timeline sees inside is never cut.
        if let [PlannedGraph { blueprint, variant, .. }] = graphs
            && let Some(timing) = blueprint.records.timing.as_deref_mut()
        {
            // SAFETY: the caller's duty is the same.
            return unsafe { timing::launch(entry, &mut variant.exec, retained, Some(timing)) };
        }
        entry.launch(retained, || {
            for (index, graph) in graphs.iter_mut().enumerate() {
                // SAFETY: `entry` is in no capture, and is now a user of all that `retained` keeps.
                unsafe { graph.submit(plan, entry) }.map_err(|error| {
                    if index == 0 {
                        return error;
                    }
                    entry.report_partial_launch(retained.id);
                    error.after_partial_run()
                })?;
            }
            Ok(())
        })
    }
}
