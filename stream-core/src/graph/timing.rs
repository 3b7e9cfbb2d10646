//! Launching a graph that a timeline sees inside.
//!
//! An event has only the time of its last record, and launches may be queued back to back. So while
//! there is a timeline, each launch but the first is patched to record new events.

use std::collections::HashMap;

use stream_core_trace::GraphSpan;

use super::Exec;
use crate::backend::{GraphPriority, NodeWork, RawNode};
use crate::base::Arc;
use crate::driver::{EventHandle, GraphHandle};
use crate::op::{Retained, Spans};
use crate::queue::{InUse, SpanEvents, TimedLaunch};
use crate::sink::{Entry, Log};
use crate::{Error, Result};

pub(super) struct Timing {
    pub(super) spans: Arc<[GraphSpan]>,
    /// The node of each event, in the graph that the executable ones are made from.
    nodes: Vec<RawNode>,
    /// That graph, unless something else keeps it.
    source: Option<GraphHandle>,
    /// The executable graph was only updated from `source`, so it cannot be patched through `nodes`.
    is_updated: bool,
    /// The events that the graph has.
    first: SpanEvents,
    /// The events that were patched into each executable graph, which is known by its priority.
    patched: Vec<(GraphPriority, SpanEvents)>,
    is_launched: bool,
}

impl Timing {
    /// `graph` records the events of `spans`, and must outlive the result or be [given](Self::keep_source) to it.
    pub(super) fn new(
        graph: &mut GraphHandle,
        spans: Spans,
        retained: &Retained,
    ) -> Result<Box<Self>> {
        let found: HashMap<_, _> = graph.record_nodes()?.into_iter().collect();
        let node = |event: &EventHandle| found.get(&event.raw).copied().ok_or_else(unsupported);
        Ok(Box::new(Self {
            spans: spans.all.into(),
            nodes: spans.events.iter().map(node).collect::<Result<_>>()?,
            source: None,
            is_updated: false,
            first: Arc::new(InUse::new(&retained.runtime, spans.events)),
            patched: Vec::new(),
            is_launched: false,
        }))
    }

    /// The timing of a capture, if it has spans.
    pub(super) fn of_capture(graph: &mut GraphHandle, log: &mut Log) -> Result<Option<Box<Self>>> {
        log.spans.take().map(|spans| Self::new(graph, spans, &log.retained)).transpose()
    }

    pub(super) fn keep_source(&mut self, source: GraphHandle, is_updated: bool) {
        self.source = Some(source);
        self.is_updated = is_updated;
    }

    /// Gives `exec` events that no earlier launch has recorded, and returns them.
    ///
    /// # Safety
    ///
    /// `exec` was made or updated from the graph that this is of.
    unsafe fn renew(&mut self, entry: &Entry<'_>, exec: &mut Exec) -> Result<SpanEvents> {
        if !self.is_launched {
            return Ok(self.first.clone());
        }
        if self.is_updated
            && let Some(source) = &mut self.source
        {
            let new = Exec::new(&entry.runtime, source.instantiate(exec.priority)?);
            // The driver orders the launches of one executable graph, but not of two.
            for earlier in exec.users.list() {
                entry.follow(&earlier)?;
            }
            *exec = new;
            self.is_updated = false;
        }
        let events = self.nodes.iter().map(|_| EventHandle::timed(entry.context()));
        let events = Arc::new(InUse::new(&entry.runtime, events.collect::<Result<Vec<_>>>()?));
        // If a patch fails, `exec` is left with some of each.
        let priority = exec.priority;
        self.patched.push((priority, events.clone()));
        // SAFETY: the nodes are of the graph that `exec` was made from, and this keeps the events.
        unsafe {
            exec.patch(|patch_node| {
                for (&node, event) in self.nodes.iter().zip(events.iter()) {
                    if !patch_node(node, NodeWork::Record(event.raw))? {
                        return Err(unsupported());
                    }
                }
                Ok(())
            })
        }?;
        self.patched.retain(|(of, known)| *of != priority || Arc::ptr_eq(known, &events));
        Ok(events)
    }
}

fn unsupported() -> Error {
    Error::unsupported("timeline", "way to change the events of a graph")
        .with_help("use `Timeline::attach_outside_graphs`")
}

/// Launches `exec` on the stream of `entry`.
///
/// # Safety
///
/// `exec` was made from, or last updated with, the capture that `retained` and `timing` are of.
pub(super) unsafe fn launch(
    entry: &Entry<'_>,
    exec: &mut Exec,
    retained: &Retained,
    timing: Option<&mut Timing>,
) -> Result<()> {
    // SAFETY: `Entry::launch` refuses a capture, and makes the stream a user of all that is retained.
    let submit = |exec: &mut Exec| entry.launch(retained, || unsafe { submit(entry, exec) });
    let Some(timing) = timing else { return submit(exec) };
    let timelines = entry.runtime.timelines.alive();
    let mut events = None;
    if !timelines.is_empty() {
        // SAFETY: the caller's duty is the same.
        events = Some(unsafe { timing.renew(entry, exec) }?);
    }
    timing.is_launched = true;
    timing.first.users.add(entry);
    for (_, patched) in &timing.patched {
        patched.users.add(entry);
    }
    submit(exec)?;
    let Some(events) = events else { return Ok(()) };
    for timeline in timelines {
        let (spans, events) = (timing.spans.clone(), events.clone());
        timeline.lock().push(TimedLaunch { stream: entry.id(), graph: retained.id, spans, events });
    }
    Ok(())
}

/// Gives the driver a launch of `exec` on the stream of `entry`.
///
/// # Safety
///
/// The stream is in no capture, and is a user of all that `exec` names.
pub(super) unsafe fn submit(entry: &Entry<'_>, exec: &mut Exec) -> Result<()> {
    exec.users.add(entry);
    // SAFETY: the stream is a user of `exec` too, and the `&mut` keeps other threads from that.
    unsafe { entry.handle.launch_graph(exec) }
}
