//! One plain event that each thread keeps at hand.
//!
//! A record and a wait have about two atomic operations to spend above the driver's cost, and the
//! wait needs those. So the event comes and goes through a thread-local cell, not the pool's lock.
//! Only an immortal device does this: a mock's events must all die with it, whichever thread has
//! them.

use std::cell::Cell;

use super::DeviceState;
use crate::backend::{EventFlags, RawEvent};

struct Spare {
    /// Set only once `AT_EXIT` is registered.
    device: Cell<Option<&'static DeviceState>>,
    /// 0 for none.
    event: Cell<usize>,
}

struct AtExit;

impl Drop for AtExit {
    fn drop(&mut self) {
        give_back();
    }
}

thread_local! {
    // With no destructor of its own, so that using it needs no check.
    static SPARE: Spare = const { Spare { device: Cell::new(None), event: Cell::new(0) } };
    static AT_EXIT: AtExit = const { AtExit };
}

impl Spare {
    #[inline]
    fn is_for(&self, device: &DeviceState) -> bool {
        self.device.get().is_some_and(|ours| std::ptr::eq(ours, device))
    }
}

#[inline]
pub(super) fn take(device: &DeviceState) -> Option<RawEvent> {
    let event = SPARE.with(|spare| if spare.is_for(device) { spare.event.take() } else { 0 });
    (event != 0).then_some(RawEvent(event))
}

/// Returns whether the thread now has the event.
#[inline]
pub(super) fn put(device: &'static DeviceState, event: RawEvent) -> bool {
    let has_room = SPARE.with(|spare| spare.event.get() == 0)
        && (SPARE.with(|spare| spare.is_for(device)) || switch(device));
    if has_room {
        SPARE.with(|spare| spare.event.set(event.0));
    }
    has_room
}

#[cold]
fn switch(device: &'static DeviceState) -> bool {
    AT_EXIT.try_with(|_| SPARE.with(|spare| spare.device.set(Some(device)))).is_ok()
}

/// Returns this thread's spare to its pool.
pub(super) fn give_back() {
    if let (Some(device), event @ 1..) =
        SPARE.with(|spare| (spare.device.take(), spare.event.take()))
        && !device.engine.process.has_forked()
    {
        device.pool_event(EventFlags::default(), RawEvent(event));
    }
}
