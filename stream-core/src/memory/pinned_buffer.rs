//! Typed views of pinned host memory, and the host's access to them.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::panic::Location;

use bytemuck::Pod;

use super::pinned::HostLock;
use super::{Backing, Pinned, Region};
use crate::Result;
use crate::queue::ObservedPoint;

/// Values in page-locked host memory, which [`Stream::copy`](crate::Stream::copy) moves while the
/// host goes on.
///
/// It knows its pending copies, a graph's launches included, so the host cannot touch it meanwhile:
/// [`read`](Self::read) and [`write`](Self::write) wait for them, and queuing a copy is an error
/// while the host has access that conflicts. Clones and slices are views of the same memory, and
/// share that one lock; use two buffers to fill one while the other is copied.
///
/// A graph that only copies from it is done with it once those copies are, so `write` does not wait
/// for the work after them. Any other use in a graph lasts until that graph ends.
pub struct PinnedBuffer<T> {
    /// It is always backed by pinned memory.
    region: Region,
    len: usize,
    _values: PhantomData<fn() -> T>,
}

super::view::view!(PinnedBuffer);

impl<T: Pod> PinnedBuffer<T> {
    pub(crate) fn pinned(&self) -> &Pinned {
        let Backing::Pinned(pinned) = &self.region.backing else {
            unreachable!("a pinned buffer is made only by `Device::pinned`")
        };
        pinned
    }

    /// Waits for pending copies into it, and lends the values.
    ///
    /// # Errors
    ///
    /// If the host is writing it, an open capture or step has recorded a copy into it, or a graph
    /// that another library launches holds it.
    #[track_caller]
    pub fn read(&self) -> Result<PinnedRef<'_, T>> {
        self.access("read", false, true)
    }

    /// Waits for all pending copies, and lends the values for writing.
    ///
    /// # Errors
    ///
    /// If the host is using it, an open capture or step has recorded a copy of it, or a graph that
    /// another library launches holds it.
    #[track_caller]
    pub fn write(&self) -> Result<PinnedMut<'_, T>> {
        self.access("write", true, true).map(PinnedMut)
    }

    /// [`read`](Self::read), with an error of kind [`Busy`](crate::ErrorKind::Busy) in place of a wait.
    #[track_caller]
    pub fn try_read(&self) -> Result<PinnedRef<'_, T>> {
        self.access("try_read", false, false)
    }

    /// [`write`](Self::write), with an error of kind [`Busy`](crate::ErrorKind::Busy) in place of a wait.
    #[track_caller]
    pub fn try_write(&self) -> Result<PinnedMut<'_, T>> {
        self.access("try_write", true, false).map(PinnedMut)
    }

    #[track_caller]
    fn access(&self, op: &'static str, write: bool, wait: bool) -> Result<PinnedRef<'_, T>> {
        let (pinned, region) = (self.pinned(), &self.region);
        let runtime = &pinned.runtime;
        runtime.driver.check_callable(op)?;
        let _poll = (!wait).then(|| runtime.poll());
        let lock = pinned.lock(op, &region.addresses, write, wait);
        let lock = lock.map_err(|error| region.blame(error).during(op))?;
        // The lock waits only for pending work, but the host now follows all earlier conflicting work.
        if let Some(users) =
            ObservedPoint::after_users(runtime, pinned.id.into(), write, Location::caller())
        {
            users.reached(Location::caller());
            region.report_host_access(runtime, write);
        }
        Ok(PinnedRef { buffer: self, _lock: lock })
    }

    fn values(&self) -> *mut [T] {
        let start = std::ptr::with_exposed_provenance_mut(self.region.addresses.start as usize);
        std::ptr::slice_from_raw_parts_mut(start, self.len)
    }
}

impl<T> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PinnedBuffer").field("len", &self.len).finish_non_exhaustive()
    }
}

/// The host's access for reading a [`PinnedBuffer`]. Until it is dropped, no copy into it can be queued.
pub struct PinnedRef<'a, T> {
    buffer: &'a PinnedBuffer<T>,
    _lock: HostLock<'a>,
}

/// The host's access for writing a [`PinnedBuffer`]. Until it is dropped, no copy of it can be queued.
pub struct PinnedMut<'a, T>(PinnedRef<'a, T>);

impl<T: Pod> Deref for PinnedRef<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the bytes are initialised, aligned and kept by the buffer; any bytes are `T`s;
        // and the lock admits no other writer.
        unsafe { &*self.buffer.values() }
    }
}

impl<T: Pod> Deref for PinnedMut<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T: Pod> DerefMut for PinnedMut<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `PinnedRef`, and this lock admits no reader either.
        unsafe { &mut *self.0.buffer.values() }
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for PinnedRef<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for PinnedMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
