//! Real kernels, launched through cudarc, each with a host twin.

use std::time::Duration;

use cudarc::driver::result::launch_kernel;
use cudarc::driver::{CudaFunction, LaunchConfig};
use cudarc::nvrtc::Ptx;
use stream_core::cudarc_0_19::{self, Launcher};
use stream_core::{BoxError, Buffer, Device, DeviceContext, GpuOnly, Result, Stream};

/// The source of the kernels.
pub const PTX: &str = include_str!("kernels.ptx");

/// What [`Kernels::mix`] makes of one value.
pub fn mixed(value: u32, add: u32) -> u32 {
    value.wrapping_mul(3).wrapping_add(add)
}

fn argument<T>(value: &T) -> *mut std::ffi::c_void {
    std::ptr::from_ref(value).cast_mut().cast()
}

#[derive(Clone, Debug)]
struct Functions {
    mix: CudaFunction,
    fault: CudaFunction,
}

/// The kernels, loaded on a device. It is built the same way on the mock.
#[derive(Clone, Debug)]
pub struct Kernels(GpuOnly<Functions>);

impl Kernels {
    /// Loads them.
    pub fn load(device: &Device) -> Result<Self> {
        let load = || {
            let module = cudarc_0_19::context(device)?.load_module(Ptx::from_src(PTX))?;
            Ok(Functions {
                mix: module.load_function("mix")?,
                fault: module.load_function("fault")?,
            })
        };
        GpuOnly::new(device, load).map(Self)
    }

    /// Sets `output` to [`mixed`] of each value of `input`, which may be the same buffer, and takes
    /// at least `time`.
    #[track_caller]
    pub fn mix(
        &self,
        stream: &Stream,
        input: &Buffer<u32>,
        output: &Buffer<u32>,
        add: u32,
        time: Duration,
    ) -> Result<()> {
        assert_eq!(input.len(), output.len());
        let len = u32::try_from(input.len()).map_err(stream_core::Error::other)?;
        let launch = |gpu: &DeviceContext<'_>| {
            let shape = (len.div_ceil(128).max(1), 128);
            self.launch_mix(gpu, shape, [gpu.ptr(output)?, gpu.ptr(input)?], len, add, time)
        };
        let work = stream.work("mix").reads(input).writes(output).simulated_time(time);
        work.device(launch)
            .twin(move |host| {
                let values: Vec<u32> = host.read(0).into_iter().map(|x| mixed(x, add)).collect();
                host.write(1, &values);
            })
            .submit()
    }

    /// Keeps one warp busy for `time`.
    #[track_caller]
    pub fn spin(&self, stream: &Stream, time: Duration) -> Result<()> {
        let launch = |gpu: &DeviceContext<'_>| self.launch_mix(gpu, (1, 32), [0, 0], 0, 0, time);
        stream.work("spin").simulated_time(time).device(launch).submit()
    }

    /// Fills every multiprocessor of the stream's device `waves` times over, for `time` each.
    #[track_caller]
    pub fn saturate(&self, stream: &Stream, waves: u32, time: Duration) -> Result<()> {
        let shape = (stream.device().multiprocessors() * 2 * waves, 1024);
        let launch = |gpu: &DeviceContext<'_>| self.launch_mix(gpu, shape, [0, 0], 0, 0, time);
        stream.work("saturate").simulated_time(time * waves).device(launch).submit()
    }

    /// Faults the device, for the rest of the process.
    #[track_caller]
    pub fn fault(&self, stream: &Stream) -> Result<()> {
        let launch = |gpu: &DeviceContext<'_>| {
            // SAFETY: only a kernel is queued, and it takes no argument and touches no memory.
            unsafe {
                let (cuda, config) = (Launcher::new(gpu)?, LaunchConfig::for_num_elems(1));
                cuda.stream().launch_builder(&self.0.get()?.fault).launch(config)?;
            }
            Ok(())
        };
        stream.work("fault").device(launch).twin(|_| panic!("trap")).submit()
    }

    fn launch_mix(
        &self,
        gpu: &DeviceContext<'_>,
        (blocks, threads): (u32, u32),
        [output, input]: [u64; 2],
        len: u32,
        add: u32,
        time: Duration,
    ) -> Result<(), BoxError> {
        let (kernel, nanos) = (self.0.get()?.mix.cu_function(), u64::try_from(time.as_nanos())?);
        let mut arguments =
            [argument(&output), argument(&input), argument(&len), argument(&add), argument(&nanos)];
        // cudarc's builder allocates its list of arguments, which shows in steps of such short
        // kernels.
        // SAFETY: those are its parameters, and each address has `len` declared values. Callers
        // keep `self` for as long as their graphs.
        unsafe {
            launch_kernel(
                kernel,
                (blocks, 1, 1),
                (threads, 1, 1),
                0,
                gpu.raw_stream() as _,
                &mut arguments,
            )
        }?;
        Ok(())
    }
}
