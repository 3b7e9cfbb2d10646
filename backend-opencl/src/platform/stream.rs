//! Streams, which are queues, and the work on them that is not a copy or a fill.

use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering;

use opencl_sys::*;
use stream_core_types::{
    ArgumentKind, Error, HostFn, KernelLaunch, RawArgument, RawContext, RawGate, RawStream, Result,
    StreamInfo, Streams,
};

use super::Platform;
use super::host::Gate;
use super::kernel::{set_argument, to_number};
use super::queue::{PATIENCE, Queue};
use crate::error::other_context;
use crate::release::{Object, release};
use crate::sys::{drop_handle, into_handle, lock, pointer};

impl Streams for Platform {
    unsafe fn create_stream(&self, context: RawContext, _: i32, _: bool) -> Result<usize> {
        let device = context.0;
        // SAFETY: the queue is new, in-order and on that device.
        let queue = unsafe { Queue::new(self.new_raw_queue(device)?, device, false) };
        let handle = queue.handle;
        self.queues.write().insert(handle, queue);
        Ok(handle)
    }

    /// If another library made the queue, this releases that library's reference too.
    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        let queue = self.queue(stream)?;
        self.queues.drain(&mut self.queues.write(), queue.handle);
        self.queues.release_drained();
        if queue.is_foreign {
            // SAFETY: the caller gave up that reference.
            unsafe { release(Object::Queue(queue.handle)) };
        }
        Ok(())
    }

    /// If no marker follows the last command, this adds one and gives it a moment; should that not be
    /// enough, a later call sees it.
    unsafe fn query_stream(&self, stream: RawStream) -> Result<bool> {
        self.queue(stream)?.is_done(PATIENCE)
    }

    unsafe fn note_foreign_work(&self, stream: RawStream) {
        // A failure to start them shows at the next call on the queue.
        _ = self.queue(stream).and_then(|queue| queue.start_command());
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        self.queue(stream)?.finish()
    }

    /// The other methods then take the queue, until each description is forgotten or the queue is
    /// destroyed. It fails if the queue is of another context, or runs its commands out of order.
    unsafe fn describe_stream(&self, handle: usize) -> Result<Option<StreamInfo>> {
        if handle <= RawStream::PER_THREAD {
            return Ok(None);
        }
        if let Some(queue) = self.queues.read().get(&handle) {
            return Ok(Some(queue.describe()));
        }
        let raw = pointer(handle);
        // SAFETY: the queue is live, and each value has the size that the specification gives it.
        let (context, device, properties) = unsafe {
            (
                info!(clGetCommandQueueInfo(raw, CL_QUEUE_CONTEXT) -> usize)?,
                info!(clGetCommandQueueInfo(raw, CL_QUEUE_DEVICE) -> usize)?,
                info!(clGetCommandQueueInfo(raw, CL_QUEUE_PROPERTIES) -> u64)?,
            )
        };
        let device = self.devices.iter().position(|ours| ours.id == device);
        let Some(device) = device.filter(|&device| self.devices[device].context == context) else {
            return Err(other_context("borrow_stream", "queue"));
        };
        if properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE != 0 {
            let message = "the queue runs its commands out of order";
            return Err(Error::invalid("borrow_stream", message)
                .with_help("create it without CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE"));
        }
        // SAFETY: the queue is live, in-order and on that device, and the reference is a new one.
        let queue =
            unsafe { call!(clRetainCommandQueue(raw)).map(|()| Queue::new(raw, device, true)) }?;
        // Another thread may just have listed it.
        let info = self.queues.write().entry(handle).or_insert_with(|| queue.clone()).describe();
        Ok(Some(info))
    }

    /// With the last description, another library's queue is let go, once its work is done.
    fn forget_stream(&self, stream: RawStream, id: u64) {
        let handle = stream.handle;
        let mut by_handle = self.queues.write();
        let Some(queue) = by_handle.get(&handle).filter(|queue| queue.id == id) else {
            return;
        };
        if queue.descriptions.fetch_sub(1, Ordering::Relaxed) == 1 && queue.is_foreign {
            self.queues.drain(&mut by_handle, handle);
            drop(by_handle);
            self.queues.release_drained();
        }
    }

    /// If this fails, the function never runs.
    unsafe fn launch_host(&self, stream: RawStream, call: HostFn) -> Result<()> {
        // SAFETY: the closure is called only then.
        let function = unsafe { call.into_closure() };
        self.run_in_order(stream, move || {
            function();
            Ok(())
        })
    }

    /// If the last parameter is a `local` pointer, that gets the grid's shared memory. It fails if a
    /// pointer parameter is given a value that is neither null nor an address.
    unsafe fn launch_kernel(&self, stream: RawStream, launch: &KernelLaunch<'_>) -> Result<()> {
        let queue = self.queue(stream)?;
        let kernel = pointer(launch.kernel.0);
        let device = queue.device;
        let local = launch.grid.threads().map(|threads| threads as usize);
        let global: [usize; 3] =
            std::array::from_fn(|i| launch.grid.blocks()[i] as usize * local[i]);
        let indirect = self.indirect_memory(device, launch.indirect);
        queue.submit(|raw_queue| {
            // The lock keeps other launches from changing the arguments before the driver has
            // copied them.
            let mut kernels = lock(self.kernels.part(launch.kernel.0));
            let prepared = kernels.entry(launch.kernel.0).or_default();
            let signature = prepared.signature.as_ref();
            let parameters = signature.map_or(&[][..], |signature| &signature.parameters);
            for (index, &argument) in launch.arguments.iter().enumerate() {
                let kind = parameters.get(index).map(|parameter| parameter.kind);
                // The driver would take a value for a `cl_mem`, and refuse an address for a struct.
                let bytes;
                let argument = match (kind, argument) {
                    (Some(ArgumentKind::Pointer), RawArgument::Value(value)) => {
                        let number = to_number(value)?;
                        self.check_address(device, &indirect, index, number)?;
                        RawArgument::Address(number)
                    }
                    (Some(kind), RawArgument::Address(address))
                        if kind != ArgumentKind::Pointer =>
                    {
                        bytes = address.to_ne_bytes();
                        RawArgument::Value(&bytes)
                    }
                    _ => argument,
                };
                // SAFETY: the caller vouches for the kernel, and the lock is held.
                unsafe { set_argument(kernel, index as u32, argument) }?;
            }
            if signature.is_some_and(|signature| signature.ends_with_local) {
                // The driver refuses a size of zero.
                let bytes = launch.grid.shared_memory_bytes().max(1) as usize;
                // SAFETY: as above.
                unsafe { call!(clSetKernelArg(kernel, parameters.len() as u32, bytes, null())) }?;
            }
            let has_indirect_memory = !indirect.is_empty();
            if has_indirect_memory || prepared.has_indirect_memory {
                // If the call fails, the driver may have any list.
                prepared.has_indirect_memory = true;
                // SAFETY: as above.
                unsafe { indirect.declare(kernel, || self.scratch_word(&queue)) }?;
                prepared.has_indirect_memory = has_indirect_memory;
            }
            let global = global.as_ptr();
            let local = local.as_ptr();
            let offset = null();
            let wait = null();
            let event = null_mut();
            // SAFETY: the queue is live, and the caller vouches for the kernel and its arguments.
            unsafe {
                call!(clEnqueueNDRangeKernel(
                    raw_queue, kernel, 3, offset, global, local, 0, wait, event
                ))
            }
        })
    }

    unsafe fn close_gate(&self, stream: RawStream, _this_thread: bool) -> Result<RawGate> {
        let queue = self.queue(stream)?;
        let gate = self.new_gate(&queue)?;
        queue.wait_for(&gate.event)?;
        Ok(RawGate(into_handle(gate) as u64))
    }

    unsafe fn open_gate(&self, gate: RawGate) {
        // SAFETY: a live gate is the handle of a `Gate`, and this one is not used again.
        unsafe { drop_handle::<Gate>(gate.0 as usize) };
    }
}
