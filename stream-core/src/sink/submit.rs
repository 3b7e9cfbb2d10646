//! Submitting work to a stream, which hands it to one of three sinks.

use super::Target;
use super::capture::CaptureSink;
use super::entry::Entry;
use super::plan::PlanSink;
use super::recording::Form;
use crate::base::{Arc, Call, nvtx};
use crate::hub::{Action, GraphId, Internal};
use crate::memory::{Allocation, Block, NeedsBlock};
use crate::op::{Body, Callback, Kind, Op, Queued, Retained};
use crate::queue::{Kept, ObservedPoint};
use crate::{ErrorKind, Result};

/// Where an operation goes.
enum Sink<'a> {
    /// The driver runs it in the stream's order.
    Stream,
    /// The driver captures it into a graph.
    Capture(CaptureSink<'a>),
    /// It becomes part of a planned step.
    Plan(PlanSink<'a>),
}

impl Entry<'_> {
    #[inline]
    fn sink(&self) -> Sink<'_> {
        let Some(member) = self.member() else { return Sink::Stream };
        match &member.recording.form {
            Form::Capture { .. } => Sink::Capture(CaptureSink { entry: self, member }),
            Form::Plan(log) => Sink::Plan(PlanSink { entry: self, log }),
        }
    }

    /// Queues `op` on the stream, or adds it to the stream's capture or plan.
    pub(crate) fn submit(&self, op: &mut Op<'_>) -> Result<()> {
        let _range = nvtx::range(op.name);
        match self.sink() {
            Sink::Stream => self.submit_to_stream(op),
            Sink::Capture(capture) => capture.submit(op),
            Sink::Plan(plan) => plan.submit(op),
        }
    }

    fn submit_to_stream(&self, op: &mut Op<'_>) -> Result<()> {
        if !self.admit(op)? {
            return Ok(());
        }
        let mut queued = Queued::op(self, self.call, op)?;
        // SAFETY: `op` is valid, and `queued` keeps all that it needs until the device is done.
        unsafe { op.issue(&self.handle, false) }?;
        self.report(op);
        queued.settle()
    }

    /// Has `launch` queue one run of `graph` on the stream, which must be in no capture. By then the
    /// stream is a user of all that the graph keeps.
    pub(crate) fn launch(
        &self,
        graph: &Retained,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let _range = nvtx::range("launch");
        self.check_uncaptured("a launch")?;
        self.announce();
        let mut queued = Queued::graph(self, self.call, graph)?;
        launch()?;
        graph.mark_launched();
        self.report_launch(graph);
        queued.settle()
    }

    /// Tells the checker that some of a step was queued. The step may fail before its launch is reported.
    pub(crate) fn report_partial_launch(&self, step: GraphId) {
        self.runtime.hub.emit_internal(Internal::PartlyLaunched { graph: step });
    }

    /// Allocates memory in the stream's order, or as a temporary of its capture or plan.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<Arc<Allocation>> {
        let mut new_block = None;
        loop {
            let attempt = match self.sink() {
                Sink::Stream => {
                    // SAFETY: the stream is in no capture.
                    let block = unsafe { Block::on_stream(self, bytes) }?;
                    return Ok(Allocation::new(block, self.call.location));
                }
                Sink::Capture(capture) => capture.try_allocate(bytes, &mut new_block)?,
                Sink::Plan(plan) => plan.try_allocate(bytes, &mut new_block)?,
            };
            let size = match attempt {
                Ok(allocation) => {
                    allocation.report(self.call.location);
                    return Ok(allocation);
                }
                Err(NeedsBlock(size)) => size,
            };
            // A new block takes a blocking call, so the log is not locked meanwhile.
            let block = Block::outside_streams(&self.runtime, self.context(), size);
            if let (Err(error), Some(member)) = (&block, self.member())
                && error.kind() == ErrorKind::OutOfMemory
            {
                member.recording.edit_unless_ended(|log| log.temporaries.is_short_of_memory = true);
            }
            new_block = Some(block?);
        }
    }
}

impl Target {
    pub(crate) fn submit_callback(self: &Arc<Self>, call: Call, body: Body) -> Result<()> {
        // This outlives the entry, so that a refused callback's closure is dropped after the operation.
        let mut kept = Kept::default();
        let entry = self.enter(call)?;
        if !matches!(body, Body::Kept { repeats: true, .. }) {
            let help = "use `repeating_callback`, which runs at each launch";
            entry
                .check_uncaptured("a callback that runs once")
                .map_err(|error| error.with_help(help))?;
        }
        let point = ObservedPoint::unrecorded(&entry.runtime, call.location);
        if let Some(point) = &point {
            let stream = entry.reported_id();
            entry.emit(Internal::QueuingCallback { stream, callback: point.event });
            if entry.member().is_none() {
                entry.emit(Action::Record { stream, event: point.event });
            }
        }
        let callback = Callback::new(&entry, body, point, call.location);
        kept.push(callback.keeper());
        let mut op = Op::new("callback", &[], Kind::Host(&callback));
        op.kept = Some(&mut kept);
        entry.submit(&mut op)
    }
}
