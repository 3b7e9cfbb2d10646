//! Describing kernels, and launching them.

use std::ptr::{null, null_mut};
use std::sync::Mutex;

use opencl_sys::*;

use crate::sys::{HashMap, lock, pointer};
use crate::{Error, ErrorKind, Platform, Result};

/// What one parameter is given.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Argument<'a> {
    /// An address in shared virtual memory.
    Address(u64),
    /// The bytes of a value.
    Value(&'a [u8]),
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Launch {
    /// The `cl_kernel`.
    pub kernel: usize,
    /// The work-groups in each dimension.
    pub blocks: [u32; 3],
    /// The work-items of a group in each dimension.
    pub threads: [u32; 3],
    /// The bytes behind the kernel's last parameter, if that is a `local` pointer.
    pub local_memory: u32,
}

impl Launch {
    /// A launch with no local memory.
    pub fn new(kernel: usize, blocks: [u32; 3], threads: [u32; 3]) -> Self {
        Self { kernel, blocks, threads, local_memory: 0 }
    }
}

/// The largest launch that a device allows a kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelInfo {
    /// The most work-items in each dimension of a group.
    pub max_threads: [u32; 3],
    /// The most work-items in a group.
    pub max_threads_per_block: u32,
    /// Its `reqd_work_group_size`.
    pub required_threads: Option<[u32; 3]>,
    /// The most [`Launch::local_memory`].
    pub max_local_memory: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Parameter {
    /// A `global` or `constant` pointer.
    Pointer,
    /// A `local` pointer.
    Local,
    /// A value, whose size is known unless it is a struct's or a typedef's.
    Value(Option<usize>),
}

/// The parameters of each prepared kernel, if its program was built to tell them.
///
/// A `cl_kernel` stores its arguments, so a launch holds the lock of its kernel's part of the table.
#[derive(Debug, Default)]
pub(crate) struct Kernels([Mutex<Signatures>; 31]);

type Signatures = HashMap<usize, Option<Vec<Parameter>>>;

impl Kernels {
    #[inline]
    fn part(&self, kernel: usize) -> &Mutex<Signatures> {
        &self.0[kernel % self.0.len()]
    }
}

/// The size of a scalar or vector type of OpenCL C.
fn size_of_type(name: &str) -> Option<usize> {
    let scalar = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let size = match scalar.strip_prefix('u').unwrap_or(scalar) {
        "char" => 1,
        "short" | "half" => 2,
        "int" | "float" => 4,
        "long" | "double" => 8,
        _ => return None,
    };
    let lanes = match &name[scalar.len()..] {
        "" => 1,
        "2" => 2,
        "3" | "4" => 4,
        "8" => 8,
        "16" => 16,
        _ => return None,
    };
    Some(size * lanes)
}

/// # Safety
///
/// The kernel is live.
unsafe fn parameters(kernel: cl_kernel) -> Result<Option<Vec<Parameter>>> {
    let refuse = |index, what, help| {
        let message = format!("parameter {index} is {what}");
        Err(Error::new(ErrorKind::Unsupported, "kernel", message).with_help(help))
    };
    // SAFETY: the kernel is live, and the count has that type.
    let count = unsafe { info!(clGetKernelInfo(kernel, CL_KERNEL_NUM_ARGS) -> u32) }?;
    let describe = |index| {
        // SAFETY: the kernel has that parameter, and each value has the type that it is given.
        let (space, name) = unsafe {
            (
                info!(clGetKernelArgInfo(kernel, index, CL_KERNEL_ARG_ADDRESS_QUALIFIER) -> u32)?,
                info!(clGetKernelArgInfo(kernel, index, CL_KERNEL_ARG_TYPE_NAME) -> String)?,
            )
        };
        let is_object = name == "sampler_t" || name.starts_with("image") && name.ends_with("_t");
        match space {
            _ if is_object => refuse(index, "an image or a sampler", "launch it in a `Work`"),
            CL_KERNEL_ARG_ADDRESS_PRIVATE => Ok(Parameter::Value(size_of_type(&name))),
            CL_KERNEL_ARG_ADDRESS_LOCAL if index + 1 == count => Ok(Parameter::Local),
            CL_KERNEL_ARG_ADDRESS_LOCAL => refuse(
                index,
                "a `local` pointer, and is not the last",
                "give the kernel one, as its last parameter; it gets the grid's shared memory",
            ),
            _ => Ok(Parameter::Pointer),
        }
    };
    match (0..count).map(describe).collect() {
        Ok(parameters) => Ok(Some(parameters)),
        Err(error) if Error::code(&error) == Some(CL_KERNEL_ARG_INFO_NOT_AVAILABLE) => Ok(None),
        Err(error) => Err(error),
    }
}

impl Platform {
    /// The size of each parameter that takes an argument, with 0 for a size that is not known. It is
    /// `None` if the kernel was not prepared, or its program was built without
    /// `-cl-kernel-arg-info`.
    pub fn parameter_sizes(&self, kernel: usize) -> Option<Vec<usize>> {
        let size = |parameter: &Parameter| match *parameter {
            Parameter::Pointer => Some(size_of::<u64>()),
            Parameter::Value(size) => Some(size.unwrap_or(0)),
            Parameter::Local => None,
        };
        Some(
            lock(self.kernels.part(kernel))
                .get(&kernel)?
                .as_ref()?
                .iter()
                .filter_map(size)
                .collect(),
        )
    }

    /// Readies a kernel for [`launch`](Self::launch), and returns its limits.
    ///
    /// # Safety
    ///
    /// `kernel` is a live `cl_kernel`.
    pub unsafe fn prepare_kernel(&self, device: usize, kernel: usize) -> Result<KernelInfo> {
        let (raw, device) = (pointer(kernel), pointer(self.devices()[device].id));
        let narrow = |size: usize| u32::try_from(size).unwrap_or(u32::MAX);
        let mut signatures = lock(self.kernels.part(kernel));
        // SAFETY: both are live, and each value has the type that the specification gives it. The
        // lock keeps launches from setting arguments meanwhile.
        unsafe {
            if info!(clGetKernelInfo(raw, CL_KERNEL_CONTEXT) -> usize)? != self.context {
                return Err(Error::other_context("adopt_kernel", "kernel"));
            }
            let parameters = parameters(raw)?;
            let local = parameters.as_ref().filter(|all| all.last() == Some(&Parameter::Local));
            let mut max_local_memory = 0;
            if let Some(all) = local {
                // The kernel's use of local memory includes what its last launch was given.
                call!(clSetKernelArg(raw, all.len() as u32 - 1, 1, null()))?;
                let used =
                    info!(clGetKernelWorkGroupInfo(raw, device, CL_KERNEL_LOCAL_MEM_SIZE) -> u64)?;
                let total = info!(clGetDeviceInfo(device, CL_DEVICE_LOCAL_MEM_SIZE) -> u64)?;
                max_local_memory =
                    narrow(total.saturating_sub(used.next_multiple_of(128)) as usize);
            }
            signatures.insert(kernel, parameters);

            let sizes =
                info!(clGetDeviceInfo(device, CL_DEVICE_MAX_WORK_ITEM_SIZES) -> [usize; 8])?;
            let most =
                info!(clGetKernelWorkGroupInfo(raw, device, CL_KERNEL_WORK_GROUP_SIZE) -> usize)?;
            let required = info!(clGetKernelWorkGroupInfo(raw, device, CL_KERNEL_COMPILE_WORK_GROUP_SIZE) -> [usize; 3])?;
            Ok(KernelInfo {
                max_threads: [sizes[0], sizes[1], sizes[2]].map(narrow),
                max_threads_per_block: narrow(most.max(required.iter().product())),
                required_threads: (required[0] > 0).then(|| required.map(narrow)),
                max_local_memory,
            })
        }
    }

    /// Queues a kernel that was prepared.
    ///
    /// # Safety
    ///
    /// The kernel is live, and nobody else sets its arguments meanwhile. The arguments are its
    /// parameters, and it is sound to run with them.
    #[inline]
    pub unsafe fn launch<'a>(
        &self,
        queue: usize,
        launch: &Launch,
        arguments: impl Iterator<Item = Argument<'a>>,
    ) -> Result<()> {
        let (queue, kernel) = (self.queue(queue)?, pointer(launch.kernel));
        let local = launch.threads.map(|threads| threads as usize);
        let global: [usize; 3] = std::array::from_fn(|i| launch.blocks[i] as usize * local[i]);
        queue.submit(|queue| {
            let signatures = lock(self.kernels.part(launch.kernel));
            let parameters =
                signatures.get(&launch.kernel).and_then(Option::as_deref).unwrap_or(&[]);
            // SAFETY: the caller vouches for the kernel and its arguments, and the lock keeps other
            // launches from changing those before the driver has copied them.
            unsafe {
                for (index, argument) in arguments.enumerate() {
                    set_argument(kernel, index as u32, parameters.get(index), argument)?;
                }
                if let [others @ .., Parameter::Local] = parameters {
                    // The driver refuses a size of zero.
                    let bytes = launch.local_memory.max(1) as usize;
                    call!(clSetKernelArg(kernel, others.len() as u32, bytes, null()))?;
                }
                let (global, local) = (global.as_ptr(), local.as_ptr());
                call!(clEnqueueNDRangeKernel(
                    queue,
                    kernel,
                    3,
                    null(),
                    global,
                    local,
                    0,
                    null(),
                    null_mut()
                ))
            }
        })
    }
}

/// The parameter, where it is known, decides how the argument is passed: the driver would take a
/// pointer's value for a `cl_mem`.
///
/// # Safety
///
/// The kernel is live, and nobody else sets its arguments meanwhile.
#[inline]
unsafe fn set_argument(
    kernel: cl_kernel,
    index: u32,
    parameter: Option<&Parameter>,
    argument: Argument<'_>,
) -> Result<()> {
    let address;
    let (bytes, is_address) = match argument {
        Argument::Value(bytes) => (bytes, false),
        Argument::Address(number) => {
            address = number.to_ne_bytes();
            (&address[..], true)
        }
    };
    // SAFETY: the kernel is live, and the driver copies the value.
    let result = unsafe {
        if parameter.map_or(is_address, |parameter| *parameter == Parameter::Pointer) {
            match bytes.try_into().map(u64::from_ne_bytes) {
                // NVIDIA's driver leaves the argument unset if it is given a null address.
                Ok(0) => call!(clSetKernelArg(kernel, index, size_of::<cl_mem>(), null())),
                Ok(to) => call!(clSetKernelArgSVMPointer(kernel, index, pointer(to as usize))),
                Err(_) => Error::check("clSetKernelArgSVMPointer", CL_INVALID_ARG_SIZE),
            }
        } else {
            call!(clSetKernelArg(kernel, index, bytes.len(), bytes.as_ptr().cast()))
        }
    };
    result.map_err(|error| error.and(&format!(" for argument {index}, of {} bytes", bytes.len())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_built_in_types_have_a_known_size() {
        let known = ["uchar", "half", "uint", "double", "float3", "ushort16"];
        assert_eq!(known.map(size_of_type), [1, 2, 4, 8, 16, 32].map(Some));
        assert_eq!(["Shape", "struct int", "int32", "uint32_t", ""].map(size_of_type), [None; 5]);
    }
}
