//! Host memory that a device can reach.

use std::collections::BTreeMap;
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use opencl_sys::*;
use stream_core_types::Result;

use super::Platform;
use crate::cache::Block;
use crate::error::out_of_memory;
use crate::release::{Object, release};
use crate::sys::lock;

/// The alignment of pinned memory.
pub(super) const PAGE: usize = 4096;

#[derive(Debug)]
pub(super) struct PinnedMemory {
    /// Whether it is shared virtual memory, which kernels can use. Copies can use either kind.
    pub(super) is_fine_grained: bool,
    /// By address.
    pub(super) blocks: Mutex<BTreeMap<usize, Pinned>>,
}

#[derive(Debug)]
pub(super) enum Pinned {
    /// Fine-grained shared virtual memory.
    Shared(Block),
    /// A buffer in host memory that stays mapped, and so serves only as the host's side of a copy.
    Mapped { buffer: usize, base: usize },
}

impl PinnedMemory {
    pub(super) fn new(is_fine_grained: bool) -> Self {
        Self { is_fine_grained, blocks: Mutex::default() }
    }

    /// What the driver gave for the shared virtual memory that has `address`, if there is any.
    pub(super) fn shared_allocation_of(&self, address: usize) -> Option<usize> {
        match lock(&self.blocks).range(..=address).next_back()? {
            (_, Pinned::Shared(block)) if block.contains(address) => Some(block.base),
            _ => None,
        }
    }
}

impl Platform {
    /// A buffer, and the address at which it is mapped.
    pub(super) fn map_new_buffer(&self, device: usize, bytes: usize) -> Result<(usize, usize)> {
        let context = self.context(device);
        let queue = self.service_queue(device)?;
        let flags = CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR;
        let access = CL_MAP_READ | CL_MAP_WRITE;
        // SAFETY: the context and the queue are live, and the range is the whole of the new buffer.
        let mapped = unsafe {
            create!(clCreateBuffer(context, flags, bytes, null_mut())).and_then(|buffer| {
                let wait = null();
                let event = null_mut();
                create!(clEnqueueMapBuffer(
                    queue, buffer, CL_TRUE, access, 0, bytes, 0, wait, event
                ))
                .map(|base| (buffer.expose_provenance(), base.expose_provenance()))
                .inspect_err(|_| release(Object::Buffer(buffer.expose_provenance())))
            })
        };
        mapped.map_err(|error| match error.code() {
            Some(CL_INVALID_BUFFER_SIZE | CL_OUT_OF_RESOURCES | CL_MAP_FAILURE) => {
                out_of_memory(bytes)
            }
            _ => error,
        })
    }
}
