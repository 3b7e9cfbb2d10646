//! Devices, and their modules and kernels.

use std::ffi::CStr;
use std::ptr::null;

use opencl_sys::*;
use stream_core_types::{
    DeviceInfo, Devices, Error, KernelInfo, ModuleCode, RawContext, RawKernel, RawModule, Result,
};

use super::Platform;
use super::parameters::Signature;
use super::program::Program;
use crate::error::other_context;
use crate::release::release_postponed;
use crate::sys::{borrow, drop_handle, into_handle, lock, pointer};

impl Devices for Platform {
    fn name(&self) -> &'static str {
        "opencl"
    }

    /// Only usable devices count. CPUs come last.
    fn device_count(&self) -> usize {
        self.devices.len()
    }

    fn open_device(&self, ordinal: usize) -> Result<DeviceInfo> {
        let device = &self.devices[ordinal];
        let mut info = DeviceInfo::new(RawContext(ordinal), &device.name, device.memory);
        info.multiprocessors = device.compute_units;
        info.kernels_reach_pinned = self.pinned.is_fine_grained;
        Ok(info)
    }

    /// Waits for every queue of the device that was created or described.
    unsafe fn synchronize_device(&self, RawContext(device): RawContext) -> Result<()> {
        let mut queues = Vec::from_iter(self.queues.read().values().cloned());
        queues.extend(lock(&self.queues.draining).iter().cloned());
        for queue in queues {
            if queue.device == device {
                queue.finish()?;
            }
        }
        self.queues.release_drained();
        release_postponed();
        Ok(())
    }

    unsafe fn load_module(&self, context: RawContext, code: ModuleCode<'_>) -> Result<RawModule> {
        let ModuleCode::OpenCl(source) = code else {
            return Err(Error::unsupported("module", "way to load CUDA's code")
                .with_help("give it OpenCL C, with `Source::opencl`"));
        };
        Ok(RawModule(into_handle(self.build(context.0, source)?)))
    }

    unsafe fn unload_module(&self, _: RawContext, module: RawModule) -> Result<()> {
        // SAFETY: a live module is the handle of a `Program`, and this one is not used again.
        unsafe { drop_handle::<Program>(module.0) };
        Ok(())
    }

    /// They are in alphabetical order.
    unsafe fn kernel_names(&self, _: RawContext, module: RawModule) -> Result<Option<Vec<String>>> {
        // SAFETY: a live module is the handle of a `Program`, which keeps its `cl_program` alive.
        let list = unsafe {
            let raw = pointer(borrow::<Program>(module.0).handle);
            info!(clGetProgramInfo(raw, CL_PROGRAM_KERNEL_NAMES) -> String)
        }?;
        let mut names = Vec::from_iter(list.split_terminator(';').map(str::to_owned));
        names.sort();
        Ok(Some(names))
    }

    unsafe fn find_kernel(
        &self,
        _: RawContext,
        module: RawModule,
        name: &CStr,
    ) -> Result<Option<RawKernel>> {
        // SAFETY: a live module is the handle of a `Program`.
        unsafe { borrow::<Program>(module.0) }.kernel(name)
    }

    /// Only the parameters that take an argument count. It is `None` if the program was built
    /// without `-cl-kernel-arg-info`.
    unsafe fn parameter_sizes(
        &self,
        _: RawContext,
        RawKernel(kernel): RawKernel,
    ) -> Result<Option<Vec<usize>>> {
        let kernels = lock(self.kernels.part(kernel));
        let signature = kernels.get(&kernel).and_then(|prepared| prepared.signature.as_ref());
        let Some(Signature { parameters, .. }) = signature else { return Ok(None) };
        Ok(Some(parameters.iter().map(|parameter| parameter.size).collect()))
    }

    unsafe fn prepare_kernel(&self, context: RawContext, kernel: RawKernel) -> Result<KernelInfo> {
        let device = context.0;
        let kernel = kernel.0;
        let raw = pointer(kernel);
        // SAFETY: the kernel is live, and its context is a pointer.
        let context = unsafe { info!(clGetKernelInfo(raw, CL_KERNEL_CONTEXT) -> usize) }?;
        if context != self.devices[device].context {
            return Err(other_context("adopt_kernel", "kernel"));
        }
        // SAFETY: the kernel is live, and is of the device's context.
        let signature = unsafe { self.signature(device, raw) }?;
        let parameters = signature.iter().flat_map(|signature| &signature.parameters);
        let mut info = KernelInfo::default();
        info.parameter_kinds = parameters.map(|parameter| parameter.kind).collect();
        if let Some(signature) = &signature {
            info.const_parameters.clone_from(&signature.const_parameters);
        }
        // `Grid::cover` gives `u32::MAX` for a count that does not fit.
        info.max_blocks = [i32::MAX as u32; 3];
        info.max_shared_memory = 0;

        let device = pointer(self.devices[device].id);
        let narrow = |size: usize| u32::try_from(size).unwrap_or(u32::MAX);
        let mut kernels = lock(self.kernels.part(kernel));
        // SAFETY: both are live, and each value has the type that the specification gives it. The
        // lock keeps launches from setting arguments meanwhile.
        unsafe {
            if signature.as_ref().is_some_and(|signature| signature.ends_with_local) {
                // The kernel's use of local memory includes what its last launch was given.
                call!(clSetKernelArg(raw, info.parameter_kinds.len() as u32, 1, null()))?;
                let used =
                    info!(clGetKernelWorkGroupInfo(raw, device, CL_KERNEL_LOCAL_MEM_SIZE) -> u64)?;
                let total = info!(clGetDeviceInfo(device, CL_DEVICE_LOCAL_MEM_SIZE) -> u64)?;
                info.max_shared_memory =
                    narrow(total.saturating_sub(used.next_multiple_of(128)) as usize);
            }
            kernels.entry(kernel).or_default().signature = signature;

            let sizes =
                info!(clGetDeviceInfo(device, CL_DEVICE_MAX_WORK_ITEM_SIZES) -> [usize; 8])?;
            let most =
                info!(clGetKernelWorkGroupInfo(raw, device, CL_KERNEL_WORK_GROUP_SIZE) -> usize)?;
            let required = info!(clGetKernelWorkGroupInfo(raw, device, CL_KERNEL_COMPILE_WORK_GROUP_SIZE) -> [usize; 3])?;
            info.max_threads = [sizes[0], sizes[1], sizes[2]].map(narrow);
            info.max_threads_per_block = narrow(most.max(required.iter().product()));
            info.required_threads = (required[0] > 0).then(|| required.map(narrow));
        }
        Ok(info)
    }
}
