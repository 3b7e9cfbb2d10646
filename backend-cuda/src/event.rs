//! Events.

use std::time::Duration;

use stream_core_types::{EventFlags, Events, RawContext, RawEvent, RawStream, Result};

use crate::{Driver, sys};

impl Events for Driver {
    unsafe fn create_event(&self, context: RawContext, flags: EventFlags) -> Result<RawEvent> {
        let waiting = if flags.sleeping { sys::EVENT_BLOCKING_SYNC } else { 0 };
        let timing = if flags.timed { 0 } else { sys::EVENT_DISABLE_TIMING };
        // SAFETY: the context is live, and the call only writes its output.
        unsafe {
            let _bound = self.enter(context)?;
            self.output(|event| self.api.cuEventCreate(event, waiting | timing)).map(RawEvent)
        }
    }

    unsafe fn destroy_event(&self, context: RawContext, event: RawEvent) -> Result<()> {
        // SAFETY: the event is live, and is not used again.
        self.check(unsafe { self.on_object(context, || self.api.cuEventDestroy(event.0)) })
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        // SAFETY: both are live.
        self.check(unsafe {
            self.on_stream(stream, move || self.api.cuEventRecord(event.0, stream.handle))
        }?)
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: both are live.
        self.check(unsafe {
            self.on_stream(stream, move || self.api.cuStreamWaitEvent(stream.handle, event.0, 0))
        }?)
    }

    unsafe fn query_event(&self, context: RawContext, event: RawEvent) -> Result<bool> {
        // SAFETY: the event is live.
        self.check_done(unsafe { self.on_object(context, move || self.api.cuEventQuery(event.0)) })
    }

    unsafe fn synchronize_event(&self, context: RawContext, event: RawEvent) -> Result<()> {
        // SAFETY: the event is live.
        self.check(unsafe { self.on_object(context, || self.api.cuEventSynchronize(event.0)) })
    }

    unsafe fn elapsed(
        &self,
        context: RawContext,
        start: RawEvent,
        end: RawEvent,
    ) -> Result<Option<Duration>> {
        // SAFETY: both are live, and the call only writes its output.
        let milliseconds = self.output(|out| unsafe {
            self.on_object(context, || self.api.cuEventElapsedTime(out, start.0, end.0))
        })?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1000.0).ok())
    }
}
