//! Device and pinned memory.

use super::accounts::{MemoryStats, Size};
use super::{Context, StreamHandle};
use crate::base::{Arc, log_failure};
use crate::{Error, ErrorKind, Result};

/// Device memory. Freeing it takes a stream, so dropping this leaks it.
pub(crate) struct MemoryHandle {
    /// The primary context of its device.
    pub(crate) context: Arc<Context>,
    pub(crate) address: u64,
    pub(crate) size: usize,
}

impl MemoryHandle {
    fn new(context: Arc<Context>, address: u64, size: usize) -> Self {
        context.accounts.allocated.add(size);
        Self { context, address, size }
    }

    /// Allocates memory for use after this point in `stream`.
    ///
    /// # Safety
    ///
    /// The stream is in no capture.
    pub(crate) unsafe fn allocate_on(stream: &StreamHandle, size: usize) -> Result<Self> {
        let context = stream.context.primary().clone();
        // SAFETY: the stream is live, and in no capture.
        let address = context.relaxed(|backend| unsafe { backend.alloc(stream.raw, size) })?;
        Ok(Self::new(context, address, size))
    }

    /// Allocates memory for use after [`Context::synchronize_housekeeping`].
    pub(crate) fn allocate(context: &Arc<Context>, size: usize) -> Result<Self> {
        let context = context.primary().clone();
        let stream = context.housekeeping_stream()?;
        // SAFETY: the stream lives as long as the context, and never captures.
        let address = context.relaxed(|backend| unsafe { backend.alloc(stream, size) })?;
        Ok(Self::new(context, address, size))
    }

    /// Frees the memory once `stream` reaches this point.
    ///
    /// # Safety
    ///
    /// The stream is on its device, in no capture, and ordered after every use of the memory.
    pub(crate) unsafe fn free_on(self, stream: &StreamHandle) {
        self.context.accounts.allocated.remove(self.size);
        // SAFETY: the caller's duty is the same.
        log_failure(
            self.context.relaxed(|backend| unsafe { backend.free(stream.raw, self.address) }),
        );
    }

    /// Frees the memory on the housekeeping stream. If that cannot be made, it returns the handle.
    ///
    /// # Safety
    ///
    /// Every use of the memory is done.
    pub(crate) unsafe fn free(self) -> Option<Self> {
        let Some(stream) = log_failure(self.context.housekeeping_stream()) else {
            return Some(self);
        };
        self.context.accounts.allocated.remove(self.size);
        // SAFETY: the stream is on the memory's device and never captures; its uses are done.
        log_failure(self.context.relaxed(|backend| unsafe { backend.free(stream, self.address) }));
        None
    }
}

impl Context {
    /// The figures of the device whose primary context this is.
    pub(crate) fn memory_stats(&self) -> Result<MemoryStats> {
        // SAFETY: the context is live.
        let usage = self.relaxed(|backend| unsafe { backend.memory_usage(self.raw()) })?;
        Ok(self.accounts.stats(self.info.memory, usage))
    }

    /// If `error` says that memory ran out, adds what was asked for and where the memory is.
    #[cold]
    pub(crate) fn explain_shortage(&self, error: Error, asked: usize) -> Error {
        if error.kind() != ErrorKind::OutOfMemory {
            return error;
        }
        let mut facts = format!("{} was asked for", Size(asked as u64));
        if let Ok(stats) = self.memory_stats() {
            facts += &format!(", and device {} has {stats}", self.ordinal);
        }
        let largest = self.accounts.largest_named();
        if !largest.is_empty() {
            facts += &format!("; the largest named buffers are {}", largest.join(", "));
        }
        error.followed_by(&format!(" ({facts})"))
    }

    /// Gives back to the system the device memory that is free but kept for reuse.
    pub(crate) fn trim_memory(&self) -> Result<()> {
        self.synchronize_housekeeping()?;
        // SAFETY: the context is live.
        self.relaxed(|backend| unsafe { backend.trim_memory(self.raw()) })
    }
}

/// Initialised pinned host memory, which is freed after this is dropped.
pub(crate) struct PinnedHandle {
    context: Arc<Context>,
    /// The first byte. Its provenance is exposed, so a pointer can be made from it.
    pub(crate) address: usize,
    pub(crate) bytes: usize,
}

impl PinnedHandle {
    pub(crate) fn allocate(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        // SAFETY: the context is live.
        let memory =
            context.relaxed(|backend| unsafe { backend.alloc_pinned(context.raw(), bytes) })?;
        context.accounts.pinned.add(bytes);
        Ok(Self { context: context.clone(), address: memory.expose_provenance(), bytes })
    }
}

impl Drop for PinnedHandle {
    fn drop(&mut self) {
        let context = self.context.clone();
        let address = self.address;
        let bytes = self.bytes;
        self.context.driver.clean_up_disruptively(move |driver| {
            context.accounts.pinned.remove(bytes);
            let memory = std::ptr::with_exposed_provenance_mut(address);
            // SAFETY: it came from `alloc_pinned`, and whoever used its address kept the handle.
            driver.relaxed(|backend| unsafe { backend.free_pinned(context.raw(), memory, bytes) })
        });
    }
}
