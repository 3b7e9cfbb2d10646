//! Gates: a stream waits on a word of pinned memory until the host raises it.
//!
//! The host cannot tell when the device has seen a gate open, so a word is never freed or lowered.
//! It is reused with the next value instead, and a stream still on its way to an earlier value
//! passes too, because the wait is for "at least". The driver compares cyclically, so the values
//! may wrap.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{ptr, slice};

use crate::error::need;
use crate::memory::PAGE;
use crate::{Context, Driver, Result, Stream, sys};

/// A closed gate in a stream.
#[derive(Debug)]
#[must_use = "the stream runs nothing more until the gate is opened"]
pub struct Gate(&'static Slot);

/// Free while its two words are equal.
#[derive(Debug)]
struct Slot {
    /// The word that the device watches.
    opened: AtomicU32,
    /// The value that the latest gate waits for.
    closed: AtomicU32,
}

impl Slot {
    fn claim(&'static self) -> Option<Gate> {
        let value = self.opened.load(Acquire);
        let claimed = self.closed.compare_exchange(value, value.wrapping_add(1), AcqRel, Acquire);
        claimed.is_ok().then_some(Gate(self))
    }
}

impl Gate {
    /// Lets the stream go on. It takes no lock and makes no driver call, so a host function may
    /// call it.
    #[inline]
    pub fn open(self) {
        self.0.opened.store(self.value(), Release);
    }

    /// The gate as a number.
    pub fn into_raw(self) -> u64 {
        ptr::from_ref(self.0).expose_provenance() as u64
    }

    /// Undoes [`into_raw`](Self::into_raw).
    ///
    /// # Safety
    ///
    /// The number came from `into_raw`, and is not used again.
    #[inline]
    pub unsafe fn from_raw(raw: u64) -> Self {
        // SAFETY: it is the address of a slot, and those are never freed.
        Self(unsafe { &*ptr::with_exposed_provenance(raw as usize) })
    }

    #[inline]
    fn value(&self) -> u32 {
        self.0.closed.load(Acquire)
    }
}

/// The slots of all devices.
#[derive(Default)]
pub(crate) struct GatePages(Mutex<Vec<&'static [Slot]>>);

impl GatePages {
    fn lock(&self) -> MutexGuard<'_, Vec<&'static [Slot]>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn claim(&self) -> Option<Gate> {
        self.lock().iter().copied().flatten().find_map(Slot::claim)
    }
}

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
        let word = gate.0.opened.as_ptr().expose_provenance() as u64;
        // SAFETY: the stream is live, and every device can reach the word for good.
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
        // Pinned memory dies with its context, and only a primary one is sure to last.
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
