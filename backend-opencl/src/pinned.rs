//! Host memory that a device can reach.

use std::ptr::{null, null_mut};
use std::sync::Mutex;

use opencl_sys::*;

use crate::memory::{Block, out_of_memory};
use crate::sys::{HashMap, lock, pointer};
use crate::{Error, ErrorKind, Platform, Result};

const ALIGNMENT: usize = 4096;

#[derive(Debug)]
pub(crate) struct PinnedMemory {
    is_fine_grained: bool,
    /// By address.
    blocks: Mutex<HashMap<usize, Pinned>>,
    /// The queue that maps and unmaps buffers. It has no other work, so it is never held up.
    queue: Mutex<Option<usize>>,
}

#[derive(Debug)]
enum Pinned {
    /// Fine-grained shared virtual memory.
    Shared(Block),
    /// A buffer in host memory that stays mapped, and so serves only as the host's side of a copy.
    Mapped { buffer: usize, base: usize },
}

impl PinnedMemory {
    pub(crate) fn new(is_fine_grained: bool) -> Self {
        Self { is_fine_grained, blocks: Mutex::default(), queue: Mutex::default() }
    }
}

impl Platform {
    /// Whether kernels can use pinned memory. Copies always can.
    pub fn kernels_reach_pinned(&self) -> bool {
        self.pinned.is_fine_grained
    }

    /// Allocates zeroed memory that is aligned to 4,096 bytes.
    pub fn alloc_pinned(&self, bytes: usize) -> Result<*mut u8> {
        let (address, pinned) = if self.pinned.is_fine_grained {
            let flags = CL_MEM_READ_WRITE | CL_MEM_SVM_FINE_GRAIN_BUFFER;
            let block = self.alloc_block(flags, bytes, ALIGNMENT)?;
            (block.address, Pinned::Shared(block))
        } else {
            let padded = bytes.checked_add(ALIGNMENT).ok_or_else(|| out_of_memory(bytes))?;
            let (buffer, base) = self.map_new_buffer(padded)?;
            (base.next_multiple_of(ALIGNMENT), Pinned::Mapped { buffer, base })
        };
        lock(&self.pinned.blocks).insert(address, pinned);
        let memory = pointer(address).cast::<u8>();
        // SAFETY: the host may write these bytes, which nobody else has yet.
        unsafe { memory.write_bytes(0, bytes) };
        Ok(memory)
    }

    /// Frees pinned memory. It may wait for the device.
    ///
    /// # Safety
    ///
    /// Nothing uses the memory any more.
    pub unsafe fn free_pinned(&self, memory: *mut u8) -> Result<()> {
        let pinned = lock(&self.pinned.blocks).remove(&memory.addr());
        match pinned {
            // SAFETY: it is unused.
            Some(Pinned::Shared(block)) => unsafe { self.free_block(block) },
            Some(Pinned::Mapped { buffer, base }) => {
                let (queue, buffer, base) = (self.mapping_queue()?, pointer(buffer), pointer(base));
                // SAFETY: the buffer is mapped there and unused, and this is its only reference.
                unsafe {
                    call!(clEnqueueUnmapMemObject(queue, buffer, base, 0, null(), null_mut()))
                        .and_then(|()| call!(clFinish(queue)))
                        .and(call!(clReleaseMemObject(buffer)))
                }
            }
            None => Err(Error::new(ErrorKind::InvalidArgument, "free", "the memory is not pinned")),
        }
    }

    /// A buffer, and the address at which it is mapped.
    fn map_new_buffer(&self, bytes: usize) -> Result<(usize, usize)> {
        let (context, queue) = (pointer(self.context), self.mapping_queue()?);
        let (flags, access) =
            (CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR, CL_MAP_READ | CL_MAP_WRITE);
        // SAFETY: the context and the queue are live, and the range is the whole of the new buffer.
        let mapped = unsafe {
            create!(clCreateBuffer(context, flags, bytes, null_mut())).and_then(|buffer| {
                let (wait, event) = (null(), null_mut());
                create!(clEnqueueMapBuffer(
                    queue, buffer, CL_TRUE, access, 0, bytes, 0, wait, event
                ))
                .map(|base| (buffer.expose_provenance(), base.expose_provenance()))
                .inspect_err(|_| _ = call!(clReleaseMemObject(buffer)))
            })
        };
        mapped.map_err(|error| match error.code() {
            Some(CL_INVALID_BUFFER_SIZE | CL_OUT_OF_RESOURCES | CL_MAP_FAILURE) => {
                out_of_memory(bytes)
            }
            _ => error,
        })
    }

    fn mapping_queue(&self) -> Result<cl_command_queue> {
        let mut queue = lock(&self.pinned.queue);
        let handle = match *queue {
            Some(handle) => handle,
            None => *queue.insert(self.new_raw_queue(0)?.expose_provenance()),
        };
        Ok(pointer(handle))
    }
}
