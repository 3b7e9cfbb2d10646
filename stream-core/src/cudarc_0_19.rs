//! cudarc 0.19, both ways: its kernels and libraries on these streams, and this library on its.
//!
//! ```no_run
//! use cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
//! use stream_core::cudarc_0_19::Launcher;
//! use stream_core::{Buffer, GpuOnly, Result, Stream};
//!
//! fn double(stream: &Stream, kernel: &GpuOnly<CudaFunction>, x: &Buffer<f32>) -> Result<()> {
//!     let work = stream.work("double").reads(x).writes(x).device(|gpu| {
//!         // SAFETY: only a kernel is queued, and it touches only `x`.
//!         let cuda = unsafe { Launcher::new(gpu) }?;
//!         let (x, len) = (cuda.output(x)?, x.len() as u32);
//!         let mut launch = cuda.stream().launch_builder(kernel.get()?);
//!         // SAFETY: the kernel takes a pointer and a length.
//!         unsafe { launch.arg(&x).arg(&len).launch(LaunchConfig::for_num_elems(len)) }?;
//!         Ok(())
//!     });
//!     work.twin(|host| host.update(1, |x: &mut [f32]| x.iter_mut().for_each(|x| *x *= 2.0))).submit()
//! }
//! ```
//!
//! cudarc's slices and views can be declared with `reads` and `writes`, or passed to a [`Kernel`].
//! They are then known by address, and are not kept alive; pass an owner to
//! [`Work::keep`](crate::Work::keep) for that.
//!
//! Once a `CudaContext` has made a stream, cudarc waits for an event on each use of a slice, which
//! breaks a capture. Declaring such a slice in a capture is refused with the cure, which is
//! `CudaContext::disable_event_tracking`.
//!
//! A function that cudarc loaded becomes a [`kernel`], and a cudarc stream can be [borrowed](borrow)
//! and forked:
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use cudarc::driver::{CudaFunction, CudaSlice, CudaStream};
//! use stream_core::{Grid, Out, Result, Runtime, cudarc_0_19};
//!
//! fn set_halves(theirs: &Arc<CudaStream>, set: CudaFunction, x: &CudaSlice<f32>) -> Result<()> {
//!     let stream = cudarc_0_19::borrow(&Runtime::cuda()?, theirs)?;
//!     let set = cudarc_0_19::kernel(&stream.device(), "set", set)?;
//!     // SAFETY: each launch writes the 512 values of its half, and `x` outlives both.
//!     stream.fork(2, |lanes| unsafe {
//!         set.launch(lanes.get(0)?, Grid::new(1, 512), (Out(&x.slice(..512)), 1.0f32))?;
//!         set.launch(lanes.get(1)?, Grid::new(1, 512), (Out(&x.slice(512..)), 2.0f32))
//!     })?;
//!     stream.synchronize()
//! }
//! ```

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr,
    DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop, sys,
};

use crate::backend::CaptureStatus;
use crate::base::{Mutex, log, thread};
use crate::driver::Context;
use crate::memory::{Backing, Uncapturable};
use crate::{
    AsRegion, Device, DeviceContext, Elements, Error, ErrorKind, Kernel, Region, Result, Runtime,
    Stream,
};

/// cudarc's context for `device`, for loading modules. It is the same each time. A partition has
/// its device's, whose kernels run on the partition's streams.
///
/// Do not call `new_stream` on it, or cudarc starts the event tracking that breaks captures.
///
/// # Errors
///
/// If the device is not CUDA's. Build GPU objects inside [`GpuOnly::new`](crate::GpuOnly::new).
pub fn context(device: &Device) -> Result<Arc<CudaContext>> {
    device.driver().check_callable("cudarc context")?;
    context_of(device.context())
}

fn context_of(device: &Arc<Context>) -> Result<Arc<CudaContext>> {
    const OP: &str = "cudarc context";
    // Never dropped: cudarc would destroy a context that is not a primary one.
    static CONTEXTS: Mutex<BTreeMap<(usize, usize), Arc<CudaContext>>> =
        Mutex::new(BTreeMap::new());
    let Some(handle) = device.cuda_handle() else {
        let message = "cudarc works only with `Runtime::cuda`";
        return Err(Error::new(ErrorKind::Unsupported, OP, message)
            .with_help("build GPU objects inside `GpuOnly::new`, which the mock skips"));
    };
    let key = (device.ordinal, handle);
    if let Some(context) = CONTEXTS.lock().get(&key) {
        clear_deferred_error(context);
        return Ok(context.clone());
    }
    let is_foreign = !device.unpartitioned().is_primary();
    let primary = if is_foreign { Some(context_of(device.primary())?) } else { None };
    let open = || match primary {
        None => CudaContext::new(device.ordinal),
        // SAFETY: the context is live and on that device, and the wrapper is never dropped.
        Some(primary) => unsafe {
            CudaContext::from_raw_context(device.ordinal, primary.cu_device(), handle as _)
        },
    };
    // cudarc makes its context current, so that must already be so. It finds the driver for itself,
    // and panics if it cannot.
    let opened = device.set_up(|| {
        thread::contain(open).map_err(|panic| Error::new(ErrorKind::DriverNotFound, OP, panic))
    })?;
    let context = opened.map_err(|error| {
        Error::new(ErrorKind::Driver, OP, format!("{error:?}")).with_code(error.0 as i32)
    })?;
    // Another thread may have stored its own wrapper meanwhile, and this one must not be dropped.
    std::mem::forget(context.clone());
    Ok(CONTEXTS.lock().entry(key).or_insert(context).clone())
}

/// A function that cudarc loaded, as a [`Kernel`] of `device`. `name` is for messages.
///
/// # Errors
///
/// If the device is not CUDA's. cudarc does not tell a function's device, so one of another device
/// is refused only by the driver, at its launch.
pub fn kernel(device: &Device, name: &str, function: CudaFunction) -> Result<Kernel> {
    context(device)?;
    // SAFETY: the device is CUDA's, and the function keeps its module loaded.
    unsafe { device.adopt_kernel(name, function.cu_function() as usize, function) }
}

/// cudarc's wrapper of the stream's handle, which is made on first use and kept with the stream.
fn wrapper(stream: &Stream) -> Result<&Arc<CudaStream>> {
    let wrapper = match stream.inner.wrapper.get() {
        Some(wrapper) => wrapper,
        None => {
            let context = context_of(stream.context())?;
            let raw = stream.state().handle.raw();
            // SAFETY: the handle is of that context. An owned stream is neither destroyed nor
            // recycled while a clone of the wrapper lives, and for the others the caller vouches.
            let wrapper = unsafe { context.wrap_borrowed_stream(raw as _) };
            stream.inner.wrapper.get_or_init(|| Box::new(wrapper))
        }
    };
    let other =
        || Error::invalid("cudarc stream", "another version of cudarc has wrapped the stream");
    (&**wrapper as &dyn std::any::Any).downcast_ref().ok_or_else(other)
}

/// `stream` as a cudarc stream, for code that knows nothing of this library.
///
/// The result may outlive `stream`: the driver's stream is then neither destroyed nor given to a
/// new holder until the last clone of the result, and every slice and handle made from it, is
/// dropped. Do not call `fork` on it, as that starts event tracking for every user of its context.
///
/// # Safety
///
/// - cudarc tracks no slice on a wrapped stream, and frees a dropped slice in the order of the
///   stream that allocated it. So a slice that another stream uses is dropped only after that work
///   is done, or after its own stream has waited for it.
/// - While `stream` is capturing, the duties that [`Launcher::new`] has in a capture apply.
/// - If `stream` is borrowed, the result is not used after its handle dies.
pub unsafe fn wrap(stream: &Stream) -> Result<Arc<CudaStream>> {
    stream.state().check_usable("cudarc stream")?;
    stream.raw();
    wrapper(stream).cloned()
}

/// A cudarc stream as one of `runtime`'s, which keeps it alive. See [`Runtime::borrow_stream`].
///
/// # Errors
///
/// If the runtime is not CUDA's, or the stream's context is not a primary one.
#[track_caller]
pub fn borrow(runtime: &Runtime, stream: &Arc<CudaStream>) -> Result<Stream> {
    let device = runtime.device(stream.context().ordinal())?;
    if context(&device)?.cu_ctx() != stream.context().cu_ctx() {
        let message = "the stream's context is not a primary one";
        return Err(Error::new(ErrorKind::Unsupported, "borrow", message)
            .with_help("use `Runtime::borrow_stream`, and keep the context alive as it asks"));
    }
    // SAFETY: the owner keeps the handle valid, and the runtime keeps a primary context alive.
    unsafe { device.borrow_stream(stream.cu_stream() as usize, stream.clone()) }
}

/// cudarc's view of a device closure's stream and declared memory.
pub struct Launcher<'a> {
    gpu: &'a DeviceContext<'a>,
    stream: &'a Arc<CudaStream>,
}

impl<'a> Launcher<'a> {
    /// The view of the work that `gpu` belongs to.
    ///
    /// # Safety
    ///
    /// - Work on declared memory is queued only on [`stream`](Self::stream), and only within the
    ///   closure, since that is the work that the memory is kept alive for. Do not `fork` it,
    ///   and begin no capture on it or on a clone of it.
    /// - cudarc tracks no slice on this stream. A slice that the work uses stays allocated until
    ///   the work is done, as [`Work::keep`](crate::Work::keep) ensures.
    /// - cudarc's safe calls assume that work runs when it is queued, but captured work runs later,
    ///   perhaps many times. So if [`DeviceContext::is_captured`], queue no copy to or from
    ///   ordinary host memory, and keep every slice, module and handle alive as long as the graph.
    /// - If the stream is borrowed, no clone of `stream` queues work after its handle dies.
    pub unsafe fn new(gpu: &'a DeviceContext<'a>) -> Result<Self> {
        let stream = wrapper(gpu.stream)?;
        clear_deferred_error(stream.context());
        Ok(Self { gpu, stream })
    }

    /// The stream, to launch kernels on or to build a library's handle from.
    pub fn stream(&self) -> &Arc<CudaStream> {
        self.stream
    }

    /// Declared memory, or a part of it, as an argument that a kernel or a library reads.
    pub fn input<T>(&self, memory: &impl Elements<T>) -> Result<Input<'_, T>> {
        Ok(self.argument(self.gpu.ptr(memory)?, memory.len()))
    }

    /// Memory declared with `writes`, or a part of it, as an argument that may be written.
    pub fn output<T>(&self, memory: &impl Elements<T>) -> Result<Output<'_, T>> {
        Ok(Output(self.argument(self.gpu.declared_address(memory, true)?, memory.len())))
    }

    fn argument<T>(&self, address: u64, len: usize) -> Input<'_, T> {
        Input { address, len, stream: self.stream, _values: PhantomData }
    }
}

/// cudarc keeps a failure that it could not return, and fails its context's next call with it. That
/// call may be unrelated, so the failure is logged here instead.
fn clear_deferred_error(context: &CudaContext) {
    if let Err(error) = context.check_err() {
        log::warn(format_args!("an earlier call of cudarc's failed: {error:?}"));
    }
}

/// What cudarc takes in place of a `&CudaSlice<T>`. See [`Launcher::input`].
///
/// # Panics
///
/// If it is given to a library's handle or a copy on another stream than the work's.
#[derive(Debug)]
pub struct Input<'a, T> {
    address: u64,
    len: usize,
    stream: &'a Arc<CudaStream>,
    _values: PhantomData<fn() -> T>,
}

impl<T> Input<'_, T> {
    fn address_for<'a>(&self, stream: &CudaStream) -> (sys::CUdeviceptr, SyncOnDrop<'a>) {
        assert!(
            stream.cu_stream() == self.stream.cu_stream(),
            "declared memory was used on another stream than its work's; \
             build the handle from `Launcher::stream`, and keep it with `DeviceContext::local`"
        );
        (self.address, SyncOnDrop::Record(None))
    }
}

/// What cudarc takes in place of a `&mut CudaSlice<T>`. See [`Launcher::output`]. It panics where
/// an [`Input`] does.
#[derive(Debug)]
pub struct Output<'a, T>(Input<'a, T>);

macro_rules! argument {
    ($name:ident $(. $field:tt)?) => {
        impl<T> DeviceSlice<T> for $name<'_, T> {
            fn len(&self) -> usize {
                self$(.$field)?.len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                self$(.$field)?.stream
            }
        }

        impl<T> DevicePtr<T> for $name<'_, T> {
            fn device_ptr<'a>(&'a self, on: &'a CudaStream) -> (sys::CUdeviceptr, SyncOnDrop<'a>) {
                self$(.$field)?.address_for(on)
            }
        }

        // SAFETY: the kernel is given a device address, from a place that outlives the launch.
        unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b $name<'_, T>> for LaunchArgs<'a> {
            fn arg(&mut self, arg: &'b $name<'_, T>) -> &mut Self {
                self.arg(&arg$(.$field)?.address)
            }
        }
    };
}

argument!(Input);
argument!(Output.0);

impl<T> DevicePtrMut<T> for Output<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, on: &'a CudaStream) -> (sys::CUdeviceptr, SyncOnDrop<'a>) {
        self.0.address_for(on)
    }
}

const TRACKING_CURE: &str = "cudarc tracks this slice with events from outside the capture; call \
    `CudaContext::disable_event_tracking` before allocating it, and order its uses yourself";

fn region_of<T>(slice: &impl DevicePtr<T>) -> Region {
    let stream = slice.stream();
    let locate = || {
        let (address, record) = slice.device_ptr(stream);
        std::mem::forget(record);
        Region::foreign(address, slice.num_bytes())
    };
    if !stream.context().is_managing_stream_synchronization() {
        return locate();
    }
    // Asking a tracked slice for its address queues a wait on its stream, which a capture forbids.
    if let Ok(runtime) = Runtime::cuda() {
        let _binding = runtime.shared().driver.save_binding();
        if !is_capturing(&runtime, stream) {
            let backing =
                Backing::Foreign(Some(&Uncapturable { cure: TRACKING_CURE, located: true }));
            return Region { backing, ..locate() };
        }
    }
    let backing = Backing::Foreign(Some(&Uncapturable { cure: TRACKING_CURE, located: false }));
    Region::new(backing, 0, 0)
}

fn is_capturing(runtime: &Runtime, stream: &CudaStream) -> bool {
    let status = runtime.device(stream.context().ordinal()).and_then(|device| {
        // SAFETY: cudarc's stream is live, and of that device.
        unsafe { device.context().capture_status_of(stream.cu_stream() as usize) }
    });
    !matches!(status, Ok((CaptureStatus::None, _)))
}

macro_rules! declarable {
    ($($slice:ty),+) => {$(
        impl<T> AsRegion for $slice {
            fn as_region(&self) -> std::borrow::Cow<'_, Region> {
                std::borrow::Cow::Owned(region_of(self))
            }
        }
    )+};
}

declarable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
opaque_debug!(Launcher<'_>);
