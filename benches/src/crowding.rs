//! Steps in which overlap could lose, with and without it.
//!
//! In most of them a short kernel of many blocks takes turns with a longer one of few. The longer one's
//! blocks would start while most multiprocessors are full, and so crowd onto the others.

use std::time::Instant;

use anyhow::{Result, ensure};
use stream_core::{Buffer, Device, GraphCache, Grid, Module, Source, Stream};

use crate::KERNELS;
use crate::measure::{interleave, nanos_since};
use crate::report::Report;

const THREADS: u32 = 256;
/// How many times each kernel runs in a step.
const TURNS: usize = 20;
/// How many steps run before the first that is timed.
const WARM_UP: usize = 19;
const SAMPLES: usize = 301;

/// One row of the report. Both of its rivals use the same memory, as a step's time depends on where
/// that lies.
struct Race<'a> {
    stream: &'a Stream,
    name: String,
    ptx: &'a str,
    /// What a step leaves, which overlap must not change.
    result: &'a Buffer<f32>,
}

impl Race<'_> {
    /// Times the step that `make` makes from the module, when that is loaded with and without overlap.
    fn run<Step>(self, report: &mut Report, make: impl Fn(&Module) -> Result<Step>) -> Result<()>
    where
        Step: Fn(&Stream) -> stream_core::Result<()>,
    {
        let Self { stream, name, ptx, result } = self;
        let rival = |overlap| -> Result<_> {
            let step = make(&stream.device().module(Source::ptx(ptx).overlap(overlap))?)?;
            let mut cache = GraphCache::new().planned(true);
            let mut time = move || -> Result<f64> {
                let began = Instant::now();
                cache.run(stream, &step)?;
                stream.synchronize()?;
                Ok(nanos_since(began))
            };
            stream.fill(result, 0.0)?;
            for _ in 0..WARM_UP {
                time()?;
            }
            let bits = Vec::from_iter(stream.download(result)?.into_iter().map(f32::to_bits));
            Ok((time, bits))
        };
        let (mut without, expected) = rival(false)?;
        let (mut with, bits) = rival(true)?;
        ensure!(bits == expected, "overlap changed the result of {name}");
        let all = interleave(SAMPLES, [("no overlap", &mut without), ("overlap", &mut with)])?;
        report.row(name, &all).figure("overlap / no overlap", all[1].over(&all[0]));
        Ok(())
    }
}

/// Two kernels that are bound by arithmetic.
#[derive(Clone, Copy)]
struct Churn {
    many_blocks: u32,
    few_blocks: u32,
    long_rounds: u32,
}

const CHURNS: [Churn; 5] = [
    Churn { many_blocks: 192, few_blocks: 48, long_rounds: 2000 },
    Churn { many_blocks: 768, few_blocks: 48, long_rounds: 2000 },
    Churn { many_blocks: 1000, few_blocks: 96, long_rounds: 2000 },
    Churn { many_blocks: 768, few_blocks: 48, long_rounds: 200 },
    Churn { many_blocks: 768, few_blocks: 48, long_rounds: 50 },
];

fn churn(report: &mut Report, stream: &Stream, shape: Churn) -> Result<()> {
    const SHORT_ROUNDS: u32 = 16;
    let Churn { many_blocks, few_blocks, long_rounds } = shape;
    let out = &stream.alloc::<f32>(1)?;
    let name = format!("{many_blocks} short blocks, then {few_blocks} of {long_rounds} rounds");
    Race { stream, name, ptx: KERNELS, result: out }.run(report, |module| {
        let churn = module.kernel("churn")?;
        Ok(move |stream: &Stream| {
            // SAFETY: the kernel writes only the one value of `out`.
            (0..TURNS).try_for_each(|_| unsafe {
                churn.launch(stream, Grid::new(many_blocks, THREADS), (out, SHORT_ROUNDS))?;
                churn.launch(stream, Grid::new(few_blocks, THREADS), (out, long_rounds))
            })
        })
    })
}

/// Matrix products of 48 blocks, each followed by an activation of 768.
fn tiled_products(report: &mut Report, stream: &Stream) -> Result<()> {
    const ROWS: u32 = 256;
    const WIDTH: u32 = 768;
    const TILE: u32 = 64;
    let mut random = fastrand::Rng::with_seed(1);
    let mut matrix = |rows: u32| {
        stream.upload(&Vec::from_iter((0..rows * WIDTH).map(|_| (random.f32() - 0.5) / 4.0)))
    };
    let (first, weight) = (&matrix(ROWS)?, &matrix(WIDTH)?);
    let (x, y) = (&stream.alloc::<f32>(first.len())?, &stream.alloc::<f32>(first.len())?);
    let tiles = Grid::new([WIDTH / TILE, ROWS / TILE], [16, 16]);
    let name = "a chain of tiled matrix products".to_owned();
    Race { stream, name, ptx: KERNELS, result: x }.run(report, |module| {
        let product = module.kernel("tiled_product")?;
        let activate = module.kernel("activate")?;
        Ok(move |stream: &Stream| {
            // SAFETY: each grid covers the matrices exactly.
            (0..TURNS).try_for_each(|turn| unsafe {
                let input = if turn == 0 { first } else { x };
                product.launch(stream, tiles, (y, input, weight, WIDTH))?;
                activate.launch(stream, Grid::cover(x.len(), THREADS), (x, y))
            })
        })
    })
}

/// The `solver` example's iterations. Each step starts from the same values, so none reaches a
/// residual of zero.
fn solver(report: &mut Report, stream: &Stream) -> Result<()> {
    const UNKNOWNS: u32 = 1 << 16;
    const BLOCKS: u32 = 64;
    let vector = || stream.alloc::<f32>(UNKNOWNS as usize);
    let (x, r, p, q) = (&vector()?, &vector()?, &vector()?, &vector()?);
    let partial_sums = &stream.alloc::<f32>(BLOCKS as usize)?;
    let grid = Grid::new(BLOCKS, THREADS);
    let ptx = include_str!("../../examples/solver/kernels.ptx");
    Race { stream, name: "the solver".to_owned(), ptx, result: x }.run(report, |module| {
        let multiply = module.kernel("multiply")?;
        let advance = module.kernel("advance")?;
        let turn = module.kernel("turn")?;
        let residual = module.global::<f32>("residual")?;
        stream.fill(&module.global("shift")?, 0.1f32)?;
        Ok(move |stream: &Stream| {
            for (values, first) in [(x, 0.0), (r, 1.0), (p, 1.0), (&residual, UNKNOWNS as f32)] {
                stream.fill(values, first)?;
            }
            // SAFETY: each vector has that many values, and `partial_sums` has one for each block.
            (0..TURNS).try_for_each(|_| unsafe {
                multiply.launch(stream, grid, (q, p, UNKNOWNS))?;
                advance.launch(stream, grid, (x, r, p, q, partial_sums, UNKNOWNS))?;
                turn.launch(stream, grid, (p, r, UNKNOWNS))
            })
        })
    })
}

pub(crate) fn run(report: &mut Report, device: &Device) -> Result<()> {
    let stream = &device.stream()?;
    for shape in CHURNS {
        churn(report, stream, shape)?;
    }
    tiled_products(report, stream)?;
    solver(report, stream)
}
