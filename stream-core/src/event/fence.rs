//! Fences: points in a stream that the library marks for its own ends. Observers never see them.

use super::EventHandle;
use crate::sync::{AtomicBool, Ordering};
use crate::{ErrorKind, Result};

pub(crate) struct Fence {
    pub(crate) event: EventHandle,
    /// The serial of the stream's slot. One stream's fences pass in the order of their `position`.
    pub(crate) stream: u64,
    pub(crate) position: u64,
    pub(crate) passed: AtomicBool,
}

impl Fence {
    /// Whether it is known to have passed, without asking the driver.
    #[inline]
    pub(crate) fn is_known_passed(&self) -> bool {
        self.passed.load(Ordering::Acquire)
    }

    /// Whether the device is done with all that came before it. A device that faulted is.
    pub(crate) fn has_passed(&self) -> bool {
        self.is_known_passed()
            || self.note(self.event.peek()).unwrap_or_else(|error| {
                tracing::debug!(%error, "a fence could not be polled");
                error.kind() == ErrorKind::DeviceFault
            })
    }

    /// A poll on the user's behalf, which reports a fault.
    pub(crate) fn query(&self) -> Result<bool> {
        if self.is_known_passed() { Ok(true) } else { self.note(self.event.query()) }
    }

    pub(crate) fn wait(&self) -> Result<()> {
        if !self.is_known_passed() {
            self.note(self.event.synchronize().map(|()| true))?;
        }
        Ok(())
    }

    fn note(&self, answer: Result<bool>) -> Result<bool> {
        match &answer {
            Ok(true) => self.passed.store(true, Ordering::Release),
            Ok(false) => {}
            Err(error) => self.event.device.engine.note_fault(error),
        }
        answer
    }
}
