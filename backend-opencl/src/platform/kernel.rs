//! What is kept of each kernel, and setting its arguments.

use std::ptr::null;
use std::sync::Mutex;

use opencl_sys::{cl_kernel, cl_mem};
use stream_core_types::{Error, RawArgument, Result};

use super::parameters::Signature;
use crate::sys::{HashMap, pointer};

/// The kernels that were prepared, by handle.
///
/// A `cl_kernel` stores its arguments, so a launch holds the lock of its kernel's part of the table.
#[derive(Debug, Default)]
pub(super) struct Kernels([Mutex<HashMap<usize, Prepared>>; 31]);

#[derive(Debug, Default)]
pub(super) struct Prepared {
    /// `None` if its program was not built to tell.
    pub(super) signature: Option<Signature>,
    /// The driver has a list of indirect memory from an earlier launch, which may be freed by now.
    pub(super) has_indirect_memory: bool,
}

impl Kernels {
    #[inline]
    pub(super) fn part(&self, kernel: usize) -> &Mutex<HashMap<usize, Prepared>> {
        &self.0[kernel % self.0.len()]
    }
}

/// The address that a pointer parameter was given as a value.
pub(super) fn to_number(value: &[u8]) -> Result<u64> {
    value.try_into().map(u64::from_ne_bytes).map_err(|_| {
        let message = format!("a pointer parameter was given {} bytes", value.len());
        Error::invalid("launch", message)
    })
}

/// # Safety
///
/// The kernel is live, and nobody else sets its arguments meanwhile.
#[inline]
pub(super) unsafe fn set_argument(
    kernel: cl_kernel,
    index: u32,
    argument: RawArgument<'_>,
) -> Result<()> {
    // SAFETY: the kernel is live, and the driver copies the value.
    let result = unsafe {
        match argument {
            // NVIDIA's driver leaves the argument unset if it is given a null address.
            RawArgument::Address(0) => {
                call!(clSetKernelArg(kernel, index, size_of::<cl_mem>(), null()))
            }
            RawArgument::Address(address) => {
                call!(clSetKernelArgSVMPointer(kernel, index, pointer(address as usize)))
            }
            RawArgument::Value(bytes) => {
                call!(clSetKernelArg(kernel, index, bytes.len(), bytes.as_ptr().cast()))
            }
        }
    };
    result.map_err(|error| {
        let size = argument.bytes().len();
        error.followed_by(&format!(" for argument {index}, of {size} bytes"))
    })
}
