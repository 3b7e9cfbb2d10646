//! Streams, and the calls that queue work on one.
//!
//! A [`StreamHandle`] is created, or wraps a default stream or another library's. The layer above
//! decides when its stream is destroyed, which may be long before the handle is dropped.

use std::any::Any;

use super::{Context, Driver, EventHandle, ExecHandle, GraphHandle};
use crate::backend::{Backend, CaptureMode, CaptureStatus, NodeWork, RawStream, StreamInfo};
use crate::base::{Arc, thread};
use crate::{Error, ErrorKind, Result};

/// Where a stream came from, which decides for how long its handle is valid.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Created,
    /// Another library's, which this one destroys.
    Adopted,
    /// Another library's, which is valid only while a user borrows it.
    Borrowed,
    /// The context's legacy default stream.
    Legacy,
    /// The default stream of the thread with this token.
    PerThread(u64),
}

/// A stream of the driver's.
///
/// The handle outlives its stream, since lists of users and the retire queue refer to it. So dropping
/// it destroys nothing, and whoever calls [`destroy`](Self::destroy) or [`foreign`](Self::foreign)
/// promises to make no call on it once the stream is gone.
pub(crate) struct StreamHandle {
    pub(crate) context: Arc<Context>,
    pub(super) raw: RawStream,
    pub(crate) origin: Origin,
    pub(crate) priority: i32,
    pub(crate) blocking: bool,
    /// If it is borrowed, the id under which the backend described it.
    borrowed_id: Option<u64>,
}

impl Drop for StreamHandle {
    fn drop(&mut self) {
        if let Some(id) = self.borrowed_id {
            let raw = self.raw;
            self.context.driver.clean_up(move |driver| {
                driver.backend.forget_stream(raw, id);
                Ok(())
            });
        }
    }
}

impl Driver {
    /// What the driver says of a handle. `None` is a default stream on a thread with no context.
    ///
    /// # Safety
    ///
    /// The handle is a live stream's, or a default stream's.
    pub(crate) unsafe fn describe_stream(&self, handle: usize) -> Result<Option<StreamInfo>> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.backend.describe_stream(handle) }
    }

    /// Tells the backend that no [`StreamHandle`] will be made from a description.
    pub(crate) fn forget_stream(&self, handle: usize, info: Option<StreamInfo>) {
        if let Some(StreamInfo { context, unique_id: Some(id), .. }) = info {
            self.backend.forget_stream(RawStream { context, handle }, id);
        }
    }
}

impl StreamHandle {
    fn new(
        context: &Arc<Context>,
        handle: usize,
        origin: Origin,
        priority: i32,
        blocking: bool,
    ) -> Self {
        let raw = RawStream { context: context.raw(), handle };
        Self { context: context.clone(), raw, origin, priority, blocking, borrowed_id: None }
    }

    pub(crate) fn create(context: &Arc<Context>, priority: i32, blocking: bool) -> Result<Self> {
        assert!(context.info.priorities.contains(&priority), "the priority was not resolved");
        // SAFETY: the context is live, and has that level.
        let handle =
            unsafe { context.driver.backend.create_stream(context.raw(), priority, blocking) }?;
        Ok(Self::new(context, handle, Origin::Created, priority, blocking))
    }

    /// The context's legacy default stream, or with `per_thread` this thread's own.
    pub(crate) fn default(
        op: &'static str,
        context: &Arc<Context>,
        per_thread: bool,
    ) -> Result<Self> {
        if !context.info.default_streams {
            let message = "this device or partition has no default stream";
            return Err(Error::new(ErrorKind::Unsupported, op, message).with_help(
                "take one with `Device::stream`; `Stream::set_current` makes it current",
            ));
        }
        let (handle, origin) = match per_thread {
            true => (RawStream::PER_THREAD, Origin::PerThread(thread::token())),
            false => (RawStream::NULL, Origin::Legacy),
        };
        Ok(Self::new(context, handle, origin, 0, true))
    }

    /// A stream that another library made.
    ///
    /// # Safety
    ///
    /// `handle` is a stream of that context, which is live whenever a call is made on the result.
    pub(crate) unsafe fn foreign(
        context: &Arc<Context>,
        handle: usize,
        origin: Origin,
        info: &StreamInfo,
    ) -> Self {
        let levels = &context.info.priorities;
        let priority = info.priority.clamp(*levels.start(), *levels.end());
        let mut stream =
            Self::new(context, handle, origin, priority, info.blocking.unwrap_or(false));
        stream.borrowed_id = info.unique_id.filter(|_| origin == Origin::Borrowed);
        stream
    }

    #[inline]
    pub(crate) fn raw(&self) -> usize {
        self.raw.handle
    }

    /// Whether this library decides for how long the handle is valid, and any thread may use it.
    #[inline]
    pub(crate) fn is_owned(&self) -> bool {
        matches!(self.origin, Origin::Created | Origin::Adopted)
    }

    /// Whether the handle means this stream on the calling thread.
    #[inline]
    pub(crate) fn is_for_this_thread(&self) -> bool {
        !matches!(self.origin, Origin::PerThread(owner) if owner != thread::token())
    }

    #[inline]
    fn backend(&self) -> &dyn Backend {
        &*self.context.driver.backend
    }

    /// Destroys the stream. Its pending work still runs.
    ///
    /// # Safety
    ///
    /// It is owned and in no capture, and no call is made on it afterwards.
    pub(crate) unsafe fn destroy(&self) -> Result<()> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.backend().destroy_stream(self.raw) }
    }

    /// [`destroy`](Self::destroy), as soon as the driver may be called, for a stream that was
    /// [created](Self::create) and that nothing else has seen.
    pub(crate) fn discard(self) {
        let context = self.context.clone();
        // SAFETY: it is owned and never captured, and this is its only handle.
        context.driver.clean_up(move |_| unsafe { self.destroy() });
    }

    /// Tells the backend that another library may have queued work on the stream.
    #[inline]
    pub(crate) fn note_foreign_work(&self) {
        // SAFETY: the stream is live.
        unsafe { self.backend().note_foreign_work(self.raw) }
    }

    pub(crate) fn query(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        self.context.relaxed(|backend| unsafe { backend.query_stream(self.raw) })
    }

    /// A query for the library's own ends, which does not move a simulation on.
    pub(crate) fn peek(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        self.context.relaxed(|backend| unsafe { backend.peek_stream(self.raw) })
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.context.relaxed(|backend| unsafe { backend.synchronize_stream(self.raw) })
    }

    #[inline(always)]
    pub(crate) fn record(&self, op: &'static str, event: &EventHandle) -> Result<()> {
        self.check_may_record(op, event)?;
        let event = event.raw;
        // SAFETY: both are live, and the stream is of the event's context or a partition of it.
        unsafe { self.backend().record_event(event, self.raw) }
            .inspect_err(|error| self.context.driver.remember_fault(error))
    }

    #[inline]
    pub(crate) fn check_may_record(&self, op: &'static str, event: &EventHandle) -> Result<()> {
        let is_ours = self.context.unpartitioned().is(&event.context);
        if is_ours { Ok(()) } else { Err(self.wrong_context(op, event)) }
    }

    #[cold]
    fn wrong_context(&self, op: &'static str, event: &EventHandle) -> Error {
        if !Arc::ptr_eq(&self.context.driver, &event.context.driver) {
            return Error::other_runtime(op, "event");
        }
        let theirs = event.context.ordinal;
        let ours = self.context.ordinal;
        let message = format!(
            "an event of device {theirs} cannot be recorded on a stream of device {ours} that is \
             in another context"
        );
        Error::new(ErrorKind::Mismatch, op, message)
            .with_help("take the event from the stream's own device; any stream may wait for it")
    }

    #[inline(always)]
    pub(crate) fn wait(&self, op: &'static str, event: &EventHandle) -> Result<()> {
        self.context.driver.check_same(op, &event.context.driver, "event")?;
        let event = event.raw;
        // SAFETY: both are live, and of one backend.
        unsafe { self.backend().wait_event(self.raw, event) }
    }

    /// Whether it is in a capture, and the driver's id of that capture if it is active.
    #[inline]
    pub(crate) fn capture_status(&self) -> Result<(CaptureStatus, u64)> {
        // SAFETY: the stream is live.
        unsafe { self.backend().capture_status(self.raw) }
    }

    pub(crate) fn begin_capture(&self, mode: CaptureMode) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { self.backend().begin_capture(self.raw, mode) }
    }

    /// How many nodes the driver's capture of the stream has, or 0 if there is none.
    pub(crate) fn count_captured(&self) -> Result<usize> {
        // SAFETY: the stream is live.
        self.context.relaxed(|backend| unsafe { backend.count_captured(self.raw) })
    }

    /// Ends the capture that began on the stream.
    pub(crate) fn end_capture(&self) -> Result<GraphHandle> {
        // SAFETY: the stream is live.
        let raw = unsafe { self.backend().end_capture(self.raw) }?;
        Ok(GraphHandle { raw: Some(raw), context: self.context.clone(), partitions: Vec::new() })
    }

    /// Ends a capture that should have stayed empty, and returns whether anything reached it.
    pub(crate) fn discard_capture(&self) -> Result<bool> {
        match self.end_capture().and_then(|mut graph| graph.count_nodes()) {
            Ok(nodes) => Ok(nodes > 0),
            // A call that no capture allows, such as a wait, leaves no node but breaks the capture.
            Err(error) if error.kind() == ErrorKind::CaptureFailed => Ok(true),
            Err(error) => Err(error),
        }
    }

    /// Keeps `value` for as long as the graph that is being captured can run. The driver may drop it
    /// on a thread of its own, so that is done as a callback.
    pub(crate) fn retain_in_capture(&self, value: impl Any + Send) -> Result<()> {
        let value = Box::new(crate::base::dropped_as_callback(value));
        // SAFETY: the stream is live, and the driver refuses the call outside an active capture.
        // The wrapper keeps the value's destructor from unwinding or calling the backend.
        self.context.relaxed(|backend| unsafe { backend.retain_in_capture(self.raw, value) })
    }

    /// Queues one command.
    ///
    /// # Safety
    ///
    /// As for the backend's method for that kind of command, apart from the stream being live.
    #[inline]
    pub(crate) unsafe fn queue(&self, command: NodeWork<'_>) -> Result<()> {
        let backend = self.backend();
        let stream = self.raw;
        // SAFETY: the stream is live, and the rest is the caller's duty.
        unsafe {
            match command {
                NodeWork::Kernel(ref launch) => backend.launch_kernel(stream, launch),
                NodeWork::Simulated(work) => backend.simulate(stream, work),
                NodeWork::Copy { from, to, bytes } => backend.copy(stream, from, to, bytes),
                NodeWork::Copy2d(copy) => backend.copy_2d(stream, copy),
                NodeWork::Fill { address, pattern, stride, count } => {
                    backend.fill(stream, address, pattern, stride, count)
                }
                NodeWork::Record(event) => backend.capture_record(event, stream),
                NodeWork::Host(call) => backend.launch_host(stream, call),
                NodeWork::Empty => Ok(()),
                _ => unreachable!("only a graph has a child graph for a node"),
            }
        }
    }

    /// Queues a plan's node on a stream that is in no capture, where a record is a plain one.
    ///
    /// # Safety
    ///
    /// As for [`queue`](Self::queue).
    pub(crate) unsafe fn run(&self, node: NodeWork<'_>) -> Result<()> {
        // SAFETY: the stream is live, and the rest is the caller's duty.
        unsafe {
            match node {
                NodeWork::Record(event) => self.backend().record_event(event, self.raw),
                node => self.queue(node),
            }
        }
    }

    /// Queues a copy between the memory of two contexts, unless it is empty.
    ///
    /// # Safety
    ///
    /// As for [`Memory::copy_peer`](crate::backend::Memory::copy_peer).
    pub(crate) unsafe fn copy_peer(
        &self,
        (from_context, from): (&Context, u64),
        (to_context, to): (&Context, u64),
        bytes: usize,
    ) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let from = (from_context.raw(), from);
        let to = (to_context.raw(), to);
        // SAFETY: the stream and the contexts are live, and the rest is the caller's duty.
        unsafe { self.backend().copy_peer(self.raw, from, to, bytes) }
    }

    /// Queues a launch of a graph.
    ///
    /// # Safety
    ///
    /// As for [`Captures::launch`](crate::backend::Captures::launch), and `exec` is dropped only
    /// after the launch is done.
    #[inline]
    pub(crate) unsafe fn launch_graph(&self, exec: &ExecHandle) -> Result<()> {
        // SAFETY: the caller's duty is the same.
        self.context.relaxed(|backend| unsafe { backend.launch(exec.raw, self.raw) })
    }

    /// Holds back the stream's later work until the result is dropped. With `this_thread`, only the
    /// calling thread will drop it.
    ///
    /// # Safety
    ///
    /// The stream is in no capture.
    #[cfg(feature = "testing")]
    pub(crate) unsafe fn close_gate(&self, this_thread: bool) -> Result<impl Send + Sync + use<>> {
        // SAFETY: the stream is live, and in no capture.
        let raw = unsafe { self.backend().close_gate(self.raw, this_thread) }?;
        Ok(scopeguard::guard(self.context.driver.clone(), move |driver| {
            if !driver.has_forked() {
                // SAFETY: the gate came from `close_gate`, and this is its only use.
                unsafe { driver.backend.open_gate(raw) };
            }
        }))
    }
}
