//! Running a cache's step on a stream of the cache's own, in place of the caller's *outer* stream,
//! or on the outer stream itself.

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

/// How a cache makes its graphs.
#[derive(Clone, Copy, Default)]
pub(super) struct BuildOptions {
    pub(super) planned: bool,
    pub(super) strict: bool,
}

/// The stream on which the steps of one class are captured, and the memory that they share.
pub(super) struct StepCapturer {
    pub(super) class: StepClass,
    /// `None` if steps run on the outer stream.
    stream: Option<Stream>,
    pub(super) memory: StepMemory,
}

impl StepCapturer {
    pub(super) fn new(outer: &Stream) -> Self {
        Self { class: StepClass::of(outer), stream: None, memory: StepMemory::new(outer.state()) }
    }

    /// Readies the stream for the next step. Its own is replaced if a step has kept a clone of it,
    /// or left it in a capture.
    #[track_caller]
    pub(super) fn choose_stream(&mut self, outer: &Stream, on_outer: bool) -> Result<()> {
        let is_free = |own: &Stream| own.inner.is_only_holder() && own.target().is_free_for(None);
        if on_outer {
            self.stream = None;
        } else if !self.stream.as_ref().is_some_and(is_free) {
            let options = StreamOptions::from(Priority::exact(outer.priority()));
            self.stream = Some(outer.device().stream_with(options.name("cached step"))?);
        }
        Ok(())
    }

    fn stream<'a>(&'a self, outer: &'a Stream) -> &'a Stream {
        self.stream.as_ref().unwrap_or(outer)
    }

    /// The steps' stream, and every lane that was forked from that.
    fn streams(&self, outer: &Stream) -> Vec<Arc<StreamState>> {
        let (mut streams, mut unvisited) = (Vec::new(), vec![self.stream(outer).inner.clone()]);
        while let Some(stream) = unvisited.pop() {
            stream.lanes.for_each(|lane| unvisited.push(lane.inner.clone()));
            streams.push(stream.state.clone());
        }
        streams
    }

    fn has_locals(&self, outer: &Stream) -> bool {
        self.streams(outer).iter().any(|stream| !stream.holder.lock().locals.is_empty())
    }

    /// Calls `step`. If it has a stream of its own, that stands in for `outer`, which this thread may
    /// not use meanwhile.
    fn run<T, E: From<Error>>(
        &self,
        outer: &Stream,
        step: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<T, E> {
        let Some(own) = &self.stream else { return step(outer) };
        let _current = own.stand_in_for(outer)?;
        thread::setting(|thread| &thread.outer_stream, outer.id().to_bits(), || step(own))
    }

    /// Captures or plans `step`, and makes its graph, from `previous` if that can be changed in
    /// place. `previous`, the latest step of the same key, is taken only if `step` succeeds and is
    /// not refused for a mistake.
    pub(super) fn build<T, E: From<Error>>(
        &mut self,
        call: Call,
        outer: &Stream,
        BuildOptions { planned, strict }: BuildOptions,
        previous: &mut Option<StepGraph>,
        step: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<(Built, T), E> {
        let call = Call { op: "capture", ..call };
        let log = self.memory.log(previous.as_ref(), outer.target(), planned);
        let mut capture = Capture::begin(call, self.stream(outer), CaptureOptions::new(), log)?;
        outer.runtime().hub.check(Checker::begin_step);
        let value = self.run(outer, step)?;
        let built = if planned {
            StepGraph::planned(capture.finish_plan()?, previous, outer.state(), strict)
        } else {
            StepGraph::captured(capture.finish()?.into_graph(), previous, outer.priority(), strict)
        };
        Ok((built?, value))
    }

    /// Runs `step` with no capture, on `outer` or as a lane of it.
    pub(super) fn run_eagerly<T, E: From<Error>>(
        &mut self,
        call: Call,
        outer: &Stream,
        step: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<T, E> {
        let has_locals = self.has_locals(outer);
        self.memory
            .follow_steps(&outer.target().enter_uncaptured(call, "an eager step")?, has_locals)?;
        if let Some(own) = &self.stream {
            own.state().report_panics_through(outer.state());
            own.target().wait(call, &outer.target().record_new(call, true)?)?;
        }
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
        if let Some(own) = &self.capturer.stream {
            outer.wait(call, &own.target().record_new(call, false)?)?;
        }
        // The next step follows the outer stream's last fence, which must cover this step.
        let entry = outer.enter_uncaptured(call, "an eager step")?;
        entry.record_fence()?;
        if self.capturer.has_locals(self.outer) {
            self.capturer.memory.release_locals(&entry, call.location);
        }
        self.joined = true;
        // A graph would not be ordered after this step by the streams that it was captured on.
        if entry.runtime.hub.is_active() && self.capturer.stream.is_some() {
            for stream in self.capturer.streams(self.outer) {
                entry.runtime.hub.check(|checker| checker.forget_order(stream.id()));
            }
        }
        Ok(())
    }
}

impl Drop for EagerStep<'_> {
    fn drop(&mut self) {
        if !self.joined {
            log_failure(self.join().or_else(|_| self.capturer.stream(self.outer).synchronize()));
        }
    }
}
