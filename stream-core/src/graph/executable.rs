//! Graphs that are ready to launch.

use std::fmt;

use stream_core_ranges::Topology;

use super::Exec;
use super::mistakes::Strictness;
use super::timing::{self, Timing};
use crate::backend::GraphPriority;
use crate::base::{Arc, Call, Mutex};
use crate::driver::{Context, GraphHandle};
use crate::hub::GraphId;
use crate::op::Retained;
use crate::queue::StreamState;
use crate::sink::{Log, Target};
use crate::{Error, ErrorKind, Result};

/// Captured work, ready to [launch](crate::Stream::launch) from any thread.
///
/// It keeps alive the buffers and values that its work declared. Dropping it does not disturb
/// launches that are pending.
pub struct Graph {
    retained: Box<Retained>,
    topology: Topology,
    context: Arc<Context>,
    /// The driver's graph objects are not thread-safe.
    execs: Mutex<Execs>,
}

struct Execs {
    /// There is more than one only for a graph with lanes of several priorities, which needs one
    /// for each more urgent level that it is launched at.
    all: Vec<Exec>,
    /// What further ones are made from, if any may be needed.
    template: Option<GraphHandle>,
    /// The index and the stream of the last launch, if there may be more than one.
    last: Option<(usize, Arc<StreamState>)>,
    timing: Option<Box<Timing>>,
}

impl Graph {
    pub(crate) fn new(
        mut graph: GraphHandle,
        mut log: Log,
        strictness: Strictness,
    ) -> Result<Self> {
        // The driver allows a graph that allocates only one executable graph.
        let may_have_more = strictness.check_graph(&mut graph)?.allocations == 0;
        let mut timing = Timing::of_capture(&mut graph, &mut log)?;
        let Log { retained, topology, .. } = log;
        let exec =
            Exec::new(&retained.runtime, graph.instantiate(topology.priority_mode(i32::MIN))?);
        retained.end_claims();
        let context = graph.context.clone();
        let mut template = None;
        if may_have_more && exec.priority != GraphPriority::OfLaunch {
            template = Some(graph);
        } else if let Some(timing) = &mut timing {
            timing.keep_source(graph, false);
        }
        let execs = Mutex::new(Execs { all: vec![exec], template, last: None, timing });
        Ok(Self { retained: Box::new(retained), topology, context, execs })
    }

    /// The id by which observers know it.
    pub fn id(&self) -> GraphId {
        self.retained.id
    }

    /// Its work and their order in Graphviz's DOT language, with a box for each stream. Work that
    /// reached the driver without this library is not shown.
    pub fn to_dot(&self) -> String {
        self.topology.to_dot()
    }

    pub(crate) fn launch(&self, call: Call, target: &Arc<Target>) -> Result<()> {
        let stream = &target.state;
        let retained = &self.retained;
        stream.runtime.driver.check_same(call.op, &self.context.driver, "graph")?;
        if !stream.context().is(&self.context) {
            let id = stream.id();
            let message =
                format!("the graph was captured on another device or partition than {id}'s");
            return Err(
                Error::new(ErrorKind::Mismatch, call.op, message).with_help("capture one for each")
            );
        }
        if retained.has_outlived_its_thread() {
            let message =
                "the graph was captured on the default stream of a thread that has exited";
            return Err(Error::new(ErrorKind::WrongThread, call.op, message).with_help(
                "a library such as candle keeps memory with that thread, so keep the thread; or \
                 capture on a stream from `Device::stream`",
            ));
        }
        stream.check_usable(call.op)?;
        stream.runtime.release_finished();
        retained.wait_for_staging(stream);
        let entry = target.enter_uncaptured(call, "a launch")?;
        let Execs { all, template, last, timing } = &mut *self.execs.lock();
        let mut index = 0;
        if let Some(template) = template {
            let priority = self.topology.priority_mode(stream.handle.priority);
            index = all.iter().position(|exec| exec.priority == priority).unwrap_or(all.len());
            if index == all.len() {
                all.push(Exec::new(&retained.runtime, template.instantiate(priority)?));
            }
            // The driver orders the launches of one executable graph, but not of two.
            if let Some((last_index, last_stream)) = last
                && *last_index != index
            {
                entry.follow(last_stream)?;
            }
        }
        // SAFETY: each of `all` was made from this graph's capture.
        unsafe { timing::launch(&entry, &mut all[index], retained, timing.as_deref_mut()) }?;
        if template.is_some() {
            *last = Some((index, stream.clone()));
        }
        Ok(())
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph")
            .field("id", &self.id().0)
            .field("device", &self.context.ordinal)
            .finish()
    }
}
