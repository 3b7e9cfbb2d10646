//! Default streams, the current stream and the current device.

use std::cell::RefCell;
use std::marker::PhantomData;

use crate::api::pools::StreamInner;
use crate::api::{Owner, thread_cache};
use crate::base::{Arc, Call, Lease, Weak};
use crate::driver::StreamHandle;
use crate::{Device, Result, Runtime, Stream, StreamKind};

/// A thread's current device in one runtime. It keeps nothing alive, and a partition that is gone
/// falls back to its device.
struct CurrentDevice {
    /// The serial of the runtime.
    runtime: u64,
    owner: Weak<Owner>,
    ordinal: usize,
}

thread_local! {
    static CURRENT_DEVICES: RefCell<Vec<CurrentDevice>> = const { RefCell::new(Vec::new()) };
}

/// Sets this thread's current device in the runtime with that serial, and returns the previous one.
fn swap_device(runtime: u64, device: Option<CurrentDevice>) -> Option<CurrentDevice> {
    let previous = CURRENT_DEVICES.try_with(|devices| {
        let mut devices = devices.borrow_mut();
        let index = devices.iter().position(|current| current.runtime == runtime);
        let previous = index.map(|index| devices.swap_remove(index));
        devices.extend(device);
        previous
    });
    previous.ok().flatten()
}

impl Runtime {
    /// This thread's current device: device 0 until another is set.
    ///
    /// It is this library's own notion. The thread's CUDA context is neither read nor changed.
    pub fn current_device(&self) -> Result<Device> {
        let runtime = self.shared().serial;
        let current = CURRENT_DEVICES.try_with(|devices| {
            let devices = devices.borrow();
            let current = devices.iter().find(|current| current.runtime == runtime)?;
            Some((current.owner.upgrade(), current.ordinal))
        });
        match current.ok().flatten().unwrap_or((None, 0)) {
            (Some(owner), ordinal) => Ok(Device { owner, ordinal }),
            (None, ordinal) => self.device(ordinal),
        }
    }

    /// This thread's current stream on its current device.
    #[track_caller]
    pub fn current_stream(&self) -> Result<Stream> {
        self.current_device()?.current_stream()
    }
}

impl Device {
    /// The legacy default stream, whose raw handle is 0. It waits for all blocking streams, and
    /// they for it. It cannot capture, but [`GraphCache`](crate::GraphCache) serves it.
    ///
    /// # Errors
    ///
    /// On a partition or on OpenCL, which have none.
    #[track_caller]
    pub fn default_stream(&self) -> Result<Stream> {
        let slot = &self.inner().default_stream;
        let call = Call::new("default_stream");
        self.get_or_keep(slot, || self.new_default_stream(call, StreamKind::Default))
    }

    fn new_default_stream(&self, call: Call, kind: StreamKind) -> Result<Lease<StreamInner>> {
        self.driver().check_callable(call.op)?;
        let handle =
            StreamHandle::default(call.op, self.context(), kind == StreamKind::PerThreadDefault)?;
        Ok(self.pools().add(handle).lease(kind, None, call.location))
    }

    /// This thread's own default stream, whose raw handle is 2. It is a blocking stream.
    ///
    /// That handle means a different stream on each thread, so using the result from another thread
    /// is an error.
    #[track_caller]
    pub fn per_thread_stream(&self) -> Result<Stream> {
        let call = Call::new("per_thread_stream");
        let pools = self.pools();
        self.driver().check_callable(call.op)?;
        let known = thread_cache::with(call.op, pools, |cache| cache.per_thread_default.clone())?;
        if let Some(stream) = known {
            return Ok(self.wrap(stream));
        }
        let new = self.new_default_stream(call, StreamKind::PerThreadDefault)?;
        // An observer of the new stream may have asked for one too.
        let kept = thread_cache::with(call.op, pools, |cache| {
            cache.per_thread_default.get_or_insert(new.clone()).clone()
        })?;
        Ok(self.wrap(kept))
    }

    /// This thread's current stream on this device: the default stream until another is set.
    /// Where there is no default stream, it fails until then.
    #[track_caller]
    pub fn current_stream(&self) -> Result<Stream> {
        match thread_cache::existing(self.pools(), |cache| cache.current.clone()).flatten() {
            Some(stream) => Ok(stream),
            None => self.default_stream(),
        }
    }

    /// Makes it this thread's current device.
    pub fn set_current(&self) {
        self.swap_in();
    }

    fn swap_in(&self) -> Option<CurrentDevice> {
        let runtime = self.shared().serial;
        let owner = Arc::downgrade(&self.owner);
        swap_device(runtime, Some(CurrentDevice { runtime, owner, ordinal: self.ordinal }))
    }

    /// Makes it this thread's current device until the guard drops. Guards nest.
    pub fn enter(&self) -> DeviceGuard {
        DeviceGuard {
            runtime: self.shared().serial,
            previous: self.swap_in(),
            _thread: PhantomData,
        }
    }

    /// Runs `body` with it as the current device. Use this form in async code, where a guard held
    /// across an `await` would leak into other tasks.
    pub fn with_current<R>(&self, body: impl FnOnce() -> R) -> R {
        let _guard = self.enter();
        body()
    }
}

impl Stream {
    /// Makes it this thread's current stream on its device, and holds it until another is set or
    /// the thread exits. The current device stays as it is.
    ///
    /// # Errors
    ///
    /// If it is another thread's per-thread default stream.
    pub fn set_current(&self) -> Result<()> {
        self.swap_in("set_current").map(drop)
    }

    fn swap_in(&self, op: &'static str) -> Result<Option<Stream>> {
        self.state().check_usable(op)?;
        // `None` means the default stream, and unlike a handle it keeps no runtime alive.
        let stream = (!self.state().is_legacy()).then(|| self.clone());
        thread_cache::with(op, &self.inner.pools, |cache| {
            std::mem::replace(&mut cache.current, stream)
        })
    }

    /// Makes it the current stream, and its device the current device, until the guard drops.
    /// Guards nest.
    ///
    /// # Errors
    ///
    /// As [`set_current`](Self::set_current).
    pub fn enter(&self) -> Result<StreamGuard> {
        let previous = self.swap_in("enter")?;
        let device = self.device();
        Ok(StreamGuard { previous, _device_guard: Some(device.enter()), device })
    }

    /// Runs `body` as under [`enter`](Self::enter). Use this form in async code, where a guard held
    /// across an `await` would leak into other tasks.
    pub fn with_current<R>(&self, body: impl FnOnce() -> R) -> Result<R> {
        let _guard = self.enter()?;
        Ok(body())
    }

    /// If `outer` is the current stream, makes this one current until the guard drops.
    pub(crate) fn stand_in_for(&self, outer: &Stream) -> Result<Option<StreamGuard>> {
        let current = thread_cache::existing(&outer.inner.pools, |cache| {
            cache.current.as_ref().map(Stream::id)
        });
        let is_current = match current.flatten() {
            Some(id) => id == outer.id(),
            None => outer.state().is_legacy(),
        };
        if !is_current {
            return Ok(None);
        }
        let previous = self.swap_in("GraphCache::run")?;
        let device = self.device();
        Ok(Some(StreamGuard { previous, _device_guard: None, device }))
    }
}

/// Restores the current device when dropped. See [`Device::enter`].
#[must_use = "the device is current only until the guard is dropped"]
pub struct DeviceGuard {
    runtime: u64,
    previous: Option<CurrentDevice>,
    _thread: PhantomData<*const ()>,
}

impl Drop for DeviceGuard {
    fn drop(&mut self) {
        swap_device(self.runtime, self.previous.take());
    }
}

/// Restores the current stream and device when dropped. See [`Stream::enter`].
#[must_use = "the stream is current only until the guard is dropped"]
pub struct StreamGuard {
    previous: Option<Stream>,
    /// Its type also keeps this guard on its thread.
    _device_guard: Option<DeviceGuard>,
    device: Device,
}

impl Drop for StreamGuard {
    fn drop(&mut self) {
        // The stream that was current is dropped with the guard, after the cache's borrow has ended.
        thread_cache::existing(self.device.pools(), |cache| {
            std::mem::swap(&mut cache.current, &mut self.previous)
        });
    }
}

opaque_debug!(DeviceGuard, StreamGuard);
