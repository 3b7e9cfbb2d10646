//! One capture or planned step while it is recorded: which streams are in it, and what their work needs.
//!
//! A [`Recording`] is open from its beginning, and streams may join it. It is [closed](Recording::close)
//! to further streams, and then [ended](Recording::end), which takes out its [`Log`]. Events that were
//! recorded in it keep the empty recording, to tell where they are from.

use std::collections::BTreeMap;

use smallvec::SmallVec;
use stream_core_ranges::{Clock, Clocks, Point, Topology};

use super::Target;
use crate::base::{Arc, AtomicBool, AtomicU64, Call, Mutex, Ordering, thread};
use crate::driver::{Context, EventHandle, GraphHandle};
use crate::hub::GraphId;
use crate::memory::{Arena, Temporaries};
use crate::op::{Retained, Spans};
use crate::plan::{Draft, Planner};
use crate::queue::{Loan, StreamState};
use crate::{Error, ErrorKind, Result, StreamId};

pub(crate) struct Recording {
    pub(crate) id: GraphId,
    /// The stream on which it began or, for another library's capture, was first noticed.
    pub(super) origin: StreamId,
    pub(super) context: Arc<Context>,
    /// The token of the only thread that may add to it, if there is just one.
    only_thread: Option<u64>,
    is_open: AtomicBool,
    pub(super) form: Form,
}

/// Each form's log is `None` once the recording has ended. That of another library's capture lasts
/// until its graph is gone.
#[allow(clippy::large_enum_variant, reason = "both variants hold a whole log")]
pub(super) enum Form {
    Capture {
        log: Mutex<Option<Log>>,
        driver_id: AtomicU64,
        /// The capture is another library's.
        is_foreign: bool,
    },
    /// A planned step, which is no capture to the driver.
    Plan(Mutex<Option<PlanLog>>),
}

/// What a capture or a planned step has collected so far.
pub(crate) struct Log {
    /// The streams that have joined, the origin first. Another library's capture lists none.
    pub(crate) targets: Targets,
    /// The borrows of those that are another library's. The capture uses their handles until it ends.
    pub(crate) loans: Vec<Arc<Loan>>,
    pub(crate) topology: Topology,
    pub(crate) temporaries: Temporaries,
    /// The order within `topology`, which a capture needs only if it allocates.
    pub(super) clocks: Clocks,
    /// By the number of the allocation that reuses memory.
    pub(super) handovers: BTreeMap<usize, Handover>,
    pub(crate) retained: Retained,
    /// Set if a timeline sees inside the graph.
    pub(crate) spans: Option<Spans>,
}

type Targets = SmallVec<[Arc<Target>; 8]>;

/// An allocation in a capture may take the memory of a temporary whose uses the allocating stream
/// follows. Another stream may not follow those uses, so it waits for a record made at the allocation.
pub(super) struct Handover {
    pub(super) earlier_uses: Clock,
    pub(super) point: Point,
    pub(super) event: EventHandle,
}

pub(super) struct PlanLog {
    pub(super) log: Log,
    pub(super) planner: Planner,
    pub(super) runs_on: RunsOn,
    pub(super) launcher: Option<Arc<dyn LaunchEarly>>,
}

/// What launches the pieces of a step while the rest of it is recorded.
pub(crate) trait LaunchEarly: Send + Sync {
    /// Launches the piece that ends at the cut which the step has just passed, if it can. It is called
    /// again only if it sets the draft's next cut.
    fn launch_piece(&self, call: Call, recording: &Recording) -> Result<()>;
}

/// What will run a planned step.
#[derive(Clone)]
pub(crate) enum RunsOn {
    Graph,
    /// The driver has no graphs.
    Lanes(Outer),
}

/// What a step needs to launch some of its nodes before it has ended.
#[derive(Clone)]
pub(crate) struct Outer {
    /// The stream that the step is for.
    pub(crate) target: Arc<Target>,
    pub(crate) arena: Arc<Arena>,
}

/// How a new recording takes its work.
pub(crate) enum Method {
    Capture,
    Plan { draft: Draft, runs_on: RunsOn },
}

/// The work of a recording that ended well.
pub(crate) enum Recorded {
    Graph(GraphHandle),
    Plan(Draft),
}

/// A stream's place in a recording.
#[derive(Clone)]
pub(crate) struct Member {
    pub(crate) recording: Arc<Recording>,
    /// The stream's place among the recording's streams.
    pub(super) index: usize,
}

impl Recording {
    /// The recording of a capture or a planned step that is about to begin on `origin`.
    pub(crate) fn new(
        origin: &Target,
        id: GraphId,
        only_thread: Option<u64>,
        temporaries: Temporaries,
        method: Method,
    ) -> Arc<Self> {
        let context = origin.state.context();
        let is_timed = origin.state.runtime.hub.is_active()
            && context.info.event_nodes
            && context.unpartitioned().is_primary()
            && !origin.state.runtime.timelines.is_empty();
        let mut log = Log::new(id, &origin.state, temporaries);
        log.spans = is_timed.then(Spans::default);
        let form = match method {
            Method::Capture => {
                Form::Capture { log: Mutex::new(Some(log)), driver_id: 0.into(), is_foreign: false }
            }
            Method::Plan { draft, runs_on } => {
                let planner = Planner::new(id, draft);
                Form::Plan(Mutex::new(Some(PlanLog { log, planner, runs_on, launcher: None })))
            }
        };
        Self::open(origin, id, only_thread, form)
    }

    /// The recording of another library's capture.
    pub(super) fn foreign(noticed_on: &Target, driver_id: u64) -> Arc<Self> {
        let id = GraphId(thread::serial());
        let log = Mutex::new(Some(Log::new(id, &noticed_on.state, Temporaries::default())));
        let form = Form::Capture { log, driver_id: driver_id.into(), is_foreign: true };
        Self::open(noticed_on, id, None, form)
    }

    fn open(origin: &Target, id: GraphId, only_thread: Option<u64>, form: Form) -> Arc<Self> {
        let recording = Arc::new(Self {
            id,
            origin: origin.state.id(),
            context: origin.state.context().clone(),
            only_thread,
            is_open: AtomicBool::new(true),
            form,
        });
        if !recording.is_planned() {
            origin.recordings.all.add(&recording);
        }
        recording
    }

    pub(crate) fn is_planned(&self) -> bool {
        matches!(self.form, Form::Plan(_))
    }

    pub(crate) fn is_foreign(&self) -> bool {
        matches!(self.form, Form::Capture { is_foreign: true, .. })
    }

    pub(crate) fn is_open(&self) -> bool {
        self.is_open.load(Ordering::Acquire)
    }

    /// Whether it is one of ours that is closed, but has not yet ended.
    pub(crate) fn is_ending(&self) -> bool {
        !self.is_open() && !self.is_foreign() && self.edit_unless_ended(|_| true)
    }

    /// The driver's id of a capture.
    pub(super) fn driver_id(&self) -> Option<u64> {
        let Form::Capture { driver_id, .. } = &self.form else { return None };
        Some(driver_id.load(Ordering::Relaxed))
    }

    /// Asks the driver for the id of the capture that has just begun on `origin`.
    pub(crate) fn fetch_driver_id(&self, origin: &StreamState) -> Result<()> {
        if let Form::Capture { driver_id, .. } = &self.form {
            driver_id.store(origin.handle.capture_status()?.1, Ordering::Relaxed);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn check_thread(&self, op: &'static str) -> Result<()> {
        if self.only_thread.is_none_or(|only| only == thread::token()) {
            return Ok(());
        }
        let message =
            format!("another thread is capturing {}, or has drawn this stream in", self.origin);
        Err(Error::new(ErrorKind::WrongThread, op, message).with_help(
            "capture with `any_thread` to let this call into the graph, \
             or use `GraphCache`, which captures on a stream of its own",
        ))
    }

    /// Runs `edit` under the log's lock, so it must drop nothing that reaches user code. It fails if
    /// the recording has ended.
    pub(super) fn edit<R>(
        &self,
        op: &'static str,
        edit: impl FnOnce(&mut Log) -> Result<R>,
    ) -> Result<R> {
        self.edit_unless_ended(|log| Some(edit(log))).unwrap_or_else(|| Err(ended(op)))
    }

    /// [`edit`](Self::edit), for a change that no longer matters once the recording has ended.
    pub(super) fn edit_unless_ended<R: Default>(&self, edit: impl FnOnce(&mut Log) -> R) -> R {
        let result = match &self.form {
            Form::Capture { log, .. } => log.lock().as_mut().map(edit),
            Form::Plan(plan) => plan.lock().as_mut().map(|plan| edit(&mut plan.log)),
        };
        result.unwrap_or_default()
    }

    /// Runs `edit` under the log's lock, if this is a planned step that has not ended.
    pub(super) fn edit_plan<R>(&self, edit: impl FnOnce(&mut PlanLog) -> R) -> Option<R> {
        let Form::Plan(plan) = &self.form else { return None };
        plan.lock().as_mut().map(edit)
    }

    /// Lists a stream, and returns its place.
    pub(super) fn add_member(&self, op: &'static str, target: &Arc<Target>) -> Result<usize> {
        self.edit(op, |Log { targets, loans, topology, retained, .. }| {
            if !self.is_open() {
                return Err(ended(op));
            }
            // It is listed already if an earlier try to join failed.
            if let Some(index) = targets.iter().position(|known| Arc::ptr_eq(known, target)) {
                return Ok(index);
            }
            let context = target.state.context();
            context.mark_events_as_capturable();
            let is_known = |known: &Arc<Context>| Arc::ptr_eq(known, context);
            if !is_known(&self.context) && !retained.partitions.iter().any(is_known) {
                retained.partitions.push(context.clone());
            }
            if !self.is_foreign() {
                targets.push(target.clone());
                loans.extend(target.state.loans());
            }
            topology.streams.push(target.state.id());
            Ok(topology.streams.len() - 1)
        })
    }

    /// Logs that the driver has made the stream at `index` wait for `point`.
    pub(super) fn add_wait(&self, index: usize, point: Option<Point>) {
        if let Some(point) = point {
            self.edit_unless_ended(|log| log.topology.add_wait(index, point));
        }
    }

    /// Lets no more streams join it, and returns those that have.
    pub(crate) fn close(&self) -> Targets {
        // A stream joins under the log's lock, so it is either listed or refused.
        self.is_open.store(false, Ordering::Release);
        self.edit_unless_ended(|log| log.targets.clone())
    }

    /// Ends one of our recordings, which is closed. The caller has locked its streams. `release_streams`
    /// is called once the driver captures none of them, and before anything of the user's is dropped.
    pub(crate) fn end(
        &self,
        origin: &StreamState,
        release_streams: impl FnOnce(),
    ) -> (Result<Recorded>, Log) {
        match &self.form {
            Form::Capture { log, .. } => {
                let graph = origin.handle.end_capture();
                let log = log.lock().take().expect("a capture ends once");
                release_streams();
                (
                    graph.map(|graph| {
                        Recorded::Graph(graph.with_partitions(&log.retained.partitions))
                    }),
                    log,
                )
            }
            Form::Plan(plan) => {
                let mut plan = plan.lock().take().expect("a step ends once");
                plan.planner.stop_watching_all();
                release_streams();
                (plan.planner.finish().map(Recorded::Plan), plan.log)
            }
        }
    }

    /// Drops the log of another library's capture, whose graph is gone.
    pub(super) fn discard(&self) {
        self.close();
        if let Form::Capture { log, .. } = &self.form {
            let _log = log.lock().take();
        }
    }
}

pub(super) fn ended(op: &'static str) -> Error {
    Error::new(ErrorKind::Capture, op, "the capture ended during the call")
}

impl Log {
    fn new(id: GraphId, origin: &StreamState, temporaries: Temporaries) -> Self {
        Self {
            targets: Targets::new(),
            loans: Vec::new(),
            topology: Topology::default(),
            temporaries,
            clocks: Clocks::default(),
            handovers: BTreeMap::new(),
            retained: Retained::new(id, origin),
            spans: None,
        }
    }
}

impl Member {
    /// Logs a record on the stream, and returns its point. A planned step's streams have no such order.
    pub(super) fn point(&self) -> Option<Point> {
        let Form::Capture { log, .. } = &self.recording.form else { return None };
        Some(log.lock().as_mut()?.topology.add_record(self.index))
    }
}
