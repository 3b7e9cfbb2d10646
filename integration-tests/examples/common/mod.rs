//! A kernel for the examples: it stretches keys, by hashing each many times over.

use std::time::Duration;

use cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use stream_core::cudarc_0_19::{self, Launcher};
use stream_core::{Device, Elements, Error, GpuOnly, Result, Stream};

/// What the kernel makes of one key.
pub(crate) fn stretched(key: u32, rounds: u32) -> u32 {
    (0..rounds).fold(key, |x, _| (x ^ (x >> 15)).wrapping_mul(747_796_405).wrapping_add(1))
}

/// The loaded kernel. On the mock it is empty, and the twin does the work.
pub(crate) struct Stretcher(GpuOnly<CudaFunction>);

impl Stretcher {
    pub(crate) fn load(device: &Device) -> Result<Self> {
        let load = || {
            let ptx = Ptx::from_src(include_str!("stretch.ptx"));
            Ok(cudarc_0_19::context(device)?.load_module(ptx)?.load_function("stretch")?)
        };
        GpuOnly::new(device, load).map(Self)
    }

    /// Queues the kernel. The mock charges a nanosecond for each round of each key.
    #[track_caller]
    pub(crate) fn run(
        &self,
        stream: &Stream,
        keys: &impl Elements<u32>,
        out: &impl Elements<u32>,
        rounds: u32,
    ) -> Result<()> {
        assert_eq!(keys.len(), out.len());
        let len = u32::try_from(keys.len()).map_err(Error::other)?;
        stream
            .work("stretch")
            .reads(keys)
            .writes(out)
            .keep(self.0.clone())
            .device(|gpu| {
                // SAFETY: only a kernel is queued, and the work keeps its module.
                let cuda = unsafe { Launcher::new(gpu) }?;
                let (keys, out) = (cuda.input(keys)?, cuda.output(out)?);
                let mut launch = cuda.stream().launch_builder(self.0.get()?);
                launch.arg(&out).arg(&keys).arg(&len).arg(&rounds);
                // SAFETY: those are its parameters, and both buffers have `len` values.
                unsafe { launch.launch(LaunchConfig::for_num_elems(len)) }?;
                Ok(())
            })
            .twin(move |host| {
                let out: Vec<u32> = host.read(0).iter().map(|&k| stretched(k, rounds)).collect();
                host.write(1, &out);
            })
            .simulated_time(Duration::from_nanos(u64::from(len) * u64::from(rounds)))
            .submit()
    }
}
