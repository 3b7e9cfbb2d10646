//! Devices and their contexts, partitions and modules.

use std::ffi::CStr;
use std::ops::Range;
use std::ptr;

use stream_core_types::{
    Backend, DeviceInfo, Devices, Error, ErrorKind, Grid, KernelInfo, ModuleCode, RawContext,
    RawKernel, RawModule, Result,
};

use crate::Driver;
use crate::error::{FIND_DEVICE, need};
use crate::handles::{Context, Device, Kind};
use crate::sys::{self, code};

/// How many bytes of the compiler's log an error carries.
const LOG_BYTES: usize = 16 << 10;

/// The most blocks that any GPU allows in a cluster. The driver refuses fewer where it must.
const MAX_CLUSTER_BLOCKS: u32 = 16;

// SAFETY: each method makes the driver's call of the same meaning, and `error.rs` gives the kind
// `DeviceFault` only to codes that end the context.
unsafe impl Backend for Driver {}

impl Devices for Driver {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn device_count(&self) -> usize {
        self.devices.len()
    }

    /// Retains the device's primary context, for the rest of the process. It fails if the device
    /// lacks unified addressing.
    fn open_device(&self, ordinal: usize) -> Result<DeviceInfo> {
        let Some(device) = self.devices.get(ordinal) else {
            let count = self.devices.len();
            let message = format!("there is no device {ordinal}; the driver finds {count}");
            let error = Error::new(ErrorKind::NoDevice, "open a device", message);
            return Err(error.with_help(FIND_DEVICE));
        };
        let context = self.primary(device)?.raw();

        let mut least_urgent = 0;
        let mut most_urgent = 0;
        // SAFETY: primary contexts are never released, and the call only writes its outputs.
        self.check(unsafe {
            let _bound = self.enter(context)?;
            self.api.cuCtxGetStreamPriorityRange(&mut least_urgent, &mut most_urgent)
        })?;
        let multiprocessors = self.attribute(device, sys::DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let major = self.attribute(device, sys::DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let memory = self.total_memory(device)? as u64;
        let mut info = DeviceInfo::new(context, self.device_name(device)?, memory);
        info.priorities = sys::flip_priority(least_urgent)..=sys::flip_priority(most_urgent);
        info.multiprocessors = multiprocessors.unsigned_abs();
        info.default_streams = true;
        info.overlap = major >= 9 && self.edge_data.is_ok();
        info.graphs = true;
        info.event_nodes = true;
        Ok(info)
    }

    /// A primary context's work includes that of its partitions.
    unsafe fn synchronize_device(&self, context: RawContext) -> Result<()> {
        // SAFETY: the context is live.
        unsafe {
            let _bound = self.enter(context)?;
            match Context::of(context).kind {
                Kind::Partition { green } => self.synchronize_partition(context, green),
                Kind::Primary | Kind::Foreign => self.check(self.api.cuCtxSynchronize()),
            }
        }
    }

    #[inline]
    unsafe fn bind(&self, context: RawContext) -> Result<Option<usize>> {
        // SAFETY: the context is live, and so is the one that is bound for it.
        unsafe { self.switch_to(Context::of(context).bound) }
    }

    fn binding(&self) -> Option<usize> {
        self.current().ok()
    }

    #[inline]
    unsafe fn unbind(&self, previous: usize) {
        // SAFETY: it is null or was current here. This fails only if that context or the driver
        // has gone since, and then there is nothing to go back to.
        let _ = unsafe { self.api.cuCtxSetCurrent(previous) };
    }

    /// The driver rounds the count up to what the hardware can isolate. It fails if either part
    /// would be empty, and is unsupported before CUDA 12.5 or for another library's context.
    unsafe fn split(&self, context: RawContext, count: u32) -> Result<[DeviceInfo; 2]> {
        need(&self.green_contexts)?;
        // SAFETY: the context is live, and a partition that is destroyed was never handed out.
        unsafe {
            let _bound = self.enter(context)?;
            let _relaxed = self.relax();
            let context = Context::of(context);
            let [mut first, mut rest] = self.divide(&self.resource_of(context)?, count)?;
            let device = self.open_device(context.device.ordinal)?;
            let first = self.create_partition(&device, &mut first)?;
            match self.create_partition(&device, &mut rest) {
                Ok(rest) => Ok([first, rest]),
                Err(error) => {
                    let _ = self.destroy_partition(first.context);
                    Err(error)
                }
            }
        }
    }

    unsafe fn destroy_partition(&self, context: RawContext) -> Result<()> {
        // SAFETY: the context is live.
        let partition = unsafe { Context::of(context) };
        let Kind::Partition { green } = partition.kind else {
            let message = "the context is not a partition";
            return Err(Error::invalid("destroy a partition", message));
        };
        let api = need(&self.green_contexts)?;
        self.contexts.remove(partition);
        // SAFETY: the partition is live and not used again; the context bound for it outlives it.
        self.check(unsafe { self.on_object(context, || api.cuGreenCtxDestroy(green)) })
    }

    unsafe fn load_module(&self, context: RawContext, code: ModuleCode<'_>) -> Result<RawModule> {
        let image = match code {
            ModuleCode::Ptx(text) => text.to_bytes_with_nul(),
            ModuleCode::CudaBinary(bytes) => bytes,
            _ => {
                return Err(Error::unsupported("module", "way to build OpenCL C")
                    .with_help("give it PTX, a cubin or a fatbin, or use `Runtime::opencl`"));
            }
        };
        let mut log = vec![0u8; LOG_BYTES];
        let mut options = [sys::JIT_ERROR_LOG_BUFFER, sys::JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        // The last byte is held back, so that the log always ends in a zero.
        let mut values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(LOG_BYTES - 1)];
        // SAFETY: the caller vouches for the context and the image; each option has its value.
        let loaded = unsafe {
            let _bound = self.enter(context)?;
            let options = options.as_mut_ptr();
            let values = values.as_mut_ptr();
            self.output(|out| {
                self.api.cuModuleLoadDataEx(out, image.as_ptr().cast(), 2, options, values)
            })
        };
        loaded.map(RawModule).map_err(|error| {
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
            match log.to_string_lossy().trim() {
                "" => error,
                log => error.followed_by(&format!("\n{log}")),
            }
        })
    }

    unsafe fn unload_module(&self, context: RawContext, module: RawModule) -> Result<()> {
        // SAFETY: both are live, and the module is not used again.
        self.check(unsafe {
            let _bound = self.enter(context)?;
            self.api.cuModuleUnload(module.0)
        })
    }

    /// The driver cannot list them before CUDA 12.4.
    unsafe fn kernel_names(
        &self,
        context: RawContext,
        module: RawModule,
    ) -> Result<Option<Vec<String>>> {
        let Ok(api) = &self.reflection else { return Ok(None) };
        // SAFETY: both are live, the list has room for `count` functions, and each name is a C
        // string that lives as long as the module.
        unsafe {
            let _bound = self.enter(context)?;
            let count = self.output(|out| api.cuModuleGetFunctionCount(out, module.0))?;
            let mut functions = vec![0; count as usize];
            if count > 0 {
                self.check(api.cuModuleEnumerateFunctions(
                    functions.as_mut_ptr(),
                    count,
                    module.0,
                ))?;
            }
            let name_of = |function| {
                let mut name = ptr::null();
                self.check(api.cuFuncGetName(&mut name, function))?;
                Ok(Some(CStr::from_ptr(name).to_string_lossy().into_owned()))
            };
            functions.into_iter().map(name_of).collect()
        }
    }

    unsafe fn find_kernel(
        &self,
        context: RawContext,
        module: RawModule,
        name: &CStr,
    ) -> Result<Option<RawKernel>> {
        let mut function = 0;
        // SAFETY: both are live, and the name ends in a zero.
        let status = unsafe {
            let _bound = self.enter(context)?;
            self.api.cuModuleGetFunction(&mut function, module.0, name.as_ptr())
        };
        match status.code {
            code::NOT_FOUND => Ok(None),
            _ => self.check(status).map(|()| Some(RawKernel(function))),
        }
    }

    unsafe fn find_variable(
        &self,
        context: RawContext,
        module: RawModule,
        name: &CStr,
    ) -> Result<Option<Range<u64>>> {
        let (mut address, mut bytes) = (0, 0);
        // SAFETY: both are live, and the name ends in a zero.
        let status = unsafe {
            let _bound = self.enter(context)?;
            self.api.cuModuleGetGlobal(&mut address, &mut bytes, module.0, name.as_ptr())
        };
        match status.code {
            code::NOT_FOUND => Ok(None),
            _ => self.check(status).map(|()| Some(address..address + bytes as u64)),
        }
    }

    unsafe fn blocks_per_multiprocessor(
        &self,
        context: RawContext,
        function: RawKernel,
        grid: &Grid,
    ) -> Result<u32> {
        let threads = grid.threads_per_block().try_into().unwrap_or(i32::MAX);
        let shared = grid.shared_memory_bytes() as usize;
        // SAFETY: both are live, and the call only writes its output.
        let blocks = unsafe {
            let _bound = self.enter(context)?;
            self.output(|out| {
                self.api
                    .cuOccupancyMaxActiveBlocksPerMultiprocessor(out, function.0, threads, shared)
            })
        };
        blocks.map(i32::unsigned_abs)
    }

    /// The driver tells from CUDA 12.4 on. It cannot be asked how many there are, so this asks about
    /// each index until one is invalid. compute-sanitizer reports that last call as an API error.
    unsafe fn parameter_sizes(
        &self,
        context: RawContext,
        function: RawKernel,
    ) -> Result<Option<Vec<usize>>> {
        let Ok(api) = &self.reflection else { return Ok(None) };
        // SAFETY: the context is live.
        let _bound = unsafe { self.enter(context) }?;
        let mut sizes = Vec::new();
        loop {
            let mut size = 0;
            // SAFETY: the function is live, and the call only writes its outputs.
            let status =
                unsafe { api.cuFuncGetParamInfo(function.0, sizes.len(), &mut 0, &mut size) };
            if status.code == code::INVALID_VALUE {
                return Ok(Some(sizes));
            }
            self.check(status)?;
            sizes.push(size);
        }
    }

    /// Lets the function use all of the dynamic shared memory and the largest clusters that the
    /// device has. Without that, the driver allows only 48 KiB, and clusters of 8 blocks.
    unsafe fn prepare_kernel(
        &self,
        context: RawContext,
        function: RawKernel,
    ) -> Result<KernelInfo> {
        // SAFETY: the context is live.
        let device = unsafe { Context::of(context) }.device;
        let of_device = |id| self.attribute(device, id);
        let limit = |id| of_device(id).map(i32::unsigned_abs);
        // SAFETY: both are live, and the calls take only numbers and outputs.
        unsafe {
            let _bound = self.enter(context)?;
            let of_function =
                |id| self.output(|out| self.api.cuFuncGetAttribute(out, id, function.0));
            let shared = of_device(sys::DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                - of_function(sys::FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
            let attribute = sys::FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            self.check(self.api.cuFuncSetAttribute(function.0, attribute, shared))?;
            let cluster = [
                of_function(sys::FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH)?,
                of_function(sys::FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT)?,
                of_function(sys::FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH)?,
            ];
            let mut info = KernelInfo::default();
            if cluster != [0; 3] {
                info.cluster = Some(cluster.map(i32::unsigned_abs));
            }
            if of_device(sys::DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)? != 0 {
                let attribute = sys::FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
                self.check(self.api.cuFuncSetAttribute(function.0, attribute, 1))?;
                info.max_cluster_blocks = MAX_CLUSTER_BLOCKS;
            }
            info.max_blocks = [
                limit(sys::DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)?,
                limit(sys::DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y)?,
                limit(sys::DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z)?,
            ];
            info.max_threads = [
                limit(sys::DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X)?,
                limit(sys::DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y)?,
                limit(sys::DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z)?,
            ];
            info.max_threads_per_block =
                of_function(sys::FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?.unsigned_abs();
            info.max_shared_memory = shared.unsigned_abs();
            Ok(info)
        }
    }
}

impl Driver {
    pub(crate) fn primary(&self, device: &'static Device) -> Result<&'static Context> {
        if let Some(context) = device.primary.get() {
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
        Ok(device.primary.get_or_init(|| Context::new(device, Kind::Primary, handle, handle)))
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

    fn device_name(&self, device: &Device) -> Result<String> {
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
