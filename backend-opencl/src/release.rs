//! Releasing queues, programs, kernels and buffers.
//!
//! OpenCL leaves the release of any object but an event undefined while a command waits for a user
//! event that is not set. Gates and host functions are such events. So they are listed here, and a
//! release that comes while one is unset is put off until a later call.

use std::sync::Mutex;

use crate::sys::{Marker, lock, pointer};

/// A reference to one of the driver's objects.
#[derive(Debug)]
pub(crate) enum Object {
    Queue(usize),
    Program(usize),
    Kernel(usize),
    Buffer(usize),
}

struct Releases {
    /// The user events that commands wait for. Some may have been set since.
    user_events: Vec<Marker>,
    postponed: Vec<Object>,
}

/// The lock is held during a release, so that no command starts to wait meanwhile.
static RELEASES: Mutex<Releases> =
    Mutex::new(Releases { user_events: Vec::new(), postponed: Vec::new() });

/// A user event that was set to an error holds nothing back either.
fn is_set(user_event: &Marker) -> bool {
    user_event.is_reached().unwrap_or(true)
}

impl Releases {
    fn has_unset_user_event(&mut self) -> bool {
        while self.user_events.pop_if(|user_event| is_set(user_event)).is_some() {}
        !self.user_events.is_empty()
    }

    /// Releases the postponed objects that `wanted` picks, unless a user event is unset.
    fn run(&mut self, wanted: impl Fn(&Object) -> bool) {
        if self.has_unset_user_event() {
            return;
        }
        for object in self.postponed.extract_if(.., |object| wanted(object)) {
            // SAFETY: whoever called `release` gave up this reference.
            _ = unsafe {
                match object {
                    Object::Queue(queue) => call!(clReleaseCommandQueue(pointer(queue))),
                    Object::Program(program) => call!(clReleaseProgram(pointer(program))),
                    Object::Kernel(kernel) => call!(clReleaseKernel(pointer(kernel))),
                    Object::Buffer(buffer) => call!(clReleaseMemObject(pointer(buffer))),
                }
            };
        }
    }
}

/// Postpones all releases until `user_event` is set. Call it before a command waits for the event.
pub(crate) fn postpone_until(user_event: Marker) {
    let user_events = &mut lock(&RELEASES).user_events;
    // The list is swept only when it is full, so that a long one costs no more for each event.
    if user_events.len() == user_events.capacity() {
        user_events.retain(|user_event| !is_set(user_event));
        user_events.reserve(user_events.len());
    }
    user_events.push(user_event);
}

/// Whether a gate or a host function holds a queue back. A wait for the device might then never end.
pub(crate) fn is_a_queue_held_back() -> bool {
    lock(&RELEASES).has_unset_user_event()
}

/// Releases an object now if OpenCL allows that, and otherwise in a later call.
///
/// # Safety
///
/// The caller gives up a reference to the object.
pub(crate) unsafe fn release(object: Object) {
    let is_queue = |object: &Object| matches!(object, Object::Queue(_));
    // Releasing anything else may wait for the device, which destroying a queue must not.
    let may_wait = !is_queue(&object);
    let mut releases = lock(&RELEASES);
    releases.postponed.push(object);
    releases.run(|object| may_wait || is_queue(object));
}

/// Releases what was postponed, if OpenCL now allows that. It may wait for the device.
pub(crate) fn release_postponed() {
    lock(&RELEASES).run(|_| true);
}
