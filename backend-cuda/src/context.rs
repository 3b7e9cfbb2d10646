//! Making a context current for the length of a call.

use stream_core_types::{Devices as _, RawContext, RawStream, Result};

use crate::Driver;
use crate::handles::Context;
use crate::sys::table::Status;
use crate::sys::{Handle, code, is_default_stream};

impl Driver {
    /// The `CUcontext` that `bind` makes current. For a partition that is its
    /// device's primary context.
    ///
    /// # Safety
    ///
    /// The context is live.
    pub unsafe fn bound_handle(context: RawContext) -> usize {
        // SAFETY: the context is live.
        unsafe { Context::of(context) }.bound
    }

    /// The thread's current `CUcontext`, which may be null.
    #[inline]
    pub(crate) fn current(&self) -> Result<usize> {
        // SAFETY: the call only writes its output.
        self.output(|current| unsafe { self.api.cuCtxGetCurrent(current) })
    }

    /// Makes `handle`, a live `CUcontext`, current. Returns the one that it replaced, which may be
    /// null, or `None` if it was current already.
    #[inline]
    pub(crate) unsafe fn switch_to(&self, handle: Handle) -> Result<Option<Handle>> {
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
    pub(crate) unsafe fn enter(&self, context: RawContext) -> Result<impl Sized + '_> {
        // SAFETY: the context is live, and so is the one that is bound for it.
        unsafe { self.enter_handle(Context::of(context).bound) }
    }

    /// [`enter`](Self::enter) for a live `CUcontext`.
    #[inline]
    unsafe fn enter_handle(&self, handle: Handle) -> Result<impl Sized + '_> {
        // SAFETY: the context is live, and `previous` was current when the guard was made.
        unsafe {
            let unbind = |previous| self.unbind(previous);
            Ok(self.switch_to(handle)?.map(|previous| scopeguard::guard(previous, unbind)))
        }
    }

    /// Makes a call that should need no context, and binds `context`, which must be live, only if
    /// the driver turns out to want one.
    #[inline]
    pub(crate) unsafe fn on_object(
        &self,
        context: RawContext,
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
        stream: RawStream,
        mut call: impl FnMut() -> Status,
    ) -> Result<Status> {
        // SAFETY: a live stream's context is live.
        unsafe {
            if is_default_stream(stream.handle) {
                let _bound = self.enter(stream.context)?;
                Ok(call())
            } else {
                Ok(self.on_object(stream.context, call))
            }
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
            return unsafe { self.repeat_in(context.raw(), status, call) };
        }
        status
    }

    /// Repeats a call with `context`, which must be live, bound. If binding fails, it returns
    /// `first`, the status of the first attempt.
    #[cold]
    unsafe fn repeat_in(
        &self,
        context: RawContext,
        first: Status,
        mut call: impl FnMut() -> Status,
    ) -> Status {
        // SAFETY: the context is live.
        match unsafe { self.enter(context) } {
            Ok(_bound) => call(),
            Err(_) => first,
        }
    }

    fn open_contexts(&self) -> impl Iterator<Item = &'static Context> {
        self.devices.iter().filter_map(|device| device.primary.get().copied())
    }

    /// The [`Context`] for `handle`, which must be a live `CUcontext`. It makes the driver create
    /// no context.
    pub(crate) unsafe fn identify(&self, handle: Handle) -> Result<&'static Context> {
        let primary = self.open_contexts().find(|primary| primary.reported == handle);
        let is_this_partition = |known: &Context| known.is_partition() && known.reported == handle;
        if let Some(ours) = primary.or_else(|| self.contexts.find(is_this_partition)) {
            return Ok(ours);
        }

        // SAFETY: the context is live, and the second call only writes its output.
        let device = self.device_with_handle(unsafe {
            let _bound = self.enter_handle(handle)?;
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
            if primary.reported == handle {
                return Ok(primary);
            }
        }
        Ok(self.contexts.foreign(device, handle))
    }
}
