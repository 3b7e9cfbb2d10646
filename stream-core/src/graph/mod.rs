//! Capture and graphs.

mod cache;
mod capture;
mod clock;
mod confined;
mod contents;
mod membership;
mod outline;
mod recording;
mod table;
mod temporaries;
mod workshop;

use std::fmt;
use std::panic::Location;

pub use cache::{CacheStats, GraphCache};
use capture::Captured;
pub use capture::{Capture, CaptureOptions};
pub(crate) use clock::Clock;
use contents::{Contents, Exec, Template};
pub(crate) use membership::Membership;
pub(crate) use recording::{Member, Recording};
pub(crate) use table::OpenCaptures;
pub(crate) use temporaries::Birth;

use crate::backend::GraphPriority;
use crate::device::DeviceState;
use crate::observe::GraphId;
use crate::shared::Ref;
use crate::stream::{Slot, Submission};
use crate::sync::{Arc, Mutex};
use crate::{Error, ErrorKind, Result, Stream};

pub(crate) const BROKEN_CAPTURE_HELP: &str = "a call that went to the driver directly was not allowed \
    in a capture, such as a wait, an allocation, or a wait for an event from outside it; if it used \
    cudarc's slices, call `CudaContext::disable_event_tracking` before allocating them";

/// Captured work, ready to [launch](Stream::launch) from any thread.
///
/// It keeps alive the buffers and values that its work declared. Dropping it does not disturb
/// launches that are pending.
pub struct Graph {
    contents: Box<Contents>,
    device: Ref<DeviceState>,
    /// The driver's graph objects are not thread-safe.
    execs: Mutex<Execs>,
}

struct Execs {
    /// There is more than one only for a graph with lanes of several priorities, which needs one
    /// for each more urgent level that it is launched at.
    all: Vec<Exec>,
    template: Option<Template>,
    /// The index and the stream of the last launch, once there may be more than one.
    last: Option<(usize, Arc<Slot>)>,
}

impl Graph {
    fn new(Captured { mut template, contents, .. }: Captured) -> Result<Self> {
        let exec = template.instantiate(contents.priority(i32::MIN))?;
        let device = template.device.clone();
        let template = (exec.priority != GraphPriority::OfLaunch).then_some(template);
        Ok(Self {
            contents,
            device,
            execs: Mutex::new(Execs { all: vec![exec], template, last: None }),
        })
    }

    /// The id by which observers know it.
    pub fn id(&self) -> GraphId {
        self.contents.id
    }

    /// Its work and their order in Graphviz's DOT language, with a box for each stream. Work that
    /// reached the driver without this library is not shown.
    pub fn to_dot(&self) -> String {
        self.contents.outline.to_dot()
    }
}

impl Stream {
    /// Queues one run of `graph`. Runs of one graph never overlap, whatever their streams.
    ///
    /// The work runs at this stream's priority. If the capture had lanes of other priorities, each
    /// keeps its own, and is raised to this stream's if that is above the capturing stream's.
    ///
    /// # Errors
    ///
    /// If the graph was captured on another device or partition, this stream is capturing, or the
    /// host is using a pinned buffer that the graph copies.
    #[track_caller]
    pub fn launch(&self, graph: &Graph) -> Result<()> {
        const OP: &str = "launch";
        let (slot, engine) = (&self.slot, self.slot.engine());
        engine.check_same(OP, &graph.device.engine, "graph")?;
        if !slot.device.is(&graph.device) {
            let message = format!(
                "the graph was captured on another device or partition than {}'s",
                slot.id()
            );
            return Err(
                Error::new(ErrorKind::Mismatch, OP, message).with_help("capture one for each")
            );
        }
        engine.reap();
        let entry = slot.enter_uncaptured(OP, "a launch")?;
        let submission = Submission::new(slot, entry, OP, Location::caller());
        let mut execs = graph.execs.lock();
        let Execs { all, template, last } = &mut *execs;
        let Some(template) = template else { return graph.contents.launch(&all[0], submission) };
        let priority = graph.contents.priority(slot.priority);
        let index = match all.iter().position(|exec| exec.priority == priority) {
            Some(index) => index,
            None => {
                all.push(template.instantiate(priority)?);
                all.len() - 1
            }
        };
        // The driver orders the launches of one executable graph, but not of two.
        if let Some((_, previous)) = last.as_ref().filter(|(last, _)| *last != index) {
            slot.follow(previous)?;
        }
        let launched = graph.contents.launch(&all[index], submission);
        if launched.is_ok() {
            *last = Some((index, slot.to_arc()));
        }
        launched
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph")
            .field("id", &self.id().0)
            .field("device", &self.device.ordinal)
            .finish()
    }
}
