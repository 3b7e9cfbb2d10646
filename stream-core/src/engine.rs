//! What every object of one runtime shares.
//!
//! Ownership has two layers. Users' `Runtime`, `Device` and `Stream` handles keep an
//! [`Anchor`](crate::runtime::Anchor), which owns whatever the library holds on their behalf.
//! Everything below refers only downwards, to a `DeviceState` and to this, so a mock's world dies
//! with its last handle. A handle inside a value that the library keeps counts until that is
//! released.

use std::sync::Weak;

use crate::backend::{CaptureMode, Captures as _, Devices as _, Dispatch};
use crate::device::DeviceState;
use crate::future::Poller;
use crate::graph::OpenCaptures;
use crate::limits::LiveLimits;
use crate::observe::Hub;
use crate::process::Process;
use crate::retire::RetireQueue;
use crate::stream::Slot;
use crate::sync::{Arc, AtomicBool, Mutex, Ordering};
use crate::{Error, ErrorKind, Result, thread};

pub(crate) struct Engine {
    pub(crate) backend: Dispatch,
    pub(crate) simulated: bool,
    pub(crate) process: Process,
    pub(crate) serial: u64,
    pub(crate) limits: LiveLimits,
    pub(crate) hub: Hub,
    pub(crate) retired: RetireQueue,
    pub(crate) captures: OpenCaptures,
    pub(crate) poller: Poller,
    /// Every stream of the driver's that the runtime knows, held or not.
    slots: Mutex<Vec<Weak<Slot>>>,
    /// The last handle is gone, so no later call will come to reap.
    pub(crate) closed: AtomicBool,
    pub(crate) faulted: AtomicBool,
}

impl Engine {
    pub(crate) fn new(backend: Dispatch) -> Self {
        Self {
            simulated: backend.is_simulated(),
            backend,
            process: Process::current(),
            serial: thread::serial(),
            limits: LiveLimits::new(),
            hub: Hub::default(),
            retired: RetireQueue::default(),
            captures: OpenCaptures::default(),
            poller: Poller::default(),
            slots: Mutex::default(),
            closed: AtomicBool::new(false),
            faulted: AtomicBool::new(false),
        }
    }

    /// Whether this thread may call the driver now.
    #[inline]
    pub(crate) fn is_callable(&self) -> bool {
        !(self.process.has_forked() || thread::with(|state| state.in_callback.get()))
    }

    /// The first step of every public operation.
    #[inline]
    pub(crate) fn admit(&self, op: &'static str) -> Result<()> {
        if self.is_callable() { Ok(()) } else { Err(self.refusal(op)) }
    }

    #[cold]
    fn refusal(&self, op: &'static str) -> Error {
        if self.process.has_forked() {
            Error::new(ErrorKind::Forked, op, "the runtime was opened before this process forked")
                .with_help("fork before opening it, or start the child with `exec`")
        } else {
            Error::new(ErrorKind::Callback, op, "a host callback or twin may not call the library")
                .with_help("send a message to another thread, and make the call there")
        }
    }

    #[inline]
    pub(crate) fn check_same(&self, op: &'static str, other: &Engine, what: &str) -> Result<()> {
        #[cold]
        fn mixed(op: &'static str, what: &str) -> Error {
            Error::new(ErrorKind::Mismatch, op, format!("the {what} belongs to another runtime"))
                .with_help("make all objects that work together from one `Runtime`")
        }
        if std::ptr::eq(self, other) { Ok(()) } else { Err(mixed(op, what)) }
    }

    /// Until the guard drops, this thread's waits, polls and allocations break no capture.
    #[inline]
    pub(crate) fn relax(&self) -> Relaxed<'_> {
        Relaxed { engine: self, previous: self.backend.exchange_capture_mode(CaptureMode::Relaxed) }
    }

    /// When the guard drops, undoes whatever another library has bound to this thread meanwhile.
    pub(crate) fn keep_binding(&self) -> Bound<'_> {
        Bound { engine: self, previous: self.backend.binding() }
    }

    pub(crate) fn register(&self, slot: &Arc<Slot>) {
        let mut slots = self.slots.lock();
        if slots.len() == slots.capacity() {
            slots.retain(|slot| slot.strong_count() > 0);
        }
        slots.push(Arc::downgrade(slot));
    }

    pub(crate) fn slots(&self) -> Vec<Arc<Slot>> {
        self.slots.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn note_fault(&self, error: &Error) {
        if error.kind() == ErrorKind::DeviceFault {
            self.faulted.store(true, Ordering::SeqCst);
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst)
    }
}

pub(crate) struct Relaxed<'a> {
    engine: &'a Engine,
    previous: CaptureMode,
}

impl Drop for Relaxed<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.previous != CaptureMode::Relaxed {
            self.engine.backend.exchange_capture_mode(self.previous);
        }
    }
}

/// Restores the thread's context when dropped.
pub(crate) struct Bound<'a> {
    engine: &'a Engine,
    previous: Option<usize>,
}

impl Drop for Bound<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            // SAFETY: guards live on the stack, so this undoes the thread's latest bind.
            unsafe { self.engine.backend.unbind(previous) };
        }
    }
}

impl DeviceState {
    /// Readies this thread for another library's calls on the device, until the guard drops.
    #[inline(always)]
    pub(crate) fn bind(&self) -> Result<Bound<'_>> {
        let engine = &*self.engine;
        // SAFETY: the context lives as long as `self`.
        Ok(Bound { engine, previous: unsafe { engine.backend.bind(self.info.context) }? })
    }
}

/// Reports a failure that has no caller to go to.
pub(crate) fn log_failure<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| tracing::warn!(%error, "clean-up failed")).ok()
}
