//! Work that the user launches through another library.

mod device;
pub(crate) mod twin;

use std::cell::Cell;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

pub use device::{DeviceContext, GpuOnly};
pub use twin::TwinContext;

use crate::backend::{SimulatedWork, Streams as _};
use crate::memory::Use;
use crate::stream::Submission;
use crate::{AsRegion, BoxError, Error, ErrorKind, Region, Result, Stream};

const OP: &str = "submit";

type NoClosure = fn(&DeviceContext<'_>) -> Result<(), BoxError>;
/// A device closure, which is called at most once.
type Launch<'a> = dyn FnMut(&DeviceContext<'_>) -> Result<(), BoxError> + 'a;

/// One piece of work being described: the memory that it touches, how a GPU runs it, and what the
/// mock does in its place. See [`Stream::work`].
#[must_use = "nothing is queued until `submit` is called"]
pub struct Work<'a, F = NoClosure> {
    stream: &'a Stream,
    name: &'a str,
    location: &'static Location<'static>,
    parts: Parts,
    device: Option<F>,
}

#[derive(Default)]
struct Description {
    uses: Vec<Use<'static>>,
    kept: Vec<Box<dyn Send>>,
    duration: Duration,
    has_twin: bool,
    /// Stored only where it will run.
    twin: Option<Arc<twin::Twin>>,
}

thread_local! {
    /// The last work's description, emptied, so that the next allocates nothing.
    static SPARE: Cell<Option<Box<Description>>> = const { Cell::new(None) };
}

/// A description behind one word, as the builder moves it at every step.
struct Parts(Option<Box<Description>>);

impl Parts {
    #[inline]
    fn new() -> Self {
        Self(Some(SPARE.try_with(Cell::take).ok().flatten().unwrap_or_default()))
    }

    #[inline]
    fn get(&mut self) -> &mut Description {
        self.0.as_mut().expect("it has its description until it is dropped")
    }

    #[inline(always)]
    fn declare(&mut self, region: Region, write: bool) {
        self.get().uses.push(Use::owned(region, write));
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        let Some(mut description) = self.0.take() else { return };
        description.uses.clear();
        if description.twin.is_some() || !description.kept.is_empty() {
            // The work was never submitted.
            return;
        }
        (description.duration, description.has_twin) = (Duration::ZERO, false);
        if let Ok(Some(displaced)) = SPARE.try_with(|spare| spare.replace(Some(description))) {
            drop(displaced);
        }
    }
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
    #[inline]
    #[track_caller]
    pub fn work<'a>(&'a self, name: &'a str) -> Work<'a> {
        Work { stream: self, name, location: Location::caller(), parts: Parts::new(), device: None }
    }
}

impl<'a, F> Work<'a, F> {
    /// Declares memory that the work reads. To update memory in place, declare both.
    #[inline(always)]
    pub fn reads(mut self, memory: &(impl AsRegion + ?Sized)) -> Self {
        self.parts.declare(memory.region(), false);
        self
    }

    /// Declares memory that the work writes. The checker counts all of it as written.
    #[inline(always)]
    pub fn writes(mut self, memory: &(impl AsRegion + ?Sized)) -> Self {
        self.parts.declare(memory.region(), true);
        self
    }

    /// Keeps `value` until the work is done, or for as long as a graph holds the work.
    ///
    /// A later call drops it. If it holds a stream or a device of a mock, wait for the work before
    /// the test ends, or that mock is never dropped.
    pub fn keep(mut self, value: impl Send + 'static) -> Self {
        self.parts.get().kept.push(Box::new(value));
        self
    }

    /// How much virtual time the work takes on the mock. A GPU ignores it.
    #[inline]
    pub fn simulated_time(mut self, duration: Duration) -> Self {
        self.parts.get().duration = duration;
        self
    }

    /// How to queue the work on a GPU. `submit` calls it once, with the device's context bound. It
    /// must only queue work on the context's stream: in a capture, nothing runs yet. The mock skips
    /// it.
    #[inline]
    pub fn device<G>(self, launch: G) -> Work<'a, G>
    where
        G: FnOnce(&DeviceContext<'_>) -> Result<(), BoxError>,
    {
        let Self { stream, name, location, parts, .. } = self;
        Work { stream, name, location, parts, device: Some(launch) }
    }

    /// What the work computes, for the mock to run when its scheduler gets there, and at each
    /// launch of a graph. A panic in it is a device fault.
    #[inline]
    pub fn twin(mut self, twin: impl Fn(&mut TwinContext<'_>) + Send + Sync + 'static) -> Self {
        self.parts.get().has_twin = true;
        if self.stream.slot.engine().simulated {
            self.parts.get().twin = Some(Arc::new(twin));
        }
        self
    }
}

impl<F: FnOnce(&DeviceContext<'_>) -> Result<(), BoxError>> Work<'_, F> {
    /// Queues the work.
    ///
    /// # Errors
    ///
    /// If the device closure fails; if there is a twin but no device closure, on a GPU; or if
    /// declared memory is another device's, or pinned memory that the host is using.
    #[inline]
    pub fn submit(self) -> Result<()> {
        // All but this is the same code for every closure, so it stays in the processor's cache.
        let Self { stream, name, location, mut parts, mut device } = self;
        let has_closure = device.is_some();
        let launch: &mut Launch<'_> = &mut |gpu| device.take().map_or(Ok(()), |launch| launch(gpu));
        parts.get().submit(stream, name, location, has_closure.then_some(launch))
    }
}

impl Description {
    fn submit(
        &mut self,
        stream: &Stream,
        name: &str,
        location: &'static Location<'static>,
        launch: Option<&mut Launch<'_>>,
    ) -> Result<()> {
        match launch {
            Some(launch) if self.kept.is_empty() && !stream.slot.engine().simulated => {
                let (mut submission, uses) =
                    (Submission::begin(&stream.slot, OP, location)?, &self.uses);
                submission.work(name, uses, |it, _, _| device::run(it, name, uses, launch))
            }
            _ => self.submit_in_full(stream, name, location, launch),
        }
    }

    #[inline(never)]
    fn submit_in_full(
        &mut self,
        stream: &Stream,
        name: &str,
        location: &'static Location<'static>,
        launch: Option<&mut Launch<'_>>,
    ) -> Result<()> {
        let Self { uses, kept, duration, has_twin, twin } = self;
        let engine = stream.slot.engine();
        if !kept.is_empty() && engine.retired.has_backlog() {
            engine.reap();
        }
        if *has_twin && launch.is_none() && !engine.simulated {
            return Err(twin_alone(name));
        }
        let mut submission = Submission::begin(&stream.slot, OP, location)?;
        if !kept.is_empty() {
            kept.drain(..).for_each(|value| submission.keep(value));
            stream.slot.owners().into_iter().for_each(|owner| submission.keep(Box::new(owner)));
        }
        submission.work(name, uses, |submission, backend, raw| match launch {
            _ if engine.simulated => {
                let declared =
                    uses.iter().map(|used| twin::Declared::memory(&used.region, used.write));
                let body = twin.take().map(|twin| twin::body(twin, declared.collect(), None));
                // SAFETY: the stream is held, and the twin reaches only memory that the submission
                // keeps alive and, if it is pinned, bars the host from.
                unsafe {
                    backend.simulate(
                        raw,
                        SimulatedWork { name, duration: *duration, body, module: None },
                    )
                }
            }
            Some(launch) => device::run(submission, name, uses, launch),
            None => Ok(()),
        })
    }
}

#[cold]
fn twin_alone(name: &str) -> Error {
    Error::new(
        ErrorKind::Unsupported,
        OP,
        format!("work {name:?} has a twin but no device closure"),
    )
    .with_help("a GPU does not run twins; add `.device(..)`")
}

impl<F> std::fmt::Debug for Work<'_, F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Work").field("name", &self.name).finish_non_exhaustive()
    }
}
