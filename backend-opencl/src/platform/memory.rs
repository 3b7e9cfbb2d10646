//! Device and pinned memory, copies and fills.

use std::ptr::{null, null_mut};
use std::sync::Mutex;

use opencl_sys::{CL_FALSE, CL_MEM_READ_WRITE, CL_MEM_SVM_FINE_GRAIN_BUFFER, cl_svm_mem_flags};
use stream_core_types::{
    Devices as _, Error, Grid, KernelLaunch, Memory, MemoryUsage, RawArgument, RawContext,
    RawKernel, RawStream, Result, Streams as _,
};

use super::Platform;
use super::pinned::{PAGE, Pinned};
use super::program::Program;
use super::queue::Queue;
use crate::cache::{Block, BlockCache};
use crate::error::out_of_memory;
use crate::release::{Object, is_a_queue_held_back, release, release_postponed};
use crate::scratch::{ScratchWord, SpareWords};
use crate::sys::{lock, pointer};

const ALIGNMENT: usize = 256;

/// OpenCL fills only whole ranges. The value's `width` low bytes are written one by one.
const STRIDED_FILL: &std::ffi::CStr = c"
kernel void fill(global uchar* to, uint value, uint width, ulong stride, ulong count) {
  for (ulong i = get_global_id(0); i < count; i += get_global_size(0))
    for (uint byte = 0; byte < width; byte++) to[i * stride + byte] = value >> 8 * byte;
}";

#[derive(Debug, Default)]
pub(super) struct DeviceMemory {
    pub(super) blocks: Mutex<BlockCache>,
    pub(super) spare_words: SpareWords,
    strided_fill: Mutex<Option<StridedFill>>,
}

/// [`STRIDED_FILL`], once it is built.
#[derive(Debug)]
struct StridedFill {
    _program: Program,
    kernel: RawKernel,
    /// The size of a work-group.
    threads: u32,
}

/// Rounds up by at most an eighth, so that near sizes share their blocks.
fn block_size(bytes: usize) -> Option<usize> {
    bytes.checked_next_multiple_of((1 << bytes.max(1).ilog2() >> 3).max(ALIGNMENT))
}

impl Memory for Platform {
    unsafe fn alloc(&self, stream: RawStream, bytes: usize) -> Result<u64> {
        let queue = self.queue(stream)?;
        let size = block_size(bytes).ok_or_else(|| out_of_memory(bytes))?;
        let reused = lock(&self.memory[queue.device].blocks).reuse(size, queue.id);
        if let Some(address) = reused {
            return Ok(address as u64);
        }
        let memory = self.devices[queue.device].memory;
        let keeps_too_much = lock(&self.memory[queue.device].blocks).keeps_too_much(memory);
        // A free may wait for the device, and this may be the thread that must open a gate.
        if keeps_too_much && !is_a_queue_held_back() {
            self.free_idle_blocks(queue.device)?;
        }
        if let Ok(address) = self.alloc_new(queue.device, size) {
            return Ok(address);
        }
        self.free_idle_blocks(queue.device)?;
        // What still does not fit may do so if it is not rounded up.
        self.alloc_new(queue.device, size).or_else(|_| self.alloc_new(queue.device, bytes))
    }

    unsafe fn free(&self, stream: RawStream, address: u64) -> Result<()> {
        let queue = self.queue(stream)?;
        let marker = queue.mark()?;
        let blocks = &self.memory[queue.device].blocks;
        if lock(blocks).free(address as usize, queue.id, marker) {
            return Ok(());
        }
        Err(Error::invalid("free", "the memory is not of this device"))
    }

    /// It also gives back the objects that nobody has.
    unsafe fn trim_memory(&self, RawContext(device): RawContext) -> Result<()> {
        self.free_idle_blocks(device)?;
        self.queues.release_drained();
        release_postponed();
        Ok(())
    }

    /// OpenCL does not tell what other libraries and processes have, so that counts as free.
    unsafe fn memory_usage(&self, RawContext(device): RawContext) -> Result<Option<MemoryUsage>> {
        let blocks = lock(&self.memory[device].blocks);
        let taken = blocks.used_bytes + blocks.freed_bytes;
        let free = self.devices[device].memory.saturating_sub(taken);
        Ok(Some(MemoryUsage::new(free, blocks.freed_bytes)))
    }

    /// The memory is zeroed, and is of the device's context. Any device can copy to and from it.
    unsafe fn alloc_pinned(&self, RawContext(device): RawContext, bytes: usize) -> Result<*mut u8> {
        let (address, pinned) = if self.pinned.is_fine_grained {
            let flags = CL_MEM_READ_WRITE | CL_MEM_SVM_FINE_GRAIN_BUFFER;
            let block = self.alloc_block(device, flags, bytes, PAGE)?;
            (block.address, Pinned::Shared(block))
        } else {
            let padded = bytes.checked_add(PAGE).ok_or_else(|| out_of_memory(bytes))?;
            let (buffer, base) = self.map_new_buffer(device, padded)?;
            (base.next_multiple_of(PAGE), Pinned::Mapped { buffer, base })
        };
        lock(&self.pinned.blocks).insert(address, pinned);
        let memory = pointer(address).cast::<u8>();
        // SAFETY: the host may write these bytes, which nobody else has yet.
        unsafe { memory.write_bytes(0, bytes) };
        Ok(memory)
    }

    unsafe fn free_pinned(&self, context: RawContext, memory: *mut u8, _: usize) -> Result<()> {
        let device = context.0;
        let pinned = lock(&self.pinned.blocks).remove(&memory.addr());
        match pinned {
            // SAFETY: it is unused.
            Some(Pinned::Shared(block)) => unsafe { self.free_block(device, block) },
            Some(Pinned::Mapped { buffer, base }) => {
                let queue = self.service_queue(device)?;
                let raw = pointer(buffer);
                let base = pointer(base);
                // SAFETY: the buffer is mapped there and unused, and this is its only reference.
                unsafe {
                    let unmapped =
                        call!(clEnqueueUnmapMemObject(queue, raw, base, 0, null(), null_mut()))
                            .and_then(|()| call!(clFinish(queue)));
                    release(Object::Buffer(buffer));
                    unmapped
                }
            }
            None => Err(Error::invalid("free", "the memory is not pinned")),
        }
    }

    unsafe fn copy(&self, stream: RawStream, from: u64, to: u64, bytes: usize) -> Result<()> {
        let from = pointer(from as usize);
        let to = pointer(to as usize);
        // SAFETY: the queue is live, and the caller vouches for the ranges.
        self.queue(stream)?.submit(|queue| unsafe {
            call!(clEnqueueSVMMemcpy(queue, CL_FALSE, to, from, bytes, 0, null(), null_mut()))
        })
    }

    unsafe fn copy_peer(
        &self,
        stream: RawStream,
        (RawContext(from_device), from): (RawContext, u64),
        (RawContext(to_device), to): (RawContext, u64),
        bytes: usize,
    ) -> Result<()> {
        let context = self.context(self.queue(stream)?.device);
        if self.context(from_device) == context && self.context(to_device) == context {
            // SAFETY: the caller's duty is the same.
            return unsafe { self.copy(stream, from, to, bytes) };
        }
        // SAFETY: the caller's duty is the same.
        unsafe { self.copy_through_host(stream, (from_device, from), (to_device, to), bytes) }
    }

    unsafe fn fill(
        &self,
        stream: RawStream,
        address: u64,
        pattern: &[u8],
        stride: usize,
        count: usize,
    ) -> Result<()> {
        let width = pattern.len();
        if stride == width || count == 1 {
            let to = pointer(address as usize);
            let from = pattern.as_ptr().cast();
            let bytes = width * count;
            // SAFETY: the queue is live, and the caller vouches for the range.
            return self.queue(stream)?.submit(|queue| unsafe {
                call!(clEnqueueSVMMemFill(queue, to, from, width, bytes, 0, null(), null_mut()))
            });
        }
        let (kernel, threads) = self.strided_fill(self.queue(stream)?.device)?;
        let value = pattern.iter().rev().fold(0, |value, &byte| value << 8 | u32::from(byte));
        let arguments = &[
            RawArgument::Address(address),
            RawArgument::Value(&value.to_ne_bytes()),
            RawArgument::Value(&(width as u32).to_ne_bytes()),
            RawArgument::Value(&(stride as u64).to_ne_bytes()),
            RawArgument::Value(&(count as u64).to_ne_bytes()),
        ];
        let blocks = count.div_ceil(threads as usize).min(1 << 16) as u32;
        let grid = Grid::new(blocks, threads);
        // SAFETY: these are the kernel's parameters, and it writes only what the caller vouches for.
        unsafe {
            self.launch_kernel(stream, &KernelLaunch { kernel, grid, arguments, indirect: &[] })
        }
    }
}

impl Platform {
    /// Drivers refuse large alignments, so this allocates more, and skips the start.
    fn alloc_block(
        &self,
        device: usize,
        flags: cl_svm_mem_flags,
        size: usize,
        alignment: usize,
    ) -> Result<Block> {
        let padded = size.checked_add(alignment).ok_or_else(|| out_of_memory(size))?;
        // SAFETY: the context is live.
        let base = unsafe { invoke!(clSVMAlloc(self.context(device), flags, padded, 0)) }?;
        match base.expose_provenance() {
            0 => Err(out_of_memory(size)),
            base => Ok(Block { base, address: base.next_multiple_of(alignment), size }),
        }
    }

    /// # Safety
    ///
    /// The block is of the device's context, and every use of it is done.
    unsafe fn free_block(&self, device: usize, block: Block) -> Result<()> {
        // SAFETY: the block is of that context, and unused.
        unsafe { invoke!(clSVMFree(self.context(device), pointer(block.base))) }
    }

    /// The address of the queue's word, which stays allocated as long as the process lives.
    pub(super) fn scratch_word(&self, queue: &Queue) -> Result<usize> {
        let mut word = lock(&queue.scratch);
        if let Some(word) = &*word {
            return Ok(word.address);
        }
        let device = queue.device;
        let spare = self.memory[device].spare_words.clone();
        let reused = lock(&spare).pop();
        let size = size_of::<u32>();
        let address = match reused {
            Some(address) => address,
            None => self.alloc_block(device, CL_MEM_READ_WRITE, size, size)?.address,
        };
        *word = Some(ScratchWord { address, spare });
        Ok(address)
    }

    /// Takes a block from the driver, if the device has room for it beside those that are in use or
    /// kept. The driver cannot be left to say so: one that allocates on first use accepts any total.
    fn alloc_new(&self, device: usize, size: usize) -> Result<u64> {
        let blocks = &self.memory[device].blocks;
        if !lock(blocks).reserve(size, self.devices[device].memory) {
            return Err(out_of_memory(size));
        }
        match self.alloc_block(device, CL_MEM_READ_WRITE, size, ALIGNMENT) {
            Ok(block) => Ok(lock(blocks).insert(block) as u64),
            Err(error) => {
                lock(blocks).cancel_reservation(size);
                Err(error)
            }
        }
    }

    fn free_idle_blocks(&self, device: usize) -> Result<()> {
        let idle = lock(&self.memory[device].blocks).take_idle();
        for block in idle {
            // SAFETY: the block is the device's, and its queue has passed its last use.
            unsafe { self.free_block(device, block) }?;
        }
        Ok(())
    }

    /// The kernel for strided fills, which is built on first use, and its size of work-group.
    fn strided_fill(&self, device: usize) -> Result<(RawKernel, u32)> {
        let mut built = lock(&self.memory[device].strided_fill);
        if let Some(StridedFill { kernel, threads, .. }) = *built {
            return Ok((kernel, threads));
        }
        let program = self.build(device, STRIDED_FILL)?;
        let kernel = program.kernel(c"fill")?.expect("the source has that kernel");
        // SAFETY: the program keeps the kernel alive.
        let info = unsafe { self.prepare_kernel(RawContext(device), kernel) }?;
        let threads = info.max_threads_per_block.min(64);
        *built = Some(StridedFill { _program: program, kernel, threads });
        Ok((kernel, threads))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_aligned_and_wastes_at_most_an_eighth() {
        let sizes = [1, 256, 257, 4096, 4097, (1 << 30) + 1, usize::MAX].map(block_size);
        let expected = [256, 256, 512, 4096, 4608, 9 << 27].map(Some);
        assert_eq!((&sizes[..6], sizes[6]), (&expected[..], None));
    }
}
