//! Records what a GPU gives for each case.
//!
//! A kernel that faults spoils its whole process. So a worker process runs the cases, and another takes
//! over after each fault.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use stream_core::{Runtime, Source};

use crate::suite::{File, Selection};
use crate::{launch, recording};

/// Starts workers until one of them gets to the end.
pub(crate) fn record(selection: &Selection, path: &Path) -> Result<()> {
    fs::write(path, "")?;
    loop {
        let before = fs::metadata(path)?.len();
        let mut worker = Command::new(std::env::current_exe()?);
        worker.arg("--resume").arg(path).arg("--kernels").arg(&selection.kernels);
        worker.args(selection.unfused.then_some("--unfused")).args(["--", &selection.filter]);
        if worker.status()?.success() {
            return Ok(());
        }
        ensure!(fs::metadata(path)?.len() > before, "the GPU ran no further case");
    }
}

/// A worker's job. It adds the cases that the recording lacks, until one of them spoils the device.
pub(crate) fn resume(files: &[File], path: &Path) -> Result<()> {
    let done = recording::read(path)?;
    let device = Runtime::cuda()?.device(0)?;
    let stream = device.stream()?;
    for file in files {
        // The driver would take minutes to compile the PTX itself.
        let module = device.module(Source::cubin(fs::read(&file.cubin)?));
        for kernel in file.kernels.iter().filter(|kernel| !kernel.hangs_on_gpu()) {
            for case in &kernel.cases {
                let key = kernel.key(case);
                if done.contains_key(&key) {
                    continue;
                }
                let outcome = match &module {
                    Ok(module) => launch::run(&stream, module, &kernel.symbol, case),
                    Err(error) => Err(anyhow::anyhow!("{error}")),
                };
                recording::append(path, &key, &outcome)?;
                if let Err(error) = outcome {
                    eprintln!("{}: {error:#}", kernel.name);
                    if stream.synchronize_timeout(launch::TIMEOUT).is_err() {
                        // Destructors would wait for a kernel that never ends.
                        std::process::exit(1);
                    }
                }
            }
        }
    }
    Ok(())
}
