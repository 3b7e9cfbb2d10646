//! Kernels that the library loads and launches.

mod arguments;
mod function;
mod grid;
mod module;
mod ptx;
mod source;

use std::fmt;
use std::panic::Location;
use std::time::Duration;

pub(crate) use arguments::sealed::Erased;
pub use arguments::{Argument, ArgumentList, Arguments, In, InOut, Indirect, Out};
use function::{Function, OP};
pub use grid::{Dimensions, Grid};
pub(crate) use module::Code;
pub use module::Module;
use smallvec::SmallVec;
pub use source::Source;

use crate::backend::{
    Devices as _, INLINE_ARGUMENTS, KernelLaunch, RawArgument, RawKernel, SimulatedWork,
    Streams as _,
};
use crate::memory::Use;
use crate::stream::Submission;
use crate::sync::Arc;
use crate::work::twin::{self, Declared, Twin};
use crate::{Result, Stream, TwinContext};

/// A kernel that is loaded on a device, from [`Module::kernel`]. It is a cheap handle.
///
/// ```
/// # #[cfg(feature = "mock")] {
/// # let device = stream_core::Runtime::mock().device(0)?;
/// # const PTX: &str = ".entry scale(.param .u64 x, .param .f32 by, .param .u32 len) {}";
/// use stream_core::{Grid, InOut, Source};
///
/// let scale = device.module(Source::ptx(PTX))?.kernel("scale")?.twin(|host| {
///     let by = host.value::<f32>(1);
///     host.update(0, |x: &mut [f32]| x.iter_mut().for_each(|x| *x *= by));
/// });
/// let stream = device.stream()?;
/// let x = stream.upload(&[1.0f32, 2.0])?;
/// // SAFETY: the kernel touches only the 2 values of `x`.
/// unsafe { scale.launch(&stream, Grid::cover(2, 128), (InOut(&x), 3.0f32, 2u32)) }?;
/// assert_eq!(stream.download(&x)?, [3.0, 6.0]);
/// # }
/// # Ok::<(), stream_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Kernel {
    function: Arc<Function>,
    /// Stored only where it will run.
    twin: Option<Arc<Twin>>,
    duration: Duration,
}

impl Kernel {
    /// # Safety
    ///
    /// `raw` is a kernel that `code` keeps loaded.
    unsafe fn new(
        name: &str,
        raw: RawKernel,
        code: Arc<Code>,
        signature: Option<&ptx::Signature>,
    ) -> Result<Self> {
        let (engine, context) = (&code.device.engine, code.device.info.context);
        let relaxed = engine.relax();
        // SAFETY: the kernel is live in the code's context.
        let mut info = unsafe { engine.backend.prepare_kernel(context, raw) }?;
        drop(relaxed);
        if let Some(signature) = signature {
            info.parameters.get_or_insert_with(|| signature.parameters.clone());
            info.max_threads_per_block =
                info.max_threads_per_block.min(signature.max_threads.unwrap_or(u32::MAX));
        }
        let required_threads = signature.and_then(|signature| signature.required_threads);
        let function = Arc::new(Function { name: name.into(), raw, code, info, required_threads });
        Ok(Self { function, twin: None, duration: Duration::ZERO })
    }

    /// The name by which findings, DOT and timelines know its launches.
    pub fn name(&self) -> &str {
        &self.function.name
    }

    /// What the kernel computes, for the mock to run in its place. The twin takes arguments by
    /// their place in the launch. A panic in it is a device fault.
    ///
    /// Without a twin, a launch on the mock changes no memory, but is checked all the same.
    #[must_use]
    pub fn twin(mut self, twin: impl Fn(&mut TwinContext<'_>) + Send + Sync + 'static) -> Self {
        if self.function.code.device.engine.simulated {
            self.twin = Some(Arc::new(twin));
        }
        self
    }

    /// How much virtual time each launch takes on the mock. A GPU ignores it.
    #[must_use]
    pub fn simulated_time(mut self, duration: Duration) -> Self {
        self.duration = duration;
        self
    }

    /// Queues one run of the kernel. A grid with no blocks does nothing.
    ///
    /// The buffers and the kernel stay alive until the launch is done, or for as long as a graph
    /// holds it, and the checker finds races between the declared accesses.
    ///
    /// # Errors
    ///
    /// If the count or the sizes of the arguments are not the kernel's; if the grid is past the
    /// device's or the kernel's limits; or if the kernel or a buffer is another device's. Nothing
    /// is queued then, and the stream and its capture are as they were.
    ///
    /// # Safety
    ///
    /// With this grid and these arguments, the kernel touches no memory but what they declare, and
    /// writes none that is declared as [`In`]. Declared memory of another library stays allocated
    /// for as long as the launch can run.
    #[inline]
    #[track_caller]
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        grid: Grid,
        arguments: impl Arguments,
    ) -> Result<()> {
        let mut launch = Launch::default();
        let simulated = self.twin.is_some();
        arguments.for_each(|argument| launch.add(argument, simulated));
        // SAFETY: the caller's duty is the same.
        unsafe { self.submit(stream, grid, &mut launch, Location::caller()) }
    }

    /// # Safety
    ///
    /// As for [`launch`](Self::launch).
    unsafe fn submit(
        &self,
        stream: &Stream,
        grid: Grid,
        Launch { arguments, uses, declared }: &mut Launch<'_>,
        location: &'static Location<'static>,
    ) -> Result<()> {
        let function = &*self.function;
        let mut submission = Submission::begin(&stream.slot, OP, location)?;
        function.check_device(stream.slot.device.event_owner())?;
        function.check_arguments(arguments)?;
        if grid.blocks().contains(&0) {
            return Ok(());
        }
        function.check_grid(&grid)?;
        submission.keep_code(&function.code);
        submission.work(&function.name, uses, |_, backend, raw| {
            if stream.slot.engine().simulated {
                let declared = std::mem::take(declared);
                let body = self.twin.clone().map(|twin| twin::body(twin, declared, Some(grid)));
                let (name, duration, module) =
                    (&*function.name, self.duration, function.code.module);
                // SAFETY: the stream is held, and the twin reaches only memory that the submission
                // keeps alive and, if it is pinned, bars the host from.
                unsafe { backend.simulate(raw, SimulatedWork { name, duration, body, module }) }
            } else {
                let launch = KernelLaunch { kernel: function.raw, grid, arguments };
                // SAFETY: the submission keeps the code and the declared memory, the arguments were
                // checked, and the caller vouches for what the kernel does.
                unsafe { backend.launch_kernel(raw, &launch) }
            }
        })
    }
}

/// A launch's arguments, sorted into what the driver gets and what the library tracks.
#[derive(Default)]
struct Launch<'a> {
    arguments: SmallVec<[RawArgument<'a>; INLINE_ARGUMENTS]>,
    uses: SmallVec<[Use<'a>; INLINE_ARGUMENTS]>,
    /// Filled only for a twin.
    declared: Vec<Declared>,
}

impl<'a> Launch<'a> {
    #[inline]
    fn add(&mut self, argument: Erased<'a>, for_twin: bool) {
        match argument {
            Erased::Value(bytes) => {
                self.arguments.push(RawArgument::Value(bytes));
                if for_twin {
                    self.declared.push(Declared::Value(bytes.into()));
                }
            }
            Erased::Memory(region, role) => {
                if role.is_parameter {
                    self.arguments.push(RawArgument::Address(region.addresses.start));
                }
                if for_twin {
                    self.declared.push(Declared::memory(&region, role.write));
                }
                if role.read && role.write {
                    self.uses.push(Use { region: region.clone(), write: false });
                }
                self.uses.push(Use { region, write: role.write });
            }
        }
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel")
            .field("name", &self.name())
            .field("device", &self.function.code.device.ordinal)
            .finish()
    }
}
