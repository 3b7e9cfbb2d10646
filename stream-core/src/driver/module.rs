//! Loaded code.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::ops::Range;

use stream_core_ptx::Module;

use super::{Context, Source};
use crate::backend::{KernelInfo, RawKernel, RawModule};
use crate::base::Arc;
use crate::{Grid, Result};

/// One of this library's modules, or whatever keeps another library's kernel loaded.
pub(crate) struct ModuleHandle {
    /// The context that it is loaded in, which is never a partition.
    pub(crate) context: Arc<Context>,
    /// `None` for another library's code.
    pub(crate) raw: Option<RawModule>,
    /// The kernels that were rewritten, so that an edge between two such kernels may overlap.
    pub(crate) overlapping: BTreeSet<String>,
    /// What keeps another library's code loaded.
    owner: Option<Box<dyn Send + Sync>>,
}

impl ModuleHandle {
    /// `ptx` is `source` as it was parsed.
    pub(crate) fn load(
        op: &'static str,
        context: &Arc<Context>,
        source: &Source,
        ptx: Option<&Module>,
    ) -> Result<Self> {
        let context = context.unpartitioned().clone();
        let (raw, overlapping) = source.load_with(op, ptx, context.info.overlap, |code| {
            // SAFETY: the context is live and is not a partition, and `load_with` checks the code.
            context.relaxed(|backend| unsafe { backend.load_module(context.raw(), code) })
        })?;
        Ok(Self { context, raw: Some(raw), overlapping, owner: None })
    }

    /// Code that `owner` keeps loaded.
    pub(crate) fn foreign(context: &Arc<Context>, owner: Box<dyn Send + Sync>) -> Self {
        Self {
            context: context.unpartitioned().clone(),
            raw: None,
            overlapping: BTreeSet::new(),
            owner: Some(owner),
        }
    }

    /// The names of its kernels, if the driver tells.
    pub(crate) fn kernel_names(&self) -> Result<Option<Vec<String>>> {
        let Some(module) = self.raw else { return Ok(None) };
        // SAFETY: the module is live in that context.
        self.context.relaxed(|backend| unsafe { backend.kernel_names(self.context.raw(), module) })
    }

    /// Its kernel of that name, which is valid while this lives.
    pub(crate) fn find_kernel(&self, name: &str) -> Result<Option<RawKernel>> {
        let (Some(module), Ok(name)) = (self.raw, CString::new(name)) else { return Ok(None) };
        // SAFETY: the module is live in that context.
        self.context
            .relaxed(|backend| unsafe { backend.find_kernel(self.context.raw(), module, &name) })
    }

    /// The addresses of its variable of that name, which are valid while this lives.
    pub(crate) fn find_variable(&self, name: &str) -> Result<Option<Range<u64>>> {
        let (Some(module), Ok(name)) = (self.raw, CString::new(name)) else { return Ok(None) };
        // SAFETY: the module is live in that context.
        self.context
            .relaxed(|backend| unsafe { backend.find_variable(self.context.raw(), module, &name) })
    }

    /// How many blocks like those of `grid` one multiprocessor can run at the same time.
    ///
    /// # Safety
    ///
    /// This module keeps `kernel` loaded, and has prepared it.
    pub(crate) unsafe fn blocks_per_multiprocessor(
        &self,
        kernel: RawKernel,
        grid: &Grid,
    ) -> Result<u32> {
        // SAFETY: both are live.
        self.context.relaxed(|backend| unsafe {
            backend.blocks_per_multiprocessor(self.context.raw(), kernel, grid)
        })
    }

    /// The size of each of a kernel's parameters, if the driver tells.
    ///
    /// # Safety
    ///
    /// This module keeps `kernel` loaded.
    pub(crate) unsafe fn parameter_sizes(&self, kernel: RawKernel) -> Result<Option<Vec<usize>>> {
        // SAFETY: both are live.
        self.context
            .relaxed(|backend| unsafe { backend.parameter_sizes(self.context.raw(), kernel) })
    }

    /// Describes a kernel, and readies it for any launch within the limits that it returns.
    ///
    /// # Safety
    ///
    /// This module keeps `kernel` loaded.
    pub(crate) unsafe fn prepare_kernel(&self, kernel: RawKernel) -> Result<KernelInfo> {
        // SAFETY: both are live.
        self.context
            .relaxed(|backend| unsafe { backend.prepare_kernel(self.context.raw(), kernel) })
    }
}

impl Drop for ModuleHandle {
    fn drop(&mut self) {
        let context = self.context.clone();
        let module = self.raw;
        let owner = self.owner.take();
        self.context.driver.clean_up_disruptively(move |driver| {
            driver.drop_user_values(owner);
            let Some(module) = module else { return Ok(()) };
            // SAFETY: this was its only owner, and whoever launched one of its kernels promised to
            // keep it until the launch was done.
            driver.relaxed(|backend| unsafe { backend.unload_module(context.raw(), module) })
        });
    }
}
