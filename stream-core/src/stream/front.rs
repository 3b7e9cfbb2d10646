//! What each thread keeps for each device.
//!
//! It is dropped when the thread exits, which returns its streams and events to the pools. No value
//! is dropped while the table is borrowed, since an observer of that drop may come back here.

use std::cell::RefCell;

use smallvec::SmallVec;

use super::{Hold, Slot};
use crate::device::DeviceState;
use crate::shared::Ref;
use crate::{Error, ErrorKind, Event, Result, Stream};

#[derive(Default)]
pub(super) enum EventSlot {
    #[default]
    Empty,
    Lent,
    Cached(Event),
}

pub(super) struct Front {
    pub(super) current: Option<Stream>,
    pub(super) per_thread_default: Option<Hold<Slot>>,
    /// By index. There is more than one only where an earlier one was caught in a capture.
    pub(super) sides: Vec<SmallVec<[Hold<Slot>; 1]>>,
    pub(super) events: Vec<EventSlot>,
    /// For each priority level, this thread's place among the shared streams.
    pub(super) cursors: Box<[Option<usize>]>,
    device: Ref<DeviceState>,
}

thread_local! {
    static FRONTS: RefCell<Vec<Front>> = const { RefCell::new(Vec::new()) };
}

/// Runs `edit` on this thread's front, if it has one and is not exiting.
#[inline]
pub(super) fn existing<R>(device: &DeviceState, edit: impl FnOnce(&mut Front) -> R) -> Option<R> {
    let find = |fronts: &RefCell<Vec<Front>>| {
        fronts.borrow_mut().iter_mut().find(|front| front.device.is(device)).map(edit)
    };
    FRONTS.try_with(find).ok().flatten()
}

/// Runs `edit` on this thread's front, which is made if need be.
#[inline]
pub(super) fn with<R>(
    op: &'static str,
    device: &Ref<DeviceState>,
    edit: impl FnOnce(&mut Front) -> R,
) -> Result<R> {
    let mut edit = Some(edit);
    let mut run = || existing(device, |front| edit.take().map(|edit| edit(front))).flatten();
    run()
        .or_else(|| {
            create(device);
            run()
        })
        .ok_or_else(|| exiting(op))
}

#[cold]
fn create(device: &Ref<DeviceState>) {
    forget_closed();
    _ = FRONTS.try_with(|fronts| {
        fronts.borrow_mut().push(Front {
            current: None,
            per_thread_default: None,
            sides: Vec::new(),
            events: Vec::new(),
            cursors: device.info.priorities.clone().map(|_| None).collect(),
            device: device.clone(),
        });
    });
}

#[cold]
pub(super) fn exiting(op: &'static str) -> Error {
    Error::new(ErrorKind::WrongThread, op, "this thread is exiting, and its caches are gone")
}

/// Drops this thread's fronts for devices that have no handle left.
pub(crate) fn forget_closed() {
    let closed = FRONTS.try_with(|fronts| {
        fronts.borrow_mut().extract_if(.., |front| front.device.is_closed()).collect::<Vec<_>>()
    });
    drop(closed);
}
