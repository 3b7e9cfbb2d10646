//! Keeping alive what work outside a capture needs, until the device is done with it.
//!
//! A [`Queued`] is made before the driver gets the work. That makes the stream a user of all that the
//! work needs, and reserves its pinned memory. It is settled once the driver has the work, which
//! turns the reservations into a fence. Dropping it settles it too, as a closure may queue work and
//! then fail or panic.

use super::{Op, Part, Retained};
use crate::Result;
use crate::base::{Arc, Call, log_failure};
use crate::hub::Internal;
use crate::memory::{Backing, Reservation};
use crate::queue::{Deferred, Kept, Locked};

pub(crate) struct Queued<'a, 'v> {
    stream: &'a Locked<'a>,
    call: Call,
    reservations: Vec<Reservation>,
    /// The values that go to the retire queue.
    kept: Option<&'v mut Kept>,
    is_settled: bool,
}

impl<'a, 'v> Queued<'a, 'v> {
    /// For one operation.
    #[inline]
    pub(crate) fn op(stream: &'a Locked<'a>, call: Call, op: &mut Op<'v>) -> Result<Self> {
        let mut reservations = Vec::new();
        for used in op.uses {
            let blame = |error| used.region.blame(error);
            match &used.region.backing {
                Backing::Device(allocation) => {
                    allocation.use_outside_its_capture(call.op, used.writes()).map_err(blame)?;
                    allocation.block.track(stream).map_err(blame)?;
                }
                Backing::Pinned(pinned) => {
                    reservations
                        .push(pinned.reserve(call.op, stream, used.writes()).map_err(blame)?);
                }
                Backing::Staging(block) => block.users.add(stream),
                Backing::Foreign(_) => {}
            }
        }
        if let Some(launch) = op.launch() {
            launch.function.code.module.users.add(stream);
        }
        Ok(Self { stream, call, reservations, kept: op.kept.take(), is_settled: false })
    }

    /// For a launch of `graph`.
    pub(crate) fn graph(stream: &'a Locked<'a>, call: Call, graph: &Retained) -> Result<Self> {
        for block in &graph.own_memory.blocks {
            block.track(stream)?;
        }
        let mut queued = Self::parts(stream, call, &graph.parts)?;
        // The reservations are in the order of the graph's pinned parts.
        for (reservation, (pinned, _)) in queued.reservations.iter_mut().zip(graph.pinned()) {
            reservation.end_at(graph.pinned_uses.ends(pinned.id));
        }
        graph.users.add(stream);
        if graph.parts.iter().any(|part| matches!(part, Part::Callback(_))) {
            let launching = || Internal::Launching { stream: stream.id(), graph: graph.id };
            stream.runtime.hub.emit(None, call.location, launching);
        }
        Ok(queued)
    }

    /// For work that needs `parts`.
    pub(crate) fn parts(stream: &'a Locked<'a>, call: Call, parts: &[Part]) -> Result<Self> {
        let mut reservations = Vec::new();
        for part in parts {
            match part {
                Part::Buffer(buffer) => buffer.block.track(stream)?,
                Part::Pinned { buffer, writes } => {
                    reservations.push(buffer.reserve(call.op, stream, *writes)?);
                }
                Part::Staging(block) => block.users.add(stream),
                Part::Code(code) => code.module.users.add(stream),
                Part::Callback(callback) => callback.report_to(stream),
                Part::Event(event) => event.handle.users.add(stream),
                Part::Loan(_) | Part::Local { .. } => {}
            }
        }
        Ok(Self { stream, call, reservations, kept: None, is_settled: false })
    }

    /// Accounts for the work, which the driver now has.
    #[inline]
    pub(crate) fn settle(&mut self) -> Result<()> {
        self.is_settled = true;
        self.stream.mark_unfenced();
        let needs_fence = !self.reservations.is_empty() || !self.stream.handle.is_owned();
        let fenced = if needs_fence { self.record_fence() } else { Ok(()) };
        if let Some(kept) = &mut self.kept {
            let values = Deferred::Drop(std::mem::take(kept));
            self.stream.runtime.retire([Arc::clone(self.stream)], values);
        }
        fenced
    }

    /// Records the fence that pinned memory needs, or that a stream which is not ours could not be
    /// given later.
    fn record_fence(&mut self) -> Result<()> {
        let recorded = if self.reservations.is_empty() {
            self.stream.record_fence().map(drop)
        } else {
            self.stream.record_checkpoint(self.call.location).map(|end| {
                for reservation in self.reservations.drain(..) {
                    reservation.queued(&end);
                }
            })
        };
        if recorded.is_err() && !self.stream.wait_instead_of_fence() {
            for reservation in self.reservations.drain(..) {
                reservation.pinned.abandon();
            }
        }
        recorded
    }
}

impl Drop for Queued<'_, '_> {
    fn drop(&mut self) {
        if !self.is_settled {
            log_failure(self.settle());
        }
    }
}
