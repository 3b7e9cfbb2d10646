//! Running a cache's step on a stream of the cache's own, in place of the caller's *outer* stream.

use crate::base::{Arc, Call, log_failure, thread};
use crate::graph::{Built, StepGraph, StepMemory};
use crate::observe::Checker;
use crate::queue::StreamState;
use crate::{Capture, CaptureOptions, Error, Priority, Result, Stream, StreamOptions};

/// Steps are kept apart by device and priority, so that urgent ones never wait for others' memory.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct StepClass {
    /// The serial of the device's or partition's context.
    context: u64,
    priority: i32,
}

impl StepClass {
    pub(super) fn of(stream: &Stream) -> Self {
        Self { context: stream.context().serial, priority: stream.priority() }
    }
}

/// The stream on which the steps of one class are captured, and the memory that they share.
pub(super) struct StepCapturer {
    stream: Stream,
    pub(super) memory: StepMemory,
}

#[track_caller]
fn stream_like(stream: &Stream) -> Result<Stream> {
    let options = StreamOptions::from(Priority::exact(stream.priority())).name("cached step");
    stream.device().stream_with(options)
}

impl StepCapturer {
    #[track_caller]
    pub(super) fn new(outer: &Stream) -> Result<Self> {
        Ok(Self { stream: stream_like(outer)?, memory: StepMemory::new(outer.state()) })
    }

    pub(super) fn class(&self) -> StepClass {
        StepClass::of(&self.stream)
    }

    /// Replaces the stream if a step has kept a clone of it, or left it in a capture.
    #[track_caller]
    pub(super) fn renew(&mut self) -> Result<()> {
        if !(self.stream.inner.is_only_holder() && self.stream.target().is_free_for(None)) {
            self.stream = stream_like(&self.stream)?;
        }
        Ok(())
    }

    /// Its stream, and every lane that a step has forked from that.
    fn streams(&self) -> Vec<Arc<StreamState>> {
        let (mut streams, mut unvisited) = (Vec::new(), vec![self.stream.inner.clone()]);
        while let Some(stream) = unvisited.pop() {
            stream.lanes.for_each(|lane| unvisited.push(lane.inner.clone()));
            streams.push(stream.state.clone());
        }
        streams
    }

    fn has_locals(&self) -> bool {
        self.streams().iter().any(|stream| !stream.holder.lock().locals.is_empty())
    }

    /// Calls `step` with this stream standing in for `outer`, which this thread may not use
    /// meanwhile.
    fn run<T, E: From<Error>>(
        &self,
        outer: &Stream,
        step: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<T, E> {
        let _current = self.stream.stand_in_for(outer)?;
        thread::setting(|thread| &thread.outer_stream, outer.id().to_bits(), || step(&self.stream))
    }

    /// Captures or plans `step`, and makes its graph, from `previous` if that can be changed in
    /// place. `previous`, the latest step of the same key, is taken only if `step` succeeds.
    pub(super) fn build<T, E: From<Error>>(
        &mut self,
        call: Call,
        outer: &Stream,
        planned: bool,
        previous: &mut Option<StepGraph>,
        step: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<(Built, T), E> {
        let (call, temporaries) =
            (Call { op: "capture", ..call }, self.memory.temporaries(previous.as_ref()));
        let planner = planned.then(|| self.memory.planner(previous.as_ref()));
        let mut capture =
            Capture::begin(call, &self.stream, CaptureOptions::new(), temporaries, planner)?;
        outer.runtime().hub.check(Checker::begin_step);
        let value = self.run(outer, step)?;
        let built = if planned {
            StepGraph::planned(capture.finish_plan()?, previous.take(), outer.state())
        } else {
            StepGraph::captured(capture.finish()?.into_graph(), previous.take(), outer.priority())
        };
        Ok((built?, value))
    }

    /// Runs `step` with no capture, as a lane of `outer`.
    pub(super) fn run_eagerly<T, E: From<Error>>(
        &mut self,
        call: Call,
        outer: &Stream,
        step: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<T, E> {
        let has_locals = self.has_locals();
        self.memory
            .follow_steps(&outer.target().enter_uncaptured(call, "an eager step")?, has_locals)?;
        self.stream.state().report_panics_through(outer.state());
        self.stream.target().wait(call, &outer.target().record_new(call, true)?)?;
        let mut open = EagerStep { capturer: self, outer, call, joined: false };
        let value = open.capturer.run(outer, step)?;
        open.join()?;
        Ok(value)
    }
}

/// Joins an eager step, also on error and panic.
struct EagerStep<'a> {
    capturer: &'a mut StepCapturer,
    outer: &'a Stream,
    call: Call,
    joined: bool,
}

impl EagerStep<'_> {
    fn join(&mut self) -> Result<()> {
        let (outer, call) = (self.outer.target(), self.call);
        outer.wait(call, &self.capturer.stream.target().record_new(call, false)?)?;
        // The next step follows the outer stream's last fence, which must cover this step.
        let entry = outer.enter_uncaptured(call, "an eager step")?;
        entry.record_fence()?;
        if self.capturer.has_locals() {
            self.capturer.memory.release_locals(&entry, call.location);
        }
        self.joined = true;
        // A graph would not be ordered after this step by the streams that it was captured on.
        if entry.runtime.hub.is_active() {
            for stream in self.capturer.streams() {
                entry.runtime.hub.check(|checker| checker.forget_order(stream.id()));
            }
        }
        Ok(())
    }
}

impl Drop for EagerStep<'_> {
    fn drop(&mut self) {
        if !self.joined {
            log_failure(self.join().or_else(|_| self.capturer.stream.synchronize()));
        }
    }
}
