//! The forward pass.

use std::time::Duration;

use half::bf16;
use stream_core::{Buffer, Device, Error, ErrorKind, Result, Stream};

use crate::batch::Scratch;
use crate::kernels::Kernels;
use crate::launch::{Launcher, Place};
use crate::{Batch, Config, Weights, seeded_tensor};

/// A Llama model on a device.
#[derive(Clone, Debug)]
pub struct Decoder {
    config: Config,
    kernels: Kernels,
    weights: Weights<Buffer<bf16>>,
    frequencies: Buffer<f32>,
    spin: Duration,
}

impl Decoder {
    /// Uploads a model, in the order of `stream`. `tensor` is given each tensor's name and shape,
    /// and returns its values.
    ///
    /// # Errors
    ///
    /// If `config` is unsupported, `tensor` fails or returns too many or too few values, or memory
    /// runs out.
    pub fn new<E: From<Error>>(
        stream: &Stream,
        config: Config,
        mut tensor: impl FnMut(&str, &[usize]) -> Result<Vec<bf16>, E>,
    ) -> Result<Self, E> {
        Self::from_buffers(stream, config, |name, shape| Ok(stream.upload(&tensor(name, shape)?)?))
    }

    /// [`new`](Self::new), for tensors that are on the device already.
    ///
    /// # Errors
    ///
    /// As for `new`, and if a buffer's address is not a multiple of 16.
    pub fn from_buffers<E: From<Error>>(
        stream: &Stream,
        config: Config,
        mut tensor: impl FnMut(&str, &[usize]) -> Result<Buffer<bf16>, E>,
    ) -> Result<Self, E> {
        config.validate()?;
        let kernels = Kernels::load(&stream.device(), false)?;
        let weights = Weights::load(&config, |name, shape| {
            let values = tensor(name, shape)?;
            let problem = if values.len() != shape.iter().product::<usize>() {
                format!("{name} has {} values for the shape {shape:?}", values.len())
            } else if !values.addresses().start.is_multiple_of(16) {
                format!("{name} is not aligned to 16 bytes")
            } else {
                return Ok::<_, E>(values.named(name.to_owned()));
            };
            Err(Error::new(ErrorKind::InvalidArgument, "Decoder::new", problem).into())
        })?;
        let frequencies = stream.upload(&config.rope_frequencies())?.named("frequencies");
        Ok(Self { config, kernels, weights, frequencies, spin: Duration::ZERO })
    }

    /// A model of any shape whose weights come from [`seeded_tensor`].
    pub fn seeded(stream: &Stream, config: Config, seed: u64) -> Result<Self> {
        Self::new(stream, config, |name, shape| Ok(seeded_tensor(seed, name, shape)))
    }

    /// The same model, sharing these weights, with kernels that [overlap] in a planned step.
    /// `device` is the one that the weights are on.
    ///
    /// [overlap]: stream_core::Source::overlap
    pub fn with_overlap(&self, device: &Device) -> Result<Self> {
        Ok(Self { kernels: Kernels::load(device, true)?, ..self.clone() })
    }

    /// The same model, sharing these weights, for which the mock runs host code in place of the
    /// kernels. That is faster, and is what the kernels are tested against.
    #[must_use]
    pub fn with_twins(&self) -> Self {
        Self { kernels: self.kernels.clone().with_twins(), ..self.clone() }
    }

    /// The same model, sharing these weights, whose host spins for this long before each launch. That
    /// stands for a slower host, or for a framework's own work.
    #[must_use]
    pub fn with_spin(&self, spin: Duration) -> Self {
        Self { spin, ..self.clone() }
    }

    /// Its shape.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Queues one step, which replaces each row's token with the likeliest next one.
    ///
    /// A row's token is at `position` plus the row's [offset](Batch::offsets), and earlier steps
    /// must have seen its earlier positions. The step never waits, so it can be captured
    /// or planned.
    ///
    /// # Errors
    ///
    /// If `batch` is for another shape of model, or `position` is past its context.
    pub fn step(&self, stream: &Stream, batch: &Batch, position: u32) -> Result<()> {
        self.check(batch, position)?;
        let Self { config, kernels, weights, frequencies, .. } = self;
        let Batch { tokens, offsets, hidden, features, logits, .. } = batch;
        let launch = Launcher { kernels, config, stream, rows: batch.rows, spin: self.spin };
        let place = Place { offsets, position, context: batch.context };

        // SAFETY: the weights and the batch are aligned, and fit `config`, which
        // is valid, and the batch's rows and context. Each goes where its size is expected.
        unsafe {
            launch.embed(hidden, &weights.embedding, tokens)?;
            for (layer, cache) in weights.layers.iter().zip(&batch.caches) {
                let Scratch { normed, q, k, v, attended, gate, up, gated } = match &batch.scratch {
                    Some(kept) => kept,
                    None => &Scratch::new(stream, config, batch.rows)?,
                };
                launch.rmsnorm(normed, &layer.attention_norm, hidden)?;
                launch.matvec(q, &layer.q, normed)?;
                launch.matvec(k, &layer.k, normed)?;
                launch.matvec(v, &layer.v, normed)?;
                launch.rope(q, cache, k, v, frequencies, place)?;
                launch.attend(attended, q, cache, place)?;
                launch.matvec_add(hidden, &layer.o, attended)?;

                launch.rmsnorm(normed, &layer.mlp_norm, hidden)?;
                launch.matvec(gate, &layer.gate, normed)?;
                launch.matvec(up, &layer.up, normed)?;
                launch.swiglu(gated, gate, up)?;
                launch.matvec_add(hidden, &layer.down, gated)?;
            }
            launch.rmsnorm(features, &weights.final_norm, hidden)?;
            launch.matvec(logits, weights.output(), features)?;
            launch.argmax(tokens, logits)
        }
    }

    fn check(&self, batch: &Batch, position: u32) -> Result<()> {
        let problem = if batch.config != self.config {
            "the batch was made for another shape of model".to_owned()
        } else if position >= batch.context {
            format!("position {position} is past the batch's context of {}", batch.context)
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidArgument, "Decoder::step", problem))
    }
}
