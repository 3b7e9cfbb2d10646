//! Contexts, and making them current for the length of a call.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fmt, ptr};

use crate::device::Device;
use crate::sys::table::Status;
use crate::sys::{Handle, code};
use crate::{Driver, Result, Stream};

/// A device's primary context, a partition of a device, or a context that another library made.
///
/// It points at a few words that are never freed, so reading it takes no lock. Two values are
/// equal if they stand for the same context.
#[derive(Clone, Copy)]
pub struct Context(&'static Record);

struct Record {
    device: &'static Device,
    /// What the driver reports as the context of its streams.
    handle: Handle,
    kind: Kind,
    /// What is made current on its behalf.
    bound: Handle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Primary,
    Partition { green: Handle },
    Foreign,
}

impl Context {
    pub(crate) fn new(device: &'static Device, handle: Handle, kind: Kind, bound: Handle) -> Self {
        Self(Box::leak(Box::new(Record { device, handle, kind, bound })))
    }

    /// The context as a number, which is not a `CUcontext`.
    #[inline]
    pub fn to_raw(self) -> usize {
        ptr::from_ref(self.0).expose_provenance()
    }

    /// Undoes [`to_raw`](Self::to_raw).
    ///
    /// # Safety
    ///
    /// The number came from `to_raw`.
    #[inline]
    pub unsafe fn from_raw(raw: usize) -> Self {
        // SAFETY: it is the address of a record, and those are never freed.
        Self(unsafe { &*ptr::with_exposed_provenance(raw) })
    }

    /// The `CUcontext` that [`Driver::bind`] makes current. For a partition that is its device's
    /// primary context, because a green context may be current on only one thread.
    #[inline]
    pub fn driver_handle(self) -> usize {
        self.0.bound
    }

    /// The ordinal of its device.
    pub fn ordinal(self) -> usize {
        self.0.device.ordinal
    }

    #[inline]
    pub(crate) fn device(self) -> &'static Device {
        self.0.device
    }

    pub(crate) fn kind(self) -> Kind {
        self.0.kind
    }
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl Eq for Context {}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({:?}, {:#x}, device {})", self.kind(), self.0.handle, self.ordinal())
    }
}

/// The live partitions, and the foreign contexts seen so far.
#[derive(Default)]
pub(crate) struct Registry(Mutex<Vec<Context>>);

impl Registry {
    pub(crate) fn add(&self, partition: Context) {
        self.lock().push(partition);
    }

    pub(crate) fn remove(&self, partition: Context) {
        self.lock().retain(|&known| known != partition);
    }

    fn partition(&self, handle: Handle) -> Option<Context> {
        self.lock().iter().copied().find(|c| c.0.handle == handle && c.kind() != Kind::Foreign)
    }

    /// The device is part of the key, since a destroyed context's handle may return on another.
    fn foreign(&self, device: &'static Device, handle: Handle) -> Context {
        let mut known = self.lock();
        let same = |c: &Context| c.0.handle == handle && c.ordinal() == device.ordinal;
        known.iter().copied().find(same).unwrap_or_else(|| {
            let context = Context::new(device, handle, Kind::Foreign, handle);
            known.push(context);
            context
        })
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Context>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Puts back the thread's earlier context when dropped.
#[must_use]
pub(crate) struct Bound<'a> {
    driver: &'a Driver,
    previous: Option<Handle>,
}

impl Drop for Bound<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            // SAFETY: it was current on this thread when the guard was made.
            unsafe { self.driver.unbind(previous) };
        }
    }
}

impl Driver {
    /// Makes the context current on this thread. Returns the `CUcontext` that it replaced, which
    /// may be null, or `None` if it was current already.
    ///
    /// # Safety
    ///
    /// The context is live.
    #[inline]
    pub unsafe fn bind(&self, context: Context) -> Result<Option<usize>> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.switch_to(context.driver_handle()) }
    }

    /// The thread's current context, in the form that [`unbind`](Self::unbind) restores.
    pub fn binding(&self) -> Result<usize> {
        self.current()
    }

    /// Undoes [`bind`](Self::bind).
    ///
    /// # Safety
    ///
    /// `previous` came from this thread's latest `bind` or `binding` that is not yet undone.
    #[inline]
    pub unsafe fn unbind(&self, previous: usize) {
        // SAFETY: it is null or was current here. This fails only if that context or the driver
        // has gone since, and then there is nothing to go back to.
        let _ = unsafe { self.api.cuCtxSetCurrent(previous) };
    }

    #[inline]
    pub(crate) fn current(&self) -> Result<Handle> {
        // SAFETY: the call only writes its output.
        self.output(|current| unsafe { self.api.cuCtxGetCurrent(current) })
    }

    /// `handle` must be a live `CUcontext`.
    #[inline]
    unsafe fn switch_to(&self, handle: Handle) -> Result<Option<Handle>> {
        let previous = self.current()?;
        if previous == handle {
            return Ok(None);
        }
        // SAFETY: the context is live. Only the top of the thread's context stack is replaced.
        self.check(unsafe { self.api.cuCtxSetCurrent(handle) })?;
        Ok(Some(previous))
    }

    /// Binds `context`, which must be live, until the guard is dropped.
    #[inline]
    pub(crate) unsafe fn enter(&self, context: Context) -> Result<Bound<'_>> {
        // SAFETY: the context is live.
        Ok(Bound { driver: self, previous: unsafe { self.bind(context) }? })
    }

    /// Makes a call that should need no context, and binds `context`, which must be live, only if
    /// the driver turns out to want one.
    #[inline]
    pub(crate) unsafe fn on_object(
        &self,
        context: Context,
        mut call: impl FnMut() -> Status,
    ) -> Status {
        let status = call();
        if status.code != code::INVALID_CONTEXT {
            return status;
        }
        // SAFETY: the context is live.
        unsafe { self.repeat_in(context, status, call) }
    }

    /// [`on_object`](Self::on_object) for a stream, which must be live. A default stream's context
    /// is bound at once, or the call would succeed on some other context's stream.
    #[inline]
    pub(crate) unsafe fn on_stream(
        &self,
        stream: Stream,
        mut call: impl FnMut() -> Status,
    ) -> Result<Status> {
        // SAFETY: a live stream's context is live.
        unsafe {
            if stream.is_default() {
                let _bound = self.enter(stream.context)?;
                Ok(call())
            } else {
                Ok(self.on_object(stream.context, call))
            }
        }
    }

    /// A checked [`on_stream`](Self::on_stream) for the calls whose cost is counted in nanoseconds:
    /// all but success on a created stream is out of line.
    #[inline(always)]
    pub(crate) unsafe fn on_hot_stream(
        &self,
        stream: Stream,
        mut call: impl FnMut() -> Status,
    ) -> Result<()> {
        #[cold]
        #[inline(never)]
        unsafe fn otherwise(
            driver: &Driver,
            stream: Stream,
            first: Option<Status>,
            call: impl FnMut() -> Status,
        ) -> Result<()> {
            // SAFETY: the stream is live, so its context is.
            driver.check(unsafe {
                match first {
                    None => driver.on_stream(stream, call)?,
                    Some(first) if first.code == code::INVALID_CONTEXT => {
                        driver.repeat_in(stream.context, first, call)
                    }
                    Some(first) => first,
                }
            })
        }
        match (!stream.is_default()).then(&mut call) {
            Some(status) if status.code == code::SUCCESS => Ok(()),
            // SAFETY: the stream is live.
            first => unsafe { otherwise(self, stream, first, call) },
        }
    }

    /// [`on_object`](Self::on_object) for a call that any context would serve.
    #[inline]
    pub(crate) fn on_thread(&self, mut call: impl FnMut() -> Status) -> Status {
        let status = call();
        if status.code == code::INVALID_CONTEXT
            && let Some(context) = self.open_contexts().next()
        {
            // SAFETY: primary contexts are never released.
            return unsafe { self.repeat_in(context, status, call) };
        }
        status
    }

    /// Repeats a call with `context`, which must be live, bound. If that cannot be, the first
    /// answer stands.
    #[cold]
    #[inline(never)]
    unsafe fn repeat_in(
        &self,
        context: Context,
        first: Status,
        mut call: impl FnMut() -> Status,
    ) -> Status {
        // SAFETY: the context is live.
        match unsafe { self.enter(context) } {
            Ok(_bound) => call(),
            Err(_) => first,
        }
    }

    fn open_contexts(&self) -> impl Iterator<Item = Context> {
        self.devices.iter().filter_map(Device::opened)
    }

    /// The value that stands for `handle`, which must be a live `CUcontext`. It creates no context.
    pub(crate) unsafe fn identify(&self, handle: Handle) -> Result<Context> {
        let primary = self.open_contexts().find(|primary| primary.0.handle == handle);
        if let Some(ours) = primary.or_else(|| self.contexts.partition(handle)) {
            return Ok(ours);
        }

        // SAFETY: the context is live, and the second call only writes its output.
        let device = self.device_with_handle(unsafe {
            let _bound = Bound { driver: self, previous: self.switch_to(handle)? };
            self.output(|device| self.api.cuCtxGetDevice(device))?
        })?;

        // Only retaining a primary context tells its handle, and that would create an inactive one.
        // SAFETY: the device is the driver's, and the call only writes its outputs.
        let active = self.output(|active| unsafe {
            self.api.cuDevicePrimaryCtxGetState(device.handle, &mut 0, active)
        })?;
        if active != 0 {
            let primary = self.primary(device)?;
            if primary.0.handle == handle {
                return Ok(primary);
            }
        }
        Ok(self.contexts.foreign(device, handle))
    }
}
