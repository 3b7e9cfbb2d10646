//! Launches that the mock runs from their PTX.

use std::hash::{DefaultHasher, Hash, Hasher};

use stream_core_checker::KernelMistake;
use stream_core_ptx::run::{self, Problem, ProblemKind};

use super::Launch;
use crate::backend::{RawArgument, SimulatedBody};
use crate::base::{Arc, Call};
use crate::driver::Context;
use crate::hub::Hub;
use crate::memory::{Backing, Use};
use crate::{FindingKind, StreamId};

impl Launch<'_> {
    /// What runs its kernel's PTX, unless there is none to run. `call` makes it on `stream`, which
    /// is in `context`. The body keeps nothing alive.
    pub(crate) fn interpreted_body(
        &self,
        uses: &[Use<'_>],
        call: Call,
        stream: StreamId,
        context: &Context,
        hub: &Arc<Hub>,
    ) -> Option<Arc<SimulatedBody>> {
        let function = self.function;
        let has_code = function.effects.as_ref().is_some_and(|effects| effects.has_code);
        let is_adopted = function.code.module.raw.is_none();
        let mock = context.driver.mock()?;
        if !has_code || is_adopted || !mock.interprets() {
            return None;
        }
        let (hub, name) = (Arc::downgrade(hub), function.name.clone());
        let report = move |problem: &Problem| {
            let Some(hub) = hub.upgrade() else { return };
            let kind = match problem.kind {
                ProblemKind::SharedRace => FindingKind::SharedMemoryRace,
                ProblemKind::WriteToInput => FindingKind::WriteToInput,
                ProblemKind::UnwrittenRead => FindingKind::UnwrittenRead,
                _ => FindingKind::OutsideEffects,
            };
            let (text, location) = (&problem.to_string(), call.location);
            hub.report(&KernelMistake { kind, name: &name, stream, location, text });
        };
        let bytes = |argument: &RawArgument<'_>| argument.bytes().to_vec();
        let is_barrier = self.barrier.is_some();
        Some(mock.interpreted_body(backend_mock::Interpreted {
            kernel: function.raw,
            multiprocessors: context.info.multiprocessors,
            grid: *self.grid,
            arguments: self.with_raw(|raw| raw.arguments.iter().map(bytes).collect()),
            regions: uses.iter().map(|used| region(used, is_barrier)).collect(),
            reaches_any_memory: is_barrier,
            report: Box::new(report),
        }))
    }
}

/// Tells apart the bodies of launches that are the same to a driver. A body also knows which memory
/// is declared as only read, and what each piece is called.
pub(crate) fn interpreted_body_id(uses: &[Use<'_>]) -> usize {
    let mut hasher = DefaultHasher::new();
    for used in uses {
        is_input(used).hash(&mut hasher);
        used.region.name.as_deref().hash(&mut hasher);
    }
    hasher.finish() as usize
}

fn is_input(used: &Use<'_>) -> bool {
    !used.is_inferred && !used.reported.write
}

/// What the interpreter allows for one use. A barrier is ordered with everything, so it may do more
/// than its uses say.
fn region(used: &Use<'_>, is_barrier: bool) -> run::Region {
    let region = used.region;
    let name = match (&region.backing, &region.name) {
        (Backing::Device(memory), _) if memory.block.variable.is_some() => {
            region.describe("variable")
        }
        (_, Some(_)) => region.describe("buffer"),
        (_, None) => format!("the unnamed buffer at {:#x}", region.addresses.start),
    };
    run::Region {
        name,
        origin: region.addresses.start,
        pieces: region.runs().collect(),
        is_input: is_input(used),
        expects_reads: used.read || is_barrier,
        expects_writes: used.write || is_barrier,
    }
}
