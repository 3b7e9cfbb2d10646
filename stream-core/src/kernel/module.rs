//! Loading modules, and finding their kernels.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fmt;

use super::ptx::{self, Signature};
use super::{Kernel, Source};
use crate::backend::{Devices as _, RawKernel, RawModule};
use crate::device::DeviceState;
use crate::engine::{Engine, log_failure};
use crate::retire::Thing;
use crate::shared::Ref;
use crate::stream::Uses;
use crate::sync::{Arc, AtomicU64};
use crate::{Device, Error, Result};

/// How many kernels' names an error lists.
const LISTED: usize = 100;

/// Kernels that are loaded on a device, for it and its partitions.
///
/// It is a cheap handle. The code stays loaded for as long as a [`Kernel`], a pending launch or a
/// graph needs it. Unloading may wait for the whole device, so it is put off until nothing is
/// capturing, and mostly until [`Device::synchronize`] or [`Device::trim`].
#[derive(Clone)]
pub struct Module {
    code: Arc<Code>,
    /// Known for PTX.
    signatures: Option<Arc<BTreeMap<String, Signature>>>,
}

/// Loaded code: one of our modules, or whatever keeps another library's kernel loaded.
pub(crate) struct Code {
    /// The context that it is loaded in. Never a partition.
    pub(crate) device: Ref<DeviceState>,
    pub(crate) module: Option<RawModule>,
    owner: Option<Box<dyn Send + Sync>>,
    pub(crate) uses: Uses,
    /// The id of a capture that already keeps it alive.
    pub(crate) kept_by: AtomicU64,
}

impl Code {
    fn new(
        device: &Ref<DeviceState>,
        module: Option<RawModule>,
        owner: Option<Box<dyn Send + Sync>>,
    ) -> Arc<Self> {
        let device = device.event_owner().clone();
        Arc::new(Self { device, module, owner, uses: Uses::default(), kept_by: AtomicU64::new(0) })
    }
}

impl Drop for Code {
    fn drop(&mut self) {
        let (device, module, owner) = (self.device.clone(), self.module, self.owner.take());
        let unload = move |engine: &Engine| {
            if let Some(module) = module {
                // SAFETY: its launches are done, and `device` keeps its context alive.
                log_failure(unsafe { engine.backend.unload_module(device.info.context, module) });
            }
            drop(owner);
        };
        self.device.engine.retire(self.uses.take(), Thing::Disruptive(Box::new(unload)));
    }
}

impl Device {
    /// Loads kernels.
    ///
    /// # Errors
    ///
    /// If the code is damaged or is for another architecture. If PTX does not compile, the error
    /// has the compiler's log; the mock compiles nothing, and reads only the kernels' signatures.
    pub fn module(&self, source: Source) -> Result<Module> {
        const OP: &str = "module";
        let (device, engine) = (self.state().event_owner(), self.engine());
        engine.admit(OP)?;
        let signatures = match source.as_ptx().map(ptx::signatures).transpose() {
            Ok(signatures) => signatures.map(Arc::new),
            Err(error) if engine.simulated => return Err(Error::invalid(OP, error.to_string())),
            // The driver's compiler says better what is wrong, or knows a newer PTX than we do.
            Err(_) => None,
        };
        let _relaxed = engine.relax();
        // SAFETY: the context lives as long as `device`, and `with_code` has checked the code.
        let load = |code: crate::backend::ModuleCode<'_>| unsafe {
            engine.backend.load_module(device.info.context, code)
        };
        let module = source.with_code(OP, load)?;
        Ok(Module { code: Code::new(device, Some(module), None), signatures })
    }

    /// Uses a kernel that another library loaded, a `CUfunction` on CUDA. `owner` (or `()`) is
    /// dropped once no [`Kernel`], pending launch or graph needs it. `name` is for messages.
    ///
    /// The kernel's limit on dynamic shared memory is raised to the device's. Its arguments are
    /// checked only with a driver for CUDA 12.4 or later. If it is not loaded in this device's
    /// context, the driver refuses its launches.
    ///
    /// # Safety
    ///
    /// `raw` is a kernel's handle, and it stays loaded until `owner` is dropped.
    pub unsafe fn adopt_kernel(
        &self,
        name: &str,
        raw: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Kernel> {
        const OP: &str = "adopt_kernel";
        self.engine().admit(OP)?;
        if raw == 0 {
            return Err(Error::invalid(OP, "the kernel's handle is null"));
        }
        let code = Code::new(self.state(), None, Some(Box::new(owner)));
        // SAFETY: the caller vouches for the kernel, and `code` keeps its owner.
        unsafe { Kernel::new(name, RawKernel(raw), code, None) }
    }
}

impl Module {
    /// The kernel of this name. A C++ kernel that is not `extern "C"` has its mangled name.
    ///
    /// # Errors
    ///
    /// If there is none. The error lists the names that exist.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        const OP: &str = "kernel";
        let Code { device, module, .. } = &*self.code;
        let (engine, context) = (&device.engine, device.info.context);
        let module = module.expect("a `Module` is always one that we loaded");
        engine.admit(OP)?;
        let _relaxed = engine.relax();
        let signature = self.signatures.as_ref().map(|signatures| signatures.get(name));
        if signature != Some(None)
            && let Ok(c_name) = CString::new(name)
            // SAFETY: `self` keeps the module loaded.
            && let Some(raw) = unsafe { engine.backend.find_kernel(context, module, &c_name) }?
        {
            // SAFETY: the kernel is of the module that `code` keeps loaded.
            return unsafe { Kernel::new(name, raw, self.code.clone(), signature.flatten()) };
        }
        let names = match &self.signatures {
            Some(signatures) => Some(signatures.keys().cloned().collect()),
            // SAFETY: `self` keeps the module loaded.
            None => unsafe { engine.backend.kernel_names(context, module) }?,
        };
        let error = Error::invalid(OP, format!("the module has no kernel named {name:?}"));
        Err(match names {
            Some(names) => error.with_help(list(&names)),
            None => error,
        })
    }
}

fn list(names: &[String]) -> String {
    match names.len() {
        0 => "it has no kernels at all".to_owned(),
        1..=LISTED => format!("it has {}", names.join(", ")),
        count => format!("it has {} and {} more", names[..LISTED].join(", "), count - LISTED),
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module").field("device", &self.code.device.ordinal).finish_non_exhaustive()
    }
}
