//! Building OpenCL C.

use std::collections::btree_map::{BTreeMap, Entry};
use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use opencl_sys::*;

use crate::sys::{lock, pointer};
use crate::{Platform, Result};

/// A program that is built for one device, with the kernels that were taken from it.
#[derive(Debug)]
pub struct Program {
    handle: usize,
    kernels: Mutex<BTreeMap<CString, usize>>,
}

impl Platform {
    /// Builds a program. If it does not compile, the error has the build log.
    pub fn build(&self, device: usize, source: &CStr) -> Result<Program> {
        let (context, device) = (pointer(self.context), pointer(self.devices()[device].id));
        // SAFETY: the context is live, and the one string ends with a zero.
        let raw =
            unsafe { create!(clCreateProgramWithSource(context, 1, &source.as_ptr(), null())) }?;
        let program = Program { handle: raw.expose_provenance(), kernels: Mutex::default() };
        let options = c"-cl-kernel-arg-info".as_ptr();
        // SAFETY: the program is live, and the device is in its context.
        unsafe {
            call!(clBuildProgram(raw, 1, &device, options, None, null_mut())).map_err(|error| {
                let log = info!(clGetProgramBuildInfo(raw, device, CL_PROGRAM_BUILD_LOG) -> String);
                error.and(&log.map(|log| format!("\n{log}")).unwrap_or_default())
            })?;
        }
        Ok(program)
    }
}

impl Program {
    /// The names of its kernels, in alphabetical order.
    pub fn kernel_names(&self) -> Result<Vec<String>> {
        let raw = pointer(self.handle);
        // SAFETY: the program is live.
        let list = unsafe { info!(clGetProgramInfo(raw, CL_PROGRAM_KERNEL_NAMES) -> String) }?;
        let mut names = Vec::from_iter(list.split_terminator(';').map(str::to_owned));
        names.sort();
        Ok(names)
    }

    /// The `cl_kernel` of that name, which lives as long as the program.
    pub fn kernel(&self, name: &CStr) -> Result<Option<usize>> {
        match lock(&self.kernels).entry(name.to_owned()) {
            Entry::Occupied(known) => Ok(Some(*known.get())),
            Entry::Vacant(place) => {
                // SAFETY: the program is live, and the name ends with a zero.
                match unsafe { create!(clCreateKernel(pointer(self.handle), name.as_ptr())) } {
                    Ok(kernel) => Ok(Some(*place.insert(kernel.expose_provenance()))),
                    Err(error) if error.code() == Some(CL_INVALID_KERNEL_NAME) => Ok(None),
                    Err(error) => Err(error),
                }
            }
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: these are the references that `self` holds.
        unsafe {
            for &kernel in lock(&self.kernels).values() {
                _ = call!(clReleaseKernel(pointer(kernel)));
            }
            _ = call!(clReleaseProgram(pointer(self.handle)));
        }
    }
}
