//! Events that can be recorded again, which OpenCL's own cannot.

use std::sync::Mutex;
use std::time::Duration;

use opencl_sys::{
    CL_COMMAND_USER, CL_EVENT_COMMAND_TYPE, CL_EVENT_CONTEXT, CL_PROFILING_COMMAND_END,
};
use stream_core_types::{
    Error, ErrorKind, EventFlags, Events, RawContext, RawEvent, RawStream, Result,
};

use super::Platform;
use crate::error::other_context;
use crate::release;
use crate::sys::{Marker, borrow, drop_handle, into_handle, lock, pointer};

/// The marker of a latest record. One that was never recorded counts as reached.
#[derive(Debug)]
struct Event {
    latest: Mutex<Option<Marker>>,
    /// It stands for a `cl_event` whose owner would not see a new record.
    is_borrowed: bool,
    is_timed: bool,
    /// It was made from another library's user event.
    is_user_event: bool,
}

impl Event {
    /// When its latest record was reached, in nanoseconds.
    fn time(&self) -> Result<u64> {
        let Some(marker) = &*lock(&self.latest) else {
            let message = "the event was never recorded";
            return Err(Error::invalid("elapsed_since", message));
        };
        // SAFETY: the event is live, and a time has that type.
        unsafe { info!(clGetEventProfilingInfo(marker.raw(), CL_PROFILING_COMMAND_END) -> u64) }
    }
}

impl Events for Platform {
    /// Only a timed event's times can be relied on. The driver decides whether a host that waits for
    /// it sleeps.
    unsafe fn create_event(&self, _: RawContext, flags: EventFlags) -> Result<RawEvent> {
        let event = Event {
            latest: Mutex::default(),
            is_borrowed: false,
            is_timed: flags.timed,
            is_user_event: false,
        };
        Ok(RawEvent(into_handle(event)))
    }

    /// With `adopt`, the event takes over the other library's reference, unless this fails, and can be
    /// recorded again.
    unsafe fn import_event(
        &self,
        _: RawContext,
        handle: usize,
        adopt: bool,
    ) -> Result<Option<RawEvent>> {
        let raw = pointer(handle);
        // SAFETY: the event is live, and its context is a pointer.
        let context = unsafe { info!(clGetEventInfo(raw, CL_EVENT_CONTEXT) -> usize) }?;
        if self.devices.iter().all(|device| device.context != context) {
            return Err(other_context("borrow_event", "event"));
        }
        // SAFETY: the event is live, and the kind of its command has that type.
        let command = unsafe { info!(clGetEventInfo(raw, CL_EVENT_COMMAND_TYPE) -> u32) }?;
        // SAFETY: the event is live, and with `adopt` the caller gives up a reference.
        let marker = unsafe { if adopt { Marker::from_raw(raw) } else { Marker::retain(raw)? } };
        Ok(Some(RawEvent(into_handle(Event {
            latest: Mutex::new(Some(marker)),
            is_borrowed: !adopt,
            is_timed: adopt,
            is_user_event: command == CL_COMMAND_USER,
        }))))
    }

    /// The `cl_event` of the latest record, which is valid until the next one, or else 0.
    unsafe fn export_event(&self, event: RawEvent) -> usize {
        // SAFETY: a live event is the handle of an `Event`.
        let event: &Event = unsafe { borrow(event.0) };
        lock(&event.latest).as_ref().map_or(0, |marker| marker.raw().expose_provenance())
    }

    unsafe fn destroy_event(&self, _: RawContext, event: RawEvent) -> Result<()> {
        // SAFETY: a live event is the handle of an `Event`, and this one is not used again.
        unsafe { drop_handle::<Event>(event.0) };
        Ok(())
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        // SAFETY: a live event is the handle of an `Event`.
        let event: &Event = unsafe { borrow(event.0) };
        if event.is_borrowed {
            let message = "this backend has no way to record another library's event";
            return Err(Error::new(ErrorKind::Unsupported, "record", message)
                .with_help("record one of the device's own, and hand over its `raw` handle"));
        }
        let queue = self.queue(stream)?;
        let marker = if event.is_timed && !self.devices[queue.device].times_markers {
            let word = self.scratch_word(&queue)?;
            // SAFETY: the queue is live, and the word is its own.
            queue.record(|queue| unsafe { Marker::enqueue_fill(queue, word) })?
        } else {
            // SAFETY: the queue is live.
            queue.record(|queue| unsafe { Marker::enqueue(queue) })?
        };
        *lock(&event.latest) = Some(marker);
        Ok(())
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: a live event is the handle of an `Event`.
        let event: &Event = unsafe { borrow(event.0) };
        let queue = self.queue(stream)?;
        let Some(marker) = &*lock(&event.latest) else { return Ok(()) };
        if self.needs_bridge(&queue, marker)? {
            return self.wait_through_host(&queue, marker);
        }
        if event.is_user_event {
            release::postpone_until(marker.share()?);
        }
        queue.wait_for(marker)
    }

    unsafe fn query_event(&self, _: RawContext, event: RawEvent) -> Result<bool> {
        // SAFETY: a live event is the handle of an `Event`.
        let event: &Event = unsafe { borrow(event.0) };
        lock(&event.latest).as_ref().map_or(Ok(true), Marker::is_reached)
    }

    unsafe fn synchronize_event(&self, _: RawContext, event: RawEvent) -> Result<()> {
        // SAFETY: a live event is the handle of an `Event`.
        let event: &Event = unsafe { borrow(event.0) };
        let latest = lock(&event.latest).as_ref().map(Marker::share).transpose()?;
        latest.map_or(Ok(()), |marker| marker.wait())
    }

    unsafe fn elapsed(
        &self,
        _: RawContext,
        start: RawEvent,
        end: RawEvent,
    ) -> Result<Option<Duration>> {
        // SAFETY: a live event is the handle of an `Event`.
        let (start, end) = unsafe { (borrow::<Event>(start.0), borrow::<Event>(end.0)) };
        Ok(end.time()?.checked_sub(start.time()?).map(Duration::from_nanos))
    }
}
