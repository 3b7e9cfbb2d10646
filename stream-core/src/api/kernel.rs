//! Kernels that the library loads and launches.

use std::fmt;
use std::time::Duration;

use super::arguments::sealed::{Many as _, Sorted, Sorter};
use crate::base::{Arc, Call, thread};
use crate::effects::Effects;
use crate::op::{Function, Kind, Launch, Op, Simulation, Twin, Uses};
use crate::{ArgumentList, Arguments, Device, Dimensions, Grid, Result, Stream, TwinContext};

/// A kernel that is loaded on a device, from [`Module::kernel`](crate::Module::kernel). It is a cheap handle.
///
/// ```
/// # #[cfg(feature = "mock")] {
/// # let device = stream_core::Runtime::mock().device(0)?;
/// # const PTX: &str = ".entry scale(.param .u64 x, .param .f32 by, .param .u32 len) {}";
/// use stream_core::{Grid, Source};
///
/// let scale = device.module(Source::ptx(PTX))?.kernel("scale")?.twin(|host| {
///     let by = host.value::<f32>(1);
///     host.update(0, |x: &mut [f32]| x.iter_mut().for_each(|x| *x *= by));
/// });
/// let stream = device.stream()?;
/// let x = stream.upload(&[1.0f32, 2.0])?;
/// // SAFETY: the kernel touches only the 2 values of `x`.
/// unsafe { scale.launch(&stream, Grid::cover(2, 128), (&x, 3.0f32, 2u32)) }?;
/// assert_eq!(stream.download(&x)?, [3.0, 6.0]);
/// # }
/// # Ok::<(), stream_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Kernel {
    pub(super) function: Arc<Function>,
    /// Stored only where it will run.
    twin: Option<Arc<Twin>>,
    duration: Duration,
}

impl Kernel {
    pub(super) fn new(function: Function) -> Self {
        Self { function: Arc::new(function), twin: None, duration: Duration::ZERO }
    }

    /// The name by which errors, findings, DOT and timelines know its launches. A C++ kernel's is
    /// demangled, as in `ops::fill<float>`.
    pub fn name(&self) -> &str {
        &self.function.name
    }

    /// What its PTX shows that it may read and write, and what its parameters take. Print it to see.
    ///
    /// It is `None` for a binary, for OpenCL C, for PTX that the library cannot read, and for an
    /// adopted kernel that was not [given its PTX](Self::with_ptx). Those kernels count as doing what
    /// their launches declare, and as reading and writing a bare buffer. On OpenCL they only read one
    /// whose parameter is `const`.
    pub fn effects(&self) -> Option<&Effects> {
        self.function.effects.as_deref()
    }

    /// The most blocks that a [cooperative](Grid::cooperative) launch on a stream of `device` can have,
    /// if each has these `threads` and this many bytes of dynamic `shared_memory`.
    ///
    /// The mock answers as a Hopper GPU does for a kernel that needs at most 32 registers.
    ///
    /// # Errors
    ///
    /// If the kernel cannot have such a block, or the backend has no cooperative launches.
    pub fn max_cooperative_blocks(
        &self,
        device: &Device,
        threads: impl Dimensions,
        shared_memory: u32,
    ) -> Result<u32> {
        device.driver().check_callable("max_cooperative_blocks")?;
        let block = Grid::new(1, threads).shared_memory(shared_memory);
        self.function.max_cooperative_blocks(device.context(), &block)
    }

    /// What the kernel computes, for the mock to run in its place. The twin takes arguments by
    /// their place in the launch. A panic in it is a device fault.
    ///
    /// Without a twin, the mock runs the kernel's PTX. A launch of a binary, of an adopted kernel or of
    /// an empty body then changes no memory, but is checked all the same.
    #[must_use]
    pub fn twin(mut self, twin: impl Fn(&mut TwinContext<'_>) + Send + Sync + 'static) -> Self {
        if self.function.code.module.context.driver.runs_twins {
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
    /// holds it. A planned step orders the launch by all that its [code](Self::effects) may touch. The
    /// checker goes by a declaration where there is one, and otherwise by the code.
    ///
    /// For a cubin or a fatbin, only the sizes of the arguments are compared, so a `u32` is accepted
    /// for a `float`. To learn such a kernel's parameters, the library asks the driver for one past the
    /// last. compute-sanitizer reports that as an API error, which `--report-api-errors no` hides.
    ///
    /// The mock checks a grid against a Hopper GPU's limits and the bounds in the PTX. It does not know
    /// whether a block's threads fit in the registers, as only the GPU's compiler counts those.
    ///
    /// # Errors
    ///
    /// If the count or the sizes of the arguments are not the kernel's, or their kinds where its code
    /// shows those; if the grid is past the device's or the kernel's limits; or if the kernel or a
    /// buffer is another device's. Nothing is queued then, and the stream and its capture are as they
    /// were.
    ///
    /// # Safety
    ///
    /// With this grid and these arguments, the kernel stays within the memory that they give it or
    /// declare, and its module's variables. Any other memory that it is given the address of, and
    /// declared memory of another library, stays allocated for as long as the launch can run.
    ///
    /// Memory that is declared only as [`In`](crate::In) is not written while the host holds a
    /// [`read`](crate::PinnedBuffer::read) of it, or by a launch outside the [`Graph`](crate::Graph) that
    /// allocated it.
    ///
    /// A kernel with no [`effects`](Self::effects) writes no memory that is declared only as
    /// [`In`](crate::In), or that is given bare for a `const` parameter. A driver before CUDA 12.4 does
    /// not tell such a kernel's parameters, so there the arguments' count and sizes must be right too.
    /// On OpenCL, so must those that an adopted kernel's program does not tell, and the size of a
    /// type whose name means nothing at the end of its source.
    #[inline]
    #[track_caller]
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        mut grid: Grid,
        arguments: impl Arguments,
    ) -> Result<()> {
        let call = Call::new("launch");
        if self.function.needs_cooperative_launch() {
            grid = grid.cooperative();
        }
        if stream.context().driver.runs_twins || thread::with(|thread| thread.auditing.get()) {
            // SAFETY: the caller vouches for what the kernel does with these arguments.
            return unsafe { self.submit_inspected(call, stream, &grid, &arguments.to_list()) };
        }
        // SAFETY: as above.
        arguments.sort(self.sorter(), |sorted| unsafe { self.submit(call, stream, &grid, sorted) })
    }

    #[inline]
    fn sorter(&self) -> Sorter<'_> {
        Sorter(&self.function.reach)
    }

    /// The launch as an operation, whose uses are all that the kernel may touch. If those are more than
    /// the arguments' own, they are kept in `all_uses`.
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch).
    #[inline(always)]
    unsafe fn op<'a, 'u: 'a>(
        &'u self,
        grid: &'a Grid,
        sorted: Sorted<'u>,
        all_uses: &'a mut Uses<'u>,
    ) -> Op<'a> {
        let Sorted { parameters, kinds, indirect, uses, buffers } = sorted;
        let function = &self.function;
        let (uses, barrier) = if function.reach.needs_only(buffers) {
            (uses, None)
        } else {
            all_uses.extend_from_slice(uses);
            let barrier = function.reach.complete(parameters, all_uses);
            (&all_uses[..], barrier)
        };
        let launch = Launch { function, grid, arguments: parameters, kinds, indirect, barrier };
        Op::new(self.name(), uses, Kind::Kernel(launch))
    }

    /// The part of a launch that is the same for all types of arguments.
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch).
    unsafe fn submit(
        &self,
        call: Call,
        stream: &Stream,
        grid: &Grid,
        sorted: Sorted<'_>,
    ) -> Result<()> {
        let mut all_uses = Uses::new();
        // SAFETY: the caller's duty is the same.
        stream.target().enter(call)?.submit(&mut unsafe { self.op(grid, sorted, &mut all_uses) })
    }

    /// [`submit`](Self::submit) for a twin or an audit, which need the arguments in their order.
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch).
    unsafe fn submit_inspected(
        &self,
        call: Call,
        stream: &Stream,
        grid: &Grid,
        list: &ArgumentList,
    ) -> Result<()> {
        list.sort(self.sorter(), |sorted| {
            let mut all_uses = Uses::new();
            // SAFETY: the caller's duty is the same.
            let op = unsafe { self.op(grid, sorted, &mut all_uses) };
            let simulation = stream.context().driver.runs_twins.then(|| {
                #[cfg(feature = "mock")]
                if self.twin.is_none()
                    && let Some(interpreted) = op.interpreted(call, stream.state(), self.duration)
                {
                    return interpreted;
                }
                let declared = || list.declared(op.uses);
                Simulation::new(self.duration, self.twin.clone(), declared, Some(*grid))
            });
            let mut op = Op { simulation: simulation.as_ref(), ..op };
            if thread::with(|thread| thread.auditing.get()) {
                return self.submit_audited(call, stream, list, &mut op);
            }
            stream.target().enter(call)?.submit(&mut op)
        })
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel")
            .field("name", &self.name())
            .field("device", &self.function.code.module.context.ordinal)
            .finish()
    }
}
