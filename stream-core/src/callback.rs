//! Host callbacks.

use std::ffi::c_void;
use std::panic::Location;

use crate::backend::{HostFn, Streams as _};
use crate::engine::Engine;
use crate::observe::Milestone;
use crate::shared::Ref;
use crate::stream::{Slot, Submission};
use crate::sync::{Arc, Mutex, Ordering};
use crate::{Error, ErrorKind, Result, Stream, thread};

/// Where a stream's callbacks leave the message of their first panic.
#[derive(Default)]
pub(crate) struct Failure {
    panic: Mutex<Option<String>>,
    /// Where it goes instead, for a stream that works on another's behalf.
    forward: Mutex<Option<Arc<Failure>>>,
}

impl Failure {
    fn report(&self, panic: String) {
        let forward = self.forward.lock().clone();
        match forward {
            Some(forward) => forward.report(panic),
            None => _ = self.panic.lock().get_or_insert(panic),
        }
    }

    pub(crate) fn take(&self, op: &'static str) -> Result<()> {
        self.panic.lock().take().map_or(Ok(()), |panic| {
            Err(Error::new(ErrorKind::Callback, op, format!("a host callback panicked: {panic}")))
        })
    }
}

impl Slot {
    fn failure(&self) -> Arc<Failure> {
        self.tenant.lock().failure.get_or_insert_default().clone()
    }

    /// Makes its callbacks' panics `other`'s to report, as nobody waits for this stream itself.
    pub(crate) fn report_through(&self, other: &Slot) {
        let (ours, theirs) = (self.failure(), other.failure());
        *ours.forward.lock() = Some(theirs);
    }
}

enum Body {
    Once(Box<dyn FnOnce() + Send>),
    Repeating(Arc<dyn Fn() + Send + Sync>),
    Spent,
}

pub(crate) struct Callback {
    body: Mutex<Body>,
    failure: Mutex<Arc<Failure>>,
    /// Once it runs, the host knows that the stream has got this far.
    milestone: Option<Arc<Milestone>>,
    location: &'static Location<'static>,
}

impl Callback {
    /// A graph that holds it is being launched on `slot`.
    pub(crate) fn report_to(&self, slot: &Slot) {
        *self.failure.lock() = slot.failure();
    }

    fn run(&self) {
        if let Some(milestone) = &self.milestone {
            milestone.reached(self.location);
        }
        let mut body = self.body.lock();
        let next = match &*body {
            Body::Repeating(function) => Body::Repeating(function.clone()),
            Body::Once(_) | Body::Spent => Body::Spent,
        };
        let now = std::mem::replace(&mut *body, next);
        drop(body);
        match now {
            Body::Once(function) => function(),
            Body::Repeating(function) => function(),
            Body::Spent => {}
        }
    }
}

/// # Safety
///
/// `data` points to a live `Callback`.
unsafe extern "C" fn trampoline(data: *mut c_void) {
    // SAFETY: a `Queued` keeps it until the device is past every run of it.
    let callback = unsafe { &*data.cast::<Callback>() };
    if let Err(panic) = thread::as_callback(|| callback.run()) {
        callback.failure.lock().report(panic);
    }
}

/// What the retire queue or a graph holds while the driver has a pointer to the callback.
struct Queued {
    callback: Arc<Callback>,
    engine: Ref<Engine>,
}

impl Drop for Queued {
    fn drop(&mut self) {
        let body = std::mem::replace(&mut *self.callback.body.lock(), Body::Spent);
        if self.engine.faulted.load(Ordering::SeqCst) {
            // A fault ends every wait, perhaps while the driver's thread is still in the callback.
            std::mem::forget(self.callback.clone());
        }
        drop(body);
    }
}

impl Stream {
    /// Runs `callback` on a thread of the driver's once the work so far is done. Later work waits
    /// for it, which costs the stream tens of microseconds; to wake a task, await
    /// [`completion`](Self::completion) instead.
    ///
    /// Calls into this library from the callback return an error, though dropping its objects is
    /// fine. A panic is caught, and reported by the host's next wait for this stream or, for a
    /// lane, its parent. After a device fault the callback is dropped unrun.
    ///
    /// # Errors
    ///
    /// In a capture, where it would have to run at each launch; see
    /// [`repeating_callback`](Self::repeating_callback).
    #[track_caller]
    pub fn callback(&self, callback: impl FnOnce() + Send + 'static) -> Result<()> {
        self.queue_callback(Body::Once(Box::new(callback)), Location::caller())
    }

    /// [`callback`](Self::callback) for code that may be captured: in a graph it runs at each
    /// launch.
    #[track_caller]
    pub fn repeating_callback(&self, callback: impl Fn() + Send + Sync + 'static) -> Result<()> {
        self.queue_callback(Body::Repeating(Arc::new(callback)), Location::caller())
    }

    fn queue_callback(&self, body: Body, location: &'static Location<'static>) -> Result<()> {
        const OP: &str = "callback";
        let engine = self.slot.engine();
        engine.reap();
        let mut submission = Submission::begin(&self.slot, OP, location)?;
        let milestone = match (&submission.entry.member, &body) {
            (None, _) => Milestone::record(engine, self.id(), location),
            (Some(_), Body::Repeating(_)) => None,
            (Some(_), _) => {
                let error = self.slot.uncapturable(OP, "a callback that runs once");
                return Err(error.with_help("use `repeating_callback`, which runs at each launch"));
            }
        };
        let (body, failure) = (Mutex::new(body), Mutex::new(self.slot.failure()));
        let callback = Arc::new(Callback { body, failure, milestone, location });
        let call = HostFn { function: trampoline, data: Arc::as_ptr(&callback).cast_mut().cast() };
        if let Some(member) = &submission.entry.member {
            member.add_callback(&callback);
        }
        submission.keep(Box::new(Queued { callback, engine: engine.clone() }));
        // SAFETY: `self` holds the stream, and the submission keeps the callback while it can run.
        submission.work(OP, &[], |_, backend, stream| unsafe { backend.launch_host(stream, call) })
    }
}
