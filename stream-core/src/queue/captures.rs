//! This library's open captures, and what the host may not do while there is one.

use std::sync::Condvar;

use super::{Flags, RuntimeShared};
use crate::backend::CaptureMode;
use crate::base::{Mutex, thread};
use crate::driver::Origin;
use crate::hub::GraphId;
use crate::{Error, ErrorKind, Result, StreamId};

struct OpenCapture {
    id: GraphId,
    /// The stream on which it began.
    origin: StreamId,
    /// The token of the thread that began it.
    thread: u64,
    mode: CaptureMode,
    /// The driver captures for it, so a wait for the whole device would break it. That is so for a
    /// planned step only once it has called a closure or watched a stream.
    reaches_driver: bool,
}

#[derive(Default)]
pub(crate) struct OpenCaptures {
    table: Mutex<Table>,
    pause_ended: Condvar,
}

#[derive(Default)]
struct Table {
    open: Vec<OpenCapture>,
    pauses: Vec<Pause>,
}

/// A thread's wish that no capture begin for now, because it is waiting for a whole device.
#[derive(Clone, Copy, PartialEq)]
struct Pause {
    /// The ordinal of that device, or `None` for all devices.
    device: Option<usize>,
    /// The token of that thread.
    thread: u64,
}

impl Pause {
    fn covers(&self, device: usize) -> bool {
        self.device.is_none_or(|paused| paused == device)
    }
}

impl OpenCaptures {
    /// Enters a capture or a planned step that this thread is about to begin, and returns its id.
    pub(crate) fn open(&self, origin: StreamId, mode: CaptureMode) -> GraphId {
        let id = GraphId(thread::serial());
        let open = OpenCapture { id, origin, thread: thread::token(), mode, reaches_driver: false };
        self.table.lock().open.push(open);
        thread::with(|thread| thread.captures.set(thread.captures.get() + 1));
        id
    }

    /// Notes that the driver is about to capture for `id`, once its device has no pause. The caller
    /// holds no `TransitionGuard`, for which the pausing thread may be waiting.
    pub(crate) fn reach_driver(&self, op: &'static str, id: GraphId, device: usize) -> Result<()> {
        let mut table = self.table.lock();
        while table.pauses.iter().any(|pause| pause.covers(device)) {
            if table.pauses.iter().any(|pause| pause.thread == thread::token()) {
                let message = "this thread is waiting for a whole device";
                return Err(Error::new(ErrorKind::Busy, op, message));
            }
            table = table.wait(&self.pause_ended, None);
        }
        if let Some(open) = table.open.iter_mut().find(|open| open.id == id) {
            open.reaches_driver = true;
        }
        Ok(())
    }

    /// Undoes [`open`](Self::open), on the same thread.
    pub(crate) fn close(&self, id: GraphId) {
        self.table.lock().open.retain(|open| open.id != id);
        thread::with(|thread| thread.captures.set(thread.captures.get() - 1));
    }

    /// The stream of one of this thread's open captures that is `wanted`.
    fn find_own(&self, wanted: impl Fn(&OpenCapture) -> bool) -> Option<StreamId> {
        if thread::with(|thread| thread.captures.get()) == 0 {
            return None;
        }
        let table = self.table.lock();
        let found = table.open.iter().find(|open| open.thread == thread::token() && wanted(open));
        found.map(|open| open.origin)
    }

    /// Whether this thread has a capture open.
    pub(super) fn has_own(&self) -> bool {
        self.find_own(|_| true).is_some()
    }

    /// Refuses a wait by a thread that is capturing: what it waits for would not be what it queued.
    pub(crate) fn check_host_may_wait(&self, op: &'static str) -> Result<()> {
        self.refuse_wait(op, |open| open.mode != CaptureMode::Relaxed)
    }

    /// Refuses a wait for the whole of `device` by a thread that is recording a step there.
    pub(crate) fn check_no_own_step(&self, op: &'static str, device: usize) -> Result<()> {
        self.refuse_wait(op, |open| open.origin.device() == device)
    }

    fn refuse_wait(&self, op: &'static str, forbids: impl Fn(&OpenCapture) -> bool) -> Result<()> {
        let Some(origin) = self.find_own(forbids) else { return Ok(()) };
        let message = format!("this thread is capturing {origin}, whose work has not run");
        Err(Error::new(ErrorKind::Capture, op, message)
            .with_help("wait before or after the capture, or capture with `CaptureMode::Relaxed`"))
    }

    fn end_pause(&self, pause: Pause) {
        let mut table = self.table.lock();
        if let Some(index) = table.pauses.iter().position(|other| *other == pause) {
            table.pauses.swap_remove(index);
        }
        self.pause_ended.notify_all();
    }
}

impl RuntimeShared {
    /// Makes it safe to wait for a whole device (`None` is all of them), which breaks every capture
    /// on it. It fails if there is a capture, this library's or on a stream that it knows. None
    /// of this library's captures begins there until the result is dropped.
    pub(crate) fn pause_captures(
        &self,
        op: &'static str,
        device: Option<usize>,
    ) -> Result<impl Sized + '_> {
        let pause = Pause { device, thread: thread::token() };
        let refusal = |stream| {
            Error::new(ErrorKind::Capture, op, format!("it would break the capture of {stream}"))
                .with_help("wait for your own streams or events instead")
        };
        let mut table = self.captures.table.lock();
        let would_break =
            |open: &&OpenCapture| open.reaches_driver && pause.covers(open.origin.device());
        if let Some(open) = table.open.iter().find(would_break) {
            return Err(refusal(open.origin));
        }
        table.pauses.push(pause);
        drop(table);
        let mark = thread::HoldsLock::begin();
        let paused = scopeguard::guard(mark, move |_mark| self.captures.end_pause(pause));
        for stream in self.streams.alive() {
            if !pause.covers(stream.context().ordinal) {
                continue;
            }
            let guard = stream.guard();
            // The owner may destroy a borrowed stream once its last loan ends, which waits for this lock.
            let is_borrowed = stream.handle.origin == Origin::Borrowed;
            let _no_loan_ends = is_borrowed.then(|| self.loan_ending.lock());
            let can_ask = match stream.handle.origin {
                Origin::Borrowed => stream.is_on_loan(),
                Origin::Legacy => false,
                _ => stream.handle.is_for_this_thread(),
            };
            // The table has already answered for the streams in this library's captures.
            let is_settled = guard.flags.intersects(Flags::GONE | Flags::CAPTURED);
            if can_ask && !is_settled && guard.check_capturing()? {
                return Err(refusal(stream.id()));
            }
        }
        Ok(paused)
    }
}
