//! The decoder at several models' shapes, on seeded weights, with each token read as it comes.

use std::cell::{OnceCell, RefCell};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use decoder::{Activations, Batch, Config, Decoder};
use integration_tests::heap::Heap;
use stream_core::{Device, GraphCache, Stream};

use crate::cudarc_decoder::{CudarcBatch, CudarcDecoder};
use crate::measure::{interleave, nanos_since};
use crate::models::{self, LLAMA_3_1_8B, LLAMA_3_2_1B, SMOLLM2_135M, SMOLLM2_360M};
use crate::report::Report;

/// One model at one size of batch.
pub(crate) struct Case {
    name: &'static str,
    model: Config,
    rows: u32,
    /// How many steps a sample has.
    steps: u32,
    rounds: usize,
}

pub(crate) const SMALL: [Case; 3] = [
    Case { name: "SmolLM2-135M", model: SMOLLM2_135M, rows: 1, steps: 32, rounds: 21 },
    Case { name: "SmolLM2-135M", model: SMOLLM2_135M, rows: 8, steps: 32, rounds: 7 },
    Case { name: "SmolLM2-135M", model: SMOLLM2_135M, rows: 64, steps: 16, rounds: 5 },
];

pub(crate) const LARGE: [Case; 3] = [
    Case { name: "SmolLM2-360M", model: SMOLLM2_360M, rows: 1, steps: 32, rounds: 9 },
    Case { name: "Llama-3.2-1B", model: LLAMA_3_2_1B, rows: 1, steps: 32, rounds: 9 },
    Case { name: "Llama-3.1-8B", model: LLAMA_3_1_8B, rows: 1, steps: 16, rounds: 5 },
];

/// What stands for a slow host: the time that is added to each launch.
const SPIN: Duration = Duration::from_nanos(300);
const HOST_ROUNDS: usize = 15;

/// What every rival does at one size of batch.
struct Race<'a> {
    stream: &'a Stream,
    first_tokens: Vec<u32>,
    steps: u32,
    /// The tokens of the first sample, which every other must repeat.
    expected: OnceCell<Vec<u32>>,
}

impl Race<'_> {
    /// The mean time of `step`, which takes a position and reads each row's token into a slice.
    fn time(&self, mut step: impl FnMut(u32, &mut [u32]) -> Result<()>) -> Result<f64> {
        let rows = self.first_tokens.len();
        let mut tokens = vec![0; rows * self.steps as usize];
        let began = Instant::now();
        (0..).zip(tokens.chunks_mut(rows)).try_for_each(|(position, new)| step(position, new))?;
        let time = nanos_since(began) / f64::from(self.steps);
        ensure!(tokens == *self.expected.get_or_init(|| tokens.clone()), "rivals' tokens differ");
        Ok(time)
    }

    fn ours(
        &self,
        batch: &Batch,
        mut step: impl FnMut(u32) -> stream_core::Result<()>,
    ) -> Result<f64> {
        self.stream.upload_into(&self.first_tokens, batch.tokens())?;
        self.stream.fill(batch.offsets(), 0)?;
        self.stream.synchronize()?;
        self.time(|position, tokens| {
            step(position)?;
            Ok(self.stream.download_into(batch.tokens(), tokens)?)
        })
    }

    fn cudarc(
        &self,
        batch: &RefCell<CudarcBatch>,
        mut step: impl FnMut(&CudarcBatch, u32) -> Result<()>,
    ) -> Result<f64> {
        let mut batch = batch.borrow_mut();
        batch.restart(&self.first_tokens)?;
        self.time(|position, tokens| {
            step(&batch, position)?;
            batch.read_tokens(tokens)
        })
    }
}

/// The time and the heap allocations of the calls that queue a planned step.
fn host_share(
    report: &mut Report,
    race: &Race<'_>,
    decoder: &Decoder,
    batch: &Batch,
    activations: &str,
) -> Result<()> {
    let stream = race.stream;
    let [mut whole, mut split] = [(); 2].map(|()| GraphCache::new().planned(true));
    // Those of the latest sample, which is warm.
    let mut allocations = 0;
    let all = interleave(
        HOST_ROUNDS,
        [
            ("record, compare, patch and launch", &mut || {
                let mut time = 0.0;
                allocations = 0;
                race.ours(batch, |at| {
                    let (heap, began) = (Heap::now(), Instant::now());
                    whole.run(stream, |stream| decoder.step(stream, batch, at))?;
                    time += nanos_since(began);
                    allocations += Heap::now().allocations - heap.allocations;
                    Ok(())
                })?;
                Ok(time / f64::from(race.steps))
            }),
            ("the same without the launch", &mut || {
                let mut time = 0.0;
                race.ours(batch, |at| {
                    let began = Instant::now();
                    split.prepare(stream, |stream| decoder.step(stream, batch, at))?;
                    time += nanos_since(began);
                    split.replay(stream)
                })?;
                Ok(time / f64::from(race.steps))
            }),
        ],
    )?;
    report
        .row(format!("the host's share of that planned step, activations {activations}"), &all)
        .figure("microseconds, with the launch", all[0].median() / 1e3)
        .figure("heap allocations a step", allocations as f64 / f64::from(race.steps));
    Ok(())
}

pub(crate) fn run(report: &mut Report, device: &Device, cases: &[Case]) -> Result<()> {
    let stream = &device.stream()?;
    for &Case { name, model, rows, steps, rounds } in cases {
        let ours = models::seeded(stream, model)?;
        let overlapping = ours.with_overlap(device)?;
        let slowed = overlapping.with_spin(SPIN);
        let theirs = CudarcDecoder::seeded(device.ordinal(), model)?;
        let first_tokens = (500..).take(rows as usize).collect();
        let race = Race { stream, first_tokens, steps, expected: OnceCell::new() };
        let kept = &Batch::new(stream, &model, rows, steps, Activations::Kept)?;
        let per_layer = &Batch::new(stream, &model, rows, steps, Activations::PerLayer)?;
        let plain = &RefCell::new(theirs.batch(rows, steps)?);

        // A replayed graph takes its position from device memory, which one fill sets.
        let serial = stream.capture(|stream| ours.step(stream, kept, 0))?;
        let replay = |at| stream.fill(kept.offsets(), at).and_then(|()| stream.launch(&serial));
        let forked = theirs.capture_forked(&plain.borrow())?;
        let mut cache = GraphCache::new();
        let mut cached = |at| cache.run(stream, |stream| ours.step(stream, kept, at));
        let mut planners = [(); 6].map(|()| GraphCache::new().planned(true));
        let [for_plain, for_kept, for_per_layer, early_kept, early_per_layer, early_slowed] =
            &mut planners;
        let planned = |cache: &mut GraphCache, decoder: &Decoder, batch| {
            race.ours(batch, |at| cache.run(stream, |stream| decoder.step(stream, batch, at)))
        };
        let early = |cache: &mut GraphCache, decoder: &Decoder, batch| {
            race.ours(batch, |at| cache.run_early(stream, |stream| decoder.step(stream, batch, at)))
        };

        let all = interleave(
            rounds,
            [
                ("cudarc, eager", &mut || race.cudarc(plain, |b, at| theirs.step(b, at))),
                ("ours, eager", &mut || race.ours(kept, |at| ours.step(stream, kept, at))),
                ("ours, allocating in each layer", &mut || {
                    race.ours(per_layer, |at| ours.step(stream, per_layer, at))
                }),
                ("serial Graph, replayed", &mut || race.ours(kept, replay)),
                ("cudarc, hand-forked graph, replayed", &mut || {
                    race.cudarc(plain, |b, at| b.replay(&forked, at))
                }),
                ("captured step", &mut || race.ours(kept, &mut cached)),
                ("planned step, no overlap", &mut || planned(for_plain, &ours, kept)),
                ("planned step", &mut || planned(for_kept, &overlapping, kept)),
                ("planned step, allocating in each layer", &mut || {
                    planned(for_per_layer, &overlapping, per_layer)
                }),
                ("planned step, launched early", &mut || early(early_kept, &overlapping, kept)),
                ("the same, allocating in each layer", &mut || {
                    early(early_per_layer, &overlapping, per_layer)
                }),
                ("the same, kept, 0.3 us added to a launch", &mut || {
                    early(early_slowed, &slowed, kept)
                }),
            ],
        )?;
        let [cudarc, eager, allocating, serial, forked, cached, ..] = &all;
        let [.., planned, planned_allocating, early, early_allocating, early_slowed] = &all;
        let row = report.row(format!("a step of {name}, seeded weights, batch {rows}"), &all);
        row.figure("ours / cudarc, eager", eager.over(cudarc));
        row.figure("allocating / kept", allocating.over(eager));
        row.figure("serial Graph / hand-forked graph", serial.over(forked));
        row.figure("captured / hand-forked graph", cached.over(forked));
        row.figure("cudarc, eager / planned", cudarc.over(planned));
        row.figure("ours, eager / planned", eager.over(planned));
        row.figure("serial Graph / planned", serial.over(planned));
        row.figure("hand-forked graph / planned", forked.over(planned));
        row.figure("planned, allocating / kept", planned_allocating.over(planned));
        row.figure("cudarc, eager / launched early", cudarc.over(early));
        row.figure("serial Graph / launched early", serial.over(early));
        row.figure("hand-forked graph / launched early", forked.over(early));
        row.figure("planned / launched early", planned.over(early));
        row.figure("launched early, allocating / kept", early_allocating.over(early));
        row.figure("launched early, with 0.3 us / without", early_slowed.over(early));
        let bandwidth = models::bytes_read(&model)? as f64 / early.median();
        row.figure("launched early, share of peak bandwidth", bandwidth / theirs.peak_bandwidth()?);
        let builds = planners.iter().map(|cache| cache.stats().instantiations).max();
        row.figure("most graphs built for a planned step", builds.unwrap_or(0) as f64);
        if model == SMOLLM2_135M && rows == 1 {
            host_share(report, &race, &overlapping, kept, "kept")?;
            host_share(report, &race, &overlapping, per_layer, "allocated in each layer")?;
        }
    }
    Ok(())
}
