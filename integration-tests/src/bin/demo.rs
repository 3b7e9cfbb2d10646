//! One step of independent lanes, run three ways, and a forgotten wait.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use integration_tests::harness::gpu_or_mock;
use integration_tests::kernels::{Kernels, mixed};
use stream_core::mock::{Config, Mock};
use stream_core::{Buffer, Device, GraphCache, Runtime, Stream, StreamOptions};

const LANES: usize = 8;
const KERNELS: u32 = 4;
const KERNEL_TIME: Duration = Duration::from_micros(5);
const VALUES: usize = 128;
const ROUNDS: usize = 5;
/// What the mock charges the host for a launch: a measured figure of a real driver's.
const SIMULATED_LAUNCH: Duration = Duration::from_nanos(3800);

struct Demo {
    kernels: Kernels,
    stream: Stream,
    mock: Option<Mock>,
    steps: u32,
}

impl Demo {
    /// A chain of kernels on one lane's values. The step's number is a new argument each time.
    fn chain(
        &self,
        stream: &Stream,
        values: &Buffer<u32>,
        lane: usize,
        step: u32,
    ) -> stream_core::Result<()> {
        let part = values.slice(lane * VALUES..(lane + 1) * VALUES);
        (0..KERNELS).try_for_each(|k| self.kernels.mix(stream, &part, &part, step + k, KERNEL_TIME))
    }

    fn forked(&self, stream: &Stream, values: &Buffer<u32>, step: u32) -> stream_core::Result<()> {
        stream.fork(LANES, |lanes| {
            (0..LANES).try_for_each(|i| self.chain(lanes.get(i)?, values, i, step))
        })
    }

    /// The median time of a step, after checking each round's results against the host's.
    fn time(
        &self,
        mut step: impl FnMut(&Buffer<u32>, u32) -> stream_core::Result<()>,
    ) -> Result<Duration> {
        let start: Vec<u32> = (0..).take(LANES * VALUES).collect();
        let adds = || (0..self.steps).flat_map(|step| step..step + KERNELS);
        let expected: Vec<u32> = start.iter().map(|&value| adds().fold(value, mixed)).collect();
        let epoch = Instant::now();
        let now = || self.mock.as_ref().map_or_else(|| epoch.elapsed(), Mock::now);
        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            let values = self.stream.upload(&start)?;
            self.stream.synchronize()?;
            let began = now();
            (0..self.steps).try_for_each(|number| step(&values, number))?;
            self.stream.synchronize()?;
            times.push((now() - began) / self.steps);
            ensure!(self.stream.download(&values)? == expected, "the results are wrong");
        }
        times.sort();
        Ok(times[ROUNDS / 2])
    }
}

fn forget_a_wait(runtime: &Runtime, device: &Device, kernels: &Kernels) -> Result<()> {
    runtime.set_checking(true);
    let producer = device.stream_with(StreamOptions::new().name("producer"))?;
    let consumer = device.stream_with(StreamOptions::new().name("consumer"))?;
    let (x, y) = (producer.alloc::<u32>(VALUES)?, consumer.alloc::<u32>(VALUES)?);
    producer.fill(&x, 1)?;
    kernels.mix(&consumer, &x, &y, 0, KERNEL_TIME)?;
    device.synchronize()?;
    let findings = runtime.findings();
    ensure!(findings.len() == 1, "the checker should have one finding, and has {}", findings.len());
    println!("\nWith a wait forgotten, the checker says:\n\n{}", findings[0]);
    Ok(())
}

fn main() -> Result<()> {
    let (runtime, mock) = gpu_or_mock(&Config::new().launch_cost(SIMULATED_LAUNCH))?;
    let device = runtime.device(0)?;
    let (steps, mark) = if mock.is_some() { (20, " (simulated)") } else { (500, "") };
    let demo = Demo { kernels: Kernels::load(&device)?, stream: device.stream()?, mock, steps };
    let stream = &demo.stream;
    println!(
        "{}: {LANES} lanes of {KERNELS} kernels of {KERNEL_TIME:?}, new arguments each step\n",
        device.name()
    );

    let serial =
        demo.time(|values, step| (0..LANES).try_for_each(|i| demo.chain(stream, values, i, step)))?;
    let forked = demo.time(|values, step| demo.forked(stream, values, step))?;
    let mut cache = GraphCache::new();
    let cached =
        demo.time(|values, step| cache.run(stream, |stream| demo.forked(stream, values, step)))?;

    for (how, time) in [("one stream", serial), ("forked", forked), ("forked, GraphCache", cached)]
    {
        let (micros, speedup) = (time.as_secs_f64() * 1e6, serial.div_duration_f64(time));
        println!("  {how:<20}{micros:7.1} us a step{mark}  {speedup:4.1}x");
    }
    println!("\nAll three gave the host's results.");
    if runtime.is_simulated() {
        runtime.assert_clean();
    }
    forget_a_wait(&runtime, &device, &demo.kernels)
}
