//! Planned steps as plain data.
//!
//! While a step is recorded, a [`Planner`] turns its operations into the nodes of a [`Draft`]. The
//! draft is then applied to the [`Plan`] of the last step that had the same key in its `GraphCache`. The
//! plan's edges are inferred from the memory that its nodes touch, and the `graph` layer builds a graph
//! from the plan and its edges. Where the driver has no graphs, some [`LaneStreams`] run the nodes.

mod access;
mod arguments;
mod child;
mod draft;
mod lanes;
mod node;
mod overlap;
mod planner;

pub(crate) use child::{Child, Closure, Fingerprint};
pub(crate) use draft::Draft;
pub(crate) use lanes::{LaneStreams, join, order};
pub(crate) use node::{Likeness, Named, Overlap, Work};
pub(crate) use planner::Planner;

use std::fmt::Write as _;
use std::ops::Range;

use stream_core_ranges::{DOT_HEADER, Edges, Operation, Schedule, escape_for_dot, label_access};

use crate::base::Arc;
use crate::op::{Part, Retained};
use crate::queue::StreamState;
use node::Node;

#[derive(Clone, Default)]
pub(crate) struct Plan {
    /// In the order of the calls that made them.
    pub(crate) nodes: Vec<Node>,
    /// Its child graphs, in order.
    pub(crate) children: Vec<Arc<Child>>,
}

impl Plan {
    /// The edges among some of its `nodes`, which are numbered from the first of those.
    pub(crate) fn infer_edges(&self, nodes: Range<usize>) -> Edges {
        let operation = |node: &Node| Operation {
            touches: node.touches().collect(),
            is_barrier: node.barrier.is_some(),
        };
        Edges::infer(&Vec::from_iter(self.nodes[nodes].iter().map(operation)))
    }

    /// How its nodes run on lanes, if it is launched on a stream of this `priority`.
    pub(crate) fn schedule(&self, priority: i32) -> Schedule {
        let edges = self.infer_edges(0..self.nodes.len());
        Schedule::new(self.nodes.iter().map(|node| node.priority), &edges, priority)
    }

    /// Makes `retained` keep the buffers and the code that the nodes have.
    pub(crate) fn retain_in(&self, retained: &mut Retained) {
        for node in &self.nodes {
            for buffer in node.buffers() {
                retained.add_buffer(buffer);
            }
            if let Some(function) = node.function() {
                retained.add_code(&function.code);
            }
        }
    }

    /// The buffers and the code that some of its `nodes` have, but for those that `stream` is known to
    /// use already. In a warm step that leaves none.
    pub(crate) fn needs(&self, nodes: Range<usize>, stream: &StreamState) -> Vec<Part> {
        let mut parts = Vec::new();
        for node in &self.nodes[nodes] {
            for buffer in node.buffers() {
                if !buffer.block.users.has(stream) {
                    parts.push(Part::Buffer(buffer.clone()));
                }
            }
            if let Some(function) = node.function()
                && !function.code.module.users.has(stream)
            {
                parts.push(Part::Code(function.code.clone()));
            }
        }
        parts
    }

    /// Its nodes and their edges in DOT. Edges come from memory alone, so no streams are drawn.
    /// `overlap` has each node's part in that, or is empty.
    pub(crate) fn to_dot(&self, overlap: &[Overlap]) -> String {
        let edges = self.infer_edges(0..self.nodes.len());
        let mut dot = String::from(DOT_HEADER);
        for (index, node) in self.nodes.iter().enumerate() {
            let mut label = node.name.clone();
            for access in &node.accesses {
                label_access(&mut label, access.name.as_deref(), access.read, access.write);
            }
            let prefetched = overlap.get(index).map_or(0, |&it| node.hints(it).prefetched_bytes());
            if prefetched > 0 {
                _ = write!(label, "\nprefetches {prefetched} bytes");
            }
            if let Some(barrier) = node.barrier {
                let effects = node.function().and_then(|function| function.effects.as_deref());
                label.extend(["\nbarrier: ", &barrier.explain(effects)]);
            }
            _ = writeln!(dot, "  n{index} [label=\"{}\"];", escape_for_dot(&label));
            for from in edges.before(index) {
                _ = writeln!(dot, "  n{from} -> n{index};");
            }
        }
        dot + "}\n"
    }
}
