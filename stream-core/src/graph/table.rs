//! The captures that are open in a runtime.

use std::ops::Range;
use std::sync::{Condvar, PoisonError, Weak};

use super::recording::{Owner, Recording};
use crate::backend::CaptureMode;
use crate::engine::Engine;
use crate::stream::Origin;
use crate::stream::latch::{EXPOSED, FOREIGN, GONE};
use crate::sync::{Arc, Mutex};
use crate::{Error, ErrorKind, Result, thread};

#[derive(Default)]
pub(crate) struct OpenCaptures {
    table: Mutex<Table>,
    hush_ended: Condvar,
}

#[derive(Default)]
struct Table {
    ours: Vec<Arc<Recording>>,
    foreign: Vec<Weak<Recording>>,
    /// The devices on which no capture may begin for now; `None` is all of them.
    hushed: Vec<Option<usize>>,
    waiting: usize,
}

impl OpenCaptures {
    /// Enters one of our captures, once nothing that would break it is under way.
    pub(super) fn open(&self, recording: &Arc<Recording>) {
        let ordinal = recording.device.ordinal;
        let mut table = self.table.lock();
        while table.hushed.iter().any(|hushed| hushed.is_none_or(|hushed| hushed == ordinal)) {
            table.waiting += 1;
            table = self.hush_ended.wait(table).unwrap_or_else(PoisonError::into_inner);
            table.waiting -= 1;
        }
        table.ours.push(recording.clone());
    }

    pub(super) fn close(&self, recording: &Arc<Recording>) {
        self.table.lock().ours.retain(|open| !Arc::ptr_eq(open, recording));
    }

    /// The capture that the driver knows by `id`, or else what `new` makes, with whether it is
    /// that.
    pub(super) fn find_or_add(
        &self,
        id: u64,
        new: impl FnOnce() -> Arc<Recording>,
    ) -> (Arc<Recording>, bool) {
        let mut table = self.table.lock();
        table.foreign.retain(|recording| recording.strong_count() > 0);
        let foreign: Vec<_> = table.foreign.iter().filter_map(Weak::upgrade).collect();
        let known = table.ours.iter().chain(&foreign).find(|r| r.driver_id() == id).cloned();
        let result = known.map(|recording| (recording, false)).unwrap_or_else(|| {
            let recording = new();
            table.foreign.push(Arc::downgrade(&recording));
            (recording, true)
        });
        drop(table);
        result
    }

    pub(super) fn forget_foreign(&self, recording: &Arc<Recording>) {
        self.table.lock().foreign.retain(|known| known.as_ptr() != Arc::as_ptr(recording));
    }
}

/// While it lives, none of our captures begins.
pub(crate) struct Hush<'a> {
    captures: &'a OpenCaptures,
    device: Option<usize>,
}

impl Drop for Hush<'_> {
    fn drop(&mut self) {
        let mut table = self.captures.table.lock();
        if let Some(index) = table.hushed.iter().position(|hushed| *hushed == self.device) {
            table.hushed.swap_remove(index);
        }
        if table.waiting > 0 {
            self.captures.hush_ended.notify_all();
        }
    }
}

impl Engine {
    /// Makes it safe to synchronise a device (`None` is all of them), which breaks every capture on
    /// it. It fails if there is one, of ours or on a stream that we know.
    pub(crate) fn hush(&self, op: &'static str, device: Option<usize>) -> Result<Hush<'_>> {
        let concerns = |ordinal: usize| device.is_none_or(|device| device == ordinal);
        let refusal = |stream| {
            Error::new(ErrorKind::Capture, op, format!("it would break the capture of {stream}"))
                .with_help("wait for your own streams or events instead")
        };
        let mut table = self.captures.table.lock();
        if let Some(open) = table.ours.iter().find(|open| concerns(open.device.ordinal)) {
            return Err(refusal(open.origin));
        }
        table.hushed.push(device);
        drop(table);
        let hush = Hush { captures: &self.captures, device };
        for slot in self.slots().iter().filter(|slot| concerns(slot.device.ordinal)) {
            let loan = slot.loan();
            let valid = match slot.origin {
                Origin::Created | Origin::Adopted => true,
                Origin::Borrowed => loan.is_some(),
                Origin::PerThread(_) => slot.is_usable_here() && !slot.device.is_closed(),
                Origin::Legacy => false,
            };
            let pass = slot.latch.pass();
            if valid
                && pass.flags & GONE == 0
                && pass.flags & (EXPOSED | FOREIGN) != 0
                && slot.check_capturing()?
            {
                return Err(refusal(slot.id()));
            }
        }
        Ok(hush)
    }

    /// Refuses a host access to pinned memory that conflicts with what this thread has captured: it
    /// is written after that work, and would happen before it.
    pub(crate) fn check_host_may_touch(
        &self,
        op: &'static str,
        bytes: &Range<u64>,
        write: bool,
    ) -> Result<()> {
        if thread::with(|state| state.captures.get()) == 0 {
            return Ok(());
        }
        let conflicts = |(used, written): &(Range<u64>, bool)| {
            (write || *written) && used.start.max(bytes.start) < used.end.min(bytes.end)
        };
        let touches = |open: &Arc<Recording>| {
            matches!(open.owner, Owner::Ours { thread, .. } if thread == thread::token())
                && open.edit(|log| log.pinned.iter().any(conflicts)) == Some(true)
        };
        let open = self.captures.table.lock().ours.clone();
        if !open.iter().any(touches) {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Capture,
            op,
            "this thread's open capture copies that pinned memory, and has not run",
        )
        .with_help("touch it before the copy is captured, or after the capture has ended"))
    }

    /// Refuses a wait by a thread that is capturing: what it waits for would not be what it queued.
    #[inline]
    pub(crate) fn check_host_may_wait(&self, op: &'static str) -> Result<()> {
        if thread::with(|state| state.captures.get()) == 0 {
            return Ok(());
        }
        let strict = |open: &&Arc<Recording>| {
            matches!(open.owner, Owner::Ours { thread, mode, .. }
                if thread == thread::token() && mode != CaptureMode::Relaxed)
        };
        let Some(origin) = self.captures.table.lock().ours.iter().find(strict).map(|r| r.origin)
        else {
            return Ok(());
        };
        let message = format!("this thread is capturing {origin}, whose work has not run");
        Err(Error::new(ErrorKind::Capture, op, message)
            .with_help("wait before or after the capture, or capture with `CaptureMode::Relaxed`"))
    }
}
