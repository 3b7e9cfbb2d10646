//! Partitions of a device's multiprocessors, made of green contexts.

use stream_core_types::{
    DeviceInfo, Error, ErrorKind, EventFlags, Events as _, RawContext, Result,
};

use crate::Driver;
use crate::error::{need, reclassify};
use crate::handles::{Context, Kind};
use crate::sys::{self, DevResource, Handle, code};

const SPLIT: &str = "split";

impl Driver {
    /// Waits for a partition, which must be live, and not for the rest of its device.
    pub(crate) unsafe fn synchronize_partition(
        &self,
        context: RawContext,
        green: Handle,
    ) -> Result<()> {
        let api = need(&self.green_contexts)?;
        // SAFETY: the partition is live, and the event, made on its device, is used only here.
        unsafe {
            let event = self.create_event(context, EventFlags::default())?;
            let alone = Context::of(context).lock_partition();
            let recorded = self.check(api.cuGreenCtxRecordEvent(green, event.0));
            drop(alone);
            let waited = recorded.and_then(|()| self.synchronize_event(context, event));
            waited.and(self.destroy_event(context, event))
        }
    }

    /// The multiprocessors of `context`, which must be live.
    pub(crate) unsafe fn resource_of(&self, context: &Context) -> Result<DevResource> {
        const SM: u32 = sys::DEV_RESOURCE_TYPE_SM;
        let api = need(&self.green_contexts)?;
        // SAFETY: the context is live, and the output is larger than any driver's structure.
        unsafe {
            match context.kind {
                Kind::Primary => {
                    self.output(|out| api.cuDeviceGetDevResource(context.device.handle, out, SM))
                }
                Kind::Partition { green } => {
                    let _alone = context.lock_partition();
                    self.output(|out| api.cuGreenCtxGetDevResource(green, out, SM))
                }
                Kind::Foreign => {
                    let message = "a context that another library made cannot be split";
                    Err(Error::new(ErrorKind::Unsupported, SPLIT, message))
                }
            }
        }
    }

    /// `whole` must come from [`resource_of`](Self::resource_of).
    pub(crate) unsafe fn divide(
        &self,
        whole: &DevResource,
        count: u32,
    ) -> Result<[DevResource; 2]> {
        let api = need(&self.green_contexts)?;
        let total = whole.multiprocessors();
        let empty_part = || {
            let message =
                format!("taking {count} of {total} multiprocessors leaves one part empty");
            Error::invalid(SPLIT, message).with_help(
                "ask for at least one and leave some over; the driver rounds the count up, to a \
                 multiple of 8 on recent GPUs",
            )
        };
        if count == 0 || count >= total {
            return Err(empty_part());
        }

        let mut first = DevResource::default();
        let mut rest = DevResource::default();
        let mut groups = 1;
        // SAFETY: the input is the driver's own, and there is room for the one group asked for.
        self.check(unsafe {
            api.cuDevSmResourceSplitByCount(&mut first, &mut groups, whole, &mut rest, 0, count)
        })
        .map_err(|error| {
            reclassify(error, &[code::INVALID_RESOURCE_CONFIGURATION], ErrorKind::InvalidArgument)
        })?;
        if groups == 0 || first.multiprocessors() == 0 || rest.multiprocessors() == 0 {
            return Err(empty_part());
        }
        Ok([first, rest])
    }

    /// `resource` must come from [`divide`](Self::divide), for the device that `whole` describes.
    pub(crate) unsafe fn create_partition(
        &self,
        whole: &DeviceInfo,
        resource: &mut DevResource,
    ) -> Result<DeviceInfo> {
        let api = need(&self.green_contexts)?;
        // SAFETY: primary contexts are never released.
        let &Context { device, bound, .. } = unsafe { Context::of(whole.context) };
        // SAFETY: each call takes what the one before gave. Descriptors have no destructor.
        let (green, handle) = unsafe {
            let descriptor = self.output(|out| api.cuDevResourceGenerateDesc(out, resource, 1))?;
            let green = self.output(|out| {
                api.cuGreenCtxCreate(out, descriptor, device.handle, sys::GREEN_CTX_DEFAULT_STREAM)
            })?;
            match self.output(|out| api.cuCtxFromGreenCtx(out, green)) {
                Ok(handle) => (green, handle),
                Err(error) => {
                    let _ = api.cuGreenCtxDestroy(green);
                    return Err(error);
                }
            }
        };
        let partition = Context::new(device, Kind::Partition { green }, handle, bound);
        self.contexts.add(partition);
        let mut info = whole.clone();
        info.context = partition.raw();
        info.multiprocessors = resource.multiprocessors();
        info.default_streams = false;
        Ok(info)
    }
}
