//! Holding a stream back, so that a test can look at pending work without sleeping.

use std::marker::PhantomData;

use crate::backend::{RawGate, Streams as _};
use crate::engine::Engine;
use crate::shared::Ref;
use crate::{Result, Stream};

/// Holds back a stream's later work until it is opened or dropped.
///
/// It stays on its thread, so the mock reports that thread's wait for the held work as a deadlock
/// at once. A GPU hangs instead, and there the driver also waits for a closed gate when it first
/// loads a kernel, frees pinned memory or, now and then, creates a stream: do those first.
#[must_use = "dropping a gate opens it"]
pub struct Gate {
    _gate: SendGate,
    _thread: PhantomData<*const ()>,
}

/// A [`Gate`] that another thread may open. The mock reports a deadlock only when its patience
/// ends.
#[must_use = "dropping a gate opens it"]
pub struct SendGate {
    raw: RawGate,
    engine: Ref<Engine>,
}

fn close(stream: &Stream, this_thread: bool) -> Result<SendGate> {
    let engine = stream.slot.engine();
    let _entry = stream.slot.enter_uncaptured("Gate::close", "a gate")?;
    stream.slot.note_busy(true);
    // SAFETY: the stream is held, and the entry keeps it out of captures.
    let raw = unsafe { engine.backend.close_gate(stream.slot.raw, this_thread) }?;
    Ok(SendGate { raw, engine: engine.clone() })
}

impl Gate {
    /// Queues a closed gate on `stream`.
    pub fn close(stream: &Stream) -> Result<Self> {
        Ok(Self { _gate: close(stream, true)?, _thread: PhantomData })
    }

    /// Lets the stream go on.
    pub fn open(self) {}
}

impl SendGate {
    /// Queues a closed gate on `stream`.
    pub fn close(stream: &Stream) -> Result<Self> {
        close(stream, false)
    }

    /// Lets the stream go on.
    pub fn open(self) {}
}

impl Drop for SendGate {
    fn drop(&mut self) {
        if !self.engine.process.has_forked() {
            // SAFETY: it came from `close_gate`, and this is its only use.
            unsafe { self.engine.backend.open_gate(self.raw) };
        }
    }
}

opaque_debug!(Gate, SendGate);
