//! Launches that the mock runs from their PTX.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use stream_core_ptx::run::{self, Problem, ProblemKind};

use super::{Op, Simulation};
use crate::FindingKind;
use crate::backend::RawArgument;
use crate::base::{Arc, Call};
use crate::hub::Internal;
use crate::memory::{Backing, Use};
use crate::queue::StreamState;

impl Op<'_> {
    /// What runs the PTX of this launch, which `call` makes on `stream`, unless there is none to run.
    /// The result keeps nothing alive.
    pub(crate) fn interpreted(
        &self,
        call: Call,
        stream: &StreamState,
        duration: Duration,
    ) -> Option<Simulation> {
        let launch = self.launch()?;
        let (function, context) = (launch.function, stream.context());
        let has_code = function.effects.as_ref().is_some_and(|effects| effects.has_code);
        let is_adopted = function.code.module.raw.is_none();
        let mock = context.driver.mock()?;
        if !has_code || is_adopted || !mock.interprets() {
            return None;
        }
        let hub = Arc::downgrade(&stream.runtime.hub);
        let (stream, name) = (stream.id(), function.name.clone());
        let report = move |problem: &Problem| {
            let Some(hub) = hub.upgrade() else { return };
            let kind = match problem.kind {
                ProblemKind::SharedRace => FindingKind::SharedMemoryRace,
                ProblemKind::WriteToInput => FindingKind::WriteToInput,
                ProblemKind::UnwrittenRead => FindingKind::UnwrittenRead,
                _ => FindingKind::OutsideEffects,
            };
            let (name, text) = (&name, &problem.to_string());
            hub.emit(None, call.location, || Internal::KernelMistake { kind, name, stream, text });
        };
        let bytes = |argument: &RawArgument<'_>| argument.bytes().to_vec();
        let is_barrier = launch.barrier.is_some();
        let body = mock.interpreted_body(backend_mock::Interpreted {
            kernel: function.raw,
            multiprocessors: context.info.multiprocessors,
            grid: *launch.grid,
            arguments: launch.with_raw(|raw| raw.arguments.iter().map(bytes).collect()),
            regions: self.uses.iter().map(|used| region(used, is_barrier)).collect(),
            reaches_any_memory: is_barrier,
            report: Box::new(report),
        });
        Some(Simulation { duration, body: Some(body), twin_id: body_id(self.uses) })
    }
}

/// Tells apart the bodies of launches that are the same to a driver. A body also knows which memory
/// is declared as only read, and what each piece is called.
fn body_id(uses: &[Use<'_>]) -> usize {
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
