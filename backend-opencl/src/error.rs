//! Errors, and what each of the driver's codes means to a caller.

use opencl_sys::{
    CL_BUILD_PROGRAM_FAILURE, CL_COMPILER_NOT_AVAILABLE, CL_DEVICE_NOT_AVAILABLE,
    CL_INVALID_ARG_SIZE, CL_INVALID_ARG_VALUE, CL_INVALID_KERNEL_ARGS, CL_INVALID_WORK_GROUP_SIZE,
    CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_HOST_MEMORY, CL_PROFILING_INFO_NOT_AVAILABLE,
    CL_SUCCESS,
};
use stream_core_types::{Error, ErrorKind, Result};

#[cold]
pub(crate) fn missing(function: &'static str) -> Error {
    Error::new(ErrorKind::DriverTooOld, function, "the OpenCL loader lacks this function")
        .with_help("install a loader for OpenCL 2.0 or later")
}

pub(crate) fn out_of_memory(bytes: usize) -> Error {
    let message = format!("the driver has no room for {bytes} bytes in one piece");
    Error::new(ErrorKind::OutOfMemory, "alloc", message)
        .with_help("drop some buffers, or split one that is over CL_DEVICE_MAX_MEM_ALLOC_SIZE")
}

pub(crate) fn other_context(operation: &'static str, object: &str) -> Error {
    let message = format!("the {object} is of another OpenCL context, which shares no memory");
    Error::invalid(operation, message).with_help(
        "create it in its device's context, which is the CL_QUEUE_CONTEXT of the raw handle of \
             any stream on that device",
    )
}

#[inline]
pub(crate) fn check(operation: &'static str, status: i32) -> Result<()> {
    if status == CL_SUCCESS { Ok(()) } else { Err(from_status(operation, status)) }
}

/// OpenCL never says that a device will run nothing more, so a kernel's fault is no `DeviceFault`.
#[cold]
fn from_status(operation: &'static str, status: i32) -> Error {
    let (kind, help) = match status {
        CL_OUT_OF_HOST_MEMORY | CL_MEM_OBJECT_ALLOCATION_FAILURE => (ErrorKind::OutOfMemory, None),
        CL_BUILD_PROGRAM_FAILURE
        | CL_INVALID_ARG_SIZE
        | CL_INVALID_ARG_VALUE
        | CL_INVALID_KERNEL_ARGS
        | CL_INVALID_WORK_GROUP_SIZE => (ErrorKind::InvalidArgument, None),
        CL_DEVICE_NOT_AVAILABLE => {
            (ErrorKind::NoDevice, Some("check that no other process has the device to itself"))
        }
        CL_COMPILER_NOT_AVAILABLE => {
            (ErrorKind::Unsupported, Some("install the driver's OpenCL C compiler"))
        }
        CL_PROFILING_INFO_NOT_AVAILABLE => (
            ErrorKind::Unsupported,
            Some("to time another library's queue, create it with CL_QUEUE_PROFILING_ENABLE"),
        ),
        _ => (ErrorKind::Driver, None),
    };
    let message = cl3::error_codes::error_text(status);
    Error::new(kind, operation, message).with_details(Some(status), help)
}
