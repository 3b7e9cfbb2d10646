//! Where a stream's operations go: to the device, into a capture, or into a plan.
//!
//! A [`Target`] is a stream together with its place in a capture or a planned step. A caller
//! [enters](Target::enter) it, and [submits](Entry::submit) an operation to the [`Entry`] that it gets.
//! `submit.rs` then picks the one sink that takes the operation. A capture and a planned step each have
//! a [`Recording`], which collects what their graph will need.
//!
//! Records and waits are not work, and have their own rules in [`order`].

mod capture;
mod entry;
mod foreign;
mod locals;
mod order;
mod outer_watch;
mod plan;
mod recording;
mod report;
mod submit;

pub(crate) use entry::Entry;
pub(crate) use order::EventState;
pub(crate) use outer_watch::OuterWatch;
pub(crate) use recording::{LaunchEarly, Log, Member, Method, Outer, Recorded, Recording, RunsOn};

use std::cell::UnsafeCell;
use std::sync::OnceLock;

use stream_core_ranges::Point;

use crate::backend::CaptureStatus;
use crate::base::{Arc, AtomicU64, Mutex, Ordering, WeakList, log_failure};
use crate::driver::EventHandle;
use crate::queue::{Flags, Locked, StreamState, TransitionGuard};
use crate::{Error, ErrorKind, Result, StreamKind};

pub(crate) const BROKEN_CAPTURE_HELP: &str = "a call that went to the driver directly was not allowed \
    in a capture, such as a wait, an allocation, or a wait for an event from outside it; if it used \
    cudarc's slices, call `CudaContext::disable_event_tracking` before allocating them";

/// A runtime's recordings, for finding one by the driver's id of its capture.
#[derive(Default)]
pub(crate) struct Recordings {
    all: WeakList<Recording>,
    /// Held from looking for a foreign capture until it is added.
    adding: Mutex<()>,
}

/// A stream, and its place in a capture.
pub(crate) struct Target {
    pub(crate) state: Arc<StreamState>,
    recordings: Arc<Recordings>,
    /// Its place in one of this library's captures. It is read and set under any guard of `state`,
    /// and cleared only under a [`TransitionGuard`], so an operation can borrow it with no lock.
    ours: UnsafeCell<OnceLock<Member>>,
    /// Its place in another library's capture, when the driver was last asked. Joining any capture
    /// holds this lock.
    foreign: Mutex<Option<Member>>,
    /// The id of the capture that it is in, or 0.
    graph: AtomicU64,
}

// SAFETY: `ours` is shared as the `OnceLock` that it holds, which is `Sync`. The one mutable access
// is under a guard that excludes every other access.
unsafe impl Sync for Target {}

impl Target {
    pub(crate) fn new(state: Arc<StreamState>, recordings: &Arc<Recordings>) -> Arc<Self> {
        Arc::new(Self {
            state,
            recordings: recordings.clone(),
            ours: UnsafeCell::default(),
            foreign: Mutex::default(),
            graph: AtomicU64::new(0),
        })
    }

    fn ours<'g>(&'g self, guard: &'g Locked<'_>) -> &'g OnceLock<Member> {
        assert!(Arc::ptr_eq(guard, &self.state), "the guard is another stream's");
        // SAFETY: the guard is this stream's, and `leave_capture` cannot run while it is borrowed.
        unsafe { &*self.ours.get() }
    }

    /// Whether it is in a planned step, of which the driver knows nothing.
    pub(crate) fn is_in_planned_step(&self) -> bool {
        if !self.state.flags().contains(Flags::CAPTURED) {
            return false;
        }
        let guard = self.state.guard();
        self.ours(&guard).get().is_some_and(|member| member.recording.is_planned())
    }

    /// Lists the stream as a member of `recording`, and returns its place there.
    pub(crate) fn enter_capture(
        self: &Arc<Self>,
        op: &'static str,
        guard: &Locked<'_>,
        recording: &Arc<Recording>,
    ) -> Result<usize> {
        let mut foreign = self.foreign.lock();
        if self.is_in(recording)
            && let Some(member) = self.ours(guard).get().or(foreign.as_ref())
        {
            return Ok(member.index);
        }
        let index = recording.add_member(op, self)?;
        let member = Member { recording: recording.clone(), index };
        let stale = if recording.is_foreign() {
            foreign.replace(member)
        } else {
            self.state.mark_uncaptured(true);
            _ = self.ours(guard).set(member);
            foreign.take()
        };
        self.graph.store(recording.id.0, Ordering::Release);
        self.state.mark_captured(recording.is_foreign());
        // A member may be the last owner of its recording, so it is dropped outside the lock.
        drop(foreign);
        drop(stale);
        Ok(index)
    }

    /// Joins a capture, from outside any, by waiting for an event that was recorded at `point` in it.
    fn join_capture(
        self: &Arc<Self>,
        op: &'static str,
        recording: &Arc<Recording>,
        point: Option<Point>,
        event: &EventHandle,
    ) -> Result<()> {
        self.state.context().driver.check_same(op, &event.context.driver, "event")?;
        recording.check_thread(op)?;
        self.check_may_capture(op)?;
        let (id, device) = (self.state.id(), recording.context.ordinal);
        if id.device() != device {
            let message = format!("{id} cannot join a capture on device {device}");
            return Err(Error::new(ErrorKind::Mismatch, op, message)
                .with_help("capture one graph for each device"));
        }
        let mut guard = self.state.transition(op)?;
        // Another thread may have drawn it into a capture first.
        let was_in = self.is_in(recording);
        if guard.flags().contains(Flags::CAPTURED) && !was_in {
            let message = "the stream has just entered another capture";
            return Err(Error::new(ErrorKind::Capture, op, message));
        }
        guard.fence_earlier_work()?;
        let index = self.enter_capture(op, &guard, recording)?;
        let waited = if recording.is_planned() { Ok(()) } else { guard.wait(op, event) };
        if waited.is_err() && !was_in {
            self.leave_capture(&mut guard);
        }
        drop(guard);
        waited?;
        recording.add_wait(index, point);
        recording.watch_if_exposed(&self.state);
        Ok(())
    }

    pub(crate) fn check_may_capture(&self, op: &'static str) -> Result<()> {
        let id = self.state.id();
        let why = match id.kind() {
            StreamKind::Default => "the driver does not allow it",
            StreamKind::Shared => "the graph would take in other callers' work",
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Capture, op, format!("{id} cannot be captured: {why}"))
            .with_help(
                "use `Device::stream`, or a `GraphCache` that captures on a stream of its own",
            ))
    }

    pub(crate) fn leave_capture(&self, guard: &mut TransitionGuard<'_>) {
        assert!(Arc::ptr_eq(guard, &self.state), "the guard is another stream's");
        // SAFETY: the guard excludes every other, and it is borrowed mutably, so no reference from
        // `ours` is alive.
        if unsafe { &mut *self.ours.get() }.take().is_some() {
            self.graph.store(0, Ordering::Release);
            self.state.mark_uncaptured(false);
        }
        self.forget_foreign_capture();
    }

    /// Takes the stream out of another library's capture, if it was in one.
    pub(crate) fn forget_foreign_capture(&self) {
        if self.state.flags().contains(Flags::FOREIGN_CAPTURE) {
            let mut foreign = self.foreign.lock();
            let member = foreign.take();
            if member.is_some() {
                self.graph.store(0, Ordering::Release);
            }
            self.state.mark_uncaptured(true);
            drop(foreign);
            drop(member);
        }
    }

    pub(crate) fn is_in(&self, recording: &Recording) -> bool {
        self.graph.load(Ordering::Acquire) == recording.id.0
    }

    /// Whether an owned stream can serve a parent that is in `capture`: it is in that one or in none.
    pub(crate) fn is_free_for(&self, capture: Option<&Recording>) -> bool {
        let driver_has_it_in = |id| {
            log_failure(self.state.handle.capture_status()) == Some((CaptureStatus::Active, id))
        };
        self.state.flags().is_empty()
            || capture.is_some_and(|recording| self.is_in(recording))
            || !self.state.is_capturing()
            || capture.and_then(Recording::driver_id).is_some_and(driver_has_it_in)
    }
}
