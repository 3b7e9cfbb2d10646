//! Runs forms on the first GPU.
//!
//! A worker is a short process, so it leaves its memory and its modules for the driver to free.

use std::ffi::CString;
use std::io::{self, BufWriter, Write as _};
use std::slice;

use anyhow::{Context as _, Result};
use backend_cuda::Driver;
use ptx_recordings::{Answer, CASES, Form, SCRATCH_BYTES, THREADS};
use stream_core_types::{
    Devices as _, Grid, KernelLaunch, Memory as _, ModuleCode, RawArgument, RawModule, RawStream,
    Streams as _,
};

/// The GPU's name, and its driver's version.
pub(crate) fn describe() -> Result<String> {
    let driver = Driver::load()?;
    let name = driver.open_device(0)?.name;
    let version = driver.version();
    Ok(format!("{name}, with the driver of CUDA {}.{}", version / 1000, version % 1000 / 10))
}

/// Prints a line with the answer to each form, until a kernel faults.
pub(crate) fn print_answers(forms: &[Form], batch: usize) -> Result<()> {
    let batches = forms.chunks(batch.max(1));
    let words = |forms: &[Form]| forms.iter().map(words_of).sum();
    let mut gpu = Gpu::open(batches.clone().map(words).max().unwrap_or(1))?;
    let mut out = BufWriter::new(io::stdout().lock());
    for forms in batches {
        for answer in gpu.answers(forms)? {
            writeln!(out, "{answer}")?;
        }
        out.flush()?;
    }
    Ok(())
}

/// The memory that a form needs. Its outputs follow its inputs.
fn words_of(form: &Form) -> usize {
    form.input_words() + form.output_words()
}

struct Gpu {
    driver: Driver,
    stream: RawStream,
    /// Pinned memory for the inputs and outputs of a batch.
    staging: &'static mut [u32],
    /// The address of device memory of the same size as `staging`.
    memory: u64,
    /// The address of the kernels' scratch memory.
    scratch: u64,
}

impl Gpu {
    fn open(words: usize) -> Result<Self> {
        let driver = Driver::load()?;
        let context = driver.open_device(0)?.context;
        // SAFETY: the context and the stream are never destroyed, and nothing is captured. The
        // pinned memory is aligned, is never freed, and is filled before the slice is made.
        unsafe {
            let stream = RawStream { context, handle: driver.create_stream(context, 0, false)? };
            let pinned = driver.alloc_pinned(context, 4 * words)?.cast::<u32>();
            pinned.write_bytes(0, words);
            Ok(Self {
                stream,
                staging: slice::from_raw_parts_mut(pinned, words),
                memory: driver.alloc(stream, 4 * words)?,
                scratch: driver.alloc(stream, SCRATCH_BYTES)?,
                driver,
            })
        }
    }

    /// An answer for each form. A form that the driver refuses does not lose the others.
    fn answers(&mut self, forms: &[Form]) -> Result<Vec<Answer>> {
        let text = CString::new(ptx_recordings::module(forms))?;
        // SAFETY: the context is live.
        match unsafe { self.driver.load_module(self.stream.context, ModuleCode::Ptx(&text)) } {
            Ok(module) => self.run(module, forms),
            Err(error) if forms.len() == 1 => Ok(vec![Answer::Failure(error.to_string())]),
            Err(_) => {
                let (first, second) = forms.split_at(forms.len() / 2);
                Ok([self.answers(first)?, self.answers(second)?].concat())
            }
        }
    }

    fn run(&mut self, module: RawModule, forms: &[Form]) -> Result<Vec<Answer>> {
        let mut starts = Vec::new();
        let mut end = 0;
        for form in forms {
            self.staging[end..][..form.input_words()].copy_from_slice(&form.inputs());
            starts.push(end);
            end += words_of(form);
        }

        let staging = self.staging[..end].as_mut_ptr().expose_provenance() as u64;
        // SAFETY: the stream and the module are live, and both ranges hold `end` words. A form's
        // kernel keeps to its own words and the scratch memory. The host next touches the staging
        // memory after the wait, as an error ends the process.
        unsafe {
            self.driver.copy(self.stream, staging, self.memory, 4 * end)?;
            for (index, (form, start)) in forms.iter().zip(&starts).enumerate() {
                let name = CString::new(ptx_recordings::kernel_name(index))?;
                let kernel = self.driver.find_kernel(self.stream.context, module, &name)?;
                let inputs = self.memory + 4 * *start as u64;
                let outputs = inputs + 4 * form.input_words() as u64;
                let launch = KernelLaunch {
                    kernel: kernel.context("the module lacks a kernel")?,
                    grid: Grid::cover(CASES, THREADS as u32),
                    arguments: &[inputs, outputs, self.scratch].map(RawArgument::Address),
                    indirect: &[],
                };
                self.driver.launch_kernel(self.stream, &launch)?;
            }
            self.driver.copy(self.stream, self.memory, staging, 4 * end)?;
            self.driver.synchronize_stream(self.stream)?;
        }

        let mut answers = Vec::new();
        for (form, start) in forms.iter().zip(starts) {
            let outputs = &self.staging[start + form.input_words()..start + words_of(form)];
            answers.push(Answer::Values(outputs.to_vec()));
        }
        Ok(answers)
    }
}
