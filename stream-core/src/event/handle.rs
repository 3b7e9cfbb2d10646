//! Ownership of one of the driver's events.

use crate::Result;
use crate::backend::{EventFlags, Events as _, RawEvent};
use crate::device::DeviceState;
use crate::shared::Ref;

/// What becomes of the event when its handle drops.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fate {
    Recycle(EventFlags),
    Destroy,
    /// It is another library's.
    Return,
}

pub(crate) struct EventHandle {
    pub(crate) raw: RawEvent,
    pub(crate) device: Ref<DeviceState>,
    pub(crate) fate: Fate,
}

impl EventHandle {
    /// An event from the pool that `device`'s streams can record.
    #[inline(always)]
    pub(crate) fn take(device: &Ref<DeviceState>, flags: EventFlags) -> Result<Self> {
        let device = device.event_owner();
        Ok(Self {
            raw: device.take_event(flags)?,
            device: device.clone(),
            fate: Fate::Recycle(flags),
        })
    }

    pub(crate) fn query(&self) -> Result<bool> {
        let _relaxed = self.device.engine.relax();
        // SAFETY: the event lives as long as `self`.
        unsafe { self.device.engine.backend.query_event(self.device.info.context, self.raw) }
    }

    pub(crate) fn peek(&self) -> Result<bool> {
        let _relaxed = self.device.engine.relax();
        // SAFETY: the event lives as long as `self`.
        unsafe { self.device.engine.backend.peek_event(self.device.info.context, self.raw) }
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        let _relaxed = self.device.engine.relax();
        // SAFETY: the event lives as long as `self`.
        unsafe { self.device.engine.backend.synchronize_event(self.device.info.context, self.raw) }
    }
}

impl Drop for EventHandle {
    #[inline]
    fn drop(&mut self) {
        #[inline(never)]
        fn dispose(handle: &EventHandle) {
            match handle.fate {
                _ if handle.device.engine.process.has_forked() => {}
                Fate::Recycle(flags) => handle.device.pool_event(flags, handle.raw),
                Fate::Destroy => handle.device.destroy_event(handle.raw),
                Fate::Return => {}
            }
        }
        if !(self.fate == Fate::Recycle(EventFlags::default()) && self.device.keep_spare(self.raw))
        {
            dispose(self);
        }
    }
}
