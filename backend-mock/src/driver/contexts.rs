//! Devices, contexts and partitions.

use stream_core_types::{DeviceInfo, RawContext, Result};

use crate::{Call, Driver};

impl Driver {
    /// Describes a device's primary context.
    pub fn open_device(&self, ordinal: usize) -> Result<DeviceInfo> {
        self.call(Call::OpenDevice, |state| state.open_device(ordinal))
    }

    /// Creates another context on a device, with its own events and default streams. It does not
    /// become current.
    pub fn create_context(&self, ordinal: usize) -> Result<RawContext> {
        self.call(Call::CreateContext, |state| state.create_context(ordinal))
    }

    /// Splits a context into a partition of `count` multiprocessors, rounded up to a multiple of
    /// 8, and one of the rest. They use the context's events, and only non-blocking streams.
    pub fn split(&self, context: RawContext, count: u32) -> Result<[DeviceInfo; 2]> {
        self.call(Call::Split, |state| state.split(context, count))
    }

    /// Destroys a partition or a created context. It is refused while that has streams.
    pub fn destroy_context(&self, context: RawContext) -> Result<()> {
        self.destroy(Call::DestroyContext, |state| state.destroy_context(context))
    }

    /// Waits for the work queued so far in a context and its partitions. It breaks any capture
    /// there, whatever the modes.
    pub fn synchronize_context(&self, context: RawContext) -> Result<()> {
        self.synchronize(Call::SynchronizeContext, |state| state.context_target(context))
    }

    /// This thread's current context; at first it has none. It is not counted as a call.
    pub fn current_context(&self) -> Option<RawContext> {
        self.mock.world.lock().threads.current().context
    }

    /// Makes a context current on this thread, and returns the one that was.
    pub fn bind(&self, context: RawContext) -> Result<Option<RawContext>> {
        self.call(Call::Bind, |state| {
            state.device_of(context)?;
            Ok(state.threads.change(|thread| thread.context = Some(context)).context)
        })
    }

    /// Makes current again what [`bind`](Self::bind) returned.
    pub fn unbind(&self, previous: Option<RawContext>) {
        self.infallible(Call::Unbind, |state| {
            state.threads.change(|thread| thread.context = previous);
        });
    }
}
