//! Waits and copies between devices that are in different contexts, which only the host can join.

use std::ptr::{null, null_mut};

use opencl_sys::{CL_EVENT_CONTEXT, CL_OUT_OF_RESOURCES, CL_TRUE};
use stream_core_types::{RawStream, Result};

use super::Platform;
use super::queue::Queue;
use crate::sys::{Marker, pointer};

/// The most bytes of a copy that the host holds at once.
const PIECE: usize = 16 << 20;

impl Platform {
    /// Whether the queue cannot wait for the marker by itself.
    #[inline]
    pub(super) fn needs_bridge(&self, queue: &Queue, marker: &Marker) -> Result<bool> {
        if self.has_one_context {
            return Ok(false);
        }
        // SAFETY: the event is live, and its context is a pointer.
        let context = unsafe { info!(clGetEventInfo(marker.raw(), CL_EVENT_CONTEXT) -> usize) }?;
        Ok(context != self.devices[queue.device].context)
    }

    /// Makes the queue's later work wait for a marker of another context.
    pub(super) fn wait_through_host(&self, queue: &Queue, marker: &Marker) -> Result<()> {
        let gate = self.new_gate(queue)?;
        queue.wait_for(&gate.event)?;
        marker.when_reached(move |status| gate.open_with(status))
    }

    /// Queues a copy between two devices' memory, each given with its device's ordinal.
    ///
    /// # Safety
    ///
    /// As for [`Memory::copy`](stream_core_types::Memory::copy).
    pub(super) unsafe fn copy_through_host(
        &self,
        stream: RawStream,
        (from_device, from): (usize, u64),
        (to_device, to): (usize, u64),
        bytes: usize,
    ) -> Result<()> {
        let reader = self.service_queue(from_device)?.expose_provenance();
        let writer = self.service_queue(to_device)?.expose_provenance();
        let copy = move || -> Result<()> {
            let mut piece = vec![0u8; bytes.min(PIECE)];
            for offset in (0..bytes).step_by(PIECE) {
                let host = piece.as_mut_ptr().cast();
                let size = PIECE.min(bytes - offset);
                let source = pointer(from as usize + offset);
                let target = pointer(to as usize + offset);
                for (queue, to, from) in [(reader, host, source), (writer, target, host)] {
                    let queue = pointer(queue);
                    let wait = null();
                    let event = null_mut();
                    // SAFETY: a service queue is never released, the caller vouches for the
                    // devices' ranges, and the call is done with `piece` when it returns.
                    unsafe {
                        call!(clEnqueueSVMMemcpy(queue, CL_TRUE, to, from, size, 0, wait, event))
                    }?;
                }
            }
            Ok(())
        };
        self.run_in_order(stream, move || {
            copy().map_err(|error| error.code().unwrap_or(CL_OUT_OF_RESOURCES))
        })
    }
}
