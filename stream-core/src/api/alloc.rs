//! Allocating, adopting and counting memory.

use std::panic::Location;

use bytemuck::Pod;

use crate::base::{Arc, Call};
use crate::memory::{Allocation, Backing, Block, Pinned, bytes_of, with_room};
use crate::queue::{Deferred, Flags, Shortage};
use crate::{Buffer, Device, Error, ErrorKind, MemoryStats, PinnedBuffer, Region, Result, Stream};

impl Stream {
    /// Allocates `len` values, which hold nothing in particular until written.
    ///
    /// The memory may be what this stream's earlier work is still using, so another stream's first
    /// use waits for this point. In a capture, the memory belongs to the graph: a buffer that is
    /// dropped there by the capturing thread is reused, and one that outlives the capture stays
    /// valid. Each launch writes that one anew, so allocate a graph's inputs and its state before the
    /// capture. Where a launch would lose values that were written between launches, that write is
    /// refused while the [`Graph`](crate::Graph) lives. After such a write, a cached step is not replayed.
    ///
    /// It drops [kept](crate::Work::keep) values only when memory has run out.
    ///
    /// # Errors
    ///
    /// If the size overflows, or there is no room even after waiting for dropped buffers. That
    /// error quotes the device's [figures](Device::memory_stats) and its largest
    /// [named](Buffer::named) buffers.
    #[track_caller]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.alloc_for(Call::new("alloc"), len)
    }

    pub(super) fn alloc_for<T: Pod>(&self, call: Call, len: usize) -> Result<Buffer<T>> {
        Ok(Buffer::new(Region::whole(self.allocate(call, bytes_of::<T>(call.op, len)?)?), len))
    }

    /// Allocates `len` values, and sets them to zero.
    #[track_caller]
    pub fn alloc_zeroed<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let buffer = self.alloc(len)?;
        self.fill_bytes(Call::new("fill"), &buffer, &[0])?;
        Ok(buffer)
    }

    fn allocate(&self, call: Call, bytes: usize) -> Result<Arc<Allocation>> {
        let runtime = self.runtime();
        let device = self.context().primary();
        self.state().check_usable(call.op)?;
        if bytes as u64 > device.info.memory {
            let message =
                format!("{bytes} bytes are more than the device's {}", device.info.memory);
            let error = Error::new(ErrorKind::OutOfMemory, call.op, message);
            return Err(device.explain_shortage(error, bytes));
        }
        if bytes == 0 {
            let empty = Block::with_release(runtime, device, 0, 0, None);
            return Ok(Allocation::new(Arc::new(empty), call.location));
        }
        let allocation = with_room(runtime, device, Shortage::Device(device.ordinal), || {
            self.target().enter(call)?.allocate(bytes)
        });
        if Block::should_release(runtime, bytes) && !self.state().flags().contains(Flags::CAPTURED)
        {
            runtime.release_memory(Some(self.state()));
        }
        allocation.map_err(|error| device.explain_shortage(error, bytes))
    }
}

impl Device {
    /// What the device's memory is used for now. A partition gives its whole device's figures.
    ///
    /// It waits for nothing, frees nothing and breaks no capture. While other threads allocate, the
    /// figures may be from slightly different moments.
    ///
    /// ```
    /// # #[cfg(feature = "mock")] {
    /// # let device = stream_core::Runtime::mock().device(0)?;
    /// let buffer = device.stream()?.alloc::<f32>(1000)?;
    /// assert_eq!(device.memory_stats()?.live_bytes, 4000);
    /// drop(buffer);
    /// let stats = device.memory_stats()?;
    /// assert_eq!((stats.live_bytes, stats.peak_bytes), (0, 4000));
    /// println!("{stats}");
    /// # }
    /// # Ok::<(), stream_core::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the driver fails to tell how much is free, as it does after a device fault.
    pub fn memory_stats(&self) -> Result<MemoryStats> {
        self.driver().check_callable("memory_stats")?;
        self.context().primary().memory_stats()
    }

    /// Uses another library's memory as a buffer. `owner` (or `()`) is dropped once the last view
    /// is gone and the device is done with it. The checker counts it as written.
    ///
    /// # Errors
    ///
    /// If the size overflows, or the address is null or not aligned for `T`.
    ///
    /// # Safety
    ///
    /// `address` is the start of `len` values of this device's memory, which are ready for any
    /// stream and stay allocated until `owner` is dropped.
    #[track_caller]
    pub unsafe fn adopt_buffer<T: Pod>(
        &self,
        address: u64,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Buffer<T>> {
        const OP: &str = "adopt_buffer";
        self.driver().check_callable(OP)?;
        self.shared().release_finished();
        let bytes = bytes_of::<T>(OP, len)?;
        let fits = address.checked_add(bytes as u64).is_some() && (address != 0 || bytes == 0);
        if !fits || !address.is_multiple_of(align_of::<T>() as u64) {
            return Err(Error::invalid(OP, format!("{len} such values cannot be at {address:#x}")));
        }
        let release = Some(Deferred::value(owner));
        let block = Block::with_release(self.shared(), self.context(), address, bytes, release);
        Ok(Buffer::new(Region::whole(Allocation::new(Arc::new(block), Location::caller())), len))
    }

    /// A pinned buffer of `len` zeros, which every device of the runtime can use.
    ///
    /// Pinning is slow, so dropped buffers are kept for reuse. When over 256 MiB of them are idle
    /// and none fits, they are freed here, for which the driver waits for the whole device.
    /// Nothing is freed while any stream captures, so new buffers then take up to twice their size,
    /// and serve more requests later.
    ///
    /// # Errors
    ///
    /// If the size overflows, or that much memory cannot be pinned.
    #[track_caller]
    pub fn pinned<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        self.driver().check_callable("pinned")?;
        let bytes = bytes_of::<T>("pinned", len)?;
        let pinned = Pinned::new(&self.pools().pinned, bytes)?;
        let address = pinned.address();
        Ok(PinnedBuffer::new(Region::new(Backing::Pinned(pinned), address, bytes), len))
    }
}
