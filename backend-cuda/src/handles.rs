//! Devices, contexts and streams as plain data. Nothing here calls the driver.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::{fmt, ptr};

use crate::sys::{self, Handle};

/// One device. Its primary context and its memory pool are created when they are first needed.
pub(crate) struct Device {
    pub(crate) ordinal: usize,
    pub(crate) handle: i32,
    pub(crate) allocator: OnceLock<Allocator>,
    pub(crate) primary: OnceLock<Context>,
}

impl Device {
    pub(crate) fn new(ordinal: usize, handle: i32) -> Self {
        Self { ordinal, handle, allocator: OnceLock::new(), primary: OnceLock::new() }
    }

    /// Its primary context, or `None` if the device has not been opened yet.
    pub(crate) fn opened(&self) -> Option<Context> {
        self.primary.get().copied()
    }
}

/// Where a device's memory comes from.
#[derive(Clone, Copy)]
pub(crate) struct Allocator {
    /// `None` where the driver or the device has no pools.
    pub(crate) pool: Option<Handle>,
    /// The device's total memory, in bytes.
    pub(crate) capacity: usize,
}

/// A device's primary context, a partition of a device, or a context that another library made.
///
/// It points at a small record that is never freed, so reading it takes no lock. Two values are
/// equal if they stand for the same context.
#[derive(Clone, Copy)]
pub struct Context(&'static Record);

struct Record {
    device: &'static Device,
    /// The `CUcontext` that the driver reports for this context's streams.
    handle: Handle,
    kind: Kind,
    /// The `CUcontext` to make current for calls in this context. It differs from `handle` only
    /// for a partition.
    bound: Handle,
    /// See [`Context::lock_partition`].
    calls: Mutex<()>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Primary,
    Partition { green: Handle },
    Foreign,
}

impl Context {
    pub(crate) fn new(device: &'static Device, handle: Handle, kind: Kind, bound: Handle) -> Self {
        Self(Box::leak(Box::new(Record { device, handle, kind, bound, calls: Mutex::new(()) })))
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

    /// The `CUcontext` that [`Driver::bind`](crate::Driver::bind) makes current. For a partition
    /// that is its device's primary context, because a green context may be current on only one
    /// thread.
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

    /// The `CUcontext` that the driver reports for this context's streams.
    pub(crate) fn reported_handle(self) -> Handle {
        self.0.handle
    }

    pub(crate) fn kind(self) -> Kind {
        self.0.kind
    }

    /// For a partition, keeps other threads from calls that name its green context or that create
    /// or destroy its streams. CUDA 12 does not synchronise those itself.
    pub(crate) fn lock_partition(self) -> Option<MutexGuard<'static, ()>> {
        let is_partition = matches!(self.kind(), Kind::Partition { .. });
        is_partition.then(|| self.0.calls.lock().unwrap_or_else(PoisonError::into_inner))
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

    pub(crate) fn partition(&self, handle: Handle) -> Option<Context> {
        self.lock().iter().copied().find(|c| c.0.handle == handle && c.kind() != Kind::Foreign)
    }

    pub(crate) fn partition_of_green(&self, green: Handle) -> Option<Context> {
        self.lock().iter().copied().find(|c| c.kind() == Kind::Partition { green })
    }

    /// The context that another library made with this handle. The device is compared too, as the
    /// driver may reuse a destroyed context's handle for a context on another device.
    pub(crate) fn foreign(&self, device: &'static Device, handle: Handle) -> Context {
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

/// A stream, with the context that it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream {
    /// The context, which is what tells one device's default stream from another's.
    pub context: Context,
    /// The `CUstream`. 0 and 1 are the legacy default stream, and 2 is the calling thread's own.
    pub handle: usize,
}

impl Stream {
    #[inline]
    pub(crate) fn is_default(self) -> bool {
        is_default(self.handle)
    }
}

#[inline]
pub(crate) fn is_default(handle: usize) -> bool {
    handle <= sys::STREAM_PER_THREAD
}
