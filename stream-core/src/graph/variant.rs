//! An executable graph of a run of a plan's nodes, with overlap or without.

use std::ops::Range;

use stream_core_ranges::Edges;

use super::record_nodes::{RecordNodes, TimedNodes};
use super::{Exec, timing};
use crate::Result;
use crate::backend::{GraphPriority, NodeEdge, NodeWork, RawNode};
use crate::base::Arc;
use crate::driver::GraphHandle;
use crate::plan::{Draft, Named, Overlap, Plan};
use crate::queue::{InUse, RuntimeShared};
use crate::sink::Entry;

/// What the variants of one graph have in common.
pub(super) struct Blueprint {
    /// The places of the nodes in the plan. The fields below count from the first of those.
    pub(super) places: Range<usize>,
    pub(super) edges: Edges,
    /// Each node's part in the variant that overlaps.
    pub(super) overlap: Vec<Overlap>,
    pub(super) records: RecordNodes,
    pub(super) priority: GraphPriority,
}

pub(super) struct Variant {
    /// If this is not set, each kernel starts once those before it have ended, and prefetches nothing.
    pub(super) overlaps: bool,
    /// The driver finds an executable graph's nodes by those of the graph that it was made from.
    pub(super) graph: GraphHandle,
    /// What `graph` was built with. Its nodes name those whatever is patched, and the driver looks at
    /// their code during a patch.
    _named: InUse<Vec<Named>>,
    /// The graph's node for each of the plan's.
    nodes: Vec<RawNode>,
    /// It was made from the graph, and patched into each later step.
    pub(super) exec: Exec,
}

impl Blueprint {
    /// The part in overlap of the node with this `index`, in a variant that `overlaps` or does not.
    pub(super) fn part(&self, index: usize, overlaps: bool) -> Overlap {
        if overlaps { self.overlap[index] } else { Overlap::default() }
    }
}

impl Variant {
    /// Adds the nodes of `blueprint` to `graph`, which is empty, and instantiates that. They go between
    /// events if they are `timed`.
    ///
    /// # Safety
    ///
    /// `plan` has the blueprint's edges at its places, and what those nodes name is alive.
    pub(super) unsafe fn build(
        runtime: &Arc<RuntimeShared>,
        mut graph: GraphHandle,
        plan: &Plan,
        blueprint: &Blueprint,
        overlaps: bool,
        mut timed: Option<&mut TimedNodes>,
    ) -> Result<Self> {
        let Blueprint { places, edges, records, priority, .. } = blueprint;
        let planned = &plan.nodes[places.clone()];
        let mut nodes = Vec::with_capacity(planned.len());
        // SAFETY: the edges are from distinct earlier nodes, and no kernel is a partition's.
        unsafe {
            graph.build(|add_node| {
                for (index, node) in planned.iter().enumerate() {
                    let add = |after: &[_]| {
                        let part = blueprint.part(index, overlaps);
                        node.with_work(part, |work| add_node(work, node.priority, after))
                    };
                    let edge = |&from: &u32| NodeEdge {
                        from: nodes[from as usize],
                        overlap: overlaps && planned[from as usize].overlaps() && node.overlaps(),
                    };
                    let added = match &mut timed {
                        Some(timed) => timed.add_plan_node(add_node, edges, add),
                        None => add(&Vec::from_iter(edges.before(index).iter().map(edge))),
                    };
                    nodes.push(added?);
                }
                records.add_input_events(add_node, edges, places.start, &nodes)
            })
        }?;
        let exec = Exec::new(runtime, graph.instantiate(*priority)?);
        let named = InUse::new(runtime, planned.iter().flat_map(|node| node.named()).collect());
        Ok(Self { overlaps, graph, _named: named, nodes, exec })
    }

    /// Patches the nodes that `draft` has changed in `plan`. Returns `false` if the driver cannot.
    ///
    /// # Safety
    ///
    /// It was built from `blueprint`. Those nodes have kept their shapes and their edges, and what they
    /// name is alive.
    pub(super) unsafe fn patch(
        &mut self,
        plan: &Plan,
        blueprint: &Blueprint,
        draft: &Draft,
    ) -> Result<bool> {
        // SAFETY: the nodes are of the graph that `exec` was made from, and the rest is the caller's duty.
        unsafe {
            self.exec.patch(|patch_node| {
                for place in draft.to_patch(blueprint.places.clone()) {
                    let index = place - blueprint.places.start;
                    let patch = |work: NodeWork<'_>| patch_node(self.nodes[index], work);
                    if !plan.nodes[place].with_work(blueprint.part(index, self.overlaps), patch)? {
                        return Ok(false);
                    }
                }
                Ok(true)
            })
        }
    }

    /// Gives the driver a launch on the stream of `entry`.
    ///
    /// # Safety
    ///
    /// The stream is in no capture, and is a user of all that the nodes name now.
    pub(super) unsafe fn submit(&mut self, entry: &Entry<'_>) -> Result<()> {
        // SAFETY: the caller's duty is the same.
        unsafe { timing::submit(entry, &mut self.exec) }
    }
}
