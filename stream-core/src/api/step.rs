//! Running a cache's step on a stream of the cache's own, in place of the caller's *outer* stream,
//! or on the outer stream itself.

use scopeguard::ScopeGuard;

use crate::base::{Arc, Call, log_failure, thread};
use crate::graph::{Built, EarlyLaunches, StepGraph, StepMemory, Strictness};
use crate::hub::Internal;
use crate::queue::StreamState;
use crate::sink::{Method, OuterWatch};
use crate::{Capture, CaptureOptions, Error, ErrorKind, Priority, Result, Stream, StreamOptions};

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

/// What the builder methods of a cache have set. Each of them leaves the other options alone.
#[derive(Default)]
pub(super) struct Options {
    pub(super) planned: bool,
    pub(super) strictness: Strictness,
    pub(super) on_callers_stream: bool,
    pub(super) eager_first: bool,
    pub(super) audit: bool,
    pub(super) bypass: bool,
}

/// The stream on which the steps of one class are captured, and the memory that they share.
pub(super) struct StepCapturer {
    /// `None` if steps run on the outer stream.
    stream: Option<Stream>,
    pub(super) memory: StepMemory,
}

impl StepCapturer {
    pub(super) fn new(outer: &Stream) -> Self {
        Self { stream: None, memory: StepMemory::new(outer.state()) }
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
        let mut streams = Vec::new();
        let mut unvisited = vec![self.stream(outer).inner.clone()];
        while let Some(stream) = unvisited.pop() {
            stream.lanes.for_each(|lane| unvisited.push(lane.inner.clone()));
            streams.push(stream.state.clone());
        }
        streams
    }

    /// How often the steps' streams have been asked for a local value.
    fn local_uses(&self, outer: &Stream) -> u64 {
        self.streams(outer).iter().map(|stream| stream.holder.lock().local_uses).sum()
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
        let run = || {
            let value = thread::while_set(
                |thread| &thread.outer_stream,
                outer.id().to_bits(),
                || step(own),
            );
            (value, thread::with(|thread| thread.took_outer_handle.get()))
        };
        let (value, took_handle) =
            thread::while_set(|thread| &thread.took_outer_handle, false, run);
        let value = value?;
        if took_handle {
            return Err(used_outer_handle(outer, "asked for").into());
        }
        Ok(value)
    }

    /// Captures or plans `step`, and makes its graph, from `previous` if that can be changed in
    /// place. `previous`, the latest step of the same key, is taken only if `step` succeeds and is
    /// not refused for a mistake. With `early_launches`, pieces of a planned step may be launched while
    /// it is recorded, and are counted there.
    pub(super) fn build<T, E: From<Error>>(
        &mut self,
        call: Call,
        outer: &Stream,
        &Options { planned, strictness, .. }: &Options,
        early_launches: Option<&mut u64>,
        previous: &mut Option<StepGraph>,
        step: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<(Built, T), E> {
        let call = Call { op: "capture", ..call };
        let temporaries = self.memory.start_temporaries(previous.as_ref());
        // An outer stream that is in the step cannot launch any of it.
        let early_launches = early_launches.filter(|_| planned && self.stream.is_some());
        let method = if planned {
            self.memory.start_plan(previous.as_ref(), outer.target(), early_launches.is_some())
        } else {
            Method::Capture
        };
        let mut capture =
            Capture::begin(call, self.stream(outer), CaptureOptions::new(), temporaries, method)?;
        outer.runtime().hub.emit_internal(Internal::StepBegan { graph: capture.recording().id });
        let watch = match self.stream {
            Some(_) => OuterWatch::begin(call.op, capture.recording().id, outer.state())?,
            None => None,
        };
        let early = early_launches.and_then(|count| {
            let (recording, outer) = (capture.recording(), self.memory.outer(outer.target()));
            let launches =
                EarlyLaunches::begin(recording, previous, outer, watch.clone(), strictness)?;
            Some((launches, count))
        });
        let value = {
            scopeguard::defer! {
                if let Some((launches, count)) = early {
                    *count += launches.end(previous) as u64;
                }
            }
            self.run(outer, step)
        };
        // Lost work is reported ahead of the step's own error, which it may well have caused.
        if let Some(watch) = watch
            && watch.end()?
        {
            return Err(used_outer_handle(outer, "lost work that was queued through").into());
        }
        let value = value?;
        let (recorded, log) = capture.finish()?;
        Ok((StepGraph::build(recorded, log, previous, outer.state(), strictness)?, value))
    }

    /// Runs `step` with no capture, on `outer` or as a lane of it.
    pub(super) fn run_eagerly<T, E: From<Error>>(
        &mut self,
        call: Call,
        outer: &Stream,
        step: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<T, E> {
        self.memory.arena.move_to(&*outer.target().enter_uncaptured(call, "an eager step")?)?;
        // Observers are told of the order after earlier steps only if this one uses a local value.
        // Otherwise that order would hide a race which the key's graph has.
        for stream in self.streams(outer) {
            // The earlier point is dropped outside the lock, as that tells observers.
            let point = self.memory.last_use_of_locals.clone();
            let _earlier = std::mem::replace(&mut stream.holder.lock().last_use_of_locals, point);
        }
        let local_uses = self.local_uses(outer);
        if let Some(own) = &self.stream {
            own.state().report_panics_through(outer.state());
            own.target().wait(call, &outer.target().record_new(call, true)?)?;
        }
        // The outer stream must follow the step also after an error or a panic.
        let mut this = scopeguard::guard(self, |this| {
            let joined = this.join_eager_step(call, outer, local_uses);
            log_failure(joined.or_else(|_| this.stream(outer).synchronize()));
        });
        let value = this.run(outer, step)?;
        this.join_eager_step(call, outer, local_uses)?;
        ScopeGuard::into_inner(this);
        Ok(value)
    }

    /// Makes `outer` wait for an eager step, before which local values had `local_uses` uses.
    fn join_eager_step(&mut self, call: Call, outer: &Stream, local_uses: u64) -> Result<()> {
        if let Some(own) = &self.stream {
            outer.target().wait(call, &own.target().record_new(call, false)?)?;
        }
        // The next step follows the outer stream's last fence, which must cover this step.
        let entry = outer.target().enter_uncaptured(call, "an eager step")?;
        entry.record_fence()?;
        if self.local_uses(outer) != local_uses {
            self.memory.release_locals(&entry);
        }
        // A graph would not be ordered after this step by the streams that it was captured on.
        for stream in self.streams(outer) {
            let _unused = stream.holder.lock().last_use_of_locals.take();
            if self.stream.is_some() {
                entry.runtime.hub.emit_internal(Internal::OrderForgotten { stream: stream.id() });
            }
        }
        Ok(())
    }
}

fn used_outer_handle(outer: &Stream, deed: &str) -> Error {
    let message = format!("a cached step {deed} the raw handle of its outer stream, {outer:?}");
    Error::new(ErrorKind::Capture, "GraphCache::run", message).with_help(
        "use the stream that the closure is given, or `on_callers_stream` for a library that takes \
         no other; if other threads use that handle, run the step on a stream of its own",
    )
}
