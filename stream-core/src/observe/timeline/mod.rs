//! The timeline observer.
//!
//! Nothing here calls the driver, or waits for a stream's guard, while it holds the log: other
//! threads report operations from under the library's own locks.

mod clock;

use std::collections::HashMap;
use std::sync::Weak;

use stream_core_trace::{Launch, Log, Stamp};

use self::clock::Clocks;
use crate::base::sync::{Arc, Mutex};
use crate::hub::{Action, Observer, Operation};
use crate::queue::{RuntimeShared, StreamState, TimedLaunches};
use crate::{Result, Runtime, StreamId};

const DEFAULT_CAPACITY: usize = 1_000_000;

/// Records what a runtime does, as Chrome trace JSON for Perfetto or `chrome://tracing`.
///
/// Each stream is a track, with work and graph launches as spans and waits as arrows. Each thread
/// that waits is a track too, and the checker's findings are marked. Times come from timed events
/// that the checker and other observers never see, so on the mock they are virtual and exact.
///
/// A span runs from when its stream is ready for the work until the work is done. Streams of a
/// context that is not a primary one are not timed. Dropping a timeline discards it.
///
/// It keeps its newest million entries, or as many as its [`capacity`](Self::capacity) says. If it has
/// dropped older ones, a mark at the start of the trace says how many.
///
/// A graph that is captured or planned while it is attached is built with timed events around each
/// operation, and each launch shows those operations below its stream. That slows the graph by some
/// microseconds for each: a [`Graph`](crate::Graph) for good, and a cached step until it next runs with
/// no timeline. Any other graph is one span.
///
/// ```
/// # #[cfg(feature = "mock")] {
/// # let runtime = stream_core::Runtime::mock();
/// use std::time::Duration;
/// use stream_core::observe::Timeline;
///
/// let timeline = Timeline::attach(&runtime);
/// let stream = runtime.device(0)?.stream()?;
/// stream.work("attention").simulated_time(Duration::from_micros(40)).submit()?;
/// let json = timeline.finish()?; // Write it to a file, and open that in the viewer.
/// assert!(json.contains(r#""name":"attention""#) && json.contains(r#""dur":40.000"#));
/// # }
/// # Ok::<(), stream_core::Error>(())
/// ```
///
/// # What the trace shows
///
/// - A track under `device N` is a stream, by its name or else its id. A partition's streams are under
///   its device.
/// - A span is a kernel, a `Work`, a copy, a fill, a callback or a graph launch. Its argument `at` is
///   the call's file and line, and `reads` and `writes` list its named buffers.
/// - A track `NAME graph row N` has the operations inside the graphs that the stream `NAME` launched.
///   Operations that overlap get further rows.
/// - An arrow from `record` to `wait` is a wait for another stream. Perfetto draws only the arrows of
///   what is selected.
/// - A track under `host` is a thread, with a span for each wait for a stream, an event or a device.
/// - A mark is a finding of the checker, at the start of the later access.
///
/// # Reading the times
///
/// A span includes the launch, and any wait for a free multiprocessor. On the mock, times come from
/// `simulated_time`, and from `copy_bandwidth`, `launch_cost` and `concurrency` in its `Config`.
///
/// Each span takes two timed events, and each record and wait takes one. On a GPU those slow a step of
/// very small kernels. On the mock they change which schedule a seed picks. Inside a graph, a span
/// includes part of that cost, and kernels that would overlap run one after another. So trust the spans
/// of long operations, but only the order of short ones.
///
/// To see inside a `Graph`, attach the timeline before you capture it. To see inside a cached step,
/// attach it before a `run`, which then builds its graph anew. A `replay` of an older graph is one
/// span.
///
/// # Limits
///
/// - Work that bypasses this library is not shown, and nor are another library's launches of a graph.
/// - A wait for an event inside a graph has no arrow.
/// - An await, a `Completion::wait` or a wait for pinned memory shows only as the point where it ended.
/// - While a timeline is attached, each `run` builds anew a step in which another library allocates.
#[must_use = "dropping a timeline discards it"]
pub struct Timeline {
    recorder: Arc<Recorder>,
}

/// The observer behind a [`Timeline`]. It and the runtime hold each other, until the timeline is dropped.
struct Recorder {
    runtime: Arc<RuntimeShared>,
    clocks: Clocks,
    log: Mutex<Log>,
    /// The live streams that have been stamped.
    streams: Mutex<HashMap<StreamId, Weak<StreamState>>>,
    /// The launches whose inside is not yet in the log.
    launches: Arc<TimedLaunches>,
}

impl Timeline {
    /// Begins to record. Times count from now.
    pub fn attach(runtime: &Runtime) -> Self {
        let timeline = Self::attach_outside_graphs(runtime);
        runtime.shared().timelines.add(&timeline.recorder.launches);
        timeline
    }

    /// [`attach`](Self::attach), which leaves graphs as fast as they are, and shows each as one span.
    pub fn attach_outside_graphs(runtime: &Runtime) -> Self {
        let recorder = Recorder {
            runtime: runtime.shared().clone(),
            clocks: Clocks::new(&runtime.shared().driver),
            log: Mutex::default(),
            streams: Mutex::default(),
            launches: Arc::default(),
        };
        let timeline = Self { recorder: Arc::new(recorder) }.capacity(DEFAULT_CAPACITY);
        runtime.add_observer(timeline.recorder.clone());
        timeline
    }

    /// How many entries it keeps, at least one, before it drops the oldest. 1,000,000 by default, and
    /// `usize::MAX` keeps all.
    ///
    /// Each span, arrow, wait by the host and finding is an entry. So is each operation inside a
    /// launch of a graph, and those of one launch are dropped together.
    pub fn capacity(self, entries: usize) -> Self {
        self.recorder.log.lock().set_capacity(entries.max(1));
        self
    }

    /// Stops recording, waits for the work that was recorded, and returns the trace. The checker
    /// does not count that wait as order.
    ///
    /// What could not be timed, as after a device fault, is left out, and a mark in the trace says
    /// why.
    ///
    /// # Errors
    ///
    /// Where the host may not wait: in a callback, or on a thread that is capturing.
    pub fn finish(self) -> Result<String> {
        const OP: &str = "Timeline::finish";
        let recorder = self.recorder.clone();
        drop(self);
        recorder.runtime.driver.check_callable(OP)?;
        recorder.runtime.captures.check_host_may_wait(OP)?;
        recorder.log_launches();
        // Every stamp in the log is then among those that the clocks wait for.
        let log = std::mem::take(&mut *recorder.log.lock());
        let (shifts, failure) = recorder.clocks.finish();
        Ok(stream_core_trace::render(&log, &shifts, failure.as_ref()))
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        let runtime = &self.recorder.runtime;
        if !runtime.driver.has_forked() {
            runtime.hub.remove_observer(&self.recorder);
        }
    }
}

impl Observer for Recorder {
    fn observe(&self, operation: &Operation<'_>) {
        if self.runtime.driver.has_forked() {
            return;
        }
        let stamp = match operation.action {
            Action::Submitting { stream }
            | Action::Work { stream, .. }
            | Action::Launch { stream, .. }
            | Action::Record { stream, .. }
            | Action::Wait { stream, .. }
                if operation.capture.is_none() =>
            {
                self.stamp(stream)
            }
            Action::StreamDropped { stream } => {
                self.streams.lock().remove(&stream);
                None
            }
            _ => None,
        };
        let now = self.clocks.host_time(&self.runtime.driver);
        if stamp.is_some() {
            // These launches came before the operation, and the log is in order of age.
            self.log_launches();
        }
        self.log.lock().add(operation, stamp, now);
    }
}

impl Recorder {
    /// Moves the launches that graphs have handed over into the log.
    fn log_launches(&self) {
        let launches = std::mem::take(&mut *self.launches.lock());
        for launch in launches {
            let stamps = self.clocks.stamp_launch(&launch);
            self.log.lock().add_launch(Launch { graph: launch.graph, spans: launch.spans, stamps });
        }
    }

    /// Stamps the current end of a stream, during one of this thread's operations on it.
    fn stamp(&self, stream: StreamId) -> Option<Arc<Stamp>> {
        let mut state = self.streams.lock().get(&stream).and_then(Weak::upgrade);
        if state.is_none() {
            state = self.runtime.streams.alive().into_iter().find(|state| state.id() == stream);
            self.streams.lock().insert(stream, Arc::downgrade(state.as_ref()?));
        }
        self.clocks.stamp(&state?)
    }
}

opaque_debug!(Timeline);
