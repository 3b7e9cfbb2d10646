//! A function for each kernel, which gives it its grid and its arguments.

use std::time::{Duration, Instant};

use half::bf16;
use stream_core::{Buffer, Result, Stream};

use crate::batch::KvCache;
use crate::kernels::Kernels;
use crate::{AttentionShape, Config, grid};

type Values = Buffer<f32>;
type Weight = Buffer<bf16>;

/// Launches kernels on `rows` rows of a model.
///
/// # Safety
///
/// Every method has the same contract. `config` is valid. Each buffer is aligned to 16 bytes, and
/// has the size that its kernel in kernels.cu expects for `config`, `rows` and the context. What
/// the buffers hold does not matter, as the kernels clamp tokens and positions.
pub(crate) struct Launcher<'a> {
    pub(crate) kernels: &'a Kernels,
    pub(crate) config: &'a Config,
    pub(crate) stream: &'a Stream,
    pub(crate) rows: u32,
    /// How long the host spins before each launch.
    pub(crate) spin: Duration,
}

/// Where each row's token is in caches of `context` positions: at `position` plus its offset.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub(crate) offsets: &'a Buffer<u32>,
    pub(crate) position: u32,
    pub(crate) context: u32,
}

// With `track_caller`, the checker's findings point at the lines of the forward pass.
impl Launcher<'_> {
    #[track_caller]
    pub(crate) unsafe fn embed(
        &self,
        x: &Values,
        table: &Weight,
        tokens: &Buffer<u32>,
    ) -> Result<()> {
        let Config { hidden_size, vocabulary, .. } = *self.config;
        let grid = self.kernels.fit(grid::hidden(self.config, self.rows));
        let arguments = (x, table, tokens, hidden_size, vocabulary);
        // SAFETY: the caller keeps the launcher's contract.
        unsafe { self.kernels.embed.launch(self.stream_after_spin(), grid, arguments) }
    }

    #[track_caller]
    pub(crate) unsafe fn rmsnorm(&self, y: &Values, weight: &Weight, x: &Values) -> Result<()> {
        let Config { hidden_size, norm_epsilon, .. } = *self.config;
        let grid = self.kernels.fit(grid::hidden(self.config, self.rows));
        let arguments = (y, weight, x, hidden_size, norm_epsilon);
        // SAFETY: the caller keeps the launcher's contract.
        unsafe { self.kernels.rmsnorm.launch(self.stream_after_spin(), grid, arguments) }
    }

    #[track_caller]
    pub(crate) unsafe fn matvec(&self, y: &Values, weight: &Weight, x: &Values) -> Result<()> {
        let grid = grid::matvec(self.width(y), self.rows);
        let arguments = (y, weight, x, self.width(y), self.width(x));
        // SAFETY: the caller keeps the launcher's contract.
        unsafe { self.kernels.matvec.launch(self.stream_after_spin(), grid, arguments) }
    }

    #[track_caller]
    pub(crate) unsafe fn matvec_add(&self, y: &Values, weight: &Weight, x: &Values) -> Result<()> {
        let grid = grid::matvec(self.width(y), self.rows);
        let arguments = (y, weight, x, self.width(y), self.width(x));
        // SAFETY: the caller keeps the launcher's contract.
        unsafe { self.kernels.matvec_add.launch(self.stream_after_spin(), grid, arguments) }
    }

    #[track_caller]
    pub(crate) unsafe fn rope(
        &self,
        q: &Values,
        KvCache { keys, values }: &KvCache,
        k: &Values,
        v: &Values,
        frequencies: &Values,
        Place { offsets, position, context }: Place<'_>,
    ) -> Result<()> {
        let grid = grid::rope(self.config, self.rows);
        let arguments = (
            q,
            keys,
            values,
            k,
            v,
            frequencies,
            offsets,
            position,
            AttentionShape::new(self.config, context),
        );
        // SAFETY: the caller keeps the launcher's contract.
        unsafe { self.kernels.rope.launch(self.stream_after_spin(), grid, arguments) }
    }

    #[track_caller]
    pub(crate) unsafe fn attend(
        &self,
        y: &Values,
        q: &Values,
        KvCache { keys, values }: &KvCache,
        Place { offsets, position, context }: Place<'_>,
    ) -> Result<()> {
        let grid = self.kernels.fit(grid::attend(self.config, self.rows));
        let shape = AttentionShape::new(self.config, context);
        let arguments = (y, q, keys, values, offsets, position, shape);
        // SAFETY: the caller keeps the launcher's contract.
        unsafe { self.kernels.attend.launch(self.stream_after_spin(), grid, arguments) }
    }

    #[track_caller]
    pub(crate) unsafe fn swiglu(&self, y: &Values, gate: &Values, up: &Values) -> Result<()> {
        let grid = grid::swiglu(self.config, self.rows);
        let arguments = (y, gate, up, self.rows * self.config.intermediate_size);
        // SAFETY: the caller keeps the launcher's contract.
        unsafe { self.kernels.swiglu.launch(self.stream_after_spin(), grid, arguments) }
    }

    #[track_caller]
    pub(crate) unsafe fn argmax(&self, tokens: &Buffer<u32>, logits: &Values) -> Result<()> {
        let grid = self.kernels.fit(grid::argmax(self.rows));
        let arguments = (tokens, logits, self.config.vocabulary);
        // SAFETY: the caller keeps the launcher's contract.
        unsafe { self.kernels.argmax.launch(self.stream_after_spin(), grid, arguments) }
    }

    fn stream_after_spin(&self) -> &Stream {
        if !self.spin.is_zero() {
            let began = Instant::now();
            while began.elapsed() < self.spin {}
        }
        self.stream
    }

    /// How many values each row has.
    fn width(&self, values: &Values) -> u32 {
        (values.len() / self.rows as usize) as u32
    }
}
