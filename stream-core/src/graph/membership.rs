//! Which capture a stream is in.
//!
//! For our own captures the core knows. Only for a stream that another library can reach does it
//! ask the driver, and it then keeps a [`Recording`] for that library's capture too, tied to its
//! graph.

use std::cell::RefCell;

use super::recording::{Handle, Member, Own, Owner, Recording, ended};
use super::temporaries::Temporaries;
use super::{BROKEN_CAPTURE_HELP, Clock};
use crate::backend::{CaptureStatus, Captures as _};
use crate::engine::log_failure;
use crate::event::EventHandle;
use crate::stream::latch::{CAPTURED, Change, DEFAULT, EXPOSED, FOREIGN};
use crate::stream::{Hold, Slot};
use crate::sync::{Arc, AtomicU64, AtomicUsize, Mutex, Ordering, back_off};
use crate::{Error, ErrorKind, Result, StreamKind, thread};

/// How many tries a change makes before it considers that it may never succeed.
pub(super) const PATIENCE: u32 = 300;

/// A stream's record of the capture that it is in.
#[derive(Default)]
pub(crate) struct Membership {
    /// The atomics change only under this lock.
    recording: Mutex<Option<Arc<Recording>>>,
    /// The capture's id, or 0.
    graph: AtomicU64,
    index: AtomicUsize,
}

thread_local! {
    /// The latest capture that this thread began, if only this thread may add to it. Nobody else
    /// can then move its streams in or out, so working on them needs no lock and no pass.
    static CURRENT: RefCell<Option<Own>> = const { RefCell::new(None) };
}

pub(super) fn make_current(recording: &Arc<Recording>) {
    if recording.owner.only_thread().is_some() {
        _ = CURRENT.try_with(|current| current.replace(Some(Own::new(recording.clone()))));
    }
}

pub(super) fn forget_current(recording: &Arc<Recording>) {
    _ = CURRENT.try_with(|current| current.borrow_mut().take_if(|own| Arc::ptr_eq(own, recording)));
}

/// What the driver holds for as long as a graph that others launch can run.
pub(super) struct Tie(pub(super) Arc<Recording>);

impl Drop for Tie {
    fn drop(&mut self) {
        self.0.open.store(false, Ordering::Release);
        let log = self.0.take_log();
        _ = thread::as_callback(|| drop(log));
    }
}

impl Hold<Slot> {
    /// The stream's place in a capture. With `ask`, the driver is asked about an exposed stream.
    #[inline]
    pub(crate) fn member(&self, op: &'static str, ask: bool) -> Result<Option<Member>> {
        let flags = self.latch.flags();
        if flags & (CAPTURED | FOREIGN | DEFAULT) == 0 && !(ask && flags & EXPOSED != 0) {
            return Ok(None);
        }
        if flags == EXPOSED {
            let answer = self.driver_status()?;
            return if answer.0 == CaptureStatus::None {
                Ok(None)
            } else {
                self.follow_driver(op, answer, None)
            };
        }
        self.own_member().map_or_else(|| self.find_member(op, ask, flags), |own| Ok(Some(own)))
    }

    fn find_member(&self, op: &'static str, ask: bool, flags: u64) -> Result<Option<Member>> {
        let known = (flags & (CAPTURED | FOREIGN) != 0).then(|| self.known_member()).flatten();
        if let Some(member) = known.as_ref().filter(|member| !member.recording.is_foreign()) {
            member.recording.check_thread(op)?;
            return Ok(known);
        }
        // Any use of the legacy stream breaks a blocking stream's capture, and asking tells so.
        if known.is_none() && !ask && !self.is_legacy() {
            return Ok(None);
        }
        let answer = self.driver_status().map_err(|error| match error.kind() {
            ErrorKind::Capture if self.is_legacy() => Error::new(
                ErrorKind::Capture,
                op,
                "using the default stream would break a blocking stream's capture",
            )
            .with_help("capture on a non-blocking stream"),
            _ => error,
        })?;
        self.follow_driver(op, answer, known)
    }

    /// Brings the stream's `known` place in another library's capture into line with the driver's.
    fn follow_driver(
        &self,
        op: &'static str,
        (status, id): (CaptureStatus, u64),
        known: Option<Member>,
    ) -> Result<Option<Member>> {
        match (status, known) {
            (CaptureStatus::Invalidated, _) => {
                let message = format!("the capture that {} is in was broken", self.describe());
                Err(Error::new(ErrorKind::CaptureFailed, op, message)
                    .with_help(BROKEN_CAPTURE_HELP))
            }
            (CaptureStatus::Active, Some(member)) if member.recording.driver_id() == id => {
                Ok(Some(member))
            }
            (status, known) => {
                if let Some(member) = known {
                    member.recording.open.store(false, Ordering::Release);
                    self.leave_capture();
                }
                (status == CaptureStatus::Active).then(|| self.notice_capture(op, id)).transpose()
            }
        }
    }

    /// Follows the driver into a capture that the stream entered without us.
    #[cold]
    fn notice_capture(&self, op: &'static str, id: u64) -> Result<Member> {
        let engine = self.engine();
        let new = || Recording::new(self, Owner::Foreign, id, Temporaries::default());
        let (recording, is_new) = engine.captures.find_or_add(id, new);
        if is_new {
            let _relaxed = engine.relax();
            // SAFETY: the stream is held, and the driver has just called its capture active.
            unsafe { engine.backend.retain_in_capture(self.raw, Box::new(Tie(recording.clone()))) }
                .inspect_err(|_| engine.captures.forget_foreign(&recording))?;
        }
        recording.check_thread(op)?;
        self.attach(op, &recording)
    }

    /// Enters the stream in the capture's log.
    pub(super) fn attach(&self, op: &'static str, recording: &Arc<Recording>) -> Result<Member> {
        let mut place = self.member.recording.lock();
        if !self.is_in(recording) {
            let index = self.enter_log(recording).ok_or_else(|| ended(op))?;
            self.member.index.store(index, Ordering::Relaxed);
            self.member.graph.store(recording.id.0, Ordering::Release);
            let previous = place.replace(recording.clone());
            drop(place);
            drop(previous);
        } else {
            drop(place);
        }
        self.own_member().or_else(|| self.known_member()).ok_or_else(|| ended(op))
    }

    fn enter_log(&self, recording: &Recording) -> Option<usize> {
        let index = recording.edit(|log| {
            recording.is_open().then(|| {
                if !recording.is_foreign() {
                    log.slots.push(self.to_arc());
                }
                let partitions = &mut log.contents.partitions;
                if !std::iter::once(&recording.device)
                    .chain(&*partitions)
                    .any(|known| known.is(&self.device))
                {
                    partitions.push(self.device.clone());
                }
                log.clocks.push(Clock::default());
                log.contents.outline.streams.push(self.id());
                self.latch.set(if recording.is_foreign() { FOREIGN } else { CAPTURED });
                log.clocks.len() - 1
            })
        });
        index.flatten()
    }

    /// Waits, from outside any capture, for an event of `recording`.
    pub(crate) fn join_capture(
        &self,
        op: &'static str,
        recording: &Arc<Recording>,
        event: &EventHandle,
    ) -> Result<Member> {
        recording.check_thread(op)?;
        self.check_may_capture(op)?;
        if self.device.ordinal != recording.device.ordinal {
            let message = format!(
                "{} cannot join a capture on device {}",
                self.id(),
                recording.device.ordinal
            );
            return Err(Error::new(ErrorKind::Mismatch, op, message)
                .with_help("capture one graph for each device"));
        }
        let _change = self.change(op)?;
        // Another thread may have drawn it into a capture first.
        if self.latch.flags() & CAPTURED != 0 && !self.is_in(recording) {
            return Err(Error::new(
                ErrorKind::Capture,
                op,
                "the stream has just entered another capture",
            ));
        }
        let was_in = self.is_in(recording);
        self.seal_if_unfenced()?;
        let member = self.attach(op, recording)?;
        self.wait_for(event).inspect_err(|_| {
            if !was_in {
                self.leave_capture();
            }
        })?;
        Ok(member)
    }

    pub(super) fn check_may_capture(&self, op: &'static str) -> Result<()> {
        let why = match self.id().kind() {
            StreamKind::Default => "the driver does not allow it",
            StreamKind::Shared => "the graph would swallow other callers' work",
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Capture, op, format!("{} cannot be captured: {why}", self.id()))
            .with_help(
                "use `GraphCache`, which captures on a stream of its own, or `Device::stream`",
            ))
    }
}

impl Slot {
    /// Waits until no operation is under way on the stream, and keeps new ones out. It gives up on
    /// one that may be waiting for this very thread.
    pub(super) fn change(&self, op: &'static str) -> Result<Change<'_>> {
        let mut tries = 0;
        loop {
            if let Some(change) = self.latch.try_change() {
                return Ok(change);
            }
            let busy = |when| {
                Error::new(
                    ErrorKind::Busy,
                    op,
                    format!("{} cannot enter a capture {when}", self.id()),
                )
                .with_help("use `GraphCache`, which captures on a stream of its own")
            };
            if tries > PATIENCE && thread::in_operation() {
                return Err(busy("from inside one of its own operations"));
            }
            if tries > PATIENCE && self.host_waits.load(Ordering::Relaxed) > 0 {
                return Err(busy("while another thread is waiting for it"));
            }
            back_off(&mut tries);
        }
    }

    pub(crate) fn is_in(&self, recording: &Arc<Recording>) -> bool {
        self.member.graph.load(Ordering::Acquire) == recording.id.0
    }

    /// Its place in this thread's current capture, if it is in that.
    #[inline]
    pub(crate) fn own_member(&self) -> Option<Member> {
        let graph = self.member.graph.load(Ordering::Acquire);
        if graph == 0 {
            return None;
        }
        let own =
            CURRENT.try_with(|own| own.borrow().as_ref().filter(|own| own.id.0 == graph).cloned());
        Some(Member {
            recording: Handle::Own(own.ok()??),
            index: self.member.index.load(Ordering::Relaxed),
        })
    }

    fn known_member(&self) -> Option<Member> {
        let place = self.member.recording.lock();
        Some(Member {
            recording: Handle::Shared(place.clone()?),
            index: self.member.index.load(Ordering::Relaxed),
        })
    }

    pub(crate) fn leave_capture(&self) {
        let mut place = self.member.recording.lock();
        self.member.graph.store(0, Ordering::Release);
        let member = place.take();
        self.latch.clear(CAPTURED | FOREIGN);
        drop(place);
        drop(member);
    }

    /// Whether an owned stream can serve a parent that is at `place`: it is in that capture or
    /// none.
    #[inline]
    pub(crate) fn is_free_for(&self, place: Option<&Member>) -> bool {
        self.latch.flags() == 0 || self.is_free_for_slowly(place)
    }

    fn is_free_for_slowly(&self, place: Option<&Member>) -> bool {
        let Some(Member { recording, .. }) = place else { return !self.is_capturing() };
        self.is_in(recording)
            || !self.is_capturing()
            || log_failure(self.driver_status())
                == Some((CaptureStatus::Active, recording.driver_id()))
    }
}
