//! Turning a plan into a graph, and patching that graph into the next plan.

use smallvec::SmallVec;

use crate::Result;
use crate::backend::{NodeEdge, RawNode};
use crate::base::edges::Edges;
use crate::base::{Arc, Ref};
use crate::driver::{Context, ExecHandle, GraphHandle};
use crate::op::{Code, Plan, Retained};

/// A graph that was built from a plan.
pub(super) struct PlannedGraph {
    /// The driver finds an executable graph's nodes by those of the graph that it was made from.
    pub(super) graph: GraphHandle,
    /// The driver compares a patch with the kernel that `graph` has, so that stays loaded.
    _code: Vec<Arc<Code>>,
    nodes: Vec<RawNode>,
    pub(super) edges: Edges,
    /// What the executable graph was last built from or patched into.
    pub(super) plan: Plan,
}

/// What came of trying to patch a graph.
pub(super) enum Patch {
    /// With the count of nodes that changed.
    Done(u64),
    /// The graph must be built anew. The new plan's edges come along if they were inferred.
    Impossible(Option<Edges>),
}

impl PlannedGraph {
    /// `edges` are those of `plan`.
    pub(super) fn build(
        context: &Ref<Context>,
        retained: &Retained,
        plan: Plan,
        edges: Edges,
    ) -> Result<Self> {
        let mut graph = GraphHandle::new(context)?.spanning(&retained.partitions);
        let mut nodes = Vec::with_capacity(plan.nodes.len());
        // SAFETY: the edges are from distinct earlier nodes, no kernel is a partition's, and the
        // step's `Retained` keeps what the nodes name.
        unsafe {
            graph.build(|add_node| {
                for (index, node) in plan.nodes.iter().enumerate() {
                    let edge = |&from: &u32| {
                        let overlap = node.overlaps && plan.nodes[from as usize].overlaps;
                        NodeEdge { from: nodes[from as usize], overlap }
                    };
                    let after: SmallVec<[_; 8]> = edges.before(index).iter().map(edge).collect();
                    nodes
                        .push(plan.with_work(index, |work| add_node(work, node.priority, &after))?);
                }
                Ok(())
            })
        }?;
        Ok(Self { graph, _code: retained.code.clone(), nodes, edges, plan })
    }

    /// Makes `exec` do what `plan` says, if that needs the same edges. Then `plan` and this graph's
    /// own are swapped. Unless the result is [`Patch::Done`], `exec` may be half changed.
    ///
    /// # Safety
    ///
    /// `exec` was made from this graph, and was patched only by this method.
    pub(super) unsafe fn patch(&mut self, exec: &mut ExecHandle, plan: &mut Plan) -> Result<Patch> {
        let Some(changes) = plan.changes(&self.plan) else { return Ok(Patch::Impossible(None)) };
        if plan.accesses != self.plan.accesses {
            // A pointer that moved may have made or removed a conflict.
            let edges = Edges::infer(&plan.accesses);
            if edges != self.edges {
                return Ok(Patch::Impossible(Some(edges)));
            }
        }
        // SAFETY: the nodes are of the graph that `exec` was made from, and the step's `Retained`
        // keeps what they name.
        let outcome = unsafe {
            exec.patch(|patch_node| {
                let mut count = 0;
                for index in changes {
                    if !plan.with_work(index, |work| patch_node(self.nodes[index], work))? {
                        return Ok(Patch::Impossible(None));
                    }
                    count += 1;
                }
                Ok(Patch::Done(count))
            })
        }?;
        if let Patch::Done(_) = outcome {
            std::mem::swap(&mut self.plan, plan);
        }
        Ok(outcome)
    }
}
