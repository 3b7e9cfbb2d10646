//! Streams as queues of work: their state, how far the device has got, and what waits for it.
//!
//! This layer keeps things alive for the device. An operation adds its stream to the [`Users`] of each
//! thing that it touches. When such a thing is dropped, it goes to the retire queue with those streams,
//! and is released once a [`Fence`] on each of them has passed.

mod captures;
mod deferred;
mod fence;
mod graph_event;
mod observed_point;
pub(crate) mod poller;
mod retire;
mod stream;
mod users;

pub(crate) use deferred::{Deferred, Kept};
pub(crate) use fence::{Checkpoint, Fence};
pub(crate) use graph_event::{GraphEvent, SpanEvents, TimedLaunch, TimedLaunches};
pub(crate) use observed_point::ObservedPoint;
pub(crate) use retire::STAGING_WINDOW;
pub(crate) use stream::{
    Flags, Holder, Loan, Local, Locked, OpGuard, PanicReport, StreamState, TransitionGuard,
};
pub(crate) use users::{InUse, Users};

use crate::base::limits::LiveLimits;
use crate::base::{Arc, Mutex, WeakList, thread};
use crate::driver::Driver;
use crate::hub::{Action, Hub, Task};

/// The kind of memory that has run out.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shortage {
    /// That of the device with this ordinal.
    Device(usize),
    Pinned,
}

/// Holds memory that it can do without.
pub(crate) trait Reclaim: Send + Sync {
    /// Retires what it has of that kind, and returns whether there was any.
    fn reclaim(&self, shortage: Shortage) -> bool;
}

/// What every object of one runtime shares.
// Every operation reads it, so the counts of its `Arc` get a cache line of their own.
#[repr(align(128))]
pub(crate) struct RuntimeShared {
    pub(crate) driver: Arc<Driver>,
    /// An id that no other runtime ever has.
    pub(crate) serial: u64,
    pub(crate) limits: LiveLimits,
    pub(crate) hub: Arc<Hub>,
    pub(crate) retired: retire::RetireQueue,
    pub(crate) captures: captures::OpenCaptures,
    pub(crate) poller: poller::Poller,
    pub(crate) panics: stream::DevicePanics,
    /// Every stream that the runtime knows, held or not.
    pub(crate) streams: WeakList<StreamState>,
    /// Held while the driver is asked about a borrowed stream by a thread that has no loan of it.
    loan_ending: Mutex<()>,
    /// The caches that give memory back when it runs out.
    pub(crate) reclaimable: WeakList<dyn Reclaim>,
    /// The timelines that see inside graphs, and so need events between a recording's operations.
    pub(crate) timelines: WeakList<TimedLaunches>,
}

impl RuntimeShared {
    pub(crate) fn new(driver: Arc<Driver>) -> Self {
        Self {
            driver,
            serial: thread::serial(),
            limits: LiveLimits::new(),
            hub: Arc::default(),
            retired: retire::RetireQueue::default(),
            captures: captures::OpenCaptures::default(),
            poller: poller::Poller::default(),
            panics: stream::DevicePanics::default(),
            streams: WeakList::default(),
            loan_ending: Mutex::default(),
            reclaimable: WeakList::default(),
            timelines: WeakList::default(),
        }
    }

    /// Marks this thread as polling, which orders nothing in strict mode, until the result is dropped.
    pub(crate) fn poll(&self) -> Option<impl Sized + '_> {
        (self.hub.is_active() && !self.driver.has_forked()).then(|| self.hub.begin_task(Task::Poll))
    }

    /// Reports that something was dropped.
    #[track_caller]
    pub(crate) fn emit_drop<'a>(&self, action: impl FnOnce() -> Action<'a>) {
        if self.hub.is_active() && !self.driver.has_forked() {
            self.hub.emit(None, std::panic::Location::caller(), action);
        }
    }
}
