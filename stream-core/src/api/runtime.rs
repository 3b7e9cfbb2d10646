//! The runtime: a backend with its devices.

use std::fmt;
use std::sync::OnceLock;

use super::device::DeviceInner;
use super::pools::{Pools, StreamInner};
use super::stream::Borrowed;
use super::{Lifetime, Owner, thread_cache};
use crate::backend::Backend;
use crate::base::{Arc, Mutex, WeakList, switch_is_on};
use crate::driver::{Context, Driver};
use crate::hub::Printing;
use crate::memory::PinnedCache;
use crate::queue::RuntimeShared;
use crate::sink::Recordings;
use crate::{Device, Error, ErrorKind, Limits, Result, Runtime, StreamId, StreamKind};

/// What a runtime holds for its users. It is dropped with the user's last handle, and then waits for
/// the device to finish with all that was dropped.
pub(super) struct RuntimeInner {
    shared: Arc<RuntimeShared>,
    recordings: Arc<Recordings>,
    /// By ordinal, each opened on first use.
    pub(super) devices: Box<[OnceLock<DeviceInner>]>,
    /// The owners of its partitions and foreign contexts.
    pub(super) contexts: WeakList<Owner>,
    pub(super) borrowed: Mutex<Borrowed>,
    lifetime: Lifetime,
}

impl Runtime {
    /// The process's CUDA runtime. The first call loads the driver; no toolkit is needed.
    ///
    /// With `STREAM_CORE_CHECK=1` in the environment the checker is on, and prints each finding to
    /// standard error as it is made.
    ///
    /// # Errors
    ///
    /// If there is no driver, only a stub, one older than CUDA 12.0, or no device. The error says
    /// which, and what to do.
    #[cfg(feature = "cuda")]
    pub fn cuda() -> Result<Self> {
        static RUNTIME: OnceLock<Runtime> = OnceLock::new();
        let runtime = match RUNTIME.get() {
            Some(runtime) => runtime,
            None => {
                let backend = backend_cuda::Driver::load()?;
                RUNTIME.get_or_init(|| Self::open(backend, Lifetime::Process))
            }
        };
        runtime.shared().driver.check_callable("Runtime::cuda")?;
        Ok(runtime.clone())
    }

    /// The process's runtime on the best OpenCL platform: the first with a GPU or an accelerator, or
    /// else the first with a CPU. The first call loads the system's OpenCL.
    ///
    /// Its devices are those of the platform that have shared virtual memory, with CPUs last.
    /// `STREAM_CORE_CHECK=1` turns the checker on, as on CUDA.
    ///
    /// # Errors
    ///
    /// If there is no loader, no driver, no device, or none with shared virtual memory. The error
    /// says which, and what to install.
    ///
    #[doc = include_str!("opencl.md")]
    #[cfg(feature = "opencl")]
    pub fn opencl() -> Result<Self> {
        static BEST: OnceLock<Runtime> = OnceLock::new();
        let runtime = match BEST.get() {
            Some(runtime) => runtime,
            None => {
                let best = Self::opencl_platform("")?;
                BEST.get_or_init(|| best)
            }
        };
        runtime.shared().driver.check_callable("Runtime::opencl")?;
        Ok(runtime.clone())
    }

    /// [`opencl`](Self::opencl), among the platforms whose name or vendor has each word of `name`,
    /// in any case, such as `"intel"` or `"PoCL"`. Each platform has one runtime.
    ///
    /// # Errors
    ///
    /// Also if no platform has such a name. The error lists those that are installed.
    #[cfg(feature = "opencl")]
    pub fn opencl_platform(name: &str) -> Result<Self> {
        // Some loaders and drivers fail if two threads start them at once.
        static OPEN: Mutex<Vec<(usize, Runtime)>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock();
        if let Some((_, first)) = open.first() {
            first.shared().driver.check_callable("Runtime::opencl")?;
        }
        let installed = backend_opencl::Installed::find(name)?;
        let id = installed.id;
        if let Some((_, runtime)) = open.iter().find(|(known, _)| *known == id) {
            return Ok(runtime.clone());
        }
        let runtime = Self::open(backend_opencl::Platform::open(installed)?, Lifetime::Process);
        open.push((id, runtime.clone()));
        Ok(runtime)
    }

    /// A runtime on a backend from another crate. See [`backend`](crate::backend).
    pub fn with_backend(backend: impl Backend) -> Self {
        Self::open(backend, Lifetime::Handles)
    }

    pub(crate) fn open(backend: impl Backend, lifetime: Lifetime) -> Self {
        let driver = Arc::new(Driver::new(backend));
        let devices =
            (0..driver.device_count().min(StreamId::DEVICES)).map(|_| OnceLock::new()).collect();
        let shared = Arc::new(RuntimeShared::new(driver));
        if shared.driver.runs_twins {
            shared.hub.enable_checker();
        } else if switch_is_on("STREAM_CORE_CHECK") {
            shared.hub.set_printing(Printing::AtOnce);
            shared.hub.enable_checker();
        } else {
            shared.hub.set_printing(Printing::Soon);
        }
        let runtime = RuntimeInner {
            shared,
            recordings: Arc::default(),
            devices,
            contexts: WeakList::default(),
            borrowed: Mutex::default(),
            lifetime,
        };
        Self { owner: Arc::new(Owner::Runtime(runtime)) }
    }

    pub(crate) fn shared(&self) -> &Arc<RuntimeShared> {
        &self.owner.runtime().shared
    }

    /// The devices that are open, and their partitions and foreign contexts.
    pub(super) fn open_devices(&self) -> Vec<Device> {
        let RuntimeInner { devices, contexts, .. } = self.owner.runtime();
        let mut open = Vec::new();
        for ordinal in (0..devices.len()).filter(|&ordinal| devices[ordinal].get().is_some()) {
            open.push(Device { owner: self.owner.clone(), ordinal });
        }
        for owner in contexts.alive() {
            if let Owner::Context { parent, .. } = &*owner {
                open.push(Device { ordinal: parent.ordinal, owner });
            }
        }
        open
    }

    /// The first stream that is `wanted`, held or not, with its device.
    pub(super) fn find_stream(
        &self,
        wanted: impl Fn(&StreamInner) -> bool,
    ) -> Option<(Device, Arc<StreamInner>)> {
        self.open_devices().into_iter().find_map(|device| {
            let stream =
                device.pools().streams.alive().into_iter().find(|stream| wanted(stream))?;
            Some((device, stream))
        })
    }

    /// The backend's name: `"cuda"`, `"opencl"`, `"mock"`, or another crate's.
    pub fn backend_name(&self) -> &'static str {
        self.shared().driver.name()
    }

    /// Whether work is simulated: host twins run, device closures do not, and time is virtual.
    pub fn is_simulated(&self) -> bool {
        self.shared().driver.runs_twins
    }

    /// How many devices there are.
    pub fn device_count(&self) -> usize {
        self.owner.runtime().devices.len()
    }

    /// The device with this ordinal, opened on first use. On CUDA that is its primary context,
    /// which cudarc, PyTorch and the CUDA runtime use too.
    ///
    /// # Errors
    ///
    /// If there is no such device.
    pub fn device(&self, ordinal: usize) -> Result<Device> {
        if self.owner.runtime().devices.get(ordinal).is_none_or(|device| device.get().is_none()) {
            self.open_device(ordinal)?;
        }
        Ok(Device { owner: self.owner.clone(), ordinal })
    }

    fn open_device(&self, ordinal: usize) -> Result<()> {
        let RuntimeInner { shared, recordings, devices, lifetime, .. } = self.owner.runtime();
        shared.driver.check_callable("device")?;
        let Some(device) = devices.get(ordinal) else {
            let message =
                format!("there is no device {ordinal}: the runtime has {}", devices.len());
            return Err(Error::new(ErrorKind::NoDevice, "device", message));
        };
        let context = Context::open(&shared.driver, ordinal)?;
        let pinned = PinnedCache::new(shared, &context);
        device.get_or_init(|| {
            let owner = Arc::downgrade(&self.owner);
            DeviceInner::new(Pools::new(context, pinned, recordings.clone(), owner, *lifetime))
        });
        Ok(())
    }

    /// The limits in force.
    pub fn limits(&self) -> Limits {
        self.shared().limits.get()
    }

    /// Replaces the limits. What already exists is left alone.
    ///
    /// # Errors
    ///
    /// If one is out of range, or `shared_streams` would change after one was handed out.
    pub fn set_limits(&self, limits: Limits) -> Result<()> {
        let is_shared = |stream: &StreamInner| {
            stream.state.id().kind() == StreamKind::Shared && stream.is_held()
        };
        if limits.shared_streams != self.limits().shared_streams
            && self.find_stream(is_shared).is_some()
        {
            return Err(Error::invalid("set_limits", "shared streams are already in use")
                .with_help("set `shared_streams` before the first call of `shared_stream`"));
        }
        self.shared().limits.set(limits)
    }
}

impl Drop for RuntimeInner {
    fn drop(&mut self) {
        let shared = &self.shared;
        let devices = std::mem::take(&mut self.devices);
        if shared.driver.has_forked() {
            return std::mem::forget(devices);
        }
        *self.borrowed.get_mut() = Borrowed::default();
        drop(devices);
        thread_cache::forget_closed();
        shared.driver.close();
        shared.poller.close();
        if shared.may_release() {
            shared.drain();
        } else {
            // The last handle was dropped in a callback, an operation or a release. No later call
            // will come.
            let shared = shared.clone();
            _ = std::thread::Builder::new().spawn(move || shared.drain());
        }
        // Nobody can take a finding from now on, and a buffer that is still alive may yet make one.
        shared.hub.set_printing(Printing::AtOnce);
    }
}

impl PartialEq for Runtime {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.owner, &other.owner)
    }
}

impl Eq for Runtime {}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime")
            .field("backend", &self.backend_name())
            .field("devices", &self.device_count())
            .finish()
    }
}
