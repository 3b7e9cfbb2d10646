//! Device and pinned memory, copies and fills.

use std::ptr;

use stream_core_types::{
    Copy2d, Error, ErrorKind, Memory, MemoryUsage, RawContext, RawStream, Result,
};

use crate::error::reclassify;
use crate::handles::{Allocator, Context, Device};
use crate::sys::{self, Handle, MemPoolProps, Memcpy2D, code};
use crate::{Driver, copy_2d};

/// The alignment of pinned memory.
pub(crate) const PAGE: usize = 4096;

impl Memory for Driver {
    /// The memory comes from a private pool, which keeps what is freed until it is trimmed, and never
    /// makes one stream wait for another in order to reuse a block. Where there are no pools it is a
    /// plain allocation.
    unsafe fn alloc(&self, stream: RawStream, bytes: usize) -> Result<u64> {
        // SAFETY: the stream is live, pools are never destroyed, and the calls only write outputs.
        unsafe {
            let _bound = self.enter(stream.context)?;
            let Allocator { pool, capacity } =
                self.allocator(Context::of(stream.context).device)?;
            // Asked for more than the device has, the driver may report an invalid value rather
            // than a lack of memory, or may fill the pool before it fails.
            if bytes > capacity {
                return Err(too_large("allocate device memory", bytes, capacity));
            }
            match pool {
                Some(pool) => self.output(|out| {
                    self.api.cuMemAllocFromPoolAsync(out, bytes, pool, stream.handle)
                }),
                None => self.output(|out| self.api.cuMemAlloc(out, bytes)),
            }
        }
    }

    /// Where there are no pools, it waits for the stream.
    unsafe fn free(&self, stream: RawStream, address: u64) -> Result<()> {
        // SAFETY: the stream is live, and the memory is freed only after the stream's work.
        unsafe {
            let _bound = self.enter(stream.context)?;
            match self.allocator(Context::of(stream.context).device)?.pool {
                Some(_) => self.check(self.api.cuMemFreeAsync(address, stream.handle)),
                None => {
                    self.check(self.api.cuStreamSynchronize(stream.handle))?;
                    self.check(self.api.cuMemFree(address))
                }
            }
        }
    }

    unsafe fn trim_memory(&self, context: RawContext) -> Result<()> {
        // SAFETY: the context is live.
        let Some(pool) = unsafe { Context::of(context) }.device.pool() else { return Ok(()) };
        // SAFETY: the context is live, and pools are never destroyed.
        self.check(unsafe {
            let _bound = self.enter(context)?;
            self.api.cuMemPoolTrimTo(pool, 0)
        })
    }

    unsafe fn memory_usage(&self, context: RawContext) -> Result<Option<MemoryUsage>> {
        // SAFETY: the context is live, pools are never destroyed, and both attributes have 64 bits.
        unsafe {
            let _bound = self.enter(context)?;
            let free = self.output(|free| self.api.cuMemGetInfo(free, &mut 0))?;
            let of_pool = |attribute| match Context::of(context).device.pool() {
                Some(pool) => {
                    self.output(|out| self.api.cuMemPoolGetAttribute(pool, attribute, out))
                }
                None => Ok(0),
            };
            let reserved = of_pool(sys::MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
            let used = of_pool(sys::MEMPOOL_ATTR_USED_MEM_CURRENT)?;
            Ok(Some(MemoryUsage::new(free as u64, reserved.saturating_sub(used))))
        }
    }

    /// The memory is zeroed.
    unsafe fn alloc_pinned(&self, context: RawContext, bytes: usize) -> Result<*mut u8> {
        // The driver packs small allocations more tightly than a page. So the memory starts at the
        // next page boundary, and the word before it holds the address to free.
        const LIMIT: usize = isize::MAX as usize - PAGE;
        const FLAGS: u32 = sys::MEMHOSTALLOC_PORTABLE | sys::MEMHOSTALLOC_DEVICEMAP;
        if bytes > LIMIT {
            return Err(too_large("allocate pinned memory", bytes, LIMIT));
        }
        let mut base = ptr::null_mut();
        // SAFETY: the context is live, and the call only writes its output.
        self.check(unsafe {
            let _bound = self.enter(context)?;
            self.api.cuMemHostAlloc(&mut base, bytes + PAGE, FLAGS)
        })
        .map_err(|error| {
            // The size is the only argument that can be invalid.
            reclassify(
                error,
                &[code::INVALID_VALUE, code::OPERATING_SYSTEM],
                ErrorKind::OutOfMemory,
            )
        })?;
        // SAFETY: the driver aligns `base` to a word at least, so between a word and a page is
        // skipped, and both writes are inside the allocation.
        unsafe {
            let memory = base.add(PAGE - base.addr() % PAGE);
            memory.cast::<*mut u8>().sub(1).write(base);
            memory.write_bytes(0, bytes);
            Ok(memory)
        }
    }

    unsafe fn free_pinned(&self, context: RawContext, memory: *mut u8, _: usize) -> Result<()> {
        // SAFETY: `alloc_pinned` left the driver's own address in the word before the memory.
        // A driver that has shut down has unmapped the memory; binding fails then, before the read.
        self.check(unsafe {
            let _bound = self.enter(context)?;
            self.api.cuMemFreeHost(memory.cast::<*mut u8>().sub(1).read())
        })
    }

    unsafe fn copy(&self, stream: RawStream, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the stream and the ranges.
        self.check(unsafe {
            let _bound = self.enter(stream.context)?;
            self.api.cuMemcpyAsync(to, from, bytes, stream.handle)
        })
    }

    /// It is one call, unless the rows are 2 GiB or more apart.
    unsafe fn copy_2d(&self, stream: RawStream, copy: Copy2d) -> Result<()> {
        // SAFETY: the caller vouches for the stream and the rows.
        unsafe {
            let _bound = self.enter(stream.context)?;
            for part in copy_2d::parts(copy) {
                self.check(if part.rows == 1 {
                    self.api.cuMemcpyAsync(part.to, part.from, part.width, stream.handle)
                } else {
                    // A capture of the 3D call could not update its graph, even if nothing changed.
                    self.api.cuMemcpy2DAsync(&Memcpy2D::new(part), stream.handle)
                })?;
            }
        }
        Ok(())
    }

    /// A pool's memory can be reached from another device only in this way.
    unsafe fn copy_peer(
        &self,
        stream: RawStream,
        (from_context, from): (RawContext, u64),
        (to_context, to): (RawContext, u64),
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the stream, the contexts and the ranges.
        self.check(unsafe {
            let _bound = self.enter(stream.context)?;
            let source = Context::of(from_context).bound;
            let target = Context::of(to_context).bound;
            self.api.cuMemcpyPeerAsync(to, target, from, source, bytes, stream.handle)
        })
    }

    unsafe fn fill(
        &self,
        stream: RawStream,
        address: u64,
        pattern: &[u8],
        stride: usize,
        count: usize,
    ) -> Result<()> {
        let on = stream.handle;
        let short = u16::from_ne_bytes;
        let word = u32::from_ne_bytes;
        // SAFETY: the caller vouches for the stream and the range.
        self.check(unsafe {
            let _bound = self.enter(stream.context)?;
            // A strided fill is a 2D one, with `count` rows of one element.
            match (pattern, stride) {
                (&[a], 1) => self.api.cuMemsetD8Async(address, a, count, on),
                (&[a], _) => self.api.cuMemsetD2D8Async(address, stride, a, 1, count, on),
                (&[a, b], 2) => self.api.cuMemsetD16Async(address, short([a, b]), count, on),
                (&[a, b], _) => {
                    self.api.cuMemsetD2D16Async(address, stride, short([a, b]), 1, count, on)
                }
                (&[a, b, c, d], 4) => {
                    self.api.cuMemsetD32Async(address, word([a, b, c, d]), count, on)
                }
                (&[a, b, c, d], _) => {
                    self.api.cuMemsetD2D32Async(address, stride, word([a, b, c, d]), 1, count, on)
                }
                _ => return Err(bad_pattern()),
            }
        })
    }
}

impl Driver {
    #[inline]
    fn allocator(&self, device: &Device) -> Result<Allocator> {
        match device.allocator.get() {
            Some(&allocator) => Ok(allocator),
            None => self.create_allocator(device),
        }
    }

    #[cold]
    fn create_allocator(&self, device: &Device) -> Result<Allocator> {
        let _relaxed = self.relax();
        let capacity = self.total_memory(device)?;
        let pool = match self.create_pool(device) {
            Err(error) if error.kind() == ErrorKind::Unsupported => None,
            other => other?,
        };
        let chosen = *device.allocator.get_or_init(|| Allocator { pool, capacity });
        if let Some(spare) = pool
            && chosen.pool != pool
        {
            // SAFETY: another thread installed its pool first, so this one was never used.
            let _ = unsafe { self.api.cuMemPoolDestroy(spare) };
        }
        Ok(chosen)
    }

    fn create_pool(&self, device: &Device) -> Result<Option<Handle>> {
        if self.attribute(device, sys::DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? == 0 {
            return Ok(None);
        }
        let mut keep = u64::MAX;
        let mut add_waits = 0i32;
        // SAFETY: each value has its attribute's type, and nobody else knows the pool yet.
        unsafe {
            let properties = MemPoolProps::on_device(device.handle);
            let pool = self.output(|pool| self.api.cuMemPoolCreate(pool, &properties))?;
            for (attribute, value) in [
                (sys::MEMPOOL_ATTR_RELEASE_THRESHOLD, (&raw mut keep).cast()),
                (sys::MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, (&raw mut add_waits).cast()),
            ] {
                if let Err(error) =
                    self.check(self.api.cuMemPoolSetAttribute(pool, attribute, value))
                {
                    let _ = self.api.cuMemPoolDestroy(pool);
                    return Err(error);
                }
            }
            Ok(Some(pool))
        }
    }
}

pub(crate) fn bad_pattern() -> Error {
    Error::invalid("fill", "a pattern is 1, 2 or 4 bytes long")
}

#[cold]
fn too_large(operation: &'static str, bytes: usize, limit: usize) -> Error {
    let message = format!("{bytes} bytes were asked for, and there can be at most {limit}");
    Error::new(ErrorKind::OutOfMemory, operation, message).with_help("ask for less")
}
