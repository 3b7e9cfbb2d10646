//! Holding a queue back until the host lets it go on: gates, and host functions.

use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::mpsc::{self, Sender};

use opencl_sys::{CL_COMPLETE, cl_event, cl_int};

use crate::sys::{Marker, lock, pointer};
use crate::{Error, ErrorKind, Platform, Result};

/// A user event that a queue waits for. Dropping it lets the queue go on.
#[derive(Debug)]
pub struct Gate(Marker);

impl Drop for Gate {
    fn drop(&mut self) {
        // SAFETY: it is a live user event, whose status is set only here.
        _ = unsafe { call!(clSetUserEventStatus(self.0.raw(), CL_COMPLETE)) };
    }
}

type Job = Box<dyn FnOnce() + Send>;

/// The thread that runs host functions, one at a time. The driver's own callbacks must not block,
/// and may even run inside the call that sets them.
#[derive(Debug, Default)]
pub(crate) struct HostThread(Mutex<Option<Sender<Job>>>);

impl HostThread {
    /// The way to the thread, which is started on first use.
    fn sender(&self) -> Result<Sender<Job>> {
        let mut sender = lock(&self.0);
        if let Some(sender) = &*sender {
            return Ok(sender.clone());
        }
        let (new, jobs) = mpsc::channel::<Job>();
        let thread = std::thread::Builder::new().name("stream-core-opencl".into());
        thread.spawn(move || jobs.into_iter().for_each(|job| job())).map_err(|error| {
            let message = format!("the thread for host functions did not start: {error}");
            Error::new(ErrorKind::Driver, "callback", message)
        })?;
        Ok(sender.insert(new).clone())
    }
}

/// A host function whose queue has not reached it yet.
struct Pending {
    function: Job,
    gate: Gate,
    thread: Sender<Job>,
}

/// `data` is a boxed [`Pending`], and the driver calls this once.
extern "C" fn on_reached(_: cl_event, status: cl_int, data: *mut c_void) {
    // SAFETY: `launch_host` gave up the box for this one call.
    let Pending { function, gate, thread } = *unsafe { Box::from_raw(data.cast::<Pending>()) };
    _ = thread.send(Box::new(move || {
        // After work that failed, the function would see wrong results.
        if status == CL_COMPLETE {
            function();
        }
        drop(gate);
    }));
}

impl Platform {
    /// Holds back the queue's later work.
    pub fn close_gate(&self, queue: usize) -> Result<Gate> {
        // SAFETY: the context is live, and the call gives a reference to a new event.
        let event = unsafe { Marker::from_raw(create!(clCreateUserEvent(pointer(self.context)))?) };
        let gate = Gate(event);
        self.queue(queue)?.wait_for(&gate.0).map(|()| gate)
    }

    /// Runs `function`, which must not unwind, after the queue's work so far and before its later
    /// work. If this fails, it never runs.
    pub fn launch_host(
        &self,
        queue: usize,
        function: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let (thread, marker) = (self.host_thread.sender()?, self.queue(queue)?.mark()?);
        let pending =
            Pending { function: Box::new(function), gate: self.close_gate(queue)?, thread };
        let data = Box::into_raw(Box::new(pending));
        // SAFETY: the event is live, and the box is the callback's unless the call fails.
        unsafe {
            call!(clSetEventCallback(marker.raw(), CL_COMPLETE, Some(on_reached), data.cast()))
                .inspect_err(|_| drop(Box::from_raw(data)))
        }
    }
}
