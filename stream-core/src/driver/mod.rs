//! Owned wrappers of the driver's objects. No other layer calls a backend.
//!
//! This layer also knows the rules for calling a driver:
//!
//! - No call is made from a host callback, or in the child of a `fork()`.
//! - Calls that a capture would forbid, such as waits, polls and allocations, are made with the
//!   thread in relaxed capture mode, so that they break no capture. A wait for the whole device
//!   breaks a capture in any mode.
//! - The thread's context is left as it was found.
//! - Dropping a wrapper destroys its object as soon as those rules allow; see [`cleanup`].
//!
//! A method is `unsafe` if it needs memory or code to stay alive while the device runs, which is
//! for the layers above to ensure.

mod accounts;
mod cleanup;
mod context;
mod event;
mod event_pool;
mod graph;
mod memory;
mod module;
mod source;
mod stream;

use std::time::Duration;

pub use accounts::MemoryStats;
pub(crate) use cleanup::Moment;
pub(crate) use context::Context;
pub(crate) use event::EventHandle;
pub(crate) use graph::{AddNode, ExecHandle, GraphContents, GraphHandle};
pub(crate) use memory::{MemoryHandle, PinnedHandle};
pub(crate) use module::ModuleHandle;
pub use source::Source;
pub(crate) use stream::{Origin, StreamHandle};

use crate::backend::{Backend, CaptureMode};
use crate::base::process::Process;
use crate::base::{AtomicBool, Ordering, thread};
use crate::{Error, ErrorKind, Result};

/// One runtime's backend, and what decides whether it may be called.
pub(crate) struct Driver {
    backend: Box<dyn Backend>,
    process: Process,
    /// Whether kernels and device closures are replaced by their twins.
    pub(crate) runs_twins: bool,
    faulted: AtomicBool,
    cleanup: cleanup::Cleanup,
}

impl Driver {
    pub(crate) fn new(backend: impl Backend) -> Self {
        Self {
            runs_twins: backend.is_simulated(),
            backend: Box::new(backend),
            process: Process::default(),
            faulted: AtomicBool::new(false),
            cleanup: cleanup::Cleanup::default(),
        }
    }

    /// The mock, if that is the backend.
    #[cfg(feature = "mock")]
    pub(crate) fn mock(&self) -> Option<&backend_mock::Driver> {
        (&*self.backend as &dyn std::any::Any).downcast_ref()
    }

    pub(crate) fn name(&self) -> &'static str {
        self.backend.name()
    }

    pub(crate) fn device_count(&self) -> usize {
        self.backend.device_count()
    }

    /// The time on a simulated device, whose work advances only when it is waited for or polled.
    pub(crate) fn virtual_time(&self) -> Option<Duration> {
        self.backend.virtual_time()
    }

    /// Whether a simulation can run nothing more, and `waited` is past its limit for a deadlock.
    pub(crate) fn has_stalled(&self, waited: Duration) -> bool {
        self.backend.has_stalled(waited)
    }

    /// Whether this process is a child of the one that opened the driver. Locks that another thread
    /// held at the fork stay locked there, so destructors leak rather than clean up.
    #[inline]
    pub(crate) fn has_forked(&self) -> bool {
        self.process.has_forked()
    }

    /// Whether this thread may call the driver now.
    #[inline]
    pub(crate) fn is_callable(&self) -> bool {
        !(self.has_forked() || thread::with(|thread| thread.in_callback.get()))
    }

    /// The first step of every public method that may reach the driver.
    #[inline]
    pub(crate) fn check_callable(&self, op: &'static str) -> Result<()> {
        if self.is_callable() { Ok(()) } else { Err(self.not_callable(op)) }
    }

    #[cold]
    fn not_callable(&self, op: &'static str) -> Error {
        if self.has_forked() {
            Error::new(ErrorKind::Forked, op, "the runtime was opened before this process forked")
                .with_help("fork before opening it, or start the child with `exec`")
        } else {
            Error::new(ErrorKind::Callback, op, "a host callback or twin may not call the library")
                .with_help("send a message to another thread, and make the call there")
        }
    }

    /// Refuses an `object` of the driver `other`, unless that is this one.
    #[inline]
    pub(crate) fn check_same(&self, op: &'static str, other: &Self, object: &str) -> Result<()> {
        if std::ptr::eq(self, other) { Ok(()) } else { Err(Error::other_runtime(op, object)) }
    }

    /// Whether some call has reported a device fault.
    pub(crate) fn has_faulted(&self) -> bool {
        self.faulted.load(Ordering::SeqCst)
    }

    /// Sets [`has_faulted`](Self::has_faulted) if the error reports a fault.
    #[cold]
    fn remember_fault(&self, error: &Error) {
        if error.kind() == ErrorKind::DeviceFault {
            self.faulted.store(true, Ordering::SeqCst);
        }
    }

    /// Runs `body`, which may be user code, so that its waits and allocations break no capture.
    #[inline]
    pub(crate) fn in_relaxed_mode<T>(&self, body: impl FnOnce() -> T) -> T {
        let previous = self.backend.exchange_capture_mode(CaptureMode::Relaxed);
        scopeguard::defer! {
            if previous != CaptureMode::Relaxed {
                self.backend.exchange_capture_mode(previous);
            }
        }
        body()
    }

    /// Makes a call that a capture would otherwise forbid.
    #[inline]
    fn relaxed<T>(&self, call: impl FnOnce(&dyn Backend) -> Result<T>) -> Result<T> {
        self.in_relaxed_mode(|| call(&*self.backend))
            .inspect_err(|error| self.remember_fault(error))
    }

    /// Saves the thread's current context, such as its CUDA context, and restores it when the guard drops.
    pub(crate) fn save_binding(&self) -> impl Sized + '_ {
        self.unbind_on_drop(self.backend.binding())
    }

    #[inline]
    fn unbind_on_drop(&self, previous: Option<usize>) -> impl Sized + '_ {
        // SAFETY: guards are dropped in reverse order, so `previous` is the latest that was saved.
        let unbind = |previous| unsafe { self.backend.unbind(previous) };
        previous.map(|previous| scopeguard::guard(previous, unbind))
    }

    /// Drops users' values, whose destructors may call the driver through other libraries.
    pub(crate) fn drop_user_values<T>(&self, values: T) {
        let _binding = self.save_binding();
        self.in_relaxed_mode(|| crate::base::drop_contained(values));
    }
}
