//! The race checker.
//!
//! Work is arranged in *chains*, in which each piece is ordered after the one before; [`chains`]
//! assigns them to streams. An *epoch* is one piece of work: a chain and a position in it, its
//! *tick*. [`order`] keeps a vector clock for each stream, event and graph, and one for the host.
//! [`shadow`] keeps, for each run of bytes, the accesses that a later one could still race with. A
//! capture has an order and a shadow of its own ([`graph`]), and ends as a summary that each launch
//! applies as a single piece of work. A periodic *sweep* keeps all of it small, with [`compact`].
//!
//! # What is guaranteed
//!
//! Two accesses *race* if they share a byte, one of them writes, and the earlier is not ordered
//! before the later.
//!
//! - **No false alarm.** The two sides of a reported race do race, on every byte reported.
//! - **No miss.** An operation is reported, as a new finding or as a repeat, if and only if it
//!   races with an earlier one, however many races those bytes have seen before.
//!
//! Not every racing pair is named. An earlier access is left out only if another is named that
//! races with the same operation on the same byte, and waiting for the named one would also wait
//! for the one left out.
//!
//! # Cost
//!
//! An operation costs time in proportion to the runs of bytes it touches and to the streams with
//! work pending. Runs merge once no wait can tell their accesses apart, if they share a call site.

mod chains;
mod compact;
mod finding;
mod graph;
mod history;
mod order;
mod report;
mod shadow;
mod site;
mod spans;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub use finding::{Finding, FindingKind};
pub use site::Side;

use self::graph::{Capture, Graph};
use self::history::Touch;
use self::order::Order;
use self::report::Report;
use self::shadow::Shadow;
use self::site::Sites;
use super::{Access, Action, GraphId, Operation};
use crate::StreamId;
use crate::base::thread;

/// The keys are the library's own, so a fixed seed is safe, and it makes runs repeat.
type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;

/// A sweep is due after this much effort, plus `SWEEP_RATIO` for each thing the last one kept.
const SWEEP_FLOOR: usize = 4096;
const SWEEP_RATIO: usize = 8;

/// Finds ordering bugs in the operations of one runtime.
#[derive(Default)]
pub(crate) struct Checker {
    order: Order,
    shadow: Shadow,
    /// The open captures: few, so a list.
    captures: Vec<Capture>,
    graphs: Map<GraphId, Graph>,
    sites: Sites,
    report: Report,
    /// Steps taken since the last sweep. Sweeping in proportion to them amortises its cost.
    effort: usize,
    /// How many things the last sweep kept.
    kept: usize,
}

impl Checker {
    /// Checks one operation, on the thread that made it. Returns the findings that are not repeats.
    pub(crate) fn observe(&mut self, operation: &Operation<'_>) -> Vec<Finding> {
        self.apply(operation);
        let new = self.report.end_operation(|memory| self.shadow.base(memory));
        self.effort += 1 + self.order.take_effort() + self.shadow.take_effort();
        if self.effort > SWEEP_FLOOR + SWEEP_RATIO * self.kept {
            self.sweep();
        }
        new
    }

    /// The unread findings, oldest first. Their call sites can then be reported anew.
    pub(crate) fn take_findings(&mut self) -> Vec<Finding> {
        self.report.take()
    }

    pub(crate) fn forget_order(&mut self, stream: StreamId) {
        self.order.drop_stream(stream);
    }

    fn apply(&mut self, operation: &Operation<'_>) {
        let Operation { action, capture, location } = *operation;
        match action {
            Action::StreamCreated { stream, name } => self.sites.name_stream(stream, name),
            Action::StreamDropped { stream } => {
                self.sites.name_stream(stream, None);
                self.orders().for_each(|order| order.drop_stream(stream));
            }
            Action::EventDropped { event } => self.orders().for_each(|order| order.forget(event)),
            Action::Record { stream, event } => {
                // The latest record may have been in another capture, or in none.
                if capture.is_some() || !self.captures.is_empty() {
                    self.orders().for_each(|order| order.forget(event));
                }
                self.order_of(capture).record(stream, event);
            }
            Action::Wait { stream, event } => self.order_of(capture).wait(stream, event),
            Action::Synchronizing { scope } => self.order.begin_sync(thread::token(), scope),
            Action::Synchronized { scope, done } => {
                self.order.end_sync(thread::token(), scope, done);
            }
            Action::Work { stream, name, accesses } => {
                let side = self.sites.side(name, Some(stream), capture.is_some(), location);
                self.work(Some(stream), capture, side, accesses);
            }
            Action::HostAccess { access } => {
                let name = if access.write { "write" } else { "read" };
                let side = self.sites.side(name, None, false, location);
                self.work(None, None, side, std::slice::from_ref(access));
            }
            Action::ForeignFreed { bytes } => {
                let side = self.sites.side("free", None, false, location);
                self.free_foreign(Side { write: true, ..side }, bytes);
            }
            Action::Allocated { memory, bytes, initialized } => {
                self.shadow.allocate(memory, bytes, initialized);
                if let Some(graph) = capture.filter(|_| !initialized) {
                    open(&mut self.captures, graph).fresh.push(memory);
                }
            }
            Action::Freed { memory } => self.shadow.free(memory),
            Action::CaptureBegan { graph, .. } => {
                open(&mut self.captures, graph).thread = Some(thread::token());
            }
            Action::CaptureEnded { graph, ok: true } => {
                if let Some(at) = self.captures.iter().position(|open| open.graph == graph) {
                    self.graphs.insert(graph, self.captures.swap_remove(at).finish());
                }
            }
            Action::Launch { stream, graph } => {
                let launch = self.sites.side("launch", Some(stream), capture.is_some(), location);
                self.launch(stream, capture, graph, &launch);
            }
            Action::GraphHandedOver { graph } => {
                let touches = self.graphs.get(&graph).into_iter().flat_map(Graph::touches);
                touches.for_each(|touch| self.shadow.assume_written(&touch));
            }
            Action::CaptureEnded { graph, ok: false } | Action::GraphDropped { graph } => {
                self.drop_graph(graph);
            }
            Action::EventCreated { .. } | Action::Submitting { .. } | Action::Found { .. } => {}
        }
    }

    /// Work on a stream or, without one, on the host.
    fn work(
        &mut self,
        stream: Option<StreamId>,
        capture: Option<GraphId>,
        mut side: Side,
        accesses: &[Access],
    ) {
        let Self { order, shadow, captures, report, .. } = self;
        let mut target = Target::new(order, captures, stream, capture, None);
        for write in [false, true] {
            side.write = write;
            for access in accesses.iter().filter(|access| access.write == write) {
                side.buffer.clone_from(&access.name);
                for (memory, bytes) in shadow.resolve(access.memory, &access.bytes) {
                    target.touch(&Touch { memory, bytes, side: &side }, shadow, report);
                }
            }
        }
    }

    /// Other work comes before or after a whole launch, so one tick serves all its accesses.
    fn launch(&mut self, stream: StreamId, capture: Option<GraphId>, id: GraphId, launch: &Side) {
        let Self { order, shadow, captures, graphs, report, .. } = self;
        let graph = graphs.get(&id);
        let fresh = graph.map_or(&[][..], Graph::fresh);
        match capture {
            Some(outer) => open(captures, outer).fresh.extend(fresh),
            None => fresh.iter().for_each(|&memory| shadow.unwrite(memory, launch)),
        }
        let mut target = Target::new(order, captures, Some(stream), capture, Some(id));
        for Touch { memory, bytes, side } in graph.into_iter().flat_map(Graph::touches) {
            target.touch(&Touch { memory, bytes, side: &side.replayed(launch) }, shadow, report);
        }
    }

    fn free_foreign(&mut self, side: Side, bytes: &Range<u64>) {
        for (memory, bytes) in self.shadow.resolve(None, bytes) {
            let touch = Touch { memory, bytes, side: &side };
            self.shadow.free_foreign(&touch, &self.order.host(), &mut self.report);
            for capture in self.captures.iter_mut().filter(|open| open.is_this_threads()) {
                capture.free_foreign(&touch, &mut self.report);
            }
        }
    }

    fn drop_graph(&mut self, id: GraphId) {
        self.orders().for_each(|order| order.drop_graph(id));
        if let Some(at) = self.captures.iter().position(|open| open.graph == id) {
            self.captures.swap_remove(at).finish().release(&mut self.shadow);
        }
        if let Some(graph) = self.graphs.remove(&id) {
            graph.release(&mut self.shadow);
        }
    }

    fn order_of(&mut self, capture: Option<GraphId>) -> &mut Order {
        match capture {
            Some(graph) => &mut open(&mut self.captures, graph).order,
            None => &mut self.order,
        }
    }

    fn orders(&mut self) -> impl Iterator<Item = &mut Order> {
        std::iter::once(&mut self.order).chain(self.captures.iter_mut().map(|open| &mut open.order))
    }

    /// Forgets everything that can no longer affect a finding.
    fn sweep(&mut self) {
        let mut renaming = self.order.renaming();
        self.shadow.sweep(&mut renaming);
        self.order.sweep(&renaming);
        self.kept = self.order.size() + self.shadow.size();
        self.effort = 0;
    }

    /// How many things are stored, of every kind that could grow.
    #[cfg(test)]
    fn size(&mut self) -> usize {
        let graphs = self.graphs.values().map(|graph| 1 + graph.touches().count());
        self.order.size()
            + self.order.chain_count()
            + self.shadow.size()
            + self.captures.len()
            + graphs.sum::<usize>()
            + self.sites.size()
            + self.report.size()
    }
}

/// The open capture of `graph`. It is added if it is new, as another library's captures are not
/// announced.
fn open(captures: &mut Vec<Capture>, graph: GraphId) -> &mut Capture {
    let at = captures.iter().position(|open| open.graph == graph).unwrap_or_else(|| {
        captures.push(Capture::new(graph));
        captures.len() - 1
    });
    &mut captures[at]
}

/// Where the accesses of one operation go.
enum Target<'a> {
    Running { now: chains::Now<'a>, captures: &'a mut [Capture] },
    Captured(graph::Node<'a>),
}

impl<'a> Target<'a> {
    /// Adds the operation to the order of its capture or, if it is not captured, to `order`.
    fn new(
        order: &'a mut Order,
        captures: &'a mut Vec<Capture>,
        stream: Option<StreamId>,
        capture: Option<GraphId>,
        launched: Option<GraphId>,
    ) -> Self {
        match (stream, capture) {
            (Some(stream), Some(graph)) => {
                Self::Captured(open(captures, graph).node(stream, launched))
            }
            (Some(stream), None) => Self::Running { now: order.step(stream, launched), captures },
            (None, _) => Self::Running { now: order.host(), captures },
        }
    }

    fn touch(&mut self, touch: &Touch<'_>, shadow: &mut Shadow, report: &mut Report) {
        match self {
            Self::Running { now, captures } => {
                shadow.touch(touch, now, report);
                for capture in captures.iter_mut().filter(|open| open.is_this_threads()) {
                    capture.touch_uncaptured(touch, report);
                }
            }
            Self::Captured(node) => node.touch(touch, shadow, report),
        }
    }
}

/// Shrinks a map that was once much fuller, since iterating takes time in proportion to capacity.
fn shrink<K: Eq + std::hash::Hash, V>(map: &mut Map<K, V>) {
    map.shrink_to(2 * map.len() + 16);
}
