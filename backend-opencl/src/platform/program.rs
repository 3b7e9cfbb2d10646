//! Building OpenCL C.

use std::collections::btree_map::{BTreeMap, Entry};
use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};

use opencl_sys::*;
use stream_core_types::{RawKernel, Result};

use super::Platform;
use super::parameters::ProbedTypes;
use crate::installed::Version;
use crate::release::{Object, release};
use crate::sys::{HashMap, lock, pointer};

/// A program that is built for one device, with the kernels that were taken from it.
#[derive(Debug)]
pub(super) struct Program {
    pub(super) handle: usize,
    kernels: Mutex<BTreeMap<CString, RawKernel>>,
    /// The platform's table, in which it has an entry for as long as it lives.
    probed_types: Arc<ProbedTypes>,
}

impl Platform {
    /// Builds a program as the newest OpenCL C that the device takes, or else as OpenCL C 1.2, which
    /// reserves fewer names. If it compiles as neither, the error has the first build's log.
    pub(super) fn build(&self, device: usize, source: &CStr) -> Result<Program> {
        let build_as = |Version { major, minor }| {
            let options = CString::new(format!("-cl-kernel-arg-info -cl-std=CL{major}.{minor}"));
            self.build_with(device, source, &options.expect("the options have no zero"))
        };
        let oldest = Version { major: 1, minor: 2 };
        match self.devices[device].language {
            Some(newest) if newest > oldest => {
                build_as(newest).or_else(|error| build_as(oldest).map_err(|_| error))
            }
            _ => build_as(oldest),
        }
    }

    pub(super) fn build_with(
        &self,
        device: usize,
        source: &CStr,
        options: &CStr,
    ) -> Result<Program> {
        let context = self.context(device);
        let device = pointer(self.devices[device].id);
        // SAFETY: the context is live, and the one string ends with a zero.
        let raw =
            unsafe { create!(clCreateProgramWithSource(context, 1, &source.as_ptr(), null())) }?;
        let program = Program {
            handle: raw.expose_provenance(),
            kernels: Mutex::default(),
            probed_types: self.probed_types.clone(),
        };
        lock(&self.probed_types).insert(program.handle, HashMap::default());
        let options = options.as_ptr();
        // SAFETY: the program is live, and the device is in its context.
        unsafe {
            call!(clBuildProgram(raw, 1, &device, options, None, null_mut())).map_err(|error| {
                let log = info!(clGetProgramBuildInfo(raw, device, CL_PROGRAM_BUILD_LOG) -> String);
                error.followed_by(&log.map(|log| format!("\n{log}")).unwrap_or_default())
            })?;
        }
        Ok(program)
    }
}

impl Program {
    /// The `cl_kernel` of that name, which lives as long as the program.
    pub(super) fn kernel(&self, name: &CStr) -> Result<Option<RawKernel>> {
        match lock(&self.kernels).entry(name.to_owned()) {
            Entry::Occupied(known) => Ok(Some(*known.get())),
            Entry::Vacant(place) => {
                // SAFETY: the program is live, and the name ends with a zero.
                match unsafe { create!(clCreateKernel(pointer(self.handle), name.as_ptr())) } {
                    Ok(kernel) => Ok(Some(*place.insert(RawKernel(kernel.expose_provenance())))),
                    Err(error) if error.code() == Some(CL_INVALID_KERNEL_NAME) => Ok(None),
                    Err(error) => Err(error),
                }
            }
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        lock(&self.probed_types).remove(&self.handle);
        // SAFETY: these are the references that `self` holds.
        unsafe {
            for &kernel in lock(&self.kernels).values() {
                release(Object::Kernel(kernel.0));
            }
            release(Object::Program(self.handle));
        }
    }
}
