//! Work that the user launches through another library.

use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;
use smallvec::SmallVec;

use super::closure::DeviceClosure;
use crate::base::Call;
use crate::memory::Use;
use crate::op::{Declared, Kind, Op, Simulation, Twin};
use crate::queue::Kept;
use crate::{
    AsRegion, BoxError, DeviceContext, Error, ErrorKind, Region, Result, Stream, TwinContext,
};

type NoClosure = fn(&DeviceContext<'_>) -> Result<(), BoxError>;

/// One piece of work being described: the memory that it touches, how a GPU runs it, and what the
/// mock does in its place. See [`Stream::work`].
#[must_use = "nothing is queued until `submit` is called"]
pub struct Work<'a, F = NoClosure> {
    description: Description<'a>,
    device: Option<F>,
}

/// All of a [`Work`] but its device closure, so that submitting it is compiled once for all closures.
struct Description<'a> {
    stream: &'a Stream,
    name: &'a str,
    call: Call,
    /// Each with whether it is written, rather than read.
    regions: SmallVec<[(Region, bool); 8]>,
    kept: Kept,
    duration: Duration,
    key: Option<SmallVec<[u8; 32]>>,
    is_independent: bool,
    has_twin: bool,
    /// It is stored only on a device that will run it.
    twin: Option<Arc<Twin>>,
}

impl Stream {
    /// Begins to describe work that another library launches, such as a cuBLAS call. For your own
    /// kernels, [`Kernel::launch`](crate::Kernel::launch) is shorter.
    ///
    /// Declared buffers stay alive until the work is done, or for as long as a graph holds it, and
    /// the checker finds races between declared accesses. With neither closure the work only
    /// declares, which is how to account for a launch just made through [`raw`](Self::raw).
    ///
    /// ```
    /// # #[cfg(feature = "mock")] {
    /// # let stream = stream_core::Runtime::mock().device(0)?.stream()?;
    /// # fn launch_double(_: usize, _: u64, _: u64) -> std::io::Result<()> { unreachable!() }
    /// let x = stream.upload(&[1.0f32, 2.0])?;
    /// let y = stream.alloc::<f32>(2)?;
    /// stream
    ///     .work("double")
    ///     .reads(&x)
    ///     .writes(&y)
    ///     .device(|gpu| Ok(launch_double(gpu.raw_stream(), gpu.ptr(&x)?, gpu.ptr(&y)?)?))
    ///     .twin(|host| {
    ///         let doubled: Vec<f32> = host.read::<f32>(0).iter().map(|x| 2.0 * x).collect();
    ///         host.write(1, &doubled);
    ///     })
    ///     .submit()?;
    /// assert_eq!(stream.download(&y)?, [2.0, 4.0]);
    /// # }
    /// # Ok::<(), stream_core::Error>(())
    /// ```
    #[track_caller]
    pub fn work<'a>(&'a self, name: &'a str) -> Work<'a> {
        let description = Description {
            stream: self,
            name,
            call: Call::new("submit"),
            regions: SmallVec::new(),
            kept: Kept::default(),
            duration: Duration::ZERO,
            key: None,
            is_independent: false,
            has_twin: false,
            twin: None,
        };
        Work { description, device: None }
    }
}

impl<'a, F> Work<'a, F> {
    /// Declares memory that the work reads. To update memory in place, declare both.
    pub fn reads(mut self, memory: &(impl AsRegion + ?Sized)) -> Self {
        self.description.regions.push((memory.as_region().into_owned(), false));
        self
    }

    /// Declares memory that the work writes. The checker counts all of it as written.
    pub fn writes(mut self, memory: &(impl AsRegion + ?Sized)) -> Self {
        self.description.regions.push((memory.as_region().into_owned(), true));
        self
    }

    /// Keeps `value` until the work is done, or for as long as a graph holds the work.
    ///
    /// A later call drops it, on whichever thread makes that call, so hold no lock that its
    /// destructor needs across these:
    ///
    /// - a `synchronize` or a download, [`Stream::completion`] and [`Device::trim`](crate::Device::trim);
    /// - beginning a capture, launching a graph, and a step of a [`GraphCache`](crate::GraphCache);
    /// - queuing a callback, adopting a buffer and, once about 32 values have built up, work that
    ///   keeps one;
    /// - taking a stream after one that had [`local`](Stream::local) values was dropped;
    /// - an allocation or an upload, but only when memory has run out.
    ///
    /// When [`Device::pinned`](crate::Device::pinned) unpins idle buffers, it also drops the owners of
    /// adopted kernels, and [`DeviceContext::local`] values.
    ///
    /// One call looks at no more than 16 busy streams, in turn. `Stream::synchronize` also looks at its
    /// own stream, and `Device::synchronize` and `trim` look at all. A thread that is capturing leaves
    /// values for later, until 1,024 have built up.
    ///
    /// A panic in the destructor is caught, and logged to `tracing`. If the value holds a stream or
    /// a device of a mock, wait for the work before the test ends, or that mock is never dropped.
    pub fn keep(mut self, value: impl Send + 'static) -> Self {
        self.description.kept.push(Box::new(value));
        self
    }

    /// Promises that the device closure queues the same work whenever `key` and the declared memory
    /// are the same. A [planned](crate::GraphCache::planned) step then reuses what it captured at the
    /// same place in its last step, and does not call the closure. Nothing else uses the key.
    ///
    /// The key must cover every other thing that the work depends on, such as sizes and scalars.
    /// Each call adds to it, and `()` says that there is nothing.
    pub fn key(mut self, key: impl Pod) -> Self {
        self.description.key.get_or_insert_default().extend_from_slice(bytemuck::bytes_of(&key));
        self
    }

    /// Lets a [planned](crate::GraphCache::planned) step run this work beside other closures.
    ///
    /// Closures often share state that they do not declare, such as a communicator or a library's
    /// own workspace. So by default each runs after the closure before it, and twins do likewise.
    /// This promises that the work shares nothing on the device but the memory that it declares.
    pub fn independent(mut self) -> Self {
        self.description.is_independent = true;
        self
    }

    /// How much virtual time the work takes on the mock. A GPU ignores it.
    pub fn simulated_time(mut self, duration: Duration) -> Self {
        self.description.duration = duration;
        self
    }

    /// How to queue the work on a GPU. `submit` calls it once, with the device's context bound. It
    /// must only queue work on the context's stream: in a capture, nothing runs yet. The mock skips
    /// it.
    pub fn device<G>(self, launch: G) -> Work<'a, G>
    where
        G: FnOnce(&DeviceContext<'_>) -> Result<(), BoxError>,
    {
        Work { description: self.description, device: Some(launch) }
    }

    /// What the work computes, for the mock to run when its scheduler gets there, and at each
    /// launch of a graph. A panic in it is a device fault.
    pub fn twin(mut self, twin: impl Fn(&mut TwinContext<'_>) + Send + Sync + 'static) -> Self {
        self.description.has_twin = true;
        if self.description.stream.context().driver.runs_twins {
            self.description.twin = Some(Arc::new(twin));
        }
        self
    }
}

impl<F: FnOnce(&DeviceContext<'_>) -> Result<(), BoxError>> Work<'_, F> {
    /// Queues the work.
    ///
    /// One `Work` may hold several launches, and fewer of them make a captured step cheaper. Outside a
    /// [`GraphCache`](crate::GraphCache), each submission binds and unbinds the device's context,
    /// unless that is already current, as it is after cudarc's `bind_to_thread`.
    ///
    /// # Errors
    ///
    /// If the device closure fails; if there is a twin but no device closure, on a GPU; or if
    /// declared memory is another device's, or pinned memory that the host is using.
    pub fn submit(self) -> Result<()> {
        let Self { description, mut device } = self;
        let has_closure = device.is_some();
        let mut call_once =
            |context: &DeviceContext<'_>| device.take().map_or(Ok(()), |device| device(context));
        description.submit(if has_closure { Some(&mut call_once) } else { None })
    }
}

impl Description<'_> {
    fn submit(self, device: Option<&mut DeviceClosure<'_>>) -> Result<()> {
        let Self { stream, name, call, mut kept, .. } = self;
        let runtime = stream.runtime();
        if self.has_twin && device.is_none() && !runtime.driver.runs_twins {
            let message = format!("work {name:?} has a twin but no device closure");
            return Err(Error::new(ErrorKind::Unsupported, call.op, message)
                .with_help("a GPU does not run twins; add `.device(..)`"));
        }
        if !kept.is_empty() {
            if runtime.retired.has_backlog() {
                runtime.release_finished();
            }
            for owner in stream.state().owners() {
                kept.push(Box::new(owner));
            }
        }
        let uses: SmallVec<[Use<'_>; 8]> = self
            .regions
            .iter()
            .map(|&(ref region, write)| if write { Use::write(region) } else { Use::read(region) })
            .collect();
        let declared = || uses.iter().copied().map(Declared::memory).collect();
        let simulation = runtime
            .driver
            .runs_twins
            .then(|| Simulation::new(self.duration, self.twin, declared, None));
        let keeps_order = (device.is_some() || self.has_twin) && !self.is_independent;
        // The entry is dropped first, so that no value of the user's is dropped inside the operation.
        let entry = stream.target().enter(call)?;
        let mut run =
            device.map(|device| || DeviceContext::run(stream, &entry, name, &uses, device));
        let run = run.as_mut().map(|run| run as &mut dyn FnMut() -> Result<()>);
        let mut op =
            Op::new(name, &uses, Kind::Closure { run, key: self.key.as_deref(), keeps_order });
        op.kept = if kept.is_empty() { None } else { Some(&mut kept) };
        op.simulation = simulation.as_ref();
        entry.submit(&mut op)
    }
}

impl<F> std::fmt::Debug for Work<'_, F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Work").field("name", &self.description.name).finish_non_exhaustive()
    }
}
