//! Devices and their primary contexts.

use crate::error::FIND_DEVICE;
use crate::handles::{Device, Kind};
use crate::{Context, Driver, Error, ErrorKind, Result, sys};

/// A device or a partition of one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The context in which its streams are made.
    pub context: Context,
    /// The product's name.
    pub name: String,
    /// The least urgent priority level, which is the greatest number.
    pub least_urgent: i32,
    /// The most urgent priority level.
    pub most_urgent: i32,
    /// The device's memory, in bytes.
    pub memory: u64,
    /// How many multiprocessors it has.
    pub multiprocessors: u32,
    /// Whether it has default streams. A partition has none.
    pub default_streams: bool,
    /// Whether an [`Edge`](crate::Edge) can overlap two kernels: the device is sm_90 or later, and
    /// the driver is for CUDA 12.3 or later.
    pub overlap: bool,
    /// Whether graphs can record events, and those nodes can be found and patched.
    pub event_nodes: bool,
}

impl Driver {
    /// How many devices there are; at least one.
    pub fn device_count(&self) -> usize {
        self.devices.len()
    }

    /// Retains a device's primary context, for the rest of the process.
    ///
    /// # Errors
    ///
    /// If there is no such device, or it lacks unified addressing.
    pub fn open_device(&self, ordinal: usize) -> Result<DeviceInfo> {
        let Some(device) = self.devices.get(ordinal) else {
            let count = self.devices.len();
            let message = format!("there is no device {ordinal}; the driver finds {count}");
            let error = Error::new(ErrorKind::NoDevice, "open a device", message);
            return Err(error.with_help(FIND_DEVICE));
        };
        let context = self.primary(device)?;

        let (mut least_urgent, mut most_urgent) = (0, 0);
        // SAFETY: primary contexts are never released, and the call only writes its outputs.
        self.check(unsafe {
            let _bound = self.enter(context)?;
            self.api.cuCtxGetStreamPriorityRange(&mut least_urgent, &mut most_urgent)
        })?;
        let multiprocessors = self.attribute(device, sys::DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let major = self.attribute(device, sys::DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok(DeviceInfo {
            context,
            name: self.name(device)?,
            least_urgent,
            most_urgent,
            memory: self.total_memory(device)? as u64,
            multiprocessors: multiprocessors.unsigned_abs(),
            default_streams: true,
            overlap: major >= 9 && self.edge_data.is_ok(),
            event_nodes: self.event_nodes.is_ok(),
        })
    }

    /// Waits for all work in the context. A primary context's includes that of its partitions.
    ///
    /// # Safety
    ///
    /// The context is live.
    pub unsafe fn synchronize_context(&self, context: Context) -> Result<()> {
        // SAFETY: the context is live.
        unsafe {
            let _bound = self.enter(context)?;
            match context.kind() {
                Kind::Partition { green } => self.synchronize_partition(context, green),
                Kind::Primary | Kind::Foreign => self.check(self.api.cuCtxSynchronize()),
            }
        }
    }

    pub(crate) fn primary(&self, device: &'static Device) -> Result<Context> {
        if let Some(context) = device.opened() {
            return Ok(context);
        }
        if self.attribute(device, sys::DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING)? == 0 {
            let message = format!("device {} lacks unified addressing", device.ordinal);
            return Err(Error::new(ErrorKind::Unsupported, "open a device", message));
        }
        let _relaxed = self.relax();
        // Threads that race here all get the same handle. The context is never released, so the
        // extra references do no harm.
        // SAFETY: the device is the driver's, and the call only writes its output.
        let handle = self.output(|context| unsafe {
            self.api.cuDevicePrimaryCtxRetain(context, device.handle)
        })?;
        Ok(*device.primary.get_or_init(|| Context::new(device, handle, Kind::Primary, handle)))
    }

    pub(crate) fn device_with_handle(&self, handle: i32) -> Result<&'static Device> {
        self.devices.iter().find(|device| device.handle == handle).ok_or_else(|| {
            let message = format!("the driver names a device ({handle}) that it did not list");
            Error::new(ErrorKind::NoDevice, "cuCtxGetDevice", message)
        })
    }

    pub(crate) fn attribute(&self, device: &Device, attribute: u32) -> Result<i32> {
        // SAFETY: the device is the driver's, and the call only writes its output.
        self.output(|out| unsafe { self.api.cuDeviceGetAttribute(out, attribute, device.handle) })
    }

    pub(crate) fn total_memory(&self, device: &Device) -> Result<usize> {
        // SAFETY: the device is the driver's, and the call only writes its output.
        self.output(|bytes| unsafe { self.api.cuDeviceTotalMem(bytes, device.handle) })
    }

    fn name(&self, device: &Device) -> Result<String> {
        const LENGTH: i32 = 256;
        let mut name = [0u8; LENGTH as usize];
        // SAFETY: the buffer is as long as the driver is told.
        self.check(unsafe {
            self.api.cuDeviceGetName(name.as_mut_ptr().cast(), LENGTH, device.handle)
        })?;
        let end = name.iter().position(|&byte| byte == 0).unwrap_or(name.len());
        Ok(String::from_utf8_lossy(&name[..end]).into_owned())
    }
}
