//! The state of a planned step while it is recorded.
//!
//! The step's streams count as capturing, but the driver is not told: a kernel, copy, fill or callback
//! becomes a node of the [`Draft`] with no call. The planner also knows which device closure is running,
//! and which of the streams' local values the closures use.
//!
//! Work that another library queues through a raw handle, outside a closure, is *stray*. It would
//! run at once, ahead of the step. So a stream whose handle is known is *watched*: between closures
//! it is kept in a capture of the driver's, and the step fails if that catches anything.

use super::child::{Child, Closure, Fingerprint};
use super::draft::Draft;
use crate::backend::CaptureMode;
use crate::base::Arc;
use crate::hub::GraphId;
use crate::op::Part;
use crate::queue::{Local, StreamState};
use crate::{Error, ErrorKind, Result, StreamId};

const OP: &str = "GraphCache::run";

pub(crate) struct Planner {
    step: GraphId,
    pub(crate) draft: Draft,
    /// Where the driver has no graphs, what the nodes that have not been launched yet need.
    pub(crate) unlaunched: Vec<Part>,
    /// The values that the step took from its streams outside closures. Any closure may use them.
    locals: Vec<Arc<Local>>,
    /// The device closure that is running.
    pub(crate) closure: Option<Closure>,
    watched: Vec<Arc<StreamState>>,
    /// The first thing that went wrong and that no call could return.
    failure: Option<Error>,
}

impl Planner {
    pub(crate) fn new(step: GraphId, draft: Draft) -> Self {
        Self {
            step,
            draft,
            unlaunched: Vec::new(),
            locals: Vec::new(),
            closure: None,
            watched: Vec::new(),
            failure: None,
        }
    }

    /// Returns the step's draft, if that is all of the step. No stream is watched any more.
    pub(crate) fn finish(self) -> Result<Draft> {
        self.failure.map_or(Ok(self.draft), Err)
    }

    /// Whether the step will fail when it ends.
    pub(crate) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Makes the step fail when it ends.
    pub(crate) fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    pub(crate) fn fail_for_lost_work(&mut self) {
        let message = "some of its work was lost, so the step is incomplete";
        self.fail(Error::new(ErrorKind::CaptureFailed, OP, message));
    }

    pub(crate) fn fail_for_stray_work(&mut self, stream: &StreamState) {
        let stream = stream.describe();
        let message = format!("a planned step used the raw handle of {stream} outside any `Work`");
        let help = "queue it in the device closure of a `Work` that declares its memory";
        self.fail(Error::new(ErrorKind::Capture, OP, message).with_help(help));
    }

    /// Counts `local` as used by the running closure or, outside one, by every later closure.
    pub(crate) fn use_local(&mut self, local: &Arc<Local>) {
        let locals = self.closure.as_mut().map_or(&mut self.locals, |closure| &mut closure.locals);
        if !locals.iter().any(|known| Arc::ptr_eq(known, local)) {
            locals.push(local.clone());
        }
    }

    pub(crate) fn open_closure(&mut self, stream: StreamId) {
        self.closure = Some(Closure { stream, locals: self.locals.clone(), has_set_up: false });
    }

    /// The last step's child graph at the next place, if an operation on `stream` would be captured
    /// into just the same graph.
    pub(crate) fn unchanged_child(
        &self,
        fingerprint: &Fingerprint,
        stream: &StreamState,
    ) -> Option<Arc<Child>> {
        let child = self.draft.earlier_child()?;
        let Closure { stream: captured_on, locals, .. } = &child.closure;
        let is_current =
            |local: &Arc<Local>| *captured_on == stream.id() && local.is_ready_for(Some(self.step));
        let is_unchanged = child.fingerprint.as_ref() == Some(fingerprint)
            && child.context == stream.context().serial
            && captured_on.priority() == stream.handle.priority
            && locals.iter().all(is_current)
            && self.locals.iter().all(|local| locals.iter().any(|known| Arc::ptr_eq(known, local)));
        is_unchanged.then(|| child.clone())
    }

    /// Has the driver capture `stream` for the step.
    pub(crate) fn begin_capture(&self, stream: &StreamState) -> Result<()> {
        stream.runtime.captures.reach_driver(OP, self.step, stream.id().device())?;
        stream.handle.begin_capture(CaptureMode::ThreadLocal)
    }

    /// Has the driver catch what is queued on `stream` outside closures.
    pub(crate) fn watch(&mut self, stream: &Arc<StreamState>) {
        let runs_closure = self.closure.as_ref().is_some_and(|open| open.stream == stream.id());
        if runs_closure || self.watched.iter().any(|known| known.serial == stream.serial) {
            return;
        }
        match self.begin_capture(stream) {
            Ok(()) => self.watched.push(stream.clone()),
            Err(error) => self.fail(error),
        }
    }

    /// Ends the watch of `stream`, if there is one, and makes the step fail if it caught anything.
    pub(crate) fn stop_watching(&mut self, stream: &StreamState) {
        let Some(place) = self.watched.iter().position(|known| known.serial == stream.serial)
        else {
            return;
        };
        self.watched.remove(place);
        match stream.handle.discard_capture() {
            Ok(false) => {}
            Ok(true) => self.fail_for_stray_work(stream),
            Err(error) => self.fail(error),
        }
    }

    pub(crate) fn stop_watching_all(&mut self) {
        while let Some(stream) = self.watched.last().cloned() {
            self.stop_watching(&stream);
        }
    }
}
