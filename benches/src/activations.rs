//! The memory that a planned step holds for the decoder's activations. The mock counts it exactly,
//! where the driver counts whole pages.

use anyhow::Result;
use decoder::{Activations, Batch, Decoder, bf16};
use stream_core::{Error, GraphCache, mock};

use crate::models::SMOLLM2_135M as MODEL;
use crate::report::Report;

const STEPS: u32 = 4;

pub(crate) fn run(report: &mut Report) -> Result<()> {
    let (runtime, mock) = mock::runtime(&mock::Config::new())?;
    let stream = runtime.device(0)?.stream()?;
    let zeros = |_: &str, shape: &[usize]| Ok::<_, Error>(vec![bf16::ZERO; shape.iter().product()]);
    let decoder = Decoder::new(&stream, MODEL, zeros)?;
    // A layer's eight buffers are all live at once.
    let values_a_row =
        MODEL.hidden_size + 2 * MODEL.q_size() + 2 * MODEL.kv_size() + 3 * MODEL.intermediate_size;

    for rows in [1, 64] {
        let batch = Batch::new(&stream, &MODEL, rows, STEPS, Activations::PerLayer)?;
        stream.device().synchronize()?;
        stream.device().trim()?;
        let (before, mut cache) = (mock.live().bytes, GraphCache::new().planned(true));
        for position in 0..STEPS {
            cache.prepare(&stream, |stream| decoder.step(stream, &batch, position))?;
        }
        let held = (mock.live().bytes - before) as f64;
        let live = f64::from(rows * values_a_row) * size_of::<f32>() as f64;
        report
            .row(format!("activations allocated in a planned step, batch {rows}, on the mock"), [])
            .figure("KiB held", held / 1024.0)
            .figure("KiB live at once", live / 1024.0)
            .figure("held / live at once", held / live);
    }
    Ok(())
}
