//! Default streams, the current stream and the current device.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::panic::Location;

use super::{Origin, Slot, front};
use crate::backend::RawStream;
use crate::runtime::Anchor;
use crate::shared::WeakRef;
use crate::{Device, Error, ErrorKind, Result, Runtime, Stream, StreamKind};

/// It keeps nothing alive. A partition that is gone falls back to its device.
struct CurrentDevice {
    runtime: u64,
    anchor: WeakRef<Anchor>,
    ordinal: usize,
}

thread_local! {
    static DEVICES: RefCell<Vec<CurrentDevice>> = const { RefCell::new(Vec::new()) };
}

fn swap_device(runtime: u64, device: Option<CurrentDevice>) -> Option<CurrentDevice> {
    let swap = |devices: &RefCell<Vec<CurrentDevice>>| {
        let mut devices = devices.borrow_mut();
        let previous = devices.iter().position(|current| current.runtime == runtime);
        let previous = previous.map(|index| devices.swap_remove(index));
        devices.extend(device);
        previous
    };
    DEVICES.try_with(swap).ok().flatten()
}

impl Runtime {
    /// This thread's current device: device 0 until another is set.
    ///
    /// It is this library's own notion. The thread's CUDA context is neither read nor changed.
    #[inline]
    pub fn current_device(&self) -> Result<Device> {
        let runtime = self.engine().serial;
        let read = |devices: &RefCell<Vec<CurrentDevice>>| {
            let devices = devices.borrow();
            let current = devices.iter().find(|current| current.runtime == runtime)?;
            Some((current.anchor.upgrade(), current.ordinal))
        };
        match DEVICES.try_with(read).ok().flatten().unwrap_or((None, 0)) {
            (Some(anchor), ordinal) => Ok(Device { anchor, ordinal }),
            (None, ordinal) => self.device(ordinal),
        }
    }

    /// This thread's current stream on its current device.
    #[inline]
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
    /// On a partition, which has none.
    #[inline]
    #[track_caller]
    pub fn default_stream(&self) -> Result<Stream> {
        match self.home().default_stream.get() {
            Some(slot) => Ok(self.wrap(slot.clone())),
            None => self.first_default_stream(Location::caller()),
        }
    }

    #[cold]
    fn first_default_stream(&self, location: &'static Location<'static>) -> Result<Stream> {
        self.check_default_streams("default_stream")?;
        let slot = Slot::new(self.state(), RawStream::NULL, Origin::Legacy, 0, true);
        let slot = slot.occupy(StreamKind::Default, None, location);
        Ok(self.wrap(self.keep_for_good(&self.home().default_stream, slot)))
    }

    fn check_default_streams(&self, op: &'static str) -> Result<()> {
        self.engine().admit(op)?;
        if self.state().info.default_streams {
            return Ok(());
        }
        let message = "this device or partition has no default stream";
        Err(Error::new(ErrorKind::Unsupported, op, message)
            .with_help("take one with `Device::stream`; `Stream::set_current` makes it current"))
    }

    /// This thread's own default stream, whose raw handle is 2. It is a blocking stream.
    ///
    /// That handle means a different stream on each thread, so using the result from another thread
    /// is an error.
    #[track_caller]
    pub fn per_thread_stream(&self) -> Result<Stream> {
        const OP: &str = "per_thread_stream";
        self.check_default_streams(OP)?;
        let state = self.state();
        if let Some(slot) = front::with(OP, state, |front| front.per_thread_default.clone())? {
            return Ok(self.wrap(slot));
        }
        let origin = Origin::PerThread(crate::thread::token());
        let slot = Slot::new(state, RawStream::PER_THREAD, origin, 0, true);
        let slot = slot.occupy(StreamKind::PerThreadDefault, None, Location::caller());
        let kept =
            front::with(OP, state, |f| f.per_thread_default.get_or_insert(slot.clone()).clone());
        Ok(self.wrap(kept?))
    }

    /// This thread's current stream on this device: the default stream until another is set.
    #[inline]
    #[track_caller]
    pub fn current_stream(&self) -> Result<Stream> {
        match front::existing(self.state(), |front| front.current.clone()).flatten() {
            Some(stream) => Ok(stream),
            None => self.default_stream(),
        }
    }

    /// Makes it this thread's current device.
    pub fn set_current(&self) {
        self.swap_in();
    }

    fn swap_in(&self) -> Option<CurrentDevice> {
        let runtime = self.engine().serial;
        let anchor = self.anchor.downgrade();
        swap_device(runtime, Some(CurrentDevice { runtime, anchor, ordinal: self.ordinal }))
    }

    /// Makes it this thread's current device until the guard drops. Guards nest.
    pub fn enter(&self) -> DeviceGuard {
        DeviceGuard {
            runtime: self.engine().serial,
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

    #[inline]
    fn swap_in(&self, op: &'static str) -> Result<Option<Stream>> {
        self.slot.admit(op)?;
        // The default stream is what `None` means, and that keeps no runtime alive.
        let stream = (!self.slot.is_legacy()).then(|| self.clone());
        front::with(op, &self.slot.device, |front| std::mem::replace(&mut front.current, stream))
    }

    /// Makes it the current stream, and its device the current device, until the guard drops.
    /// Guards nest.
    ///
    /// # Errors
    ///
    /// As [`set_current`](Self::set_current).
    #[inline]
    pub fn enter(&self) -> Result<StreamGuard> {
        let previous = self.swap_in("enter")?;
        let device = self.device();
        Ok(StreamGuard {
            previous,
            _device_guard: Some(device.enter()),
            device,
            _thread: PhantomData,
        })
    }

    /// Runs `body` as under [`enter`](Self::enter). Use this form in async code, where a guard held
    /// across an `await` would leak into other tasks.
    pub fn with_current<R>(&self, body: impl FnOnce() -> R) -> Result<R> {
        let _guard = self.enter()?;
        Ok(body())
    }

    /// If `outer` is the current stream, makes this one current until the guard drops.
    pub(crate) fn stand_in_for(&self, outer: &Stream) -> Result<Option<StreamGuard>> {
        let current = front::existing(&outer.slot.device, |f| f.current.as_ref().map(Stream::id));
        if !current.flatten().map_or(outer.slot.is_legacy(), |id| id == outer.id()) {
            return Ok(None);
        }
        let previous = self.swap_in("GraphCache::run")?;
        let device = self.device();
        Ok(Some(StreamGuard { previous, _device_guard: None, device, _thread: PhantomData }))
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
    #[inline]
    fn drop(&mut self) {
        swap_device(self.runtime, self.previous.take());
    }
}

/// Restores the current stream and device when dropped. See [`Stream::enter`].
#[must_use = "the stream is current only until the guard is dropped"]
pub struct StreamGuard {
    previous: Option<Stream>,
    _device_guard: Option<DeviceGuard>,
    device: Device,
    _thread: PhantomData<*const ()>,
}

impl Drop for StreamGuard {
    #[inline]
    fn drop(&mut self) {
        // The stream that was current leaves with the guard, outside the front's borrow.
        front::existing(self.device.state(), |f| {
            std::mem::swap(&mut f.current, &mut self.previous)
        });
    }
}

opaque_debug!(DeviceGuard, StreamGuard);
