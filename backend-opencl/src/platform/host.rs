//! Holding a queue back until the host lets it go on: gates, and host functions.

use std::sync::Mutex;
use std::sync::mpsc::{self, Sender};

use opencl_sys::{CL_COMPLETE, cl_int};
use stream_core_types::{Error, ErrorKind, RawStream, Result};

use super::Platform;
use super::queue::Queue;
use crate::release;
use crate::sys::{Marker, lock};

/// A user event that a queue waits for. Dropping it lets the queue go on.
#[derive(Debug)]
pub(super) struct Gate {
    pub(super) event: Marker,
    /// What the event is set to.
    status: cl_int,
}

impl Gate {
    /// Opens it. With an error for `status`, the work behind it fails.
    pub(super) fn open_with(mut self, status: cl_int) {
        self.status = status;
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        // SAFETY: it is a live user event, whose status is set only here.
        _ = unsafe { call!(clSetUserEventStatus(self.event.raw(), self.status)) };
    }
}

type Job = Box<dyn FnOnce() + Send>;

/// The thread that runs host functions, one at a time. The driver's own callbacks must not block,
/// and may even run inside the call that sets them.
#[derive(Debug, Default)]
pub(super) struct HostThread(Mutex<Option<Sender<Job>>>);

impl HostThread {
    /// The way to the thread, which is started on first use.
    fn sender(&self) -> Result<Sender<Job>> {
        let mut sender = lock(&self.0);
        if let Some(sender) = &*sender {
            return Ok(sender.clone());
        }
        let (new, jobs) = mpsc::channel::<Job>();
        let run_jobs = move || {
            for job in jobs {
                job();
            }
        };
        let thread = std::thread::Builder::new().name("stream-core-opencl".into());
        thread.spawn(run_jobs).map_err(|error| {
            let message = format!("the thread for host functions did not start: {error}");
            Error::new(ErrorKind::Driver, "callback", message)
        })?;
        Ok(sender.insert(new).clone())
    }
}

impl Platform {
    /// A gate for the queue, which does not wait for it yet.
    pub(super) fn new_gate(&self, queue: &Queue) -> Result<Gate> {
        let context = self.context(queue.device);
        // SAFETY: the context is live, and the call gives a reference to a new event.
        let event = unsafe { Marker::from_raw(create!(clCreateUserEvent(context))?) };
        let gate = Gate { event, status: CL_COMPLETE };
        release::postpone_until(gate.event.share()?);
        Ok(gate)
    }

    /// Runs a function between the queue's work so far and its later work. It may fail with one of
    /// the driver's codes, which then fails the queue's later work.
    pub(super) fn run_in_order(
        &self,
        stream: RawStream,
        function: impl FnOnce() -> Result<(), cl_int> + Send + 'static,
    ) -> Result<()> {
        let thread = self.host_thread.sender()?;
        let queue = self.queue(stream)?;
        let gate = self.new_gate(&queue)?;
        queue.mark_and_wait_for(&gate.event)?.when_reached(move |status| {
            _ = thread.send(Box::new(move || {
                // After work that failed, the function would see wrong results.
                let result = if status == CL_COMPLETE { function() } else { Ok(()) };
                gate.open_with(result.err().unwrap_or(CL_COMPLETE));
            }));
        })
    }
}
