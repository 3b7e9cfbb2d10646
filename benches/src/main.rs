//! This library against raw driver calls and cudarc, interleaved in one process.

mod activations;
mod blas;
mod checker;
mod crowding;
mod cudarc_decoder;
mod decoding;
mod growth;
mod host;
mod interpreter;
mod latency;
mod measure;
mod models;
mod opencl;
mod planning;
mod profiling;
mod raw;
mod report;
mod shapes;
mod steps;
mod transfers;

use anyhow::{Result, bail, ensure};
use integration_tests::heap::Counting;
use report::Report;
use stream_core::Runtime;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const KERNELS: &str = include_str!("kernels.ptx");

const GROUPS: [&str; 13] = [
    "host",
    "steps",
    "latency",
    "transfers",
    "decoder",
    "large",
    "planned",
    "overlap",
    "profiling",
    "checker",
    "growth",
    "interpreter",
    "opencl",
];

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
    // The rows so far are printed even if a later one fails.
    let outcome = run(&mut report, wanted);
    println!("{}", if json { report.to_json() } else { report.to_table() });
    outcome
}

fn run(report: &mut Report, wanted: impl Fn(&str) -> bool) -> Result<()> {
    match Runtime::cuda() {
        Ok(runtime) => {
            runtime.set_checking(false);
            let device = runtime.device(0)?;
            let raw = raw::Raw::open()?;
            report.setting = format!("{}, driver for CUDA {}", device.name(), raw.version()?);
            if wanted("host") {
                host::run(report, &device, &raw)?;
            }
            if wanted("steps") {
                steps::run(report, &device, &raw)?;
            }
            if wanted("latency") {
                latency::run(report, &device)?;
            }
            if wanted("transfers") {
                transfers::run(report, &device, &raw)?;
            }
            if wanted("decoder") {
                decoding::run(report, &device, &decoding::SMALL)?;
            }
            if wanted("large") {
                decoding::run(report, &device, &decoding::LARGE)?;
            }
            if wanted("planned") {
                shapes::run(report, &device, &raw)?;
                blas::run(report, &device)?;
            }
            if wanted("overlap") {
                crowding::run(report, &device)?;
            }
            if wanted("profiling") {
                profiling::run(report, &runtime, &device)?;
            }
        }
        Err(error) => {
            let has_other_rows =
                ["decoder", "planned", "checker", "growth", "interpreter", "opencl"]
                    .into_iter()
                    .any(&wanted);
            ensure!(has_other_rows, "those benchmarks need a GPU: {error}");
            report.setting = format!("CUDA's benchmarks did not run: {error}")
        }
    }
    if wanted("opencl") {
        match Runtime::opencl() {
            Ok(runtime) => {
                runtime.set_checking(false);
                opencl::run(report, &runtime.device(0)?)?;
            }
            Err(error) => {
                ensure!(GROUPS.into_iter().all(&wanted), "those benchmarks need OpenCL: {error}");
                report.setting += &format!("\nOpenCL's benchmarks did not run: {error}");
            }
        }
    }
    if wanted("decoder") {
        activations::run(report)?;
    }
    if wanted("planned") {
        planning::run(report)?;
    }
    if wanted("checker") {
        checker::run(report)?;
    }
    if wanted("growth") {
        growth::run(report)?;
    }
    if wanted("interpreter") {
        interpreter::run(report)?;
    }
    Ok(())
}
