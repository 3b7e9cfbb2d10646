//! What a device closure is given.

use std::marker::PhantomData;
use std::sync::Arc;

use crate::memory::Use;
use crate::stream::Submission;
use crate::{AsRegion, BoxError, Device, Error, ErrorKind, Result};

/// The stream and the memory that a device closure may use. See
/// [`Work::device`](crate::Work::device).
pub struct DeviceContext<'a> {
    pub(crate) submission: &'a Submission<'a>,
    name: &'a str,
    pub(crate) uses: &'a [Use<'a>],
    /// The device's context is bound on this thread only.
    _thread: PhantomData<*const ()>,
}

#[inline(always)]
pub(super) fn run(
    submission: &Submission<'_>,
    name: &str,
    uses: &[Use],
    launch: &mut super::Launch<'_>,
) -> Result<()> {
    let _bound = submission.slot.device.bind()?;
    let context = DeviceContext { submission, name, uses, _thread: PhantomData };
    launch(&context).map_err(|error| context.failure(error))
}

impl DeviceContext<'_> {
    /// The stream's handle, a `CUstream` on CUDA, for use within this closure.
    #[inline]
    pub fn raw_stream(&self) -> usize {
        self.submission.slot.raw.handle
    }

    /// Whether the work goes into a graph rather than running now.
    pub fn is_captured(&self) -> bool {
        self.submission.entry.member.is_some()
    }

    /// The device address of declared memory, or of a part of it.
    ///
    /// # Errors
    ///
    /// If the work did not declare it.
    #[inline]
    pub fn ptr(&self, memory: &(impl AsRegion + ?Sized)) -> Result<u64> {
        let wanted = memory.addresses();
        if wanted.is_empty() || self.uses.iter().any(|used| used.region.contains(&wanted)) {
            return Ok(wanted.start);
        }
        Err(self.undeclared(&memory.borrow_region()))
    }

    #[cold]
    pub(crate) fn undeclared(&self, region: &crate::Region) -> Error {
        let (name, memory) = (self.name, region.describe("memory"));
        Error::invalid("ptr", format!("work {name:?} uses {memory} that it did not declare"))
            .with_help("name it with `.reads(..)` or `.writes(..)`")
    }

    /// The stream's value of type `T`, such as a cuBLAS handle, which `init` builds on first use.
    ///
    /// `init` may allocate even in a capture. The value lives as long as the stream is held or a
    /// graph that used it exists. Destroying such a handle may synchronise the device, so it is put
    /// off until nothing is capturing, and mostly until [`Device::synchronize`] or
    /// [`Device::trim`].
    pub fn local<T: Send + Sync + 'static>(
        &self,
        init: impl FnOnce() -> Result<T, BoxError>,
    ) -> Result<Arc<T>> {
        self.submission.slot.local(self.submission.entry.member.as_ref(), true, init)
    }

    #[cold]
    fn failure(&self, error: BoxError) -> Error {
        let error = Error::other(error).within(super::OP, &format!("work {:?} failed", self.name));
        let broke_capture = || {
            let status = self.submission.slot.driver_status();
            status.is_ok_and(|(status, _)| status == crate::CaptureStatus::Invalidated)
        };
        if error.help().is_none() && self.is_captured() && broke_capture() {
            return error.with_help(crate::graph::BROKEN_CAPTURE_HELP);
        }
        error
    }
}

/// Holds something that exists only on a GPU, such as a loaded kernel, so that the struct around it
/// can be built on the mock too.
#[derive(Clone, Debug)]
pub struct GpuOnly<T>(Option<T>);

impl<T> GpuOnly<T> {
    /// Calls `build`, with the device's context bound, unless the device is simulated.
    pub fn new(device: &Device, build: impl FnOnce() -> Result<T, BoxError>) -> Result<Self> {
        let engine = device.engine();
        engine.admit("GpuOnly::new")?;
        if engine.simulated {
            return Ok(Self(None));
        }
        let (_relaxed, _bound) = (engine.relax(), device.state().bind()?);
        build().map(|value| Self(Some(value))).map_err(Error::other)
    }

    /// The value, which is always there in a device closure of the same runtime.
    ///
    /// # Errors
    ///
    /// If the holder was built on the mock.
    #[inline]
    pub fn get(&self) -> Result<&T> {
        self.0.as_ref().ok_or_else(|| {
            Error::new(
                ErrorKind::Unsupported,
                "GpuOnly::get",
                "the value was not built on the mock",
            )
            .with_help("use it only inside a device closure")
        })
    }
}

opaque_debug!(DeviceContext<'_>);
