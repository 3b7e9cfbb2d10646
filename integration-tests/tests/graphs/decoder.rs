//! The Llama decoder, on seeded weights.

use std::collections::HashSet;

use anyhow::Result;
use decoder::{Activations, Batch, Config, Decoder, bf16, seeded_tensor};
use integration_tests::lack::{is_opencl, try_capture, with_graphs};
use integration_tests::on_both;
use stream_core::{ErrorKind, GraphCache, Runtime, Stream};

on_both!(
    every_way_of_running_a_step_gives_the_same_results,
    a_planned_step_equals_an_eager_one_and_patches_only_the_position,
    a_step_that_launches_early_equals_an_eager_one,
    allocating_in_a_planned_step_adds_no_edge_and_no_patch,
    a_batch_equals_its_rows_run_alone,
    rows_can_be_at_different_positions,
    a_row_goes_on_where_it_is_copied_to_in_a_smaller_batch,
    tokens_and_offsets_out_of_range_are_clamped,
    of_equal_logits_the_first_wins,
    what_does_not_fit_is_refused,
);

const STEPS: u32 = 8;
const FIRST_TOKENS: [u32; 3] = [3, 100, 255];

/// One row's token and logits after a step.
type Outcome = (u32, Vec<f32>);

struct Rig {
    stream: Stream,
    decoder: Decoder,
}

impl Rig {
    fn new(runtime: &Runtime, config: Config) -> Result<Self> {
        let stream = runtime.device(0)?.stream()?;
        Ok(Self { decoder: Decoder::seeded(&stream, config, 1)?, stream })
    }

    fn batch(&self, tokens: &[u32], context: u32, activations: Activations) -> Result<Batch> {
        let (config, rows) = (self.decoder.config(), tokens.len() as u32);
        let batch = Batch::new(&self.stream, config, rows, context, activations)?;
        self.stream.upload_into(tokens, batch.tokens())?;
        Ok(batch)
    }

    fn read(&self, batch: &Batch) -> Result<Vec<Outcome>> {
        let logits = self.stream.download(batch.logits())?;
        let rows = logits.chunks(self.decoder.config().vocabulary as usize).map(<[f32]>::to_vec);
        Ok(self.stream.download(batch.tokens())?.into_iter().zip(rows).collect())
    }

    fn step(&self, batch: &Batch, position: u32) -> Result<Vec<Outcome>> {
        self.decoder.step(&self.stream, batch, position)?;
        self.read(batch)
    }

    /// The outcomes of [`STEPS`] eager steps, by step and row.
    fn eager(&self, tokens: &[u32]) -> Result<Vec<Vec<Outcome>>> {
        let batch = self.batch(tokens, STEPS, Activations::Kept)?;
        (0..STEPS).map(|position| self.step(&batch, position)).collect()
    }
}

fn every_way_of_running_a_step_gives_the_same_results(runtime: &Runtime) -> Result<()> {
    let rig = Rig::new(runtime, Config::TINY)?;
    let Rig { stream, decoder } = &rig;
    let expected = rig.eager(&FIRST_TOKENS)?;
    let distinct: HashSet<_> = expected.iter().flatten().map(|(token, _)| token).collect();
    assert!(
        distinct.len() > 2 * FIRST_TOKENS.len(),
        "the tokens {distinct:?} are too alike to prove much"
    );

    for activations in [Activations::Kept, Activations::PerLayer] {
        let batch = || rig.batch(&FIRST_TOKENS, STEPS, activations);
        let (eager, captured, cached) = (batch()?, batch()?, batch()?);
        let graph = try_capture(stream, |stream| decoder.step(stream, &captured, 0))?;
        let mut cache = GraphCache::new();
        for (position, expected) in (0..).zip(&expected) {
            decoder.step(stream, &eager, position)?;
            stream.fill(captured.offsets(), position)?;
            graph
                .as_ref()
                .map_or_else(|| decoder.step(stream, &captured, 0), |graph| stream.launch(graph))?;
            cache.run(stream, |stream| decoder.step(stream, &cached, position))?;
            for (way, batch) in [("eager", &eager), ("captured", &captured), ("cached", &cached)] {
                assert!(rig.read(batch)? == *expected, "{way}, {activations:?}, at {position}");
            }
        }
        assert_eq!(cache.stats().instantiations, with_graphs(runtime, 1));
    }
    Ok(())
}

fn a_planned_step_equals_an_eager_one_and_patches_only_the_position(
    runtime: &Runtime,
) -> Result<()> {
    let rig = Rig::new(runtime, Config::TINY)?;
    let Rig { stream, decoder: plain } = &rig;
    let overlapping = &plain.with_overlap(&stream.device())?;
    let expected = rig.eager(&FIRST_TOKENS)?;
    // Each layer's `rope` and `attend` take the position. Tokens stay in device memory.
    let changing_nodes = 2 * u64::from(Config::TINY.layers);

    for (kernels, decoder) in [("plain", plain), ("overlapping", overlapping)] {
        for activations in [Activations::Kept, Activations::PerLayer] {
            let batch = rig.batch(&FIRST_TOKENS, STEPS, activations)?;
            let mut cache = GraphCache::new().planned(true);
            for (position, expected) in (0..).zip(&expected) {
                let case = format!("{kernels}, {activations:?}, at {position}");
                cache.run(stream, |stream| decoder.step(stream, &batch, position))?;
                assert!(rig.read(&batch)? == *expected, "{case}");
                let (stats, graphs) = (cache.stats(), with_graphs(runtime, 1));
                assert_eq!(stats.instantiations, graphs, "{case}");
                let patched = graphs * u64::from(position) * changing_nodes;
                assert_eq!(stats.patched_nodes, patched, "{case}");
            }
        }
    }
    Ok(())
}

fn a_step_that_launches_early_equals_an_eager_one(runtime: &Runtime) -> Result<()> {
    let rig = Rig::new(runtime, Config { layers: 5, ..Config::TINY })?;
    let (stream, expected) = (&rig.stream, rig.eager(&FIRST_TOKENS)?);
    let decoder = rig.decoder.with_overlap(&stream.device())?;
    for activations in [Activations::Kept, Activations::PerLayer] {
        let batch = rig.batch(&FIRST_TOKENS, STEPS, activations)?;
        let mut cache = GraphCache::new().planned(true);
        for (position, expected) in (0..).zip(&expected) {
            cache.run_early(stream, |stream| decoder.step(stream, &batch, position))?;
            assert!(rig.read(&batch)? == *expected, "{activations:?}, at {position}");
            // The step has 64 launches, so three of its four pieces are early.
            let pieces = with_graphs(runtime, 3) * u64::from(position);
            assert_eq!(cache.stats().early_launches, pieces);
        }
    }
    Ok(())
}

fn allocating_in_a_planned_step_adds_no_edge_and_no_patch(runtime: &Runtime) -> Result<()> {
    let rig = Rig::new(runtime, Config { layers: 5, ..Config::TINY })?;
    let Rig { stream, decoder } = &rig;
    let plan = |activations| {
        let batch = rig.batch(&FIRST_TOKENS, STEPS, activations)?;
        let mut cache = GraphCache::new().planned(true);
        for position in 0..3 {
            cache.run(stream, |stream| decoder.step(stream, &batch, position))?;
        }
        let dot = cache.to_dot(&()).unwrap_or_default();
        let edges =
            Vec::from_iter(dot.lines().filter(|line| line.contains("->")).map(String::from));
        anyhow::Ok((edges, cache.stats(), rig.read(&batch)?))
    };
    assert_eq!(plan(Activations::PerLayer)?, plan(Activations::Kept)?);
    Ok(())
}

fn a_batch_equals_its_rows_run_alone(runtime: &Runtime) -> Result<()> {
    let rig = Rig::new(runtime, Config::TINY)?;
    let together = rig.eager(&FIRST_TOKENS)?;
    for (row, token) in FIRST_TOKENS.into_iter().enumerate() {
        for (together, alone) in together.iter().zip(rig.eager(&[token])?) {
            assert_eq!(together[row], alone[0]);
        }
    }
    Ok(())
}

fn rows_can_be_at_different_positions(runtime: &Runtime) -> Result<()> {
    const LATE: u32 = 3;
    let rig = Rig::new(runtime, Config::TINY)?;
    let expected = rig.eager(&[5, 6])?;

    // Row 1 decodes something else at first, then starts again as a new sequence.
    let batch = rig.batch(&[5, 77], STEPS, Activations::Kept)?;
    for position in 0..LATE {
        rig.step(&batch, position)?;
    }
    rig.stream.fill(&batch.tokens().slice(1..), 6)?;
    rig.stream.upload_into(&[LATE, 0], batch.offsets())?;
    for position in 0..STEPS - LATE {
        let outcomes = rig.step(&batch, position)?;
        assert_eq!(outcomes[0], expected[(position + LATE) as usize][0]);
        assert_eq!(outcomes[1], expected[position as usize][1]);
    }
    Ok(())
}

fn tokens_and_offsets_out_of_range_are_clamped(runtime: &Runtime) -> Result<()> {
    let rig = Rig::new(runtime, Config::TINY)?;
    let batch = rig.batch(&[Config::TINY.vocabulary - 1, u32::MAX], STEPS, Activations::Kept)?;
    rig.stream.upload_into(&[STEPS - 1, u32::MAX], batch.offsets())?;
    let outcomes = rig.step(&batch, 0)?;
    assert_eq!(outcomes[0], outcomes[1]);
    Ok(())
}

fn of_equal_logits_the_first_wins(runtime: &Runtime) -> Result<()> {
    let stream = runtime.device(0)?.stream()?;
    let config = Config { vocabulary: 2000, layers: 1, ..Config::TINY };
    // The output projection repeats every 100 tokens, and token 0 scores NaN.
    let decoder = Decoder::new(&stream, config, |name, shape| {
        let mut values = seeded_tensor(1, name, shape);
        if name == "lm_head.weight" {
            values = values[..100 * shape[1]].repeat(20);
            values[0] = bf16::NAN;
        }
        Ok::<_, stream_core::Error>(values)
    })?;
    let rig = Rig { stream, decoder };
    for (token, logits) in rig.step(&rig.batch(&FIRST_TOKENS, 1, Activations::Kept)?, 0)? {
        let highest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        assert_eq!(logits.iter().position(|&logit| logit == highest), Some(token as usize));
        assert_eq!(logits[token as usize + 100], highest);
    }
    Ok(())
}

fn a_row_goes_on_where_it_is_copied_to_in_a_smaller_batch(runtime: &Runtime) -> Result<()> {
    let rig = Rig::new(runtime, Config::TINY)?;
    let expected = rig.eager(&FIRST_TOKENS)?;
    for activations in [Activations::Kept, Activations::PerLayer] {
        let batch = rig.batch(&FIRST_TOKENS, STEPS, activations)?;
        (0..4).try_for_each(|position| rig.decoder.step(&rig.stream, &batch, position))?;
        batch.copy_row(&rig.stream, 2, 0)?;
        batch.copy_row(&rig.stream, 1, 1)?;
        let two = batch.first_rows(2)?;
        for (position, rows) in (0..).zip(&expected).skip(4) {
            assert_eq!(rig.step(&two, position)?, [rows[2].clone(), rows[1].clone()]);
        }
        assert_eq!(rig.read(&batch)?[2], expected[3][2]);
    }
    Ok(())
}

fn what_does_not_fit_is_refused(runtime: &Runtime) -> Result<()> {
    let Rig { stream, decoder } = &Rig::new(runtime, Config::TINY)?;
    let batch =
        |config, rows, context| Batch::new(stream, &config, rows, context, Activations::Kept);
    let (tiny, other) = (Config::TINY, Config { hidden_size: 16, ..Config::TINY });
    let misaligned = |_: &str, shape: &[usize]| -> stream_core::Result<_> {
        Ok(stream.alloc_zeroed(shape.iter().product::<usize>() + 1)?.slice(1..))
    };
    for (result, expected) in [
        (batch(tiny, 0, 4).map(drop), "rows, not 0"),
        (batch(tiny, 65536, 4).map(drop), "rows, not 65536"),
        (batch(tiny, 1, 257).map(drop), "from 1 to 256 positions"),
        (batch(tiny, 2, 4)?.first_rows(3).map(drop), "from 1 to 2 rows, not 3"),
        (batch(tiny, 2, 4)?.copy_row(stream, 0, 2), "has no row 2"),
        (decoder.step(stream, &batch(tiny, 1, 4)?, 4), "position 4 is past"),
        (decoder.step(stream, &batch(other, 1, 4)?, 0), "another shape"),
        (Decoder::new(stream, tiny, |_, _| Ok(vec![bf16::ONE])).map(drop), "for the shape [32]"),
        (Decoder::from_buffers(stream, tiny, misaligned).map(drop), "not aligned to 16 bytes"),
    ] {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.to_string().contains(expected), "{error}");
    }
    Ok(())
}

/// The kernels against their twins, which run on a mock in the same process.
mod twins {
    use super::*;

    integration_tests::on_gpu!(agree_on_odd_shapes, agree_over_a_long_context);
    integration_tests::on_opencl!(agree_on_odd_shapes, agree_over_several_rounds_of_positions);

    #[test]
    fn agree_with_the_interpreted_kernels() -> Result<()> {
        let runtime = Runtime::mock();
        let odd = Config { hidden_size: 40, heads: 6, kv_heads: 2, head_size: 24, ..Config::TINY };
        compare(&runtime, Config { vocabulary: 1025, intermediate_size: 776, ..odd }, 2, 3)?;
        runtime.assert_clean();
        Ok(())
    }

    /// Logits have a standard deviation near 1.
    const TOLERANCE: f32 = 1e-3;

    /// Runs two batches on the GPU and one on the mock, each fed the mock's tokens.
    fn compare(runtime: &Runtime, config: Config, rows: usize, steps: u32) -> Result<()> {
        let mock = Runtime::mock();
        let (gpu, mut host) = (Rig::new(runtime, config)?, Rig::new(&mock, config)?);
        host.decoder = host.decoder.with_twins();
        let batch = |rig: &Rig| rig.batch(&FIRST_TOKENS[..rows], steps, Activations::Kept);
        let (first, second, reference) = (batch(&gpu)?, batch(&gpu)?, batch(&host)?);
        for position in 0..steps {
            let context = format!("at position {position} of {config:?}");
            let (actual, expected) =
                (gpu.step(&first, position)?, host.step(&reference, position)?);
            for ((token, logits), (_, twins)) in actual.iter().zip(&expected) {
                for (logit, twin) in logits.iter().zip(twins) {
                    assert!((logit - twin).abs() < TOLERANCE, "{logit} for {twin} {context}");
                }
                let highest = logits[*token as usize];
                assert!(logits.iter().all(|&logit| logit <= highest), "a wrong token {context}");
            }
            assert!(gpu.step(&second, position)? == actual, "two runs differ {context}");
            let tokens: Vec<u32> = expected.iter().map(|&(token, _)| token).collect();
            gpu.stream.upload_into(&tokens, first.tokens())?;
            gpu.stream.upload_into(&tokens, second.tokens())?;
        }
        mock.assert_clean();
        Ok(())
    }

    fn agree_on_odd_shapes(runtime: &Runtime) -> Result<()> {
        for (vocabulary, hidden_size, intermediate_size, heads, kv_heads, head_size) in [
            (257, 8, 8, 1, 1, 8),
            (1025, 40, 104, 6, 2, 24),
            (17001, 264, 776, 5, 5, 80),
            (301, 776, 1544, 7, 1, 128),
            (259, 8192, 24, 2, 1, 256),
        ] {
            let config = Config {
                vocabulary,
                hidden_size,
                intermediate_size,
                heads,
                kv_heads,
                head_size,
                tied_embeddings: heads == kv_heads,
                ..Config::TINY
            };
            // The tests on OpenCL may run in a debug build, where the twins are slow.
            compare(runtime, config, 3, if is_opencl(runtime) { 5 } else { 40 })?;
        }
        Ok(())
    }

    fn agree_over_a_long_context(runtime: &Runtime) -> Result<()> {
        agree_over(runtime, 5000)
    }

    /// Short enough for a CPU.
    fn agree_over_several_rounds_of_positions(runtime: &Runtime) -> Result<()> {
        agree_over(runtime, 600)
    }

    fn agree_over(runtime: &Runtime, max_context: u32) -> Result<()> {
        let config =
            Config { heads: 2, kv_heads: 1, head_size: 24, layers: 1, max_context, ..Config::TINY };
        compare(runtime, config, 1, config.max_context)
    }
}
