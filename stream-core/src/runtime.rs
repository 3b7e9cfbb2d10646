//! The runtime: a backend with its devices.

use std::fmt;
use std::sync::OnceLock;

use crate::backend::{Backend, Devices as _, Dispatch};
use crate::device::{DeviceState, Home, Role};
use crate::engine::Engine;
use crate::shared::Ref;
use crate::stream::{Borrowed, front};
use crate::sync::{Mutex, Ordering};
use crate::{Device, Error, ErrorKind, Limits, Result, StreamId};

/// A backend with its devices and pools.
///
/// It is a cheap handle, and its devices and streams keep it alive. It never falls back from one
/// backend to another.
#[derive(Clone)]
pub struct Runtime {
    pub(crate) anchor: Ref<Anchor>,
}

/// What a user's handle keeps alive.
pub(crate) enum Anchor {
    World(World),
    /// A partition, or another library's context, on `parent`.
    Context {
        home: Home,
        parent: Device,
    },
}

pub(crate) struct World {
    pub(crate) engine: Ref<Engine>,
    pub(crate) homes: Box<[OnceLock<Home>]>,
    pub(crate) borrowed: Mutex<Borrowed>,
}

impl Anchor {
    #[inline]
    pub(crate) fn world(&self) -> &World {
        match self {
            Self::World(world) => world,
            Self::Context { parent, .. } => parent.anchor.world(),
        }
    }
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
                let backend = crate::backend::cuda::CudaBackend::load()?;
                RUNTIME.get_or_init(|| Self::open(Dispatch::Cuda(backend), true))
            }
        };
        runtime.engine().admit("Runtime::cuda")?;
        Ok(runtime.clone())
    }

    /// A runtime on a backend from another crate. See [`backend`](crate::backend).
    pub fn with_backend(backend: impl Backend) -> Self {
        Self::open(Dispatch::Boxed(Box::new(backend)), false)
    }

    pub(crate) fn open(backend: Dispatch, immortal: bool) -> Self {
        let devices = backend.device_count().min(StreamId::DEVICES);
        let engine = Ref::new(Engine::new(backend), immortal);
        if engine.simulated {
            engine.hub.enable_checker(false);
        } else if crate::switch_is_on("STREAM_CORE_CHECK") {
            engine.hub.enable_checker(true);
        }
        let homes = (0..devices).map(|_| OnceLock::new()).collect();
        let world = World { engine, homes, borrowed: Mutex::default() };
        Self { anchor: Ref::new(Anchor::World(world), immortal) }
    }

    #[inline]
    pub(crate) fn engine(&self) -> &Ref<Engine> {
        &self.anchor.world().engine
    }

    /// The backend's name: `"cuda"`, `"mock"`, or another crate's.
    pub fn backend_name(&self) -> &'static str {
        self.engine().backend.name()
    }

    /// Whether work is simulated: host twins run, device closures do not, and time is virtual.
    pub fn is_simulated(&self) -> bool {
        self.engine().simulated
    }

    /// How many devices there are.
    pub fn device_count(&self) -> usize {
        self.anchor.world().homes.len()
    }

    /// The device with this ordinal, opened on first use. On CUDA that is its primary context,
    /// which cudarc, PyTorch and the CUDA runtime use too.
    ///
    /// # Errors
    ///
    /// If there is no such device.
    #[inline]
    pub fn device(&self, ordinal: usize) -> Result<Device> {
        if self.anchor.world().homes.get(ordinal).is_none_or(|home| home.get().is_none()) {
            self.open_device(ordinal)?;
        }
        Ok(Device { anchor: self.anchor.clone(), ordinal })
    }

    #[cold]
    fn open_device(&self, ordinal: usize) -> Result<()> {
        let World { engine, homes, .. } = self.anchor.world();
        engine.admit("device")?;
        let Some(home) = homes.get(ordinal) else {
            let message = format!("there is no device {ordinal}: the runtime has {}", homes.len());
            return Err(Error::new(ErrorKind::NoDevice, "device", message));
        };
        let _relaxed = engine.relax();
        let info = engine.backend.open_device(ordinal)?;
        home.get_or_init(|| Home::new(DeviceState::new(engine, ordinal, info, Role::Primary)));
        Ok(())
    }

    /// The limits in force.
    pub fn limits(&self) -> Limits {
        self.engine().limits.get()
    }

    /// Replaces the limits. What already exists is left alone.
    ///
    /// # Errors
    ///
    /// If one is out of range, or `shared_streams` would change after one was handed out.
    pub fn set_limits(&self, limits: Limits) -> Result<()> {
        let shared = |slot: &std::sync::Arc<crate::stream::Slot>| {
            slot.id().kind() == crate::StreamKind::Shared && slot.is_held()
        };
        if limits.shared_streams != self.limits().shared_streams
            && self.engine().slots().iter().any(shared)
        {
            return Err(Error::invalid("set_limits", "shared streams are already in use")
                .with_help("set `shared_streams` before the first call of `shared_stream`"));
        }
        self.engine().limits.set(limits)
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if self.engine.process.has_forked() {
            std::mem::forget(std::mem::take(&mut self.homes));
            return;
        }
        *self.borrowed.get_mut() = Borrowed::default();
        self.homes = Box::default();
        front::forget_closed();
        self.engine.closed.store(true, Ordering::SeqCst);
        self.engine.poller.close();
        if self.engine.is_callable() {
            self.engine.drain();
        } else {
            // The last handle was dropped in a callback, and no later call will come.
            let engine = self.engine.clone();
            _ = std::thread::Builder::new().spawn(move || engine.drain());
        }
        self.engine.hub.report_unread();
    }
}

impl PartialEq for Runtime {
    fn eq(&self, other: &Self) -> bool {
        self.anchor.is(&other.anchor)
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
