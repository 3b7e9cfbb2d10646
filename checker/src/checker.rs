//! The checker itself, which applies each action to the order and to the histories of memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;
use std::{fmt, mem, slice};

use stream_core_ranges::Area;

use crate::capture::Capture;
use crate::graph::{Graph, Step};
use crate::order::{Order, Point};
use crate::report::Report;
use crate::shadow::Shadow;
use crate::side::{Site, Touch};
use crate::{
    Access, Action, Finding, FindingKind, GraphId, Internal, Map, MemoryId, Operation, Side,
    StreamId, StreamKind,
};

/// A sweep is due after this much effort, plus `SWEEP_RATIO` for each thing the last one kept.
const SWEEP_FLOOR: usize = 4096;
const SWEEP_RATIO: usize = 8;

/// Finds ordering bugs in the operations of one runtime.
#[derive(Default)]
pub struct Checker {
    /// The order of the work that runs. Each open capture has an order of its own.
    order: Order,
    shadow: Shadow,
    captures: BTreeMap<GraphId, Capture>,
    graphs: Map<GraphId, Graph>,
    stream_names: Map<StreamId, Arc<str>>,
    report: Report,
    /// Steps taken since the last sweep. Sweeping in proportion to them amortises its cost.
    effort: usize,
    /// How many things the last sweep kept.
    pub(crate) kept: usize,
    /// Steps taken before the last sweep, and in sweeps.
    #[cfg(test)]
    pub(crate) earlier_effort: usize,
}

impl Checker {
    /// Checks one operation, on the thread that made it. Returns the findings that are not repeats.
    pub fn observe(&mut self, operation: &Operation<'_>) -> Vec<Finding> {
        if let Operation { action: Action::Internal(action), capture, location } = *operation {
            // What `Launching` finds is returned for the `Launch` that follows it.
            return self.apply_internal(action, capture, location).into_iter().collect();
        }
        self.apply(operation);
        let base = |memory| Some(self.shadow.bytes(memory)?.start);
        let findings = self.report.end_operation(self.order.hosts.is_strict(), base);
        self.effort += 1 + self.order.take_effort() + self.shadow.take_effort();
        self.effort += self.captures.values_mut().map(Capture::take_effort).sum::<usize>();
        if self.effort > SWEEP_FLOOR + SWEEP_RATIO * self.kept {
            self.sweep();
        }
        findings
    }

    /// Turns strict mode on or off. In strict mode, a wait counts only for the thread that made it.
    pub fn set_strict(&mut self, strict: bool) {
        self.order.hosts.set_strict(strict, &mut self.order.chains);
    }

    /// The unread findings, oldest first. Their call sites can then be reported anew.
    pub fn take_findings(&mut self) -> Vec<Finding> {
        self.report.take()
    }

    /// The unread findings that are yet to be printed, which now count as printed.
    pub fn unprinted_findings(&mut self) -> Vec<Finding> {
        self.report.unprinted()
    }

    fn apply(&mut self, operation: &Operation<'_>) {
        let Operation { action, capture, location } = *operation;
        match action {
            Action::StreamCreated { stream, name: Some(name) } => {
                self.stream_names.insert(stream, name.into());
            }
            Action::StreamDropped { stream } => {
                self.stream_names.remove(&stream);
                self.in_every_order(|order| order.drop_stream(stream));
            }
            Action::EventDropped { event } => {
                self.in_every_order(|order| order.forget(Point::Event(event)));
                self.order.hosts.drop_callback(event);
            }
            Action::Record { stream, event } => {
                // The event's latest record may have been in another capture, or in none.
                self.in_every_order(|order| order.forget(Point::Event(event)));
                self.add_step(stream, capture, Step::Record(event));
            }
            Action::RecordAtLaunch { stream, event } => {
                self.add_step(stream, capture, Step::RecordAtLaunch(event));
            }
            Action::Wait { stream, event } => self.add_step(stream, capture, Step::Wait(event)),
            Action::Synchronizing { scope } => self.order.begin_host_wait(scope),
            Action::Synchronized { scope, done } => self.order.end_host_wait(scope, done),
            Action::Work { stream, name, accesses } => {
                let site = self.site(name, Some(stream), capture, location);
                let touches = self.touches(&site, accesses, capture);
                self.queue_work(stream, capture, None, touches);
            }
            Action::HostAccess { access } => {
                let site = self.host_site(if access.write { "write" } else { "read" }, location);
                let touches = self.touches(&site, slice::from_ref(access), None);
                self.touch_on_host(&touches);
            }
            Action::ForeignFreed { bytes } => self.free_foreign(bytes, location),
            Action::Allocated { memory, bytes, initialized } => {
                self.shadow.allocate(memory, bytes, initialized);
                if let Some(graph) = capture.filter(|_| !initialized) {
                    self.capture(graph).graph.fresh.push(memory);
                }
            }
            Action::Freed { memory } => self.free(memory, location),
            Action::CaptureBegan { graph, .. } => self.capture(graph).begin_on_this_thread(),
            Action::CaptureEnded { graph, ok: true } => self.finish_capture(graph),
            Action::Launch { stream, graph } => self.launch(stream, capture, graph, location),
            Action::GraphHandedOver { graph } => self.assume_launched(graph),
            Action::CaptureEnded { graph, ok: false } | Action::GraphDropped { graph } => {
                self.drop_graph(graph);
            }
            Action::Internal(_)
            | Action::StreamCreated { name: None, .. }
            | Action::EventCreated { .. }
            | Action::Submitting { .. }
            | Action::Found { .. } => {}
        }
    }

    /// Returns the finding of a kernel's mistake, unless it is a repeat.
    fn apply_internal(
        &mut self,
        action: Internal<'_>,
        capture: Option<GraphId>,
        location: &'static Location<'static>,
    ) -> Option<Finding> {
        match action {
            Internal::Used { stream, resource, write } => {
                self.add_step(stream, capture, Step::Used { resource, write });
            }
            Internal::ResourceDropped { resource } => self.order.forget_users(resource),
            Internal::RecordUsers { event, resource, write } => {
                self.order.record_users(resource, write, event);
            }
            Internal::RecordHost { event } => self.order.record_host(event),
            Internal::QueuingCallback { stream, callback } => {
                self.order.hosts.add_callback(callback);
                self.add_step(stream, capture, Step::Callback(callback));
            }
            Internal::Launching { stream, graph } => {
                if let Some(graph) = self.graphs.get_mut(&graph) {
                    graph.cancel_unreported_launch(&mut self.order.hosts);
                }
                self.launch(stream, None, graph, location);
                self.graphs.entry(graph).and_modify(|graph| graph.is_launching = true);
            }
            Internal::Launched { graph, .. } if self.graphs.contains_key(&graph) => {}
            Internal::Launched { stream, events, inputs, .. } => {
                for &input in inputs {
                    self.order.add_user(input.into(), stream, false);
                }
                for &event in events {
                    self.order.record(stream, event);
                }
            }
            Internal::PartlyLaunched { graph } => match self.captures.get_mut(&graph) {
                Some(capture) => capture.graph.is_partly_launched = true,
                None => self.assume_launched(graph),
            },
            Internal::StepBegan { graph } => self.capture(graph).is_step = true,
            Internal::OrderForgotten { stream } => self.order.drop_stream(stream),
            Internal::TaskBegan(task) => self.order.begin_task(task),
            Internal::TaskEnded => self.order.hosts.end_task(),
            Internal::KernelMistake { kind, name, stream, text } => {
                let site = self.site(name, Some(stream), None, location);
                let write = kind == FindingKind::WriteToInput;
                let side = Side { write, site, launch: None, buffer: None };
                return self.report.add_in_kernel(kind, side, text);
            }
        }
        None
    }

    /// An open capture. It is added if it is new, as another library's captures are not announced.
    fn capture(&mut self, graph: GraphId) -> &mut Capture {
        self.captures.entry(graph).or_default()
    }

    fn in_every_order(&mut self, change: impl Fn(&mut Order)) {
        change(&mut self.order);
        for capture in self.captures.values_mut() {
            change(&mut capture.order);
        }
    }

    fn site(
        &self,
        name: &str,
        stream: Option<StreamId>,
        capture: Option<GraphId>,
        location: &'static Location<'static>,
    ) -> Arc<Site> {
        let stream_name = stream.and_then(|stream| self.stream_names.get(&stream).cloned());
        let captured = capture.is_some();
        Arc::new(Site { name: name.into(), location, stream, stream_name, captured })
    }

    /// The site of an access by the host. Inside a callback, findings name the callback instead.
    fn host_site(&self, name: &str, location: &'static Location<'static>) -> Arc<Site> {
        match self.order.hosts.current().callback {
            Some(callback) => self.site("callback", Some(callback.stream), None, location),
            None => self.site(name, None, None, location),
        }
    }

    /// Splits an operation's accesses by allocation, and puts its reads before its writes.
    fn touches(
        &mut self,
        site: &Arc<Site>,
        accesses: &[Access],
        capture: Option<GraphId>,
    ) -> Vec<Touch> {
        let mut touches = Vec::with_capacity(accesses.len());
        for access in accesses {
            let buffer = access.name.clone();
            let side = Side { write: access.write, site: site.clone(), launch: None, buffer };
            let bytes = Area::new(access.bytes.clone(), access.rows);
            if access.memory.is_some() {
                touches.push(Touch { memory: access.memory, bytes, side });
                continue;
            }
            for (memory, bytes) in self.shadow.resolve(bytes) {
                let touch = Touch { memory, bytes, side: side.clone() };
                if let Some(graph) = capture {
                    self.capture(graph).graph.add_access_by_address(&touch);
                }
                touches.push(touch);
            }
        }
        touches.sort_by_key(|touch| touch.side.write);
        touches
    }

    /// Adds something that touches no memory to a stream, or to its capture.
    fn add_step(&mut self, stream: StreamId, capture: Option<GraphId>, step: Step) {
        match capture {
            Some(graph) => self.capture(graph).add_step(stream, step),
            None => step.run(&mut self.order, stream, stream),
        }
    }

    /// Checks work that is added to a stream or to its capture. It may be a launch of `launched`.
    fn queue_work(
        &mut self,
        stream: StreamId,
        capture: Option<GraphId>,
        launched: Option<GraphId>,
        touches: Vec<Touch>,
    ) {
        let Self { order, shadow, captures, report, .. } = self;
        if let Some(graph) = capture {
            let capture = captures.entry(graph).or_default();
            return capture.add_work(stream, launched, touches, shadow, report);
        }
        let mut now = order.queue_work(stream, launched);
        for touch in &touches {
            shadow.touch(touch, &mut now, report);
            for capture in captures.values_mut().filter(|open| open.is_this_threads()) {
                capture.touch_uncaptured(touch, report);
            }
        }
    }

    fn touch_on_host(&mut self, touches: &[Touch]) {
        let mut now = self.order.on_host();
        for touch in touches {
            self.shadow.touch(touch, &mut now, &mut self.report);
            for capture in self.captures.values_mut() {
                if capture.is_this_threads() && !now.is_callback() {
                    capture.touch_uncaptured(touch, &mut self.report);
                }
            }
        }
    }

    fn free_foreign(&mut self, bytes: &Range<u64>, location: &'static Location<'static>) {
        let side = Side::free(self.host_site("free", location));
        let now = self.order.on_host();
        for (memory, bytes) in self.shadow.resolve(Area::solid(bytes.clone())) {
            let free = Touch { memory, bytes, side: side.clone() };
            self.shadow.free_foreign(&free, &now, &mut self.report);
            for capture in self.captures.values_mut() {
                if capture.is_this_threads() && !now.is_callback() {
                    capture.free_foreign(&free, &mut self.report);
                } else {
                    capture.graph.mark_dangling(&free);
                }
            }
            for graph in self.graphs.values_mut() {
                graph.mark_dangling(&free);
            }
        }
    }

    fn free(&mut self, memory: MemoryId, location: &'static Location<'static>) {
        // A graph keeps the library's memory alive, unless it names that memory only by address.
        if self.shadow.is_held(memory)
            && let Some(bytes) = self.shadow.bytes(memory)
        {
            let side = Side::free(self.site("free", None, None, location));
            let free = Touch { memory: Some(memory), bytes: Area::solid(bytes), side };
            let open = self.captures.values_mut().map(|capture| &mut capture.graph);
            for graph in open.chain(self.graphs.values_mut()) {
                if graph.points_into(memory, &free.bytes) {
                    graph.mark_dangling(&free);
                }
            }
        }
        self.shadow.free(memory);
        self.order.forget_users(memory.into());
    }

    fn finish_capture(&mut self, graph: GraphId) {
        if let Some(capture) = self.captures.remove(&graph) {
            self.graphs.insert(graph, capture.finish());
        }
    }

    /// Counts a graph's writes as made, as it has a launch that will not be seen.
    fn assume_launched(&mut self, graph: GraphId) {
        for touch in self.graphs.get(&graph).iter().flat_map(|graph| &graph.accesses) {
            self.shadow.assume_written(touch);
        }
    }

    fn drop_graph(&mut self, graph: GraphId) {
        self.in_every_order(|order| order.forget(Point::LastLaunch(graph)));
        self.finish_capture(graph);
        if self.graphs.get(&graph).is_some_and(|graph| graph.is_partly_launched) {
            self.assume_launched(graph);
        }
        for memory in self.graphs.remove(&graph).into_iter().flat_map(|graph| graph.held) {
            self.shadow.release(memory);
        }
    }

    fn launch(
        &mut self,
        stream: StreamId,
        capture: Option<GraphId>,
        id: GraphId,
        location: &'static Location<'static>,
    ) {
        // The graph leaves its map meanwhile, so that the whole checker can be borrowed.
        let Some(mut graph) = self.graphs.remove(&id) else {
            return self.queue_work(stream, capture, Some(id), Vec::new());
        };
        graph.is_partly_launched = false;
        let is_checked_already = mem::take(&mut graph.is_launching);
        if !is_checked_already {
            let launch = self.site("launch", Some(stream), capture, location);
            graph.report_dangling(&launch, &mut self.report);
            for &memory in &graph.fresh {
                match capture {
                    Some(outer) => self.capture(outer).graph.fresh.push(memory),
                    None => self.shadow.unwrite(memory, &launch),
                }
            }
            if graph.steps.is_empty() || capture.is_some() {
                let touches = graph.accesses.iter().map(|touch| touch.replayed(&launch));
                self.queue_work(stream, capture, Some(id), touches.collect());
            } else {
                self.order.queue_work(stream, Some(id));
                self.run_steps(stream, &graph, &launch);
                self.order.queue_work(stream, Some(id));
            }
        }
        self.graphs.insert(id, graph);
    }

    /// Checks a launch step by step. Each stream of the capture becomes a *lane*: a made-up stream
    /// that is forked from the launch's stream, and joined to it at the end.
    fn run_steps(&mut self, stream: StreamId, graph: &Graph, launch: &Arc<Site>) {
        let start = self.order.follow(stream, None);
        let mut lanes = Map::default();
        // The records inside a graph are only edges, and leave the user's events as they are.
        let mut records = Map::default();
        for (captured_on, step) in &graph.steps {
            // The library's serials count up from 1, so these belong to no real stream.
            let serial = u64::MAX - lanes.len() as u64;
            let lane = *lanes.entry(*captured_on).or_insert_with(|| {
                let lane = StreamId::new(StreamKind::External, stream.device(), 0, false, serial);
                self.order.follow(lane, Some(&start));
                lane
            });
            match step {
                Step::Work(touches) => {
                    let touches = touches.iter().map(|touch| touch.replayed(launch));
                    self.queue_work(lane, None, None, touches.collect());
                }
                Step::Record(event) => _ = records.insert(event, self.order.follow(lane, None)),
                Step::Wait(event) => _ = self.order.follow(lane, records.get(event)),
                _ => step.run(&mut self.order, lane, stream),
            }
        }
        for lane in lanes.into_values() {
            let end = self.order.follow(lane, None);
            self.order.follow(stream, Some(&end));
            self.order.drop_stream(lane);
        }
    }

    /// Forgets everything that can no longer affect a finding.
    pub(crate) fn sweep(&mut self) {
        self.effort += self.order.sweep(|renaming| self.shadow.sweep(renaming));
        self.kept = self.order.size() + self.shadow.size();
        for capture in self.captures.values_mut() {
            self.effort += capture.sweep();
            self.kept += capture.size();
        }
        #[cfg(test)]
        {
            self.earlier_effort += self.effort + self.kept;
        }
        self.effort = 0;
    }

    /// How many things are stored, of every kind that could grow.
    #[cfg(test)]
    pub(crate) fn size(&self) -> usize {
        let graphs = self.graphs.values().map(|graph| 1 + graph.accesses.len());
        self.order.size()
            + self.order.chains.count()
            + self.shadow.size()
            + self.captures.len()
            + graphs.sum::<usize>()
            + self.stream_names.len()
            + self.report.size()
    }
}

impl fmt::Debug for Checker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checker").finish_non_exhaustive()
    }
}
