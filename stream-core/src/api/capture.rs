//! Capturing work, and launching graphs.

use std::marker::PhantomData;

use crate::base::{Arc, Call, Mutex, log_failure, thread};
use crate::driver::GraphHandle;
use crate::graph::{Strictness, capture};
use crate::hub::Action;
use crate::memory::Temporaries;
use crate::sink::{Log, Method, Recorded, Recording};
use crate::{CaptureOptions, Error, ErrorKind, Graph, Result, Stream};

/// An open capture. Dropping it discards what was captured, and leaves every stream usable.
///
/// The driver wants a capture ended on the thread that began it, so this is not `Send`. If it is
/// dropped inside one of its own operations, as by a device closure, it ends after that operation.
#[must_use = "dropping a capture discards it"]
pub struct Capture {
    /// `None` once it has ended.
    recording: Option<Arc<Recording>>,
    stream: Stream,
    call: Call,
    strictness: Strictness,
    _thread: PhantomData<*const ()>,
}

impl Stream {
    /// Turns the work that `body` queues, on this stream and its forks, into a graph. None of it
    /// runs until the graph is [launched](Self::launch).
    ///
    /// The graph keeps alive all that the work declared. If `body` fails or panics, the capture is
    /// discarded and every stream is usable again.
    ///
    /// | In a capture | What happens |
    /// |---|---|
    /// | `fork`, `record`, `wait` and `side` | They become the graph's edges. |
    /// | The record of a timed or an [external](crate::EventOptions::external) event | Each launch records it. |
    /// | [`alloc`](Self::alloc) | The memory is reused if you drop the buffer. If you keep it, each launch writes it anew. |
    /// | [`upload`](Self::upload) | The graph keeps the values. To change them between launches, `copy` from a pinned buffer. |
    /// | `synchronize`, `download`, `launch`, a wait for an earlier event, or a copy between devices | The call fails, and the capture survives. |
    /// | The host touches pinned memory that the capture has copied, on any thread. | That access fails. |
    /// | Another thread's call on the stream | It fails, unless you set [`CaptureOptions::any_thread`]. |
    ///
    /// When a capture or a cached step ends, the library looks for another library's [unpinned
    /// copies](CaptureOptions::allow_unpinned_copies) and [unfreed
    /// allocations](CaptureOptions::strict). It does not look at a capture that another library ends,
    /// and cannot look inside conditional nodes. So a cache always builds anew a step that has such a
    /// node. It also builds a step anew after one that left memory allocated, so that what that step
    /// returned stays valid.
    ///
    /// # Errors
    ///
    /// If the stream is a shared or the legacy default one, or is already capturing; if a stream
    /// joined the capture and was not joined back; or if another library's call broke it.
    #[track_caller]
    pub fn capture<E: From<Error>>(
        &self,
        body: impl FnOnce(&Stream) -> Result<(), E>,
    ) -> Result<Graph, E> {
        self.capture_with(CaptureOptions::new(), body).map(|(graph, ())| graph)
    }

    /// [`capture`](Self::capture), with a [`CaptureMode`](crate::CaptureMode) or fuller [`CaptureOptions`]. It also
    /// returns the value of `body`, such as an output buffer, which each launch fills.
    #[track_caller]
    pub fn capture_with<T, E: From<Error>>(
        &self,
        options: impl Into<CaptureOptions>,
        body: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<(Graph, T), E> {
        let capture = self.begin_capture_with(options)?;
        let value = body(self)?;
        Ok((capture.end()?, value))
    }

    /// [`capture`](Self::capture) with no closure.
    #[track_caller]
    pub fn begin_capture(&self) -> Result<Capture> {
        self.begin_capture_with(CaptureOptions::new())
    }

    /// [`capture_with`](Self::capture_with) with no closure.
    #[track_caller]
    pub fn begin_capture_with(&self, options: impl Into<CaptureOptions>) -> Result<Capture> {
        let call = Call::new("capture");
        self.state().check_usable(call.op)?;
        self.runtime().release_finished();
        Capture::begin(call, self, options.into(), Temporaries::default(), Method::Capture)
    }

    /// Queues one run of `graph`. Runs of one graph never overlap, whatever their streams.
    ///
    /// The work runs at this stream's priority. If the capture had lanes of other priorities, each
    /// keeps its own, and is raised to this stream's if that is above the capturing stream's. They
    /// are not raised in a graph in which another library allocates.
    ///
    /// # Errors
    ///
    /// If the graph was captured on another device or partition, this stream is capturing, or the
    /// host is using a pinned buffer that the graph copies. Also if it was captured on the default
    /// stream of a thread that has exited, as libraries such as candle keep memory with that thread.
    #[track_caller]
    pub fn launch(&self, graph: &Graph) -> Result<()> {
        graph.launch(Call::new("launch"), self.target())
    }
}

impl Capture {
    pub(super) fn begin(
        call: Call,
        stream: &Stream,
        options: CaptureOptions,
        temporaries: Temporaries,
        method: Method,
    ) -> Result<Self> {
        let recording = capture::begin(call, stream.target(), options, temporaries, method)?;
        let capture = Self {
            recording: Some(recording.clone()),
            stream: stream.clone(),
            call,
            strictness: options.strictness,
            _thread: PhantomData,
        };
        // If this fails, dropping `capture` ends it.
        recording.fetch_driver_id(stream.state())?;
        Ok(capture)
    }

    /// Ends the capture, and instantiates its graph.
    ///
    /// # Errors
    ///
    /// If a stream joined the capture and was not joined back, or another library broke the capture
    /// or [copied unpinned memory](CaptureOptions::allow_unpinned_copies) in it. The capture is over
    /// all the same.
    pub fn end(mut self) -> Result<Graph> {
        let (graph, log) = self.finish_graph()?;
        Graph::new(graph, log, self.strictness)
    }

    /// Ends the capture, and hands over the driver's graph, a `CUgraph` on CUDA, not instantiated.
    /// The caller must destroy it.
    ///
    /// What its work declared lives until it, and every executable graph made from it, is
    /// destroyed. The library sees none of their launches, so the checker does not either, and the
    /// host cannot use the graph's pinned buffers meanwhile. If the capture copied from one, an event's
    /// node follows that copy. Timed and external events count as recorded from now on.
    #[track_caller]
    pub fn end_raw(mut self) -> Result<usize> {
        let call = Call::new(self.call.op);
        let held_by_driver = Arc::new(Mutex::new(None));
        self.stream.runtime().driver.check_callable(call.op)?;
        self.stream.state().handle.retain_in_capture(held_by_driver.clone())?;
        let (mut graph, Log { mut retained, .. }) = self.finish_graph()?;
        self.strictness.check_graph(&mut graph)?;
        retained.hand_over(call.op)?;
        // The graph may outlive every handle of its device.
        retained.partitions.push(graph.context.clone());
        let handed_over = || Action::GraphHandedOver { graph: retained.id };
        retained.runtime.hub.emit(None, call.location, handed_over);
        *held_by_driver.lock() = Some(retained);
        Ok(graph.into_raw())
    }

    pub(super) fn recording(&self) -> &Recording {
        self.recording.as_ref().expect("it has not ended")
    }

    fn finish_graph(&mut self) -> Result<(GraphHandle, Log)> {
        match self.finish()? {
            (Recorded::Graph(graph), log) => Ok((graph, log)),
            (Recorded::Plan(_), _) => unreachable!("only a cache plans, and it calls `finish`"),
        }
    }

    /// Ends the capture or, if that is not possible yet, has it discarded after the present operation.
    pub(super) fn finish(&mut self) -> Result<(Recorded, Log)> {
        let recording = self.recording.take().expect("it is finished only once");
        if let Some(ended) = capture::end(self.call, self.stream.target(), &recording) {
            return ended;
        }
        let later = Self { recording: Some(recording), stream: self.stream.clone(), ..*self };
        let driver = &self.stream.runtime().driver;
        if driver.has_forked() {
            std::mem::forget(later);
        } else {
            thread::after_operation(move || drop(later));
        }
        driver.check_callable(self.call.op)?;
        Err(capture::cannot_end_yet(self.call.op))
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        use ErrorKind::{Busy, Callback, Capture, CaptureFailed, Forked};
        if self.recording.is_some()
            && let Err(error) = self.finish()
            // These are the usual fates of a capture that is being discarded.
            && !matches!(error.kind(), CaptureFailed | Capture | Busy | Callback | Forked)
        {
            log_failure::<()>(Err(error));
        }
    }
}

opaque_debug!(Capture);
