//! Streams.

use std::{ptr, slice};

use stream_core_types::{
    CaptureStatus, Captures as _, Error, ErrorKind, HostFn, KernelLaunch, Memory as _, RawContext,
    RawGate, RawStream, Result, StreamInfo, Streams,
};

use crate::Driver;
use crate::error::need;
use crate::gate_slots::Slot;
use crate::handles::{Context, Device, Kind};
use crate::kernel::argument_pointers;
use crate::memory::PAGE;
use crate::sys::{self, code, is_default_stream};

impl Streams for Driver {
    /// A blocking stream on a partition is unsupported.
    unsafe fn create_stream(
        &self,
        context: RawContext,
        priority: i32,
        blocking: bool,
    ) -> Result<usize> {
        let priority = sys::flip_priority(priority);
        let flags = if blocking { 0 } else { sys::STREAM_NON_BLOCKING };
        // SAFETY: the context is live, and the calls only write their output.
        unsafe {
            let _bound = self.enter(context)?;
            let context = Context::of(context);
            match context.kind {
                Kind::Partition { .. } if blocking => Err(no_default_stream("create a stream")),
                Kind::Partition { green } => {
                    let api = need(&self.green_contexts)?;
                    let _alone = context.lock_partition();
                    self.output(|out| api.cuGreenCtxStreamCreate(out, green, flags, priority))
                }
                Kind::Primary | Kind::Foreign => {
                    self.output(|out| self.api.cuStreamCreateWithPriority(out, flags, priority))
                }
            }
        }
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        // SAFETY: a live stream's context is live.
        let _alone = unsafe { Context::of(stream.context) }.lock_partition();
        // SAFETY: the stream is live, and is not used again.
        self.check(unsafe { self.on_stream(stream, || self.api.cuStreamDestroy(stream.handle)) }?)
    }

    unsafe fn query_stream(&self, stream: RawStream) -> Result<bool> {
        // SAFETY: the stream is live.
        let status = unsafe { self.on_stream(stream, || self.api.cuStreamQuery(stream.handle)) }?;
        self.check_done(status)
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the stream is live.
        self.check(unsafe {
            self.on_stream(stream, || self.api.cuStreamSynchronize(stream.handle))
        }?)
    }

    unsafe fn describe_stream(&self, handle: usize) -> Result<Option<StreamInfo>> {
        // SAFETY: the stream is live, so its context is, and the calls only write their outputs.
        unsafe {
            let Some(context) = self.context_of(handle)? else { return Ok(None) };
            let stream = RawStream { context: context.raw(), handle };
            let mut info = StreamInfo::new(context.device.ordinal, stream.context);

            if !is_default_stream(handle) {
                let mut priority = 0;
                let ask = || self.api.cuStreamGetPriority(handle, &mut priority);
                let status = self.on_stream(stream, ask)?;
                info.priority = sys::flip_priority(priority);
                // The priority cannot be asked in a broken capture. That is no error here, as a
                // caller may need to borrow the stream in order to end the capture.
                if status.code != code::STREAM_CAPTURE_INVALIDATED {
                    self.check(status)?;
                }
            }
            // Asking a capturing stream for its id or flags fails, and breaks the capture.
            if self.may_be_capturing(stream)? {
                return Ok(Some(info));
            }
            let mut flags = 0;
            self.check(self.on_stream(stream, || self.api.cuStreamGetFlags(handle, &mut flags))?)?;
            info.blocking = Some(flags & sys::STREAM_NON_BLOCKING == 0);
            let mut id = 0;
            self.check(self.on_stream(stream, || self.api.cuStreamGetId(handle, &mut id))?)?;
            info.unique_id = Some(id);
            Ok(Some(info))
        }
    }

    unsafe fn launch_host(&self, stream: RawStream, call: HostFn) -> Result<()> {
        // SAFETY: the caller vouches for the stream and the function.
        self.check(unsafe {
            let _bound = self.enter(stream.context)?;
            self.api.cuLaunchHostFunc(stream.handle, call.function, call.data)
        })
    }

    unsafe fn launch_kernel(&self, stream: RawStream, launch: &KernelLaunch<'_>) -> Result<()> {
        if launch.grid.is_cooperative() || launch.grid.cluster_shape().is_some() {
            // SAFETY: the caller's duty is the same.
            return unsafe { self.launch_with_attributes(stream, launch) };
        }
        let blocks = launch.grid.blocks();
        let threads = launch.grid.threads();
        let arguments = argument_pointers(launch);
        // SAFETY: the caller vouches for the stream, the function and its arguments.
        self.check(unsafe {
            let _bound = self.enter(stream.context)?;
            self.api.cuLaunchKernel(
                launch.kernel.0,
                blocks[0],
                blocks[1],
                blocks[2],
                threads[0],
                threads[1],
                threads[2],
                launch.grid.shared_memory_bytes(),
                stream.handle,
                arguments.as_ptr(),
                ptr::null_mut(),
            )
        })
    }

    /// The stream waits on a word of pinned memory until the host raises it.
    unsafe fn close_gate(&self, stream: RawStream, _this_thread: bool) -> Result<RawGate> {
        // SAFETY: a live stream's context is live.
        let _bound = unsafe { self.enter(stream.context) }?;
        // SAFETY: as above.
        let context = unsafe { Context::of(stream.context) };
        let slot = loop {
            match self.gates.claim() {
                Some(slot) => break slot,
                None => self.add_gate_page(context.device)?,
            }
        };
        // SAFETY: the stream is live, and the word is never freed and every device can reach it.
        let waiting = self.check(unsafe {
            let comparison = sys::STREAM_WAIT_VALUE_GEQ;
            self.api.cuStreamWaitValue32(stream.handle, slot.word(), slot.awaited(), comparison)
        });
        if let Err(error) = waiting {
            slot.open();
            return Err(error);
        }
        Ok(RawGate(ptr::from_ref(slot).expose_provenance() as u64))
    }

    /// It takes no lock and makes no driver call.
    unsafe fn open_gate(&self, gate: RawGate) {
        // SAFETY: the handle is the address of a slot, and those are never freed.
        unsafe { &*ptr::with_exposed_provenance::<Slot>(gate.0 as usize) }.open();
    }
}

impl Driver {
    /// `handle` must be a live stream's, or a default stream's.
    unsafe fn context_of(&self, handle: usize) -> Result<Option<&'static Context>> {
        let mut context = 0;
        if is_default_stream(handle) {
            context = self.current()?;
        } else if let Ok(api) = &self.green_contexts {
            // From CUDA 12.5 to 12.9 the older function refuses a green context's stream.
            let mut green = 0;
            // SAFETY: the stream is live, and the call only writes its outputs.
            let ask = || unsafe { api.cuStreamGetCtx(handle, &mut context, &mut green) };
            self.check(self.on_thread(ask))?;
            if green != 0 {
                let partition = Kind::Partition { green };
                if let Some(ours) = self.contexts.find(|known| known.kind == partition) {
                    return Ok(Some(ours));
                }
                // SAFETY: a live stream's green context is live, and the call only writes its output.
                let convert = || unsafe { api.cuCtxFromGreenCtx(&mut context, green) };
                self.check(self.on_thread(convert))?;
            }
        } else {
            // SAFETY: the stream is live, and the call only writes its output.
            let ask = || unsafe { self.api.cuStreamGetCtx(handle, &mut context) };
            self.check(self.on_thread(ask))?;
        }
        if context == 0 {
            return Ok(None);
        }
        // SAFETY: the context is current, or is a live stream's.
        let context = unsafe { self.identify(context) }?;
        if is_default_stream(handle) && context.is_partition() {
            return Err(no_default_stream("borrow a stream"));
        }
        Ok(Some(context))
    }

    fn add_gate_page(&self, device: &'static Device) -> Result<()> {
        // Pinned memory is freed with its context, so use the primary one, which is never released.
        let primary = self.primary(device)?.raw();
        let _relaxed = self.relax();
        // SAFETY: the page is aligned and never freed, and its zeroes are free slots.
        self.gates.add(unsafe {
            let page = self.alloc_pinned(primary, PAGE)?;
            slice::from_raw_parts(page.cast(), PAGE / size_of::<Slot>())
        });
        Ok(())
    }

    /// The stream must be live.
    unsafe fn may_be_capturing(&self, stream: RawStream) -> Result<bool> {
        // SAFETY: the stream is live.
        match unsafe { self.capture_status(stream) } {
            Ok((status, _)) => Ok(status != CaptureStatus::None),
            Err(error) if error.code() == Some(code::STREAM_CAPTURE_IMPLICIT) => Ok(true),
            Err(error) => Err(error),
        }
    }
}

fn no_default_stream(operation: &'static str) -> Error {
    let message = "a partition has neither default streams nor streams that block on them";
    Error::new(ErrorKind::Unsupported, operation, message).with_help("use a non-blocking stream")
}
