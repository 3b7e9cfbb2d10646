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

/// Queues a step's kernels.
type Queue = Box<dyn Fn(&Stream) -> stream_core::Result<()>>;

/// A planned step, with its memory.
struct Step {
    cache: GraphCache,
    queue: Queue,
    /// What the step leaves, which overlap must not change.
    result: Buffer<f32>,
}

impl Step {
    fn new(queue: Queue, result: &Buffer<f32>) -> Self {
        Self { cache: GraphCache::new().planned(true), queue, result: result.clone() }
    }

    /// The time of one step, until the device has finished it.
    fn time(&mut self, stream: &Stream) -> Result<f64> {
        let began = Instant::now();
        self.cache.run(stream, &self.queue)?;
        stream.synchronize()?;
        Ok(nanos_since(began))
    }

    fn result_bits(&self, stream: &Stream) -> Result<Vec<u32>> {
        Ok(stream.download(&self.result)?.into_iter().map(f32::to_bits).collect())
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

impl Churn {
    fn step(self, module: &Module, stream: &Stream) -> Result<Step> {
        const SHORT_ROUNDS: u32 = 16;
        let churn = module.kernel("churn")?;
        let result = stream.alloc_zeroed::<f32>(1)?;
        let out = result.clone();
        let queue = move |stream: &Stream| {
            for _ in 0..TURNS {
                // SAFETY: the kernel writes only the one value of `out`.
                unsafe {
                    let many = Grid::new(self.many_blocks, THREADS);
                    churn.launch(stream, many, (&out, SHORT_ROUNDS))?;
                    let few = Grid::new(self.few_blocks, THREADS);
                    churn.launch(stream, few, (&out, self.long_rounds))?;
                }
            }
            Ok(())
        };
        Ok(Step::new(Box::new(queue), &result))
    }
}

/// Matrix products of 48 blocks, each followed by an activation of 768.
fn tiled_products(module: &Module, stream: &Stream) -> Result<Step> {
    const ROWS: u32 = 256;
    const WIDTH: u32 = 768;
    const TILE: u32 = 64;
    let product = module.kernel("tiled_product")?;
    let activate = module.kernel("activate")?;
    let mut random = fastrand::Rng::with_seed(1);
    let mut matrix = |rows: u32| {
        stream.upload(&Vec::from_iter((0..rows * WIDTH).map(|_| (random.f32() - 0.5) / 4.0)))
    };
    let (result, y, weight) = (matrix(ROWS)?, matrix(ROWS)?, matrix(WIDTH)?);
    let x = result.clone();
    let queue = move |stream: &Stream| {
        for _ in 0..TURNS {
            // SAFETY: each grid covers the matrices exactly.
            unsafe {
                let tiles = Grid::new([WIDTH / TILE, ROWS / TILE], [16, 16]);
                product.launch(stream, tiles, (&y, &x, &weight, WIDTH))?;
                activate.launch(stream, Grid::cover(x.len(), THREADS), (&x, &y))?;
            }
        }
        Ok(())
    };
    Ok(Step::new(Box::new(queue), &result))
}

/// The `solver` example's iterations. Each step starts from the same values, so none reaches a
/// residual of zero.
fn solver(module: &Module, stream: &Stream) -> Result<Step> {
    const UNKNOWNS: u32 = 1 << 16;
    const BLOCKS: u32 = 64;
    let multiply = module.kernel("multiply")?;
    let advance = module.kernel("advance")?;
    let turn = module.kernel("turn")?;
    let residual = module.global::<f32>("residual")?;
    stream.fill(&module.global("shift")?, 0.1f32)?;
    let vector = || stream.alloc::<f32>(UNKNOWNS as usize);
    let (result, r, p, q) = (vector()?, vector()?, vector()?, vector()?);
    let x = result.clone();
    let partial_sums = stream.alloc::<f32>(BLOCKS as usize)?;
    let queue = move |stream: &Stream| {
        for (values, first) in [(&x, 0.0), (&r, 1.0), (&p, 1.0), (&residual, UNKNOWNS as f32)] {
            stream.fill(values, first)?;
        }
        let grid = Grid::new(BLOCKS, THREADS);
        for _ in 0..TURNS {
            // SAFETY: each vector has that many values, and `partial_sums` has one for each block.
            unsafe {
                multiply.launch(stream, grid, (&q, &p, UNKNOWNS))?;
                advance.launch(stream, grid, (&x, &r, &p, &q, &partial_sums, UNKNOWNS))?;
                turn.launch(stream, grid, (&p, &r, UNKNOWNS))?;
            }
        }
        Ok(())
    };
    Ok(Step::new(Box::new(queue), &result))
}

/// Times the step that `make` makes from `ptx`, when that is loaded with and without overlap.
fn compare(
    report: &mut Report,
    stream: &Stream,
    name: &str,
    ptx: &str,
    make: impl Fn(&Module, &Stream) -> Result<Step>,
) -> Result<()> {
    let load = |overlap| make(&stream.device().module(Source::ptx(ptx).overlap(overlap))?, stream);
    let (mut without, mut with) = (load(false)?, load(true)?);
    for _ in 0..WARM_UP {
        without.time(stream)?;
        with.time(stream)?;
    }
    let all = interleave(
        SAMPLES,
        [("no overlap", &mut || without.time(stream)), ("overlap", &mut || with.time(stream))],
    )?;
    ensure!(without.result_bits(stream)? == with.result_bits(stream)?, "overlap changed a result");
    report.row(name, &all).figure("overlap / no overlap", all[1].over(&all[0]));
    Ok(())
}

pub(crate) fn run(report: &mut Report, device: &Device) -> Result<()> {
    let stream = &device.stream()?;
    for churn in CHURNS {
        let Churn { many_blocks, few_blocks, long_rounds } = churn;
        let name = format!("{many_blocks} short blocks, then {few_blocks} of {long_rounds} rounds");
        compare(report, stream, &name, KERNELS, |module, stream| churn.step(module, stream))?;
    }
    compare(report, stream, "a chain of tiled matrix products", KERNELS, tiled_products)?;
    let ptx = include_str!("../../examples/solver/kernels.ptx");
    compare(report, stream, "the solver", ptx, solver)
}
