//! Record and wait: the order between streams, and the rules that captures put on it.
//!
//! A wait holds a pass on the stream, as it would break a capture that began under it. A record
//! would not, so it only looks afterwards whether one did.

use std::panic::Location;

use super::{Event, EventHandle};
use crate::backend::EventFlags;
use crate::graph::{Clock, Member, Recording};
use crate::observe::{Action, EventId, GraphId};
use crate::stream::latch::{CAPTURED, EXPOSED};
use crate::stream::{Hold, Slot};
use crate::sync::{Arc, AtomicBool, Ordering};
use crate::{Error, ErrorKind, Result, Stream, StreamKind, thread};

/// What an event's latest record was.
pub(super) enum Mark {
    Unrecorded,
    /// In no capture.
    Plain,
    /// In none of ours, on a stream that another library may have been capturing.
    Unsure,
    Captured(Box<(Arc<Recording>, Clock)>),
}

impl Stream {
    /// An event, from the pool, that stands for this stream's work so far.
    #[inline(always)]
    #[track_caller]
    pub fn record(&self) -> Result<Event> {
        if !self.slot.is_plain(0) {
            return self.record_for("record", false, Location::caller());
        }
        let handle = EventHandle::take(&self.slot.device, EventFlags::default())?;
        self.slot.record_plainly("record", &handle)?;
        Ok(Event {
            handle,
            id: EventId(thread::serial()),
            mark: Mark::Plain,
            exposed: AtomicBool::new(false),
            owner: None,
        })
    }

    pub(crate) fn record_for(
        &self,
        op: &'static str,
        ask: bool,
        location: &'static Location<'static>,
    ) -> Result<Event> {
        self.slot.admit(op)?;
        let handle = EventHandle::take(&self.slot.device, EventFlags::default())?;
        let mut event = Event::new(handle, location);
        event.record_at(op, &self.slot, ask, location)?;
        Ok(event)
    }

    /// Makes this stream's later work wait for what `event` stands for now. The host does not wait.
    ///
    /// The event may be another device's. Waiting for an event of a capture joins that capture.
    ///
    /// # Errors
    ///
    /// If the event was never recorded, or the wait would cross the edge of a capture. The capture
    /// survives. A record does not ask the driver whether another library is capturing the stream,
    /// so for such a stream only [`wait_stream`](Self::wait_stream) can refuse a shared or default
    /// waiter.
    #[inline]
    #[track_caller]
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.wait_at("wait", event, Location::caller())
    }

    /// Makes this stream's later work wait for `other`'s work so far.
    #[inline]
    #[track_caller]
    pub fn wait_stream(&self, other: &Stream) -> Result<()> {
        let location = Location::caller();
        let (slot, theirs) = (&self.slot, &other.slot);
        if theirs.is_plain(0) && slot.engine().is(theirs.engine()) {
            let event = EventHandle::take(&theirs.device, EventFlags::default())?;
            let pass = slot.latch.pass();
            if slot.is_plain(EXPOSED) {
                theirs.record_plainly("wait_stream", &event)?;
                return slot.wait_for(&event);
            }
            drop(pass);
        }
        // A stream that must never be drawn into another library's capture is worth a question.
        let ask = matches!(self.id().kind(), StreamKind::Default | StreamKind::Shared);
        self.wait_at("wait_stream", &other.record_for("wait_stream", ask, location)?, location)
    }

    /// Makes `other`'s later work wait for this stream's work so far.
    #[inline]
    #[track_caller]
    pub fn signal(&self, other: &Stream) -> Result<()> {
        other.wait_stream(self)
    }

    #[inline(always)]
    pub(crate) fn wait_at(
        &self,
        op: &'static str,
        event: &Event,
        location: &'static Location<'static>,
    ) -> Result<()> {
        let slot = &self.slot;
        let known = match event.mark {
            Mark::Plain => true,
            Mark::Unsure => slot.latch.flags() == EXPOSED,
            Mark::Unrecorded | Mark::Captured(_) => false,
        };
        if known
            && !event.exposed.load(Ordering::Relaxed)
            && slot.engine().is(event.engine())
            && slot.is_unwatched()
        {
            let pass = slot.latch.pass();
            if pass.flags & !EXPOSED == 0 {
                return slot.wait_for(&event.handle);
            }
        }
        self.wait_slowly(op, event, location)
    }

    fn wait_slowly(
        &self,
        op: &'static str,
        event: &Event,
        location: &'static Location<'static>,
    ) -> Result<()> {
        let (slot, engine) = (&self.slot, self.slot.engine());
        slot.admit(op)?;
        engine.check_same(op, event.engine(), "event")?;
        let capture = self.wait_with_care(op, event)?;
        engine.hub.emit(capture, location, || Action::Wait { stream: slot.id(), event: event.id });
        Ok(())
    }

    /// Returns the capture that the stream is in afterwards.
    fn wait_with_care(&self, op: &'static str, event: &Event) -> Result<Option<GraphId>> {
        let slot = &self.slot;
        if let Mark::Captured(at) = &event.mark
            && at.0.is_open()
            && slot.latch.flags() == 0
        {
            // A lane starts. Joining looks at the flags again, with others kept out.
            slot.join_capture(op, &at.0, &event.handle)?.wait(&at.1);
            return Ok(Some(at.0.id));
        }
        let observed = slot.engine().hub.is_active();
        let captured = matches!(event.mark, Mark::Captured(_));
        let pass = slot.own_member().is_none().then(|| slot.latch.pass());
        let member = slot.member(op, observed || captured)?;
        let refuse = |message: &'static str, help: &'static str| {
            Err(Error::new(ErrorKind::Capture, op, message).with_help(help))
        };
        let exposed = event.exposed.load(Ordering::Relaxed);
        match (&event.mark, &member) {
            (Mark::Captured(at), _) if at.0.is_open() => {
                let (recording, clock) = &**at;
                let member = match member {
                    None => {
                        // Joining a capture is itself a change, which a pass would block.
                        drop(pass);
                        slot.join_capture(op, recording, &event.handle)?
                    }
                    Some(member) if Arc::ptr_eq(&member.recording, recording) => {
                        slot.wait_for(&event.handle)?;
                        member
                    }
                    Some(_) => {
                        return refuse(
                            "the stream and the event are in different captures",
                            "two captures cannot be merged; fork within one instead",
                        );
                    }
                };
                member.wait(clock);
                return Ok(Some(recording.id));
            }
            _ if exposed => {}
            (Mark::Unrecorded, _) => return Err(unrecorded(op)),
            (Mark::Captured(_), _) => {
                return refuse(
                    "the event was recorded in a capture that has ended",
                    "record an event after launching the graph, and wait for that",
                );
            }
            (Mark::Unsure, Some(member)) if member.recording.is_foreign() => {}
            (Mark::Plain | Mark::Unsure, Some(_)) => {
                return refuse(
                    "the stream is capturing, and the event was recorded outside that capture",
                    "wait for it before the capture begins, or before the graph is launched",
                );
            }
            (Mark::Plain | Mark::Unsure, None) => {}
        }
        if exposed || matches!(event.mark, Mark::Unsure) {
            // The wait may draw the stream into a capture that only the driver knows of.
            slot.latch.set(EXPOSED);
        }
        slot.wait_for(&event.handle)?;
        let member = if observed && exposed { slot.member(op, true)? } else { member };
        Ok(member.map(|member| member.recording.id))
    }
}

impl Slot {
    /// Records on a stream that was just seen [plain](Self::is_plain).
    #[inline(always)]
    pub(crate) fn record_plainly(&self, op: &'static str, event: &EventHandle) -> Result<()> {
        self.record(event)?;
        if self.latch.flags() & CAPTURED == 0 { Ok(()) } else { Err(overtaken(op)) }
    }
}

impl Event {
    /// Records it on a stream of its own device that was just seen [plain](Slot::is_plain).
    #[inline(always)]
    pub(crate) fn record_plainly(&mut self, op: &'static str, slot: &Slot) -> Result<()> {
        slot.record_plainly(op, &self.handle)?;
        self.mark = Mark::Plain;
        Ok(())
    }

    /// Records it on a stream that was admitted. With `ask`, the driver is asked whether an exposed
    /// stream is capturing.
    #[inline]
    pub(crate) fn record_at(
        &mut self,
        op: &'static str,
        slot: &Hold<Slot>,
        ask: bool,
        location: &'static Location<'static>,
    ) -> Result<()> {
        let ask = ask || slot.engine().hub.is_active();
        let member = slot.member(op, ask)?;
        self.record_as(op, slot, member, ask, location)
    }

    /// [`record_at`](Self::record_at), for a caller that has the stream's place in a capture.
    #[inline]
    pub(crate) fn record_as(
        &mut self,
        op: &'static str,
        slot: &Slot,
        member: Option<Member>,
        asked: bool,
        location: &'static Location<'static>,
    ) -> Result<()> {
        if !slot.device.event_owner().is(&self.handle.device) {
            return Err(self.misplaced(op, slot));
        }
        // Read first, so that it claims no more than the record covers.
        let clock = member.as_ref().map(Member::clock);
        slot.record(&self.handle)?;
        let flags = slot.latch.flags();
        let capture = member.as_ref().map(|member| member.recording.id);
        self.mark = match member.zip(clock) {
            Some((member, clock)) => {
                Mark::Captured(Box::new((Arc::clone(&member.recording), clock)))
            }
            None if flags & CAPTURED != 0 => {
                self.mark = Mark::Unrecorded;
                return Err(overtaken(op));
            }
            None if flags & EXPOSED != 0 && !asked && !slot.is_legacy() => Mark::Unsure,
            None => Mark::Plain,
        };
        let action = || Action::Record { stream: slot.id(), event: self.id };
        slot.engine().hub.emit(capture, location, action);
        Ok(())
    }

    #[cold]
    fn misplaced(&self, op: &'static str, slot: &Slot) -> Error {
        if let Err(error) = slot.engine().check_same(op, self.engine(), "event") {
            return error;
        }
        let message = format!(
            "an event of device {} cannot be recorded on {}, which is in another context",
            self.handle.device.ordinal,
            slot.id(),
        );
        Error::new(ErrorKind::Mismatch, op, message)
            .with_help("take the event from the stream's own device; any stream may wait for it")
    }

    /// Whether the host may ask the driver about it.
    pub(crate) fn check_pollable(&self, op: &'static str) -> Result<()> {
        self.engine().admit(op)?;
        let exposed = self.exposed.load(Ordering::Relaxed);
        match &self.mark {
            Mark::Unrecorded if !exposed => Err(unrecorded(op)),
            Mark::Captured(at) if at.0.is_open() || !exposed => {
                Err(Error::new(ErrorKind::Capture, op, "the event was recorded in a capture")
                    .with_help("record an event after launching the graph, and wait for that"))
            }
            _ => Ok(()),
        }
    }

    /// Lets go of the capture that it was recorded in, and counts as never recorded.
    #[inline]
    pub(crate) fn reset(&mut self) {
        self.mark = Mark::Unrecorded;
    }
}

#[cold]
fn unrecorded(op: &'static str) -> Error {
    Error::new(ErrorKind::NotRecorded, op, "the event was never recorded")
        .with_help("record it first; the driver would treat it as done, and order nothing")
}

#[cold]
fn overtaken(op: &'static str) -> Error {
    Error::new(ErrorKind::WrongThread, op, "another thread began to capture the stream meanwhile")
        .with_help("use `GraphCache`, which captures on a stream of its own")
}
