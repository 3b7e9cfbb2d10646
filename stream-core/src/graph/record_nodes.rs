//! The nodes that the library adds to a plan's graph: events that free its inputs, and that time it.

use std::collections::BTreeSet;
use std::ops::Range;

use stream_core_ranges::Edges;

use super::timing::Timing;
use crate::Result;
use crate::backend::{NodeEdge, NodeWork, RawNode};
use crate::base::Arc;
use crate::driver::{AddNode, Context, EventHandle, GraphHandle};
use crate::op::{Part, Spans};
use crate::queue::GraphEvent;
use crate::sink::Log;

#[derive(Default)]
pub(super) struct RecordNodes {
    /// Each event that frees an input, sorted by how many of the plan's nodes it follows.
    inputs: Vec<(usize, Arc<GraphEvent>)>,
    /// If the graph is timed: for each of the plan's nodes, the places of the events before and after it.
    bounds: Vec<[usize; 2]>,
    pub(super) timing: Option<Box<Timing>>,
}

/// Puts a plan's nodes between timed events, while its graph is built.
pub(super) struct TimedNodes {
    context: Arc<Context>,
    /// For each of the plan's nodes so far, the places of the events before and after it.
    bounds: Vec<[usize; 2]>,
    events: Vec<EventHandle>,
    /// The node of each event.
    nodes: Vec<RawNode>,
}

/// The places in a plan before which the graph of these `places` needs an event. An input that the
/// plan's last node copies needs none.
fn input_places(log: &Log, places: Range<usize>) -> impl Iterator<Item = usize> {
    log.retained.pinned_uses.input_places().filter(move |place| places.contains(place))
}

fn edge(from: RawNode) -> NodeEdge {
    NodeEdge { from, overlap: false }
}

impl TimedNodes {
    pub(super) fn new(context: &Arc<Context>) -> Self {
        Self { context: context.clone(), bounds: Vec::new(), events: Vec::new(), nodes: Vec::new() }
    }

    /// Has `add` add the plan's next node between two events, which stand in for its `edges`.
    pub(super) fn add_plan_node(
        &mut self,
        add_node: &AddNode<'_>,
        edges: &Edges,
        add: impl FnOnce(&[NodeEdge]) -> Result<RawNode>,
    ) -> Result<RawNode> {
        let end_of = |from: u32| self.bounds[from as usize][1];
        let start = match edges.before(self.bounds.len()) {
            &[only] => end_of(only),
            all => {
                let after = Vec::from_iter(all.iter().map(|&from| edge(self.nodes[end_of(from)])));
                self.add_event(add_node, &after)?
            }
        };
        let node = add(&[edge(self.nodes[start])])?;
        let end = self.add_event(add_node, &[edge(node)])?;
        self.bounds.push([start, end]);
        Ok(node)
    }

    fn add_event(&mut self, add_node: &AddNode<'_>, after: &[NodeEdge]) -> Result<usize> {
        let event = EventHandle::timed(&self.context)?;
        self.nodes.push(add_node(NodeWork::Record(event.raw), 0, after)?);
        self.events.push(event);
        Ok(self.events.len() - 1)
    }
}

impl RecordNodes {
    /// Makes the events that free the inputs at these `places` of the plan of `log`.
    pub(super) fn new(context: &Arc<Context>, log: &Log, places: Range<usize>) -> Result<Self> {
        let mut inputs = Vec::new();
        for place in BTreeSet::from_iter(input_places(log, places)) {
            let event = GraphEvent::new(&log.retained.runtime, EventHandle::plain(context)?, None);
            inputs.push((place, event));
        }
        Ok(Self { inputs, ..Self::default() })
    }

    /// Adds the events that free inputs, once the `nodes` from the plan's place `start` on are all
    /// there. Each follows all of the earlier nodes, as it would on a stream, and holds up none.
    pub(super) fn add_input_events(
        &self,
        add_node: &AddNode<'_>,
        edges: &Edges,
        start: usize,
        nodes: &[RawNode],
    ) -> Result<()> {
        let mut has_successor = vec![false; nodes.len()];
        let mut first = 0;
        let mut last_event = None;
        for (place, event) in &self.inputs {
            let end = place - start;
            for &from in (first..end).flat_map(|node| edges.before(node)) {
                has_successor[from as usize] = true;
            }
            let latest = (first..end).filter(|&node| !has_successor[node]).map(|node| nodes[node]);
            let after = Vec::from_iter(latest.chain(last_event).map(edge));
            last_event = Some(add_node(NodeWork::Record(event.handle.raw), 0, &after)?);
            first = end;
        }
        Ok(())
    }

    /// Takes over the events that time `graph`.
    pub(super) fn set_timing(
        &mut self,
        timed: TimedNodes,
        graph: &mut GraphHandle,
        log: &Log,
    ) -> Result<()> {
        let spans = Spans { all: Vec::new(), events: timed.events };
        self.timing = Some(Timing::new(graph, spans, &log.retained)?);
        self.bounds = timed.bounds;
        Ok(())
    }

    /// The event that follows the plan's first `nodes` nodes, if there is one.
    fn event_after(&self, nodes: usize) -> Option<Arc<GraphEvent>> {
        let found = self.inputs.binary_search_by_key(&nodes, |&(place, _)| place).ok()?;
        Some(self.inputs[found].1.clone())
    }

    /// Whether they are all that a later step needs at these `places`.
    pub(super) fn are_enough_for(&self, log: &Log, places: Range<usize>) -> bool {
        self.timing.is_some() == log.spans.is_some()
            && input_places(log, places).all(|place| self.event_after(place).is_some())
    }

    /// The events that free inputs.
    pub(super) fn events(&self) -> impl Iterator<Item = Part> {
        self.inputs.iter().map(|(_, event)| Part::Event(event.clone()))
    }

    /// Makes them those of the step that the graph was just built for or patched into.
    pub(super) fn assign_to(&mut self, log: &mut Log) {
        log.retained.parts.extend(self.events());
        log.retained.pinned_uses.set_ends(|nodes| self.event_after(nodes));
        if let (Some(timing), Some(mut spans)) = (&mut self.timing, log.spans.take()) {
            for span in &mut spans.all {
                let [first_node, last_node] = span.bounds;
                span.bounds = [self.bounds[first_node][0], self.bounds[last_node][1]];
            }
            timing.spans = spans.all.into();
        }
    }
}
