//! Streams, kernels, host functions and gates.

use std::sync::Arc;
use std::time::Duration;

use stream_core_types::{RawContext, RawGate, RawStream, Result, SimulatedWork, StreamInfo};

use crate::error::Failure;
use crate::sim::{Action, State, Target};
use crate::{Call, Driver};

fn target(stream: RawStream) -> impl FnOnce(&mut State) -> Result<Target, Failure> {
    move |state| state.stream(stream).and_then(|key| state.stream_target(key))
}

impl Driver {
    /// Creates a stream, with the handle of the one destroyed last if there is one. A priority out
    /// of range is clamped silently.
    pub fn create_stream(
        &self,
        context: RawContext,
        priority: i32,
        blocking: bool,
    ) -> Result<RawStream> {
        self.call(Call::CreateStream, |state| state.create_stream(context, priority, blocking))
    }

    /// Destroys a stream. Its work still runs, but a capture that it is in is lost.
    pub fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        self.destroy(Call::DestroyStream, |state| state.destroy_stream(stream))
    }

    /// Runs a seeded amount of work, and tells whether the stream's is then done.
    pub fn query_stream(&self, stream: RawStream) -> Result<bool> {
        self.query(Call::QueryStream, target(stream))
    }

    /// A query that runs nothing, and leaves the schedule as it was.
    pub fn peek_stream(&self, stream: RawStream) -> Result<bool> {
        self.peek(Call::QueryStream, target(stream))
    }

    /// Waits for the stream's work so far. That of a legacy stream includes its context's blocking
    /// streams'.
    pub fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        self.synchronize(Call::SynchronizeStream, target(stream))
    }

    /// Describes a stream without disturbing a capture. A reserved handle means a stream of this
    /// thread's current context, and gives `None` if there is none.
    pub fn describe_stream(&self, handle: usize) -> Result<Option<StreamInfo>> {
        self.call(Call::DescribeStream, |state| {
            let context = match state.threads.current().context {
                Some(context) => context,
                None if handle <= RawStream::PER_THREAD => return Ok(None),
                None => RawContext(0),
            };
            let key = state.stream(RawStream { context, handle })?;
            Ok(Some(state.describe_stream(key)))
        })
    }

    /// The priority that the stream was granted. Asking fails where queueing work would: in a
    /// broken capture, and on a legacy stream beside a blocking stream's capture, which it breaks.
    pub fn stream_priority(&self, stream: RawStream) -> Result<i32> {
        self.call_on(Call::DescribeStream, stream, |state, key| state.stream_priority(key))
    }

    /// A number that no other stream ever has. Asking a capturing stream fails and breaks the
    /// capture.
    pub fn stream_id(&self, stream: RawStream) -> Result<u64> {
        Ok(self.id_and_flag(stream)?.0)
    }

    /// Whether the stream is ordered with the legacy one. Asking a capturing stream fails and
    /// breaks the capture.
    pub fn stream_is_blocking(&self, stream: RawStream) -> Result<bool> {
        Ok(self.id_and_flag(stream)?.1)
    }

    /// Queues a kernel that only takes time.
    pub fn delay(&self, stream: RawStream, duration: Duration) -> Result<()> {
        self.submit(Call::LaunchKernel, stream, Action::Kernel { duration, body: None })
    }

    /// Queues a kernel. An error or a panic in its body faults the device.
    ///
    /// # Safety
    ///
    /// Until the kernel has run, the host makes no access to pinned memory that conflicts with the
    /// body's, and holds no reference that would.
    pub unsafe fn simulate(&self, stream: RawStream, work: SimulatedWork<'_>) -> Result<()> {
        // The state only borrows the action, so that a refused one is dropped outside the lock.
        let action = self.kernel_action(work);
        self.queue(Call::LaunchKernel, stream, |state, key| {
            state.submit(key, action.as_ref().map_err(Clone::clone)?)
        })
    }

    /// Queues a host function. It is skipped after a fault, and a panic in it is one.
    pub fn launch_host(
        &self,
        stream: RawStream,
        function: impl Fn() + Send + Sync + 'static,
    ) -> Result<()> {
        self.submit(Call::LaunchHost, stream, Action::Host(Arc::new(function)))
    }

    /// Holds back the stream's later work until the gate is opened.
    ///
    /// A wait for that work fails as a deadlock once [`Config::patience`](crate::Config::patience)
    /// runs out. `this_thread` promises that only the calling thread will open the gate, so a wait
    /// that keeps it from doing so fails at once.
    pub fn close_gate(&self, stream: RawStream, this_thread: bool) -> Result<RawGate> {
        self.queue(Call::CloseGate, stream, |state, key| state.close_gate(key, this_thread))
    }

    /// Opens a gate. It runs nothing, and may be called from a host function or a body.
    pub fn open_gate(&self, gate: RawGate) {
        self.infallible(Call::OpenGate, |state| state.open_gate(gate));
    }

    fn id_and_flag(&self, stream: RawStream) -> Result<(u64, bool)> {
        self.call_on(Call::DescribeStream, stream, |state, key| state.stream_id_and_flag(key))
    }

    /// The state only borrows the action, so that a refused one is dropped here, outside the lock.
    fn submit(&self, call: Call, stream: RawStream, action: Action) -> Result<()> {
        self.queue(call, stream, |state, key| state.submit(key, &action))
    }
}
