//! The graph of a step that the driver captured.

use stream_core_ranges::Topology;

use super::Exec;
use super::timing::Timing;
use crate::Result;
use crate::driver::{GraphContents, GraphHandle};
use crate::sink::Log;

pub(super) struct CapturedStep {
    pub(super) exec: Exec,
    /// What the driver found in the capture.
    pub(super) contents: GraphContents,
    /// Set if a timeline sees inside the graph.
    pub(super) timing: Option<Box<Timing>>,
    pub(super) topology: Topology,
    /// The capture itself, unless the timing has it. Destroying it can wait until after the launch.
    pub(super) spent_capture: Option<GraphHandle>,
}

impl CapturedStep {
    /// Updates the executable graph of `previous` to a new capture if the driver can, and instantiates
    /// the capture if not. Also returns whether it was updated. `priority` is that of the stream that
    /// will launch it.
    pub(super) fn new(
        mut graph: GraphHandle,
        contents: GraphContents,
        log: &mut Log,
        previous: Option<Self>,
        priority: i32,
    ) -> Result<(Self, bool)> {
        let mut timing = Timing::of_capture(&mut graph, log)?;
        let priority = log.topology.priority_mode(priority);
        let mut previous = previous.filter(|previous| {
            // What the last step left allocated is its caller's now, and no launch may free it. The
            // replay of a timed step instantiates an updated graph again, which the driver refuses for
            // a graph that allocates.
            let memory = previous.contents.memory;
            let allocations =
                if timing.is_some() { memory.allocations } else { memory.unfreed_allocations };
            contents.can_replace(&previous.contents)
                && previous.exec.priority == priority
                && allocations == 0
        });
        // The last step's executable graph names the events of its timing until it is updated.
        let is_updated = match &mut previous {
            Some(previous) => graph.update(&mut previous.exec)?,
            None => false,
        };
        let exec = match previous.filter(|_| is_updated) {
            Some(previous) => previous.exec,
            None => Exec::new(&log.retained.runtime, graph.instantiate(priority)?),
        };
        let mut spent_capture = None;
        match &mut timing {
            Some(timing) => timing.keep_source(graph, is_updated),
            None => spent_capture = Some(graph),
        }
        let topology = std::mem::take(&mut log.topology);
        Ok((Self { exec, contents, timing, topology, spent_capture }, is_updated))
    }
}
