//! The checks that each launch of a kernel must pass.

use stream_core_ptx::effects::ParameterKind;

use super::{Function, Launch, Parameter};
use crate::backend::{ArgumentKind, KernelInfo, RawArgument};
use crate::base::Arc;
use crate::driver::Context;
use crate::{Error, ErrorKind, Grid, Result};

const OP: &str = "launch";

impl Launch<'_> {
    /// Checks it for a stream of `context`.
    pub(crate) fn validate(&self, context: &Arc<Context>) -> Result<()> {
        let function = self.function;
        function.check_context(context.unpartitioned())?;
        if let Some(parameters) = &function.parameters {
            self.check_arguments(parameters)?;
        }
        if self.is_empty() {
            return Ok(());
        }
        function.check_grid(self.grid)?;
        if function.bounds.needs_cluster || function.cluster(self.grid).is_some() {
            function.check_cluster(self.grid)?;
        }
        if self.grid.is_cooperative() {
            function.check_cooperation(context, self.grid)?;
        }
        Ok(())
    }

    fn check_arguments(&self, parameters: &[Parameter]) -> Result<()> {
        let (wanted, given) = (parameters.len(), self.arguments.len());
        if wanted != given {
            let sizes = self.function.parameter_sizes().unwrap_or_default();
            return Err(self
                .function
                .refusal(format!("takes {wanted} arguments, and was given {given}"))
                .with_help(format!("its parameters have {sizes:?} bytes")));
        }
        let arguments = self.arguments.iter().zip(self.kinds);
        for (index, (parameter, (argument, &kind))) in parameters.iter().zip(arguments).enumerate()
        {
            let is_plainly_right = matches!(
                (parameter.kind, kind),
                (ParameterKind::Pointer, ArgumentKind::Pointer)
                    | (ParameterKind::Integer, ArgumentKind::Integer)
                    | (ParameterKind::Float, ArgumentKind::Float)
            );
            if !is_plainly_right || parameter.size != argument.bytes().len() {
                self.check_argument(index, parameters)?;
            }
        }
        Ok(())
    }

    #[cold]
    fn check_argument(&self, index: usize, parameters: &[Parameter]) -> Result<()> {
        use ParameterKind::{Float, Integer, IntegerOrPointer, Pointer};

        let Parameter { size, kind, .. } = parameters[index];
        let given_size = self.arguments[index].bytes().len();
        if size != given_size && size != 0 {
            let help = "arguments count from 0; check their order, and give each number its \
                parameter's type, as in `2.0f32` or `len as u32`";
            return Err(self.wrong_argument(
                index,
                &format!("{size} bytes"),
                &given_size.to_string(),
                help,
            ));
        }
        let (wanted, given) = match (kind, self.kinds[index]) {
            (Pointer, ArgumentKind::Float) => ("a pointer", "a float"),
            (Pointer, ArgumentKind::Integer) if self.is_swapped(index, parameters) => {
                ("a pointer", "a number that is no address")
            }
            (Integer, ArgumentKind::Pointer) => ("an integer", "a buffer"),
            (Integer, ArgumentKind::Float) => ("an integer", "a float"),
            (IntegerOrPointer, ArgumentKind::Float) => ("an integer or a pointer", "a float"),
            (Float, ArgumentKind::Pointer) => ("a float", "a buffer"),
            (Float, ArgumentKind::Integer) => ("a float", "an integer"),
            _ => return Ok(()),
        };
        let help = "arguments count from 0; check their order, and give each number its \
            parameter's type, as in `2.0f32`. If an integer holds an address, pass \
            `x.addresses().start` and declare `Indirect(In(&x))`";
        Err(self.wrong_argument(index, wanted, given, help))
    }

    /// Whether argument `index`, which is for a pointer, looks like a length whose place a buffer has
    /// taken. Either alone may be meant: a pointer may dangle if it is never followed.
    fn is_swapped(&self, index: usize, parameters: &[Parameter]) -> bool {
        let Some(effects) = &self.function.effects else { return false };
        let number = self.arguments[index].bytes().try_into().map_or(0, u64::from_ne_bytes);
        let is_stray_buffer = |other: usize| {
            matches!(self.arguments[other], RawArgument::Address(_))
                && parameters[other].kind != ParameterKind::Pointer
                && !effects.is_followed(other)
        };
        (1..=u32::MAX.into()).contains(&number) && (0..parameters.len()).any(is_stray_buffer)
    }

    #[cold]
    fn wrong_argument(&self, index: usize, wanted: &str, given: &str, help: &'static str) -> Error {
        let parameter = self.function.parameters.as_ref().map(|parameters| &parameters[index]);
        let name = parameter.and_then(|parameter| parameter.name.as_ref());
        let name = name.map_or_else(String::new, |name| format!(" for `{name}`"));
        let problem = format!("takes {wanted} as argument {index}, and was given {given}{name}");
        self.function.refusal(problem).with_help(help)
    }
}

impl Function {
    fn check_context(&self, context: &Context) -> Result<()> {
        let home = &self.code.module.context;
        if home.is(context) {
            return Ok(());
        }
        context.driver.check_same(OP, &home.driver, "kernel")?;
        let (name, ours, theirs) = (&self.name, home.ordinal, context.ordinal);
        let message = if ours == theirs {
            format!("kernel {name:?} is loaded in another context than the stream's")
        } else {
            format!("kernel {name:?} is loaded on device {ours}, and the stream is on {theirs}")
        };
        Err(Error::new(ErrorKind::Mismatch, OP, message)
            .with_help("load the module on `stream.device()`"))
    }

    #[inline]
    fn check_grid(&self, grid: &Grid) -> Result<()> {
        let KernelInfo {
            max_blocks, max_threads, max_threads_per_block, max_shared_memory, ..
        } = self.info;
        let (blocks, threads, shared) = (grid.blocks(), grid.threads(), grid.shared_memory_bytes());
        let exceeds = |sizes: [u32; 3], limits: [u32; 3]| (0..3).any(|i| sizes[i] > limits[i]);
        let per_block = grid.threads_per_block();
        let problem = if exceeds(blocks, max_blocks) {
            format!("can have at most {max_blocks:?} blocks, and was given {blocks:?}")
        } else if let Some(required) = self.info.required_threads.filter(|&only| only != threads) {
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

    fn check_cluster(&self, grid: &Grid) -> Result<()> {
        let KernelInfo { cluster: compiled, max_cluster_blocks, .. } = self.info;
        let Some(shape) = self.cluster(grid) else {
            let error = self.refusal("runs only in clusters, and was given no shape".to_owned());
            return Err(error.with_help("choose one with `Grid::cluster`"));
        };
        if max_cluster_blocks == 0 && grid.cluster_shape().is_some() {
            return Err(Error::unsupported(OP, "clusters on this device"));
        }
        let (blocks, size) = (grid.blocks(), shape.into_iter().fold(1, u32::saturating_mul));
        let problem = if let Some(required) = compiled.filter(|&only| only != shape) {
            format!("needs clusters of exactly {required:?} blocks, and was given {shape:?}")
        } else if size == 0 || size > max_cluster_blocks && max_cluster_blocks > 0 {
            format!(
                "can have 1 to {max_cluster_blocks} blocks in a cluster, and was given {shape:?}"
            )
        } else if !self.bounds.grid_counts_clusters
            && (0..3).any(|i| !blocks[i].is_multiple_of(shape[i]))
        {
            format!("needs whole clusters of {shape:?} blocks, and was given {blocks:?} blocks")
        } else {
            return Ok(());
        };
        Err(self.refusal(problem))
    }

    fn check_cooperation(&self, context: &Context, grid: &Grid) -> Result<()> {
        let (most, given) = (self.resident_blocks(context, grid)?, grid.block_count());
        if given <= most.into() {
            return Ok(());
        }
        let problem = format!(
            "is launched cooperatively, so it can have at most {most} such blocks, and was given {given}"
        );
        Err(self.refusal(problem).with_help(
            "launch `Kernel::max_cooperative_blocks` blocks, and have each loop over its share",
        ))
    }

    /// The most blocks like those of `grid` that a cooperative launch on a stream of `context` can have.
    pub(crate) fn max_cooperative_blocks(
        &self,
        context: &Arc<Context>,
        grid: &Grid,
    ) -> Result<u32> {
        self.check_context(context.unpartitioned())?;
        self.check_grid(grid)?;
        self.resident_blocks(context, grid)
    }

    fn resident_blocks(&self, context: &Context, grid: &Grid) -> Result<u32> {
        // SAFETY: the code keeps the kernel loaded, and `new` has prepared it.
        let each = unsafe { self.code.module.blocks_per_multiprocessor(self.raw, grid) }?;
        Ok(each.saturating_mul(context.info.multiprocessors))
    }

    #[cold]
    fn refusal(&self, problem: String) -> Error {
        Error::invalid(OP, format!("kernel {:?} {problem}", self.name))
    }
}
