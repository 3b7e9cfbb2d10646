//! Contexts: a whole device, a partition of one, or a context that another library made on one.
//!
//! A [`Context`] comes from opening a device, from splitting another context, or from borrowing a
//! stream. Each object that is made in it keeps it alive. After the last of those, its idle events
//! and its housekeeping stream are destroyed, and so is the context itself if it is a partition.

use super::Driver;
use super::accounts::Accounts;
use super::event_pool::EventPool;
use crate::backend::{Backend, DeviceInfo, RawContext, RawStream};
use crate::base::{Arc, Mutex, log_failure, thread};
use crate::{Error, ErrorKind, Result, StreamId};

enum Role {
    /// A whole device.
    Primary,
    /// It uses the events, modules and memory of `primary`. `_parent` is what it was split from.
    Partition { primary: Arc<Context>, _parent: Arc<Context> },
    /// Another library's context, which `_owner` keeps alive. It has events and modules of its own.
    Foreign { primary: Arc<Context>, _owner: Arc<dyn Send + Sync> },
}

/// A context of the driver's, which lives as long as this does.
// Every operation reads it, so the counts of its `Arc` get a cache line of their own.
#[repr(align(128))]
pub(crate) struct Context {
    pub(crate) driver: Arc<Driver>,
    pub(crate) ordinal: usize,
    /// An id that no other context ever has.
    pub(crate) serial: u64,
    pub(crate) info: DeviceInfo,
    role: Role,
    /// The device's counts of memory, if this is a primary context.
    pub(crate) accounts: Accounts,
    pub(super) events: EventPool,
    /// See [`housekeeping_stream`](Self::housekeeping_stream).
    housekeeping: Mutex<Option<RawStream>>,
}

impl Context {
    fn new(driver: &Arc<Driver>, ordinal: usize, mut info: DeviceInfo, role: Role) -> Arc<Self> {
        // Only the levels that a stream's id has room for are offered.
        let lowest = (*info.priorities.start()).clamp(*StreamId::LEVELS.start(), 0);
        let highest = (*info.priorities.end()).clamp(0, *StreamId::LEVELS.end());
        info.priorities = lowest..=highest;
        Arc::new(Self {
            driver: driver.clone(),
            ordinal,
            serial: thread::serial(),
            info,
            role,
            accounts: Accounts::default(),
            events: EventPool::default(),
            housekeeping: Mutex::default(),
        })
    }

    /// The primary context of a device.
    pub(crate) fn open(driver: &Arc<Driver>, ordinal: usize) -> Result<Arc<Self>> {
        let info = driver.relaxed(|backend| backend.open_device(ordinal))?;
        Ok(Self::new(driver, ordinal, info, Role::Primary))
    }

    #[inline]
    pub(crate) fn raw(&self) -> RawContext {
        self.info.context
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }

    pub(crate) fn is_primary(&self) -> bool {
        matches!(self.role, Role::Primary)
    }

    pub(crate) fn is_partition(&self) -> bool {
        matches!(self.role, Role::Partition { .. })
    }

    /// Makes a call that a capture would otherwise forbid.
    #[inline]
    pub(super) fn relaxed<T>(&self, call: impl FnOnce(&dyn Backend) -> Result<T>) -> Result<T> {
        self.driver.relaxed(call)
    }

    /// Makes the context current for another library's calls on this thread, until the guard drops.
    #[inline]
    pub(crate) fn bind(&self) -> Result<impl Sized + '_> {
        // SAFETY: the context is live.
        let previous = unsafe { self.driver.backend.bind(self.raw()) }?;
        Ok(self.driver.unbind_on_drop(previous))
    }

    /// Runs another library's set-up, such as loading a module, in this context. It breaks no
    /// capture.
    pub(crate) fn set_up<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        self.driver.in_relaxed_mode(|| {
            let _binding = self.bind()?;
            body()
        })
    }

    /// Waits for all of its work. That breaks any capture on the device.
    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the context is live.
        self.relaxed(|backend| unsafe { backend.synchronize_device(self.raw()) })
    }

    /// A stream for allocations, frees and time stamps that belong to no user's stream. It never
    /// waits or captures, and it lives as long as `self`.
    pub(super) fn housekeeping_stream(&self) -> Result<RawStream> {
        if let Some(stream) = *self.housekeeping.lock() {
            return Ok(stream);
        }
        let backend = &self.driver.backend;
        let context = self.raw();
        // SAFETY: the context is live, and every context has level 0.
        let handle = unsafe { backend.create_stream(context, 0, false) }?;
        let ours = RawStream { context, handle };
        let winner = *self.housekeeping.lock().get_or_insert(ours);
        if winner != ours {
            // SAFETY: it was just made, and nobody else has seen it.
            log_failure(unsafe { backend.destroy_stream(ours) });
        }
        Ok(winner)
    }

    /// Waits for the allocations and frees that were made outside users' streams.
    pub(crate) fn synchronize_housekeeping(&self) -> Result<()> {
        let Some(stream) = *self.housekeeping.lock() else { return Ok(()) };
        // SAFETY: the stream lives as long as `self`.
        self.relaxed(|backend| unsafe { backend.synchronize_stream(stream) })
    }

    /// The whole device, which owns the memory.
    #[inline]
    pub(crate) fn primary(self: &Arc<Self>) -> &Arc<Self> {
        match &self.role {
            Role::Primary => self,
            Role::Partition { primary, .. } | Role::Foreign { primary, .. } => primary,
        }
    }

    /// The context whose events and modules this one's streams use: itself, or a partition's device.
    #[inline]
    pub(crate) fn unpartitioned(self: &Arc<Self>) -> &Arc<Self> {
        match &self.role {
            Role::Partition { primary, .. } => primary,
            Role::Primary | Role::Foreign { .. } => self,
        }
    }

    /// A partition with at least `multiprocessors` of this context's, and one with the rest.
    pub(crate) fn split(self: &Arc<Self>, multiprocessors: u32) -> Result<[Arc<Self>; 2]> {
        if let Role::Foreign { .. } = self.role {
            return Err(Error::invalid("split", "another library's context cannot be split"));
        }
        // SAFETY: the context is live.
        let parts =
            self.relaxed(|backend| unsafe { backend.split(self.raw(), multiprocessors) })?;
        let role = || Role::Partition { primary: self.primary().clone(), _parent: self.clone() };
        Ok(parts.map(|info| Context::new(&self.driver, self.ordinal, info, role())))
    }

    /// Another library's context on the same device.
    ///
    /// # Safety
    ///
    /// The backend reported `raw` as a context on this device, and `owner` keeps it alive.
    pub(crate) unsafe fn foreign(
        self: &Arc<Self>,
        raw: RawContext,
        owner: Arc<dyn Send + Sync>,
    ) -> Arc<Self> {
        let mut info = self.info.clone();
        info.context = raw;
        let role = Role::Foreign { primary: self.primary().clone(), _owner: owner };
        Context::new(&self.driver, self.ordinal, info, role)
    }
}

#[cfg(feature = "cudarc_0_19")]
impl Context {
    /// The `CUcontext` that [`bind`](Self::bind) makes current, if the backend is CUDA.
    pub(crate) fn cuda_handle(&self) -> Option<usize> {
        let is_cuda = (&*self.driver.backend as &dyn std::any::Any).is::<backend_cuda::Driver>();
        // SAFETY: the context is live, and is one of the CUDA backend's.
        is_cuda.then(|| unsafe { backend_cuda::Driver::bound_handle(self.raw()) })
    }

    /// Whether another library's stream is in a capture.
    ///
    /// # Safety
    ///
    /// `handle` is a live stream's, of this context.
    pub(crate) unsafe fn capture_status_of(
        &self,
        handle: usize,
    ) -> Result<(crate::CaptureStatus, u64)> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.driver.backend.capture_status(RawStream { context: self.raw(), handle }) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.driver.has_forked() {
            return;
        }
        let context = self.raw();
        let events = self.events.drain();
        let housekeeping = self.housekeeping.get_mut().take();
        // The role keeps a partition's parent, or a foreign context's owner, alive until the end.
        let role = std::mem::replace(&mut self.role, Role::Primary);
        self.driver.clean_up_disruptively(move |driver| {
            // SAFETY: the context is still live, and nothing else has these objects: each handle
            // that was made in the context kept it alive.
            let destroyed = driver.relaxed(|backend| unsafe {
                for event in events {
                    log_failure(backend.destroy_event(context, event));
                }
                if let Some(stream) = housekeeping {
                    log_failure(backend.destroy_stream(stream));
                }
                match role {
                    Role::Partition { .. } => destroy_partition(backend, context),
                    Role::Primary | Role::Foreign { .. } => Ok(()),
                }
            });
            driver.drop_user_values(role);
            destroyed
        });
    }
}

/// Destroys a partition once the work of its destroyed streams is done. If the wait for that work
/// fails twice, the partition leaks.
///
/// # Safety
///
/// The partition is live, its streams are destroyed, and it is not used again.
unsafe fn destroy_partition(backend: &dyn Backend, partition: RawContext) -> Result<()> {
    // SAFETY: the partition is live, and is destroyed only when it can run nothing more.
    unsafe {
        if log_failure(backend.synchronize_device(partition)).is_none()
            && let Err(error) = backend.synchronize_device(partition)
            && error.kind() != ErrorKind::DeviceFault
        {
            return Err(error);
        }
        backend.destroy_partition(partition)
    }
}
