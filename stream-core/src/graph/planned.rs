//! Turning a plan into a graph, and patching that graph into the next plan.

use smallvec::SmallVec;

use super::record_nodes::{Builder, RecordNodes};
use crate::Result;
use crate::backend::{NodeEdge, RawNode};
use crate::base::edges::Edges;
use crate::base::{Arc, Ref};
use crate::driver::{Context, ExecHandle, GraphHandle};
use crate::op::{Code, Draft, Plan, Retained};

/// A graph that was built from a plan.
pub(super) struct PlannedGraph {
    /// The driver finds an executable graph's nodes by those of the graph that it was made from.
    pub(super) graph: GraphHandle,
    /// The code that `graph` was built with, which the driver looks at when a node is patched.
    _code: Vec<Arc<Code>>,
    nodes: Vec<RawNode>,
    pub(super) records: RecordNodes,
}

impl PlannedGraph {
    /// `edges` are those of `plan`.
    pub(super) fn build(
        context: &Ref<Context>,
        retained: &Retained,
        plan: &Plan,
        edges: &Edges,
    ) -> Result<Self> {
        let mut graph = GraphHandle::new(context)?.spanning(&retained.partitions);
        let mut nodes = Vec::with_capacity(plan.nodes.len());
        let mut records = Builder::new(context, retained, edges);
        // SAFETY: the edges are from distinct earlier nodes, no kernel is a partition's, and the
        // step's `Retained` and `records` keep what the nodes name.
        unsafe {
            graph.build(|add_node| {
                for (index, node) in plan.nodes.iter().enumerate() {
                    let edge = |&from: &u32| {
                        let overlap = node.overlaps && plan.nodes[from as usize].overlaps;
                        NodeEdge { from: nodes[from as usize], overlap }
                    };
                    let after: SmallVec<[_; 8]> = edges.before(index).iter().map(edge).collect();
                    let add =
                        |after: &[_]| node.with_work(|work| add_node(work, node.priority, after));
                    nodes.push(records.around(add_node, &after, add)?);
                }
                records.end_inputs(add_node, &nodes)
            })
        }?;
        let records = records.finish(&mut graph)?;
        Ok(Self { graph, _code: retained.code.clone(), nodes, records })
    }

    /// Patches the nodes that `draft` has changed in `plan`, and returns how many those are. If the
    /// driver refuses one it returns `None`, and `exec` may be half changed.
    ///
    /// # Safety
    ///
    /// `exec` was made from this graph, and was patched only by this method. The plan has kept its
    /// shape and its edges.
    pub(super) unsafe fn patch(
        &self,
        exec: &mut ExecHandle,
        plan: &Plan,
        draft: &Draft,
    ) -> Result<Option<u64>> {
        // SAFETY: the nodes are of the graph that `exec` was made from, and the step's `Retained`
        // keeps what they name.
        unsafe {
            exec.patch(|patch_node| {
                let mut count = 0;
                for index in draft.to_patch() {
                    if !plan.nodes[index].with_work(|work| patch_node(self.nodes[index], work))? {
                        return Ok(None);
                    }
                    count += 1;
                }
                Ok(Some(count))
            })
        }
    }
}
