//! A step of the decoder at SmolLM2-135M's shape on the mock, from its PTX and with every check on,
//! against its twins and against the same step on OpenCL.

use std::time::Instant;

use anyhow::{Result, ensure};
use decoder::{Activations, Batch, Decoder};
use stream_core::{Runtime, Stream, mock};

use crate::measure::{interleave, nanos_since};
use crate::models::SMOLLM2_135M as MODEL;
use crate::report::Report;

const ROUNDS: usize = 7;
const SEED: u64 = 1;
/// More positions than there are rounds, with the warm-up.
const CONTEXT: u32 = 16;

/// One sequence that is being decoded.
struct Sequence {
    stream: Stream,
    decoder: Decoder,
    batch: Batch,
    tokens: Vec<u32>,
}

impl Sequence {
    fn new(stream: &Stream, decoder: Decoder) -> Result<Self> {
        let batch = Batch::new(stream, &MODEL, 1, CONTEXT, Activations::Kept)?;
        stream.synchronize()?;
        Ok(Self { stream: stream.clone(), decoder, batch, tokens: Vec::new() })
    }

    /// The time to decode the next token.
    fn step(&mut self) -> Result<f64> {
        let began = Instant::now();
        self.decoder.step(&self.stream, &self.batch, self.tokens.len() as u32)?;
        self.tokens.extend(self.stream.download(self.batch.tokens())?);
        Ok(nanos_since(began))
    }
}

pub(crate) fn run(report: &mut Report) -> Result<()> {
    let (runtime, mock) = mock::runtime(&mock::Config::new())?;
    let stream = runtime.device(0)?.stream()?;
    let decoder = Decoder::seeded(&stream, MODEL, SEED)?;
    let mut twins = Sequence::new(&stream, decoder.with_twins())?;
    let mut interpreted = Sequence::new(&stream, decoder)?;
    let all =
        interleave(ROUNDS, [("twins", &mut || twins.step()), ("PTX", &mut || interpreted.step())])?;
    ensure!(interpreted.tokens == twins.tokens, "the PTX and the twins gave other tokens");
    runtime.assert_clean();
    let instructions = mock.warp_instructions() as f64 / interpreted.tokens.len() as f64;
    report
        .row("a token of SmolLM2-135M's shape on the mock", &all)
        .figure("PTX / twins", all[1].over(&all[0]))
        .figure("million warp instructions a token", instructions / 1e6)
        .figure("million warp instructions a second", instructions * 1e3 / all[1].median());

    match Runtime::opencl() {
        Ok(runtime) => {
            let device = runtime.device(0)?;
            let stream = device.stream()?;
            let mut compiled = Sequence::new(&stream, Decoder::seeded(&stream, MODEL, SEED)?)?;
            let opencl = interleave(ROUNDS, [("OpenCL C", &mut || compiled.step())])?;
            ensure!(compiled.tokens == twins.tokens, "OpenCL and the twins gave other tokens");
            report
                .row(format!("the same token on OpenCL, on {}", device.name()), &opencl)
                .figure("PTX on the mock / OpenCL C", all[1].median() / opencl[0].median());
        }
        Err(error) => report.setting += &format!("\nThe token on OpenCL did not run: {error}"),
    }
    Ok(())
}
