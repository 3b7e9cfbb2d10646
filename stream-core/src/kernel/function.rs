//! A loaded kernel, and the checks that each launch of it must pass.

use super::module::Code;
use crate::backend::{KernelInfo, RawArgument, RawKernel};
use crate::device::DeviceState;
use crate::sync::Arc;
use crate::{Error, ErrorKind, Grid, Result};

pub(super) const OP: &str = "launch";

pub(crate) struct Function {
    pub(crate) name: Box<str>,
    pub(crate) raw: RawKernel,
    pub(crate) code: Arc<Code>,
    pub(super) info: KernelInfo,
    /// The only shape of block that it may have.
    pub(super) required_threads: Option<[u32; 3]>,
}

impl Function {
    #[inline]
    pub(super) fn check_device(&self, device: &DeviceState) -> Result<()> {
        let home = &self.code.device;
        if home.is(device) {
            return Ok(());
        }
        device.engine.check_same(OP, &home.engine, "kernel")?;
        let (name, ours, theirs) = (&self.name, home.ordinal, device.ordinal);
        let message = if ours == theirs {
            format!("kernel {name:?} is loaded in another context than the stream's")
        } else {
            format!("kernel {name:?} is loaded on device {ours}, and the stream is on {theirs}")
        };
        Err(Error::new(ErrorKind::Mismatch, OP, message)
            .with_help("load the module on `stream.device()`"))
    }

    #[inline]
    pub(super) fn check_arguments(&self, arguments: &[RawArgument<'_>]) -> Result<()> {
        let Some(parameters) = &self.info.parameters else { return Ok(()) };
        let (wanted, given) = (parameters.len(), arguments.len());
        if wanted != given {
            return Err(self
                .refusal(format!("takes {wanted} arguments, and was given {given}"))
                .with_help(format!("its parameters have {parameters:?} bytes")));
        }
        for (index, (&wanted, argument)) in parameters.iter().zip(arguments).enumerate() {
            let given = argument.bytes().len();
            if wanted != given {
                let problem =
                    format!("takes {wanted} bytes as argument {index}, and was given {given}");
                return Err(self.refusal(problem).with_help(
                    "arguments count from 0; give each number its parameter's type, as in `2.0f32` \
                     or `len as u32`, and each pointer an `In`, `Out` or `InOut`",
                ));
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn check_grid(&self, grid: &Grid) -> Result<()> {
        let KernelInfo {
            max_blocks, max_threads, max_threads_per_block, max_shared_memory, ..
        } = self.info;
        let (blocks, threads, shared) = (grid.blocks(), grid.threads(), grid.shared_memory_bytes());
        let exceeds = |sizes: [u32; 3], limits: [u32; 3]| (0..3).any(|i| sizes[i] > limits[i]);
        let per_block = threads.into_iter().fold(1, u32::saturating_mul);
        let problem = if exceeds(blocks, max_blocks) {
            format!("can have at most {max_blocks:?} blocks, and was given {blocks:?}")
        } else if let Some(required) = self.required_threads.filter(|&only| only != threads) {
            format!("needs blocks of exactly {required:?} threads, and was given {threads:?}")
        } else if !(1..=max_threads_per_block).contains(&per_block) {
            format!(
                "can have 1 to {max_threads_per_block} threads in a block, and was given {threads:?}"
            )
        } else if exceeds(threads, max_threads) {
            format!("can have blocks of at most {max_threads:?} threads, and was given {threads:?}")
        } else if shared > max_shared_memory {
            format!(
                "can have at most {max_shared_memory} bytes of dynamic shared memory, and was given {shared}"
            )
        } else {
            return Ok(());
        };
        Err(self.refusal(problem))
    }

    #[cold]
    fn refusal(&self, problem: String) -> Error {
        Error::invalid(OP, format!("kernel {:?} {problem}", self.name))
    }
}
