//! This library against raw driver calls and cudarc, interleaved in one process.

mod checker;
mod host;
mod latency;
mod measure;
mod raw;
mod report;
mod steps;

use anyhow::{Result, bail};
use integration_tests::heap::Counting;
use report::Report;
use stream_core::Runtime;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn main() -> Result<()> {
    let mut json = false;
    for argument in std::env::args().skip(1) {
        match argument.as_str() {
            "--json" => json = true,
            _ => bail!("unknown argument {argument:?}; the only one is --json"),
        }
    }
    let mut report = Report::default();
    match Runtime::cuda() {
        Ok(runtime) => {
            runtime.set_checking(false);
            let device = runtime.device(0)?;
            let raw = raw::Raw::open()?;
            report.setting = format!("{}, driver for CUDA {}", device.name(), raw.version()?);
            host::run(&mut report, &device, &raw)?;
            steps::run(&mut report, &device, &raw)?;
            latency::run(&mut report, &device)?;
        }
        Err(error) => {
            report.setting = format!("No GPU, so only the mock's benchmarks ran: {error}")
        }
    }
    checker::run(&mut report)?;
    println!("{}", if json { report.to_json() } else { report.to_table() });
    Ok(())
}
