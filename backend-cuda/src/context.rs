//! Making a context current for the length of a call.

use crate::handles::Device;
use crate::sys::table::Status;
use crate::sys::{Handle, code};
use crate::{Context, Driver, Result, Stream};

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

    /// [`on_stream`](Self::on_stream) followed by [`check`](Self::check), for the hottest calls.
    /// Only a successful call on a non-default stream is inlined.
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

    /// Makes a call that concerns only this thread. If the driver demands a current context, the
    /// call is repeated with any open device's context bound.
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

    /// Repeats a call with `context`, which must be live, bound. If binding fails, it returns
    /// `first`, the status of the first attempt.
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

    /// The [`Context`] for `handle`, which must be a live `CUcontext`. It makes the driver create
    /// no context.
    pub(crate) unsafe fn identify(&self, handle: Handle) -> Result<Context> {
        let primary = self.open_contexts().find(|primary| primary.reported_handle() == handle);
        if let Some(ours) = primary.or_else(|| self.contexts.partition(handle)) {
            return Ok(ours);
        }

        // SAFETY: the context is live, and the second call only writes its output.
        let device = self.device_with_handle(unsafe {
            let _bound = Bound { driver: self, previous: self.switch_to(handle)? };
            self.output(|device| self.api.cuCtxGetDevice(device))?
        })?;

        // The only way to learn a primary context's handle is to retain it, which would create the
        // context if it were inactive. So ask first whether it is active.
        // SAFETY: the device is the driver's, and the call only writes its outputs.
        let active = self.output(|active| unsafe {
            self.api.cuDevicePrimaryCtxGetState(device.handle, &mut 0, active)
        })?;
        if active != 0 {
            let primary = self.primary(device)?;
            if primary.reported_handle() == handle {
                return Ok(primary);
            }
        }
        Ok(self.contexts.foreign(device, handle))
    }
}
