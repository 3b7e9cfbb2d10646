//! Queues.
//!
//! OpenCL can neither ask whether a queue is idle, nor wait for a whole device. So every queue is
//! listed here, with the last marker that was put in it and whether any command has followed that.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use opencl_sys::*;
use stream_core_types::{Error, RawContext, RawStream, Result, StreamInfo};

use super::Platform;
use crate::release::{Object, release};
use crate::scratch::ScratchWord;
use crate::sys::{HashMap, Marker, lock, pointer};

/// How long a query waits for a marker that it had to add. Even an idle queue takes a moment to
/// reach one.
pub(super) const PATIENCE: Duration = Duration::from_micros(200);

type ByHandle = HashMap<usize, Arc<Queue>>;

#[derive(Debug, Default)]
pub(super) struct Queues {
    by_handle: RwLock<ByHandle>,
    /// Those that their owners have let go, and that may have work left.
    pub(super) draining: Mutex<Vec<Arc<Queue>>>,
}

/// A reference to a `cl_command_queue`, so no other queue can get its handle.
#[derive(Debug)]
pub(super) struct Queue {
    pub(super) handle: usize,
    pub(super) device: usize,
    /// A number that no other queue ever has.
    pub(super) id: u64,
    /// Another library made it, and has a reference of its own.
    pub(super) is_foreign: bool,
    /// How many times it was described and not yet forgotten. It changes under the list's lock.
    pub(super) descriptions: AtomicUsize,
    /// Held while work is queued, so that none gets between a host function's two commands.
    order: Mutex<()>,
    pub(super) scratch: Mutex<Option<ScratchWord>>,
    /// How many commands it has been given. Each is counted after it is queued.
    commands: AtomicU64,
    progress: Mutex<Progress>,
}

/// The first `commands` are done once `marker` is reached, or are done already if there is none.
#[derive(Debug, Default)]
struct Progress {
    commands: u64,
    marker: Option<Marker>,
}

impl Queue {
    /// # Safety
    ///
    /// The caller gives up a reference to the queue, which is in-order and on that device.
    pub(super) unsafe fn new(raw: cl_command_queue, device: usize, is_foreign: bool) -> Arc<Self> {
        static IDS: AtomicU64 = AtomicU64::new(1);
        Arc::new(Self {
            handle: raw.expose_provenance(),
            device,
            id: IDS.fetch_add(1, Ordering::Relaxed),
            is_foreign,
            descriptions: AtomicUsize::new(0),
            order: Mutex::default(),
            scratch: Mutex::default(),
            commands: AtomicU64::new(0),
            progress: Mutex::default(),
        })
    }

    #[inline]
    fn raw(&self) -> cl_command_queue {
        pointer(self.handle)
    }

    #[inline]
    fn count_command(&self) {
        self.commands.fetch_add(1, Ordering::Release);
    }

    /// Has `enqueue` give the queue a command, and starts that.
    #[inline]
    pub(super) fn submit(&self, enqueue: impl FnOnce(*mut c_void) -> Result<()>) -> Result<()> {
        let order = lock(&self.order);
        enqueue(self.raw())?;
        drop(order);
        self.start_command()
    }

    /// Counts a command that was just queued, and starts it.
    #[inline]
    pub(super) fn start_command(&self) -> Result<()> {
        self.count_command();
        // SAFETY: `self` keeps the queue alive.
        unsafe { call!(clFlush(self.raw())) }
    }

    /// Makes its later commands wait for `marker`, which is of the same context.
    #[inline]
    pub(super) fn wait_for(&self, marker: &Marker) -> Result<()> {
        // SAFETY: the queue and the one event of the list are live.
        unsafe { call!(clEnqueueBarrierWithWaitList(self.raw(), 1, &marker.raw(), null_mut())) }?;
        self.count_command();
        Ok(())
    }

    /// Marks its present end.
    #[inline]
    pub(super) fn mark(&self) -> Result<Marker> {
        let commands = self.commands.load(Ordering::Acquire);
        // SAFETY: `self` keeps the queue alive.
        let marker = unsafe { Marker::enqueue(self.raw()) }?;
        self.advance(Progress { commands, marker: Some(marker.share()?) });
        Ok(marker)
    }

    /// Marks its present end, and makes all work behind that mark wait for `gate`.
    pub(super) fn mark_and_wait_for(&self, gate: &Marker) -> Result<Marker> {
        let _order = lock(&self.order);
        let marker = self.mark()?;
        self.wait_for(gate)?;
        Ok(marker)
    }

    /// [`mark`](Self::mark) for an event, with the marker that `enqueue` puts in the queue. That
    /// counts as a command, so that the queue is not done before the event is.
    #[inline]
    pub(super) fn record(
        &self,
        enqueue: impl FnOnce(*mut c_void) -> Result<Marker>,
    ) -> Result<Marker> {
        let before = self.commands.load(Ordering::Acquire);
        let marker = enqueue(self.raw())?;
        // A command that another thread counted meanwhile may be behind the marker.
        let is_next = self.commands.fetch_add(1, Ordering::Release) == before;
        let commands = before + u64::from(is_next);
        self.advance(Progress { commands, marker: Some(marker.share()?) });
        Ok(marker)
    }

    /// Keeps `new`, unless it tells less than what is known.
    #[inline]
    fn advance(&self, new: Progress) {
        let mut known = lock(&self.progress);
        if new.commands > known.commands || new.commands == known.commands && new.marker.is_none() {
            *known = new;
        }
    }

    /// Whether its commands are done, or `None` if only a new marker can tell.
    fn known_to_be_done(&self) -> Result<Option<bool>> {
        let commands = self.commands.load(Ordering::Acquire);
        let mut known = lock(&self.progress);
        if !known.marker.as_ref().map_or(Ok(true), Marker::is_reached)? {
            return Ok(Some(false));
        }
        known.marker = None;
        Ok((known.commands >= commands).then_some(true))
    }

    pub(super) fn is_done(&self, patience: Duration) -> Result<bool> {
        if let Some(done) = self.known_to_be_done()? {
            return Ok(done);
        }
        let marker = self.mark()?;
        let start = Instant::now();
        loop {
            let is_last_try = start.elapsed() >= patience;
            let done = marker.is_reached()?;
            if done || is_last_try {
                return Ok(done);
            }
            std::thread::yield_now();
        }
    }

    pub(super) fn finish(&self) -> Result<()> {
        let commands = self.commands.load(Ordering::Acquire);
        // SAFETY: `self` keeps the queue alive.
        unsafe { call!(clFinish(self.raw())) }?;
        self.advance(Progress { commands, marker: None });
        Ok(())
    }

    /// Counts one more description of it. The caller holds the list's lock.
    pub(super) fn describe(&self) -> StreamInfo {
        self.descriptions.fetch_add(1, Ordering::Relaxed);
        let mut info = StreamInfo::new(self.device, RawContext(self.device));
        info.unique_id = Some(self.id);
        info.blocking = Some(false);
        info
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: this is the reference that `self` holds.
        unsafe { release(Object::Queue(self.handle)) };
    }
}

impl Queues {
    #[inline]
    pub(super) fn read(&self) -> RwLockReadGuard<'_, ByHandle> {
        self.by_handle.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn write(&self) -> RwLockWriteGuard<'_, ByHandle> {
        self.by_handle.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Releases a queue once its work is done. Some drivers' own release waits for that.
    ///
    /// The queue moves to the draining list while the caller holds the lock of `by_handle`, so that a
    /// wait for the device cannot miss it.
    pub(super) fn drain(&self, by_handle: &mut ByHandle, handle: usize) {
        if let Some(queue) = by_handle.remove(&handle) {
            // Whoever had its handle may have given it work.
            queue.count_command();
            lock(&self.draining).push(queue);
        }
    }

    pub(super) fn release_drained(&self) {
        let is_drained = |queue: &mut Arc<Queue>| queue.is_done(Duration::ZERO).unwrap_or(true);
        let drained: Vec<_> = lock(&self.draining).extract_if(.., is_drained).collect();
        drop(drained);
    }
}

impl Platform {
    #[inline]
    pub(super) fn queue(&self, stream: RawStream) -> Result<Arc<Queue>> {
        self.queues
            .read()
            .get(&stream.handle)
            .cloned()
            .ok_or_else(|| Error::invalid("queue", "the queue is not one of this context's"))
    }
}
