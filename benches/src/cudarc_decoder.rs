//! The decoder on cudarc alone, with event tracking off: the same PTX, grids and weights.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use cudarc::driver::sys::{
    self, CUdevice_attribute, CUgraphInstantiate_flags, CUstreamCaptureMode,
};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaGraph, CudaSlice, CudaStream, DevicePtr as _, LaunchConfig,
    PushKernelArg as _,
};
use cudarc::nvrtc::Ptx;
use decoder::{AttentionShape, Config, Weights, grid};
use stream_core::Grid;

use crate::KERNELS;
use crate::models::{SCATTER_VALUES, Seeding};

type Values = CudaSlice<f32>;
type Weight = CudaSlice<u16>;

/// Launches a kernel through cudarc's builder.
macro_rules! launch {
    ($stream:expr, $kernel:expr, $grid:expr, $($argument:expr),+) => {
        $stream.launch_builder(&$kernel)$(.arg($argument))+.launch(launch_config($grid)).map(drop)
    };
}

fn launch_config(grid: Grid) -> LaunchConfig {
    let (grid_dim, block_dim) = (grid.blocks().into(), grid.threads().into());
    LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 }
}

pub(crate) struct CudarcDecoder {
    config: Config,
    stream: Arc<CudaStream>,
    weights: Weights<Weight>,
    frequencies: Values,
    embed: CudaFunction,
    rmsnorm: CudaFunction,
    matvec: CudaFunction,
    matvec_add: CudaFunction,
    rope: CudaFunction,
    attend: CudaFunction,
    swiglu: CudaFunction,
    argmax: CudaFunction,
}

pub(crate) struct CudarcBatch {
    stream: Arc<CudaStream>,
    rows: u32,
    shape: [u32; 4],
    tokens: CudaSlice<u32>,
    offsets: CudaSlice<u32>,
    /// The keys and the values of each layer.
    caches: Vec<(Values, Values)>,
    hidden: Values,
    normed: Values,
    q: Values,
    k: Values,
    v: Values,
    attended: Values,
    gate: Values,
    up: Values,
    gated: Values,
    logits: Values,
}

impl CudarcDecoder {
    pub(crate) fn seeded(ordinal: usize, config: Config) -> Result<Self> {
        config.validate()?;
        let context = CudaContext::new(ordinal)?;
        // SAFETY: slices are allocated, used and freed on one stream. Side streams are only
        // captured, and joined to it.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream()?;
        let module = context.load_module(Ptx::from_src(decoder::PTX))?;
        let scatter = context.load_module(Ptx::from_src(KERNELS))?.load_function(SCATTER_VALUES)?;
        let weights = Weights::load(&config, |name, shape| {
            let seeding = Seeding::of(name, shape);
            let Seeding { count, seed, middle, reach } = &seeding;
            let values: Weight = stream.alloc_zeros(*count)?;
            // SAFETY: the kernel writes `count` values.
            unsafe { launch!(stream, scatter, seeding.grid(), &values, count, seed, middle, reach) }
                .map(|()| values)
        })?;
        Ok(Self {
            config,
            weights,
            frequencies: stream.clone_htod(&config.rope_frequencies())?,
            stream,
            embed: module.load_function("embed")?,
            rmsnorm: module.load_function("rmsnorm")?,
            matvec: module.load_function("matvec")?,
            matvec_add: module.load_function("matvec_add")?,
            rope: module.load_function("rope")?,
            attend: module.load_function("attend")?,
            swiglu: module.load_function("swiglu")?,
            argmax: module.load_function("argmax")?,
        })
    }

    /// The most bytes that the device's memory can move in a nanosecond.
    pub(crate) fn peak_bandwidth(&self) -> Result<f64> {
        let attribute = |attribute| self.stream.context().attribute(attribute).map(f64::from);
        let kilohertz = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
        let bits = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?;
        // The bus moves data twice in each cycle.
        Ok(2.0 * kilohertz / 1e6 * bits / 8.0)
    }

    pub(crate) fn batch(&self, rows: u32, context: u32) -> Result<CudarcBatch> {
        let Self { config, stream, .. } = self;
        let values = |width: u32| stream.alloc_zeros::<f32>(rows as usize * width as usize);
        let cache = || values(config.kv_size() * context);
        Ok(CudarcBatch {
            stream: stream.clone(),
            rows,
            shape: bytemuck::cast(AttentionShape::new(config, context)),
            tokens: stream.alloc_zeros(rows as usize)?,
            offsets: stream.alloc_zeros(rows as usize)?,
            caches: (0..config.layers).map(|_| Ok((cache()?, cache()?))).collect::<Result<_>>()?,
            hidden: values(config.hidden_size)?,
            normed: values(config.hidden_size)?,
            q: values(config.q_size())?,
            k: values(config.kv_size())?,
            v: values(config.kv_size())?,
            attended: values(config.q_size())?,
            gate: values(config.intermediate_size)?,
            up: values(config.intermediate_size)?,
            gated: values(config.intermediate_size)?,
            logits: values(config.vocabulary)?,
        })
    }

    pub(crate) fn step(&self, batch: &CudarcBatch, position: u32) -> Result<()> {
        self.forked_step(batch, position, &[])
    }

    /// A step in which q, k and v run side by side, as do gate and up.
    pub(crate) fn capture_forked(&self, batch: &CudarcBatch) -> Result<CudaGraph> {
        let context = self.stream.context();
        let sides = [context.new_stream()?, context.new_stream()?];
        self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        self.forked_step(batch, 0, &sides)?;
        self.stream.end_capture(CUgraphInstantiate_flags(0))?.context("the capture is empty")
    }

    fn forked_step(
        &self,
        batch: &CudarcBatch,
        position: u32,
        sides: &[Arc<CudaStream>],
    ) -> Result<()> {
        let Self { config, stream, weights, frequencies, .. } = self;
        let Config { hidden_size, vocabulary, norm_epsilon, .. } = config;
        let CudarcBatch { shape, tokens, offsets, hidden, normed, logits, .. } = batch;
        let CudarcBatch { q, k, v, attended, gate, up, gated, .. } = batch;
        let (rows, position) = (batch.rows, &position);
        let (by_row, count) = (grid::hidden(config, rows), &(rows * config.intermediate_size));

        // SAFETY: these are the launches of `Decoder::step`, on slices of the same sizes.
        unsafe {
            let rmsnorm = |gains: &Weight| {
                launch!(
                    stream,
                    self.rmsnorm,
                    by_row,
                    normed,
                    gains,
                    hidden,
                    hidden_size,
                    norm_epsilon
                )
            };
            let multiply =
                |on: &CudaStream, kernel: &CudaFunction, y: &Values, w: &Weight, x: &Values| {
                    let (outputs, inputs) = (y.len() as u32 / rows, x.len() as u32 / rows);
                    launch!(on, kernel, grid::matvec(outputs, rows), y, w, x, &outputs, &inputs)
                };
            // Products of `normed`. Those after the first go to the side streams, if there are any.
            let project = |products: &[(&Values, &Weight)]| {
                let sides = &sides[..sides.len().min(products.len() - 1)];
                sides.iter().try_for_each(|side| side.join(stream))?;
                let lanes = [stream].into_iter().chain(sides).cycle();
                for (&(y, weight), lane) in products.iter().zip(lanes) {
                    multiply(lane, &self.matvec, y, weight, normed)?;
                }
                sides.iter().try_for_each(|side| stream.join(side))
            };

            let table = &weights.embedding;
            launch!(stream, self.embed, by_row, hidden, table, tokens, hidden_size, vocabulary)?;
            for (layer, (keys, values)) in weights.layers.iter().zip(&batch.caches) {
                rmsnorm(&layer.attention_norm)?;
                project(&[(q, &layer.q), (k, &layer.k), (v, &layer.v)])?;
                let grid = grid::rope(config, rows);
                launch!(
                    stream,
                    self.rope,
                    grid,
                    q,
                    keys,
                    values,
                    k,
                    v,
                    frequencies,
                    offsets,
                    position,
                    shape
                )?;
                let grid = grid::attend(config, rows);
                launch!(
                    stream,
                    self.attend,
                    grid,
                    attended,
                    q,
                    keys,
                    values,
                    offsets,
                    position,
                    shape
                )?;
                multiply(stream, &self.matvec_add, hidden, &layer.o, attended)?;

                rmsnorm(&layer.mlp_norm)?;
                project(&[(gate, &layer.gate), (up, &layer.up)])?;
                launch!(stream, self.swiglu, grid::swiglu(config, rows), gated, gate, up, count)?;
                multiply(stream, &self.matvec_add, hidden, &layer.down, gated)?;
            }
            rmsnorm(&weights.final_norm)?;
            project(&[(logits, weights.output())])?;
            Ok(launch!(stream, self.argmax, grid::argmax(rows), tokens, logits, vocabulary)?)
        }
    }
}

impl CudarcBatch {
    /// Sets the tokens, zeroes the offsets, and waits.
    pub(crate) fn restart(&mut self, tokens: &[u32]) -> Result<()> {
        self.stream.memcpy_htod(tokens, &mut self.tokens)?;
        self.stream.memset_zeros(&mut self.offsets)?;
        Ok(self.stream.synchronize()?)
    }

    /// Launches a graph of this batch at `position`.
    pub(crate) fn replay(&self, graph: &CudaGraph, position: u32) -> Result<()> {
        let (offsets, _) = self.offsets.device_ptr(&self.stream);
        // SAFETY: it fills exactly that slice, on the slice's own stream. cudarc's safe calls can
        // fill only with zeros.
        unsafe {
            sys::cuMemsetD32Async(offsets, position, self.offsets.len(), self.stream.cu_stream())
        }
        .result()?;
        Ok(graph.launch()?)
    }

    pub(crate) fn read_tokens(&self, tokens: &mut [u32]) -> Result<()> {
        self.stream.memcpy_dtoh(&self.tokens, tokens)?;
        Ok(self.stream.synchronize()?)
    }
}
