//! Turning an operation into the driver's commands.

use super::{Kind, Op, Simulation};
use crate::Result;
use crate::backend::{Copy2d, NodeWork, SimulatedWork};
use crate::driver::StreamHandle;
use crate::memory::Region;

/// Takes the commands of one operation, in order.
type Queue<'a> = dyn FnMut(NodeWork<'_>) -> Result<()> + 'a;

impl Op<'_> {
    /// Gives it to the driver. `in_graph` is whether the driver is capturing `stream`.
    ///
    /// # Safety
    ///
    /// It is valid, and is no peer copy if `in_graph`. For as long as it can run, its memory, code and
    /// values stay alive, and the host is barred from its pinned memory.
    pub(crate) unsafe fn issue(&mut self, stream: &StreamHandle, in_graph: bool) -> Result<()> {
        if let Some([from, to]) = self.peers(&stream.context) {
            // SAFETY: the caller keeps both sides alive, and the stream is in no capture.
            return unsafe { stream.copy_peer(from, to, self.uses[1].region.bytes()) };
        }
        match &mut self.kind {
            Kind::Closure { run, .. } if self.simulation.is_none() => {
                run.as_mut().map_or(Ok(()), |run| run())
            }
            // SAFETY: each command reaches only what the caller keeps alive.
            _ => self.commands(in_graph, &mut |command| unsafe { stream.queue(command) }),
        }
    }

    /// Gives `queue` its commands, each of which touches only its uses. A closure has commands only
    /// on a simulated device.
    #[inline(always)]
    pub(crate) fn commands(&self, in_graph: bool, queue: &mut Queue<'_>) -> Result<()> {
        if let Some(Simulation { duration, body, .. }) = self.simulation {
            let function = self.launch().map(|launch| &**launch.function);
            return queue(NodeWork::Simulated(SimulatedWork {
                name: self.name,
                duration: *duration,
                body: body.clone(),
                module: function.and_then(|function| function.code.module.raw),
                cluster: self.launch().and_then(|launch| launch.function.cluster(launch.grid)),
            }));
        }
        match &self.kind {
            Kind::Kernel(launch) => launch.with_raw(|raw| queue(NodeWork::Kernel(raw))),
            Kind::Host(callback) => queue(NodeWork::Host(callback.host_fn())),
            Kind::Record(event) => queue(NodeWork::Record(event.handle.raw)),
            Kind::Fill(value) => fill(self.uses[0].region, value, in_graph, queue),
            Kind::Copy => copy(self.uses[0].region, self.uses[1].region, queue),
            Kind::Closure { .. } => unreachable!("a closure queues its own commands"),
        }
    }

    /// The widest part, of 1, 2 or 4 bytes, in which `value` can be written at `address`.
    pub(crate) fn fill_unit(address: u64, value: &[u8]) -> usize {
        1 << (address | value.len() as u64 | 4).trailing_zeros()
    }
}

/// The driver writes 1, 2 or 4 bytes at a time, so a wider value takes one strided fill for each part.
fn fill(region: &Region, mut value: &[u8], in_graph: bool, queue: &mut Queue<'_>) -> Result<()> {
    if region.bytes() == 0 {
        return Ok(());
    }
    let start = region.addresses.start;
    let unit = Op::fill_unit(start, value);
    // One fill does if all parts are equal. But a graph's shape must not depend on the value, or the
    // graph could not be updated.
    if !in_graph && value.chunks(unit).all(|part| part == &value[..unit]) {
        value = &value[..unit];
    }
    let (stride, count) = (value.len(), region.bytes() / value.len());
    for (address, pattern) in (start..).step_by(unit).zip(value.chunks(unit)) {
        queue(NodeWork::Fill { address, pattern, stride, count })?;
    }
    Ok(())
}

fn copy(source: &Region, destination: &Region, queue: &mut Queue<'_>) -> Result<()> {
    let (from, to) = (source.addresses.start, destination.addresses.start);
    let bytes = destination.bytes();
    if bytes == 0 {
        return Ok(());
    }
    for side in [source, destination] {
        let Some(rows) = side.rows() else { continue };
        let stride = |side: &Region| side.rows().map_or(rows.width, |own| own.stride) as usize;
        return queue(NodeWork::Copy2d(Copy2d {
            from,
            from_stride: stride(source),
            to,
            to_stride: stride(destination),
            width: rows.width as usize,
            rows: rows.count(&side.addresses) as usize,
        }));
    }
    // If the source is shorter, each further copy doubles what is filled so far.
    let mut filled = source.bytes();
    assert!((1..=bytes).contains(&filled));
    queue(NodeWork::Copy { from, to, bytes: filled })?;
    while filled < bytes {
        let more = filled.min(bytes - filled);
        queue(NodeWork::Copy { from: to, to: to + filled as u64, bytes: more })?;
        filled += more;
    }
    Ok(())
}
