//! The shapes of the decoder that are timed, and their seeded weights.

use std::hash::{BuildHasher as _, BuildHasherDefault, DefaultHasher};

use anyhow::Result;
use decoder::{Config, Decoder, Weights, bf16};
use stream_core::{Buffer, Grid, Source, Stream};

use crate::KERNELS;

pub(crate) const SMOLLM2_135M: Config = Config::SMOLLM2_135M;

pub(crate) const SMOLLM2_360M: Config = Config {
    layers: 32,
    hidden_size: 960,
    intermediate_size: 2560,
    heads: 15,
    kv_heads: 5,
    ..SMOLLM2_135M
};

pub(crate) const LLAMA_3_2_1B: Config = Config {
    vocabulary: 128_256,
    layers: 16,
    hidden_size: 2048,
    intermediate_size: 8192,
    heads: 32,
    kv_heads: 8,
    rope_theta: 5e5,
    ..SMOLLM2_135M
};

pub(crate) const LLAMA_3_1_8B: Config = Config {
    layers: 32,
    hidden_size: 4096,
    intermediate_size: 14336,
    head_size: 128,
    tied_embeddings: false,
    ..LLAMA_3_2_1B
};

/// The kernel that makes a tensor's values.
pub(crate) const SCATTER_VALUES: &str = "scatter_values";

/// The launch of [`SCATTER_VALUES`] that makes one tensor. Gains are near 1, and a matrix keeps the
/// variance of its input.
pub(crate) struct Seeding {
    pub(crate) count: usize,
    pub(crate) seed: u64,
    pub(crate) middle: f32,
    pub(crate) reach: f32,
}

impl Seeding {
    pub(crate) fn of(name: &str, shape: &[usize]) -> Self {
        let (middle, reach) = match shape {
            [_, inputs] => (0.0, (3.0 / *inputs as f32).sqrt()),
            _ => (1.0, 0.25),
        };
        let seed = BuildHasherDefault::<DefaultHasher>::default().hash_one(name);
        Self { count: shape.iter().product(), seed, middle, reach }
    }

    pub(crate) fn grid(&self) -> Grid {
        Grid::cover(self.count, 256)
    }
}

/// A decoder whose weights are made on the device, as the host would take minutes over a large one's.
pub(crate) fn seeded(stream: &Stream, config: Config) -> Result<Decoder> {
    let scatter = stream.device().module(Source::ptx(KERNELS))?.kernel(SCATTER_VALUES)?;
    Decoder::from_buffers(stream, config, |name, shape| {
        let seeding = Seeding::of(name, shape);
        let Seeding { count, seed, middle, reach } = seeding;
        let values: Buffer<bf16> = stream.alloc(count)?;
        // SAFETY: the kernel writes `count` values.
        unsafe { scatter.launch(stream, seeding.grid(), (&values, count, seed, middle, reach)) }?;
        Ok(values)
    })
}

/// How many bytes of weights a step reads. That leaves out an embedding table that is not also the
/// projection to logits.
pub(crate) fn bytes_read(config: &Config) -> Result<usize> {
    let mut values = 0;
    let counts = Weights::load(config, |_, shape| {
        let count: usize = shape.iter().product();
        values += count;
        anyhow::Ok(count)
    })?;
    if !config.tied_embeddings {
        values -= counts.embedding;
    }
    Ok(values * size_of::<bf16>())
}
