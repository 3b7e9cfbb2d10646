//! The graphs of a cache's steps, and the memory that they share.

use std::panic::Location;

use super::Captured;
use super::executable::priority_mode;
use crate::Result;
use crate::base::{Arc, Call};
use crate::driver::GraphHandle;
use crate::memory::Arena;
use crate::op::{Entry, Exec, Op, Retained, Target, Temporaries};
use crate::queue::{Locked, ObservedPoint};

/// The latest step of one key, ready to launch.
pub(crate) struct StepGraph {
    exec: Exec,
    pub(crate) retained: Box<Retained>,
    /// For each allocation of the step, whether it outlived the step.
    lasting: Vec<bool>,
}

impl StepGraph {
    /// Updates `previous` to a new capture if the driver can, and instantiates the capture if not.
    /// It returns whether it updated. `priority` is that of the stream that will launch it.
    ///
    /// The captured graph comes back too, so that destroying it need not delay the launch.
    pub(crate) fn new(
        captured: Captured,
        previous: Option<Self>,
        priority: i32,
    ) -> Result<(Self, bool, GraphHandle)> {
        let Captured { mut graph, retained, lasting } = captured;
        let priority = priority_mode(&retained, priority);
        if let Some(Self { mut exec, .. }) = previous
            && exec.priority == priority
            && graph.update(&mut exec)?
        {
            return Ok((Self { exec, retained, lasting }, true, graph));
        }
        let exec = Exec::new(&retained.runtime, graph.instantiate(priority)?);
        Ok((Self { exec, retained, lasting }, false, graph))
    }
}

/// What the steps of one device and priority share: the blocks of their temporaries, and the local
/// values of the streams that they are captured on. Steps that use either run one after another.
#[derive(Default)]
pub(crate) struct StepMemory {
    arena: Arc<Arena>,
    /// Which allocations outlived the latest step, which is the guess for a new key.
    lasting: Vec<bool>,
    /// The end of the last step that may have used local values. The user cannot order those uses,
    /// so observers are told that the library does.
    locals_free: Option<Arc<ObservedPoint>>,
}

impl StepMemory {
    /// The memory for a new capture of the key whose latest step is `previous`.
    pub(crate) fn temporaries(&self, previous: Option<&StepGraph>) -> Temporaries {
        Temporaries::from_arena(
            &self.arena,
            previous.map_or(&self.lasting, |step| &step.lasting).clone(),
        )
    }

    pub(crate) fn launch(
        &mut self,
        call: Call,
        step: &mut StepGraph,
        target: &Arc<Target>,
    ) -> Result<()> {
        let entry = target.enter_uncaptured(call, "a launch")?;
        self.lasting.clone_from(&step.lasting);
        if step.retained.uses_locals {
            self.take_locals(&entry)?;
        } else if step.retained.has_temporaries() {
            self.arena.move_to(&entry)?;
        }
        // SAFETY: a `StepGraph` is made only with the capture that its executable graph has.
        entry.submit(&mut unsafe { Op::graph_launch(&mut step.exec, &step.retained) })?;
        if step.retained.uses_locals {
            self.release_locals(&entry, call.location);
        }
        Ok(())
    }

    /// Orders a stream, which is in no capture, after the steps that used the shared values.
    pub(crate) fn take_locals(&self, entry: &Entry<'_>) -> Result<()> {
        self.arena.move_to(entry)?;
        self.locals_free.iter().for_each(|point| point.precedes(entry.id(), entry.call.location));
        Ok(())
    }

    /// Notes that the stream's work so far is the last to use the shared values.
    pub(crate) fn release_locals(
        &mut self,
        stream: &Locked<'_>,
        location: &'static Location<'static>,
    ) {
        self.locals_free = ObservedPoint::record(stream, location);
    }
}
