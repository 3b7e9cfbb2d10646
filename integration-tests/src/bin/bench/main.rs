//! This library against raw driver calls and cudarc, interleaved in one process.

mod checker;
mod cudarc_decoder;
mod decoding;
mod host;
mod latency;
mod measure;
mod raw;
mod report;
mod steps;

use anyhow::{Result, bail, ensure};
use integration_tests::heap::Counting;
use report::Report;
use stream_core::Runtime;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const GROUPS: [&str; 5] = ["host", "steps", "latency", "decoder", "checker"];

fn main() -> Result<()> {
    let (mut json, mut groups) = (false, Vec::new());
    for argument in std::env::args().skip(1) {
        match argument.as_str() {
            "--json" => json = true,
            group if GROUPS.contains(&group) => groups.push(argument),
            _ => {
                bail!("unknown argument {argument:?}; give --json, or any of {}", GROUPS.join(", "))
            }
        }
    }
    let wanted = |group: &str| groups.is_empty() || groups.iter().any(|name| name == group);
    let mut report = Report::default();
    match Runtime::cuda() {
        Ok(runtime) => {
            runtime.set_checking(false);
            let device = runtime.device(0)?;
            let raw = raw::Raw::open()?;
            report.setting = format!("{}, driver for CUDA {}", device.name(), raw.version()?);
            if wanted("host") {
                host::run(&mut report, &device, &raw)?;
            }
            if wanted("steps") {
                steps::run(&mut report, &device, &raw)?;
            }
            if wanted("latency") {
                latency::run(&mut report, &device)?;
            }
            if wanted("decoder") {
                decoding::run(&mut report, &device)?;
            }
        }
        Err(error) => {
            ensure!(wanted("checker"), "those benchmarks need a GPU: {error}");
            report.setting = format!("No GPU, so only the mock's benchmarks ran: {error}")
        }
    }
    if wanted("checker") {
        checker::run(&mut report)?;
    }
    println!("{}", if json { report.to_json() } else { report.to_table() });
    Ok(())
}
