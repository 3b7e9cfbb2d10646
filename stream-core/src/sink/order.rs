//! Record and wait: the order between streams, and the rules that captures put on it.
//!
//! In a capture a record is only an edge, unless the event is *external*. That one becomes a node, so
//! each launch records it, and it has no meaning inside the capture.

use std::panic::Location;

use stream_core_ranges::Point;

use super::{Entry, Member, Recording, Target};
use crate::base::{Arc, AtomicBool, Call, Ordering, log_failure, thread};
use crate::driver::EventHandle;
use crate::hub::{Action, EventId};
use crate::op::{Kind, Op};
use crate::queue::{GraphEvent, OpGuard, RuntimeShared};
use crate::{Error, ErrorKind, Result, StreamKind};

/// An event that users or observers know of.
pub(crate) struct EventState {
    pub(crate) handle: EventHandle,
    pub(crate) runtime: Arc<RuntimeShared>,
    pub(crate) id: EventId,
    last_record: Record,
    /// Another library has the handle, and may record it.
    exposed: AtomicBool,
    /// In a capture, it is recorded as a node. A borrowed event never is, as no graph could keep it.
    pub(crate) external: bool,
    /// The owner of `handle`, once that has been a node. Graphs share it.
    shared: Option<Arc<GraphEvent>>,
}

/// Where an event was last recorded.
enum Record {
    Never,
    Uncaptured,
    /// In no capture of this library's, but the driver was not asked about another library's.
    Unsure,
    /// In `capture`. A planned step has no points.
    Captured {
        capture: Arc<Recording>,
        point: Option<Point>,
    },
    /// As a node. Once a graph that has the node is launched, this is as good as `Uncaptured`.
    AtLaunch,
}

const AFTER_LAUNCH: &str = "record an event after launching the graph, or make one with \
    `EventOptions::external`, which each launch records";

impl EventState {
    #[inline]
    pub(crate) fn new(
        runtime: &Arc<RuntimeShared>,
        handle: EventHandle,
        location: &'static Location<'static>,
    ) -> Self {
        let id = EventId(thread::serial());
        runtime.hub.emit(None, location, || Action::EventCreated { event: id });
        Self {
            handle,
            runtime: runtime.clone(),
            id,
            last_record: Record::Never,
            exposed: AtomicBool::new(false),
            external: false,
            shared: None,
        }
    }

    /// Notes that another library has the handle, so that no wait for it can be refused.
    pub(crate) fn expose(&self) {
        // The driver still has a pooled event's last record. If that was in a capture, a wait would
        // draw a stream into it unseen, so it is replaced first.
        let owner = self.shared.as_ref().map_or(&self.handle, |shared| &shared.handle);
        let is_stale = !self.is_recorded() && !self.is_exposed() && owner.may_have_been_captured();
        if is_stale {
            let is_replaced = self.runtime.driver.is_callable()
                && log_failure(self.handle.forget_last_record()).is_some();
            if !is_replaced {
                return;
            }
        }
        self.exposed.store(true, Ordering::Relaxed);
    }

    fn is_exposed(&self) -> bool {
        self.exposed.load(Ordering::Relaxed)
    }

    pub(crate) fn is_recorded(&self) -> bool {
        match self.last_record {
            Record::Never => false,
            Record::AtLaunch => self.shared.as_ref().is_some_and(|shared| shared.launches() > 0),
            _ => true,
        }
    }

    fn unrecorded(&self, op: &'static str) -> Error {
        let (message, help) = match self.last_record {
            Record::AtLaunch => (
                "the event was recorded in a graph that has not been launched since",
                "launch it first; to order the streams of one capture, use `Stream::record`",
            ),
            _ => (
                "the event was never recorded",
                "record it first; the driver would treat it as done, and order nothing",
            ),
        };
        Error::new(ErrorKind::NotRecorded, op, message).with_help(help)
    }

    /// The capture that it was last recorded in.
    pub(crate) fn capture(&self) -> Option<&Recording> {
        if let Record::Captured { capture, .. } = &self.last_record { Some(capture) } else { None }
    }

    /// Makes it count as never recorded, and lets go of the capture that it was recorded in.
    pub(crate) fn reset(&mut self) {
        self.last_record = Record::Never;
        *self.exposed.get_mut() = false;
    }

    /// Whether the host may ask the driver about it.
    pub(crate) fn check_pollable(&self, op: &'static str) -> Result<()> {
        self.runtime.driver.check_callable(op)?;
        match &self.last_record {
            _ if !self.is_recorded() && !self.is_exposed() => Err(self.unrecorded(op)),
            Record::Captured { capture, .. }
                if capture.is_open() || capture.is_planned() || !self.is_exposed() =>
            {
                Err(Error::new(ErrorKind::Capture, op, "the event was recorded in a capture")
                    .with_help(AFTER_LAUNCH))
            }
            _ => Ok(()),
        }
    }

    /// Whether the stream of `entry` may wait for it, where that wait neither joins the event's
    /// capture nor stays within it.
    fn check_waitable(&self, entry: &Entry<'_>) -> Result<()> {
        let op = entry.call.op;
        let refuse = |message: &'static str, help: &'static str| {
            Err(Error::new(ErrorKind::Capture, op, message).with_help(help))
        };
        let capture = self.capture();
        if capture.is_some_and(Recording::is_open) {
            return refuse(
                "the stream and the event are in different captures",
                "two captures cannot be merged; fork within one instead",
            );
        }
        if capture.is_some_and(Recording::is_ending) {
            return refuse("the event was recorded in a capture that is ending", AFTER_LAUNCH);
        }
        // Another library may have recorded it since, so only the driver can judge the wait.
        if self.is_exposed() && !entry.is_planned() && !capture.is_some_and(Recording::is_planned) {
            return Ok(());
        }
        if !self.is_recorded() {
            return Err(self.unrecorded(op));
        }
        match (&self.last_record, entry.member()) {
            (Record::Captured { .. }, _) => {
                refuse("the event was recorded in a capture that has ended", AFTER_LAUNCH)
            }
            (_, None) => Ok(()),
            (Record::Unsure, Some(member)) if member.recording.is_foreign() => Ok(()),
            (_, Some(_)) => refuse(
                "the stream is capturing, and the event was recorded outside that capture",
                "wait for it before the capture begins, or before the graph is launched",
            ),
        }
    }
}

impl Drop for EventState {
    fn drop(&mut self) {
        if self.shared.is_none() {
            self.runtime.emit_drop(|| Action::EventDropped { event: self.id });
        }
    }
}

impl Entry<'_> {
    /// Makes `event` stand for the stream's work so far. `asked` is whether entering the stream asked
    /// the driver about another library's capture.
    pub(crate) fn record(&self, event: &mut EventState, asked: bool) -> Result<()> {
        if let Some(member) = self.member() {
            return self.record_in_capture(member, event);
        }
        self.handle.record(self.call.op, &event.handle)?;
        let is_unsure = self.is_exposed() && !asked && !self.is_legacy();
        event.last_record = if is_unsure { Record::Unsure } else { Record::Uncaptured };
        self.emit(Action::Record { stream: self.id(), event: event.id });
        Ok(())
    }

    fn record_in_capture(&self, member: &Member, event: &mut EventState) -> Result<()> {
        if event.external {
            return self.record_at_launch(member, event);
        }
        // The point is noted first, so that it claims no more than the record covers.
        let point = member.point();
        if self.is_planned() {
            // In a plan an event orders nothing. It only brings other streams into the step.
            self.context().driver.check_same(self.call.op, &event.runtime.driver, "event")?;
        } else {
            self.handle.record(self.call.op, &event.handle)?;
            self.emit(Action::Record { stream: self.id(), event: event.id });
        }
        event.last_record = Record::Captured { capture: member.recording.clone(), point };
        Ok(())
    }

    /// Makes `event` a node of the graph that the stream is in.
    fn record_at_launch(&self, member: &Member, event: &mut EventState) -> Result<()> {
        let op = self.call.op;
        self.handle.check_may_record(op, &event.handle)?;
        let info = &self.context().info;
        let runs_on_lanes = member.recording.is_planned() && !info.graphs;
        if !info.event_nodes && !runs_on_lanes {
            let message =
                "a timed event or an external one cannot be part of this backend's graphs";
            return Err(Error::new(ErrorKind::Capture, op, message)
                .with_help("record it before the capture, or after the graph is launched"));
        }
        let shared = event.shared.get_or_insert_with(|| {
            // SAFETY: `event` keeps the new owner for as long as it has the handle.
            GraphEvent::new(&event.runtime, unsafe { event.handle.give_away() }, Some(event.id))
        });
        if shared.kept_by.load(Ordering::Relaxed) == member.recording.id.0 {
            let message =
                "the event is already recorded in this graph, and would keep only one of the two";
            return Err(Error::new(ErrorKind::Capture, op, message)
                .with_help("use another event for each point"));
        }
        self.submit(&mut Op::new("record", &[], Kind::Record(shared)))?;
        shared.kept_by.store(member.recording.id.0, Ordering::Relaxed);
        shared.forget_launches();
        if member.recording.is_foreign() {
            shared.assume_launched();
        }
        event.last_record = Record::AtLaunch;
        Ok(())
    }
}

impl Target {
    /// A new event that stands for the stream's work so far. For `ask`, see [`record`](Self::record).
    #[inline(always)]
    pub(crate) fn record_new(self: &Arc<Self>, call: Call, ask: bool) -> Result<EventState> {
        self.state.check_usable(call.op)?;
        let handle = EventHandle::plain(self.state.context())?;
        let mut event = EventState::new(&self.state.runtime, handle, call.location);
        self.record(call, &mut event, ask)?;
        Ok(event)
    }

    /// A guard of the stream, if no rule of captures applies to it and nobody observes it. A record or a
    /// wait is then only a call of the driver's. That call is so quick that the further checks of an
    /// [`Entry`] would show in its time.
    #[inline(always)]
    fn guard_if_ordinary(&self) -> Option<OpGuard<'_>> {
        let guard = self.state.guard();
        (guard.flags.is_empty() && !self.state.runtime.hub.is_active()).then_some(guard)
    }

    /// Makes `event` stand for the stream's work so far. With `ask`, the driver is asked whether
    /// another library is capturing the stream.
    #[inline(always)]
    pub(crate) fn record(
        self: &Arc<Self>,
        call: Call,
        event: &mut EventState,
        ask: bool,
    ) -> Result<()> {
        self.state.check_usable(call.op)?;
        if let Some(stream) = self.guard_if_ordinary() {
            stream.handle.record(call.op, &event.handle)?;
            event.last_record = Record::Uncaptured;
            return Ok(());
        }
        self.enter_and_record(call, event, ask)
    }

    fn enter_and_record(
        self: &Arc<Self>,
        call: Call,
        event: &mut EventState,
        ask: bool,
    ) -> Result<()> {
        let ask = ask || event.external || self.state.runtime.hub.is_active();
        self.enter_asking(call, ask)?.record(event, ask)
    }

    /// Makes the stream's later work wait for what `event` stands for now.
    #[inline(always)]
    pub(crate) fn wait(self: &Arc<Self>, call: Call, event: &EventState) -> Result<()> {
        self.state.check_usable(call.op)?;
        if matches!(event.last_record, Record::Uncaptured)
            && !event.is_exposed()
            && let Some(stream) = self.guard_if_ordinary()
        {
            return stream.wait(call.op, &event.handle);
        }
        self.enter_and_wait(call, event)
    }

    fn enter_and_wait(self: &Arc<Self>, call: Call, event: &EventState) -> Result<()> {
        let op = call.op;
        let runtime = &self.state.runtime;
        let is_observed = runtime.hub.is_active();
        let entry = self.enter_asking(call, is_observed || event.capture().is_some())?;
        runtime.driver.check_same(op, &event.runtime.driver, "event")?;
        let action = Action::Wait { stream: entry.id(), event: event.id };

        if let Record::Captured { capture, point } = &event.last_record {
            match entry.member() {
                None if capture.is_open() => {
                    // Joining the capture is a transition, which the entry would block.
                    drop(entry);
                    self.join_capture(op, capture, *point, &event.handle)?;
                    if !capture.is_planned() {
                        runtime.hub.emit(Some(capture.id), call.location, || action);
                    }
                    return Ok(());
                }
                Some(member) if Arc::ptr_eq(capture, &member.recording) => {
                    if !entry.is_planned() {
                        entry.wait(op, &event.handle)?;
                        capture.add_wait(member.index, *point);
                        entry.emit(action);
                    }
                    return Ok(());
                }
                _ => {}
            }
        }

        event.check_waitable(&entry)?;
        if event.is_exposed() || matches!(event.last_record, Record::Unsure) {
            // The wait may draw the stream into a capture that only the driver knows of.
            entry.expose();
        }
        entry.wait(op, &event.handle)?;
        if is_observed && event.is_exposed() {
            // Entering again asks the driver, so observers hear of the capture that the wait joined.
            self.enter(call)?.emit(action);
        } else {
            entry.emit(action);
        }
        Ok(())
    }

    /// Makes the stream's later work wait for `other`'s work so far.
    pub(crate) fn wait_stream(self: &Arc<Self>, call: Call, other: &Arc<Self>) -> Result<()> {
        // A stream that must never be drawn into another library's capture is worth a question.
        let ask = matches!(self.state.id().kind(), StreamKind::Default | StreamKind::Shared);
        self.wait(call, &other.record_new(call, ask)?)
    }
}
