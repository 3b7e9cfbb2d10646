//! Gates: a stream waits on a word of pinned memory until the host raises it.

use std::slice;

use crate::error::need;
use crate::gate_slots::Slot;
use crate::memory::PAGE;
use crate::{Context, Driver, Gate, Result, Stream, sys};

impl Driver {
    /// Holds back the stream's later work until the gate is opened.
    ///
    /// # Safety
    ///
    /// The stream is live and in no capture.
    pub unsafe fn close_gate(&self, stream: Stream) -> Result<Gate> {
        let api = need(&self.wait_values)?;
        // SAFETY: a live stream's context is live.
        let _bound = unsafe { self.enter(stream.context) }?;
        let gate = loop {
            match self.gates.claim() {
                Some(gate) => break gate,
                None => self.add_gate_page(stream.context)?,
            }
        };
        let word = gate.word().as_ptr().expose_provenance() as u64;
        // SAFETY: the stream is live, and the word is never freed and every device can reach it.
        let waiting = self.check(unsafe {
            api.cuStreamWaitValue32(stream.handle, word, gate.value(), sys::STREAM_WAIT_VALUE_GEQ)
        });
        match waiting {
            Ok(()) => Ok(gate),
            Err(error) => {
                gate.open();
                Err(error)
            }
        }
    }

    fn add_gate_page(&self, context: Context) -> Result<()> {
        // Pinned memory is freed with its context, so use the primary one, which is never released.
        let primary = self.primary(context.device())?;
        let _relaxed = self.relax();
        // SAFETY: the page is aligned and never freed, and its zeroes are free slots.
        let page = unsafe {
            slice::from_raw_parts(
                self.alloc_pinned(primary, PAGE)?.cast(),
                PAGE / size_of::<Slot>(),
            )
        };
        self.gates.lock().push(page);
        Ok(())
    }
}
