//! Loading the kernels of kernels.cu.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use stream_core::{Device, Kernel, Result, Source, TwinContext};

use crate::{Config, twins};

/// The compiled kernels.
pub const PTX: &str = include_str!("kernels.ptx");

/// How long every kernel takes on the mock's virtual clock.
const SIMULATED_TIME: Duration = Duration::from_micros(2);

/// The last argument of the kernels `rope` and `attend`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct AttentionShape {
    pub(crate) heads: u32,
    pub(crate) kv_heads: u32,
    pub(crate) head_size: u32,
    pub(crate) context: u32,
}

impl AttentionShape {
    /// For caches with room for `context` positions.
    pub fn new(config: &Config, context: u32) -> Self {
        let Config { heads, kv_heads, head_size, .. } = *config;
        Self { heads, kv_heads, head_size, context }
    }
}

#[derive(Debug)]
pub(crate) struct Kernels {
    pub(crate) embed: Kernel,
    pub(crate) rmsnorm: Kernel,
    pub(crate) matvec: Kernel,
    pub(crate) matvec_add: Kernel,
    pub(crate) rope: Kernel,
    pub(crate) attend: Kernel,
    pub(crate) swiglu: Kernel,
    pub(crate) argmax: Kernel,
}

impl Kernels {
    pub(crate) fn load(device: &Device, overlap: bool) -> Result<Self> {
        let module = device.module(Source::ptx(PTX).overlap(overlap))?;
        let kernel = |name, twin: fn(&mut TwinContext<'_>)| {
            Ok(module.kernel(name)?.twin(twin).simulated_time(SIMULATED_TIME))
        };
        Ok(Self {
            embed: kernel("embed", twins::embed)?,
            rmsnorm: kernel("rmsnorm", twins::rmsnorm)?,
            matvec: kernel("matvec", twins::matvec)?,
            matvec_add: kernel("matvec_add", twins::matvec_add)?,
            rope: kernel("rope", twins::rope)?,
            attend: kernel("attend", twins::attend)?,
            swiglu: kernel("swiglu", twins::swiglu)?,
            argmax: kernel("argmax", twins::argmax)?,
        })
    }
}
