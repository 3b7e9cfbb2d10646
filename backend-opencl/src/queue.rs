//! Queues.
//!
//! OpenCL can neither ask whether a queue is idle, nor wait for a whole device. So every queue is
//! listed here, with the last marker that was put in it and whether any command has followed that.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::{Duration, Instant};

use opencl_sys::*;

use crate::sys::{HashMap, Marker, lock, pointer};
use crate::{Error, ErrorKind, Platform, Result};

/// How long a query waits for a marker that it had to add. Even an idle queue takes a moment to
/// reach one.
const PATIENCE: Duration = Duration::from_micros(200);

/// What is known of a queue.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct QueueInfo {
    /// Its device.
    pub device: usize,
    /// A number that no other queue ever has.
    pub id: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Queues {
    by_handle: RwLock<HashMap<usize, Arc<Queue>>>,
    /// Those that their owners have let go, and that may have work left.
    draining: Mutex<Vec<Arc<Queue>>>,
}

/// A reference to a `cl_command_queue`, so no other queue can get its handle.
#[derive(Debug)]
pub(crate) struct Queue {
    handle: usize,
    pub(crate) info: QueueInfo,
    /// Another library made it, and has a reference of its own.
    is_foreign: bool,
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
    unsafe fn new(raw: cl_command_queue, device: usize, is_foreign: bool) -> Arc<Self> {
        static IDS: AtomicU64 = AtomicU64::new(1);
        let info = QueueInfo { device, id: IDS.fetch_add(1, Ordering::Relaxed) };
        let (commands, progress) = Default::default();
        Arc::new(Self { handle: raw.expose_provenance(), info, is_foreign, commands, progress })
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
    pub(crate) fn submit(&self, enqueue: impl FnOnce(*mut c_void) -> Result<()>) -> Result<()> {
        enqueue(self.raw())?;
        self.count_command();
        // SAFETY: `self` keeps the queue alive.
        unsafe { call!(clFlush(self.raw())) }
    }

    /// Makes its later commands wait for `marker`, which is of the same context.
    #[inline]
    pub(crate) fn wait_for(&self, marker: &Marker) -> Result<()> {
        // SAFETY: the queue and the one event of the list are live.
        unsafe { call!(clEnqueueBarrierWithWaitList(self.raw(), 1, &marker.raw(), null_mut())) }?;
        self.count_command();
        Ok(())
    }

    /// Marks its present end.
    #[inline]
    pub(crate) fn mark(&self) -> Result<Marker> {
        let commands = self.commands.load(Ordering::Acquire);
        // SAFETY: `self` keeps the queue alive.
        let marker = unsafe { Marker::enqueue(self.raw()) }?;
        self.advance(Progress { commands, marker: Some(marker.share()?) });
        Ok(marker)
    }

    /// [`mark`](Self::mark) for an event. The marker counts as a command, so that the queue is not
    /// done before the event is.
    #[inline]
    pub(crate) fn record(&self) -> Result<Marker> {
        let before = self.commands.load(Ordering::Acquire);
        // SAFETY: `self` keeps the queue alive.
        let marker = unsafe { Marker::enqueue(self.raw()) }?;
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
        let (commands, mut known) = (self.commands.load(Ordering::Acquire), lock(&self.progress));
        if !known.marker.as_ref().map_or(Ok(true), Marker::is_reached)? {
            return Ok(Some(false));
        }
        known.marker = None;
        Ok((known.commands >= commands).then_some(true))
    }

    fn is_done(&self, patience: Duration) -> Result<bool> {
        if let Some(done) = self.known_to_be_done()? {
            return Ok(done);
        }
        let (marker, start) = (self.mark()?, Instant::now());
        loop {
            let is_last_try = start.elapsed() >= patience;
            let done = marker.is_reached()?;
            if done || is_last_try {
                return Ok(done);
            }
            std::thread::yield_now();
        }
    }

    fn finish(&self) -> Result<()> {
        let commands = self.commands.load(Ordering::Acquire);
        // SAFETY: `self` keeps the queue alive.
        unsafe { call!(clFinish(self.raw())) }?;
        self.advance(Progress { commands, marker: None });
        Ok(())
    }

    /// Whether it is another library's, which has released it.
    fn is_abandoned(&self) -> bool {
        // On some drivers a marker counts as a reference, and the poll drops a finished one.
        self.is_foreign && self.known_to_be_done().is_ok() && {
            // SAFETY: `self` keeps the queue alive, and the count has that type.
            let count = unsafe {
                info!(clGetCommandQueueInfo(self.raw(), CL_QUEUE_REFERENCE_COUNT) -> u32)
            };
            count.is_ok_and(|count| count == 1)
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: this is the reference that `self` holds.
        _ = unsafe { call!(clReleaseCommandQueue(self.raw())) };
    }
}

impl Queues {
    fn list(&self) -> Vec<Arc<Queue>> {
        self.by_handle.read().unwrap_or_else(PoisonError::into_inner).values().cloned().collect()
    }

    /// Lists a queue, unless another thread just has.
    fn insert(&self, queue: Arc<Queue>) -> QueueInfo {
        let mut by_handle = self.by_handle.write().unwrap_or_else(PoisonError::into_inner);
        by_handle.entry(queue.handle).or_insert(queue).info
    }

    /// Releases a queue once its work is done. Some drivers' own release waits for that.
    fn drain(&self, queue: &Arc<Queue>) {
        // It is always in one of the lists, so that a wait for the device cannot miss it.
        lock(&self.draining).push(queue.clone());
        self.by_handle.write().unwrap_or_else(PoisonError::into_inner).remove(&queue.handle);
    }

    fn release_drained(&self) {
        let is_drained = |queue: &mut Arc<Queue>| queue.is_done(Duration::ZERO).unwrap_or(true);
        let drained: Vec<_> = lock(&self.draining).extract_if(.., is_drained).collect();
        drop(drained);
    }

    /// Releases the queues that nobody else has, and that are idle.
    pub(crate) fn release_unused(&self) {
        for queue in self.list().iter().filter(|queue| queue.is_abandoned()) {
            queue.count_command();
            self.drain(queue);
        }
        self.release_drained();
    }
}

impl Platform {
    #[inline]
    pub(crate) fn queue(&self, handle: usize) -> Result<Arc<Queue>> {
        let by_handle = self.queues.by_handle.read().unwrap_or_else(PoisonError::into_inner);
        by_handle.get(&handle).cloned().ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidArgument,
                "queue",
                "the queue is not one of this context's",
            )
        })
    }

    /// Creates a queue, and returns its `cl_command_queue`.
    pub fn create_queue(&self, device: usize) -> Result<usize> {
        // SAFETY: the queue is new, in-order and on that device.
        let queue = unsafe { Queue::new(self.new_raw_queue(device)?, device, false) };
        let handle = queue.handle;
        self.queues.insert(queue);
        Ok(handle)
    }

    /// Describes a queue, which another library may have made. The other methods then take it.
    ///
    /// # Errors
    ///
    /// If it is of another context, or runs its commands out of order.
    ///
    /// # Safety
    ///
    /// `handle` is a live `cl_command_queue`.
    pub unsafe fn describe_queue(&self, handle: usize) -> Result<QueueInfo> {
        if let Ok(queue) = self.queue(handle) {
            return Ok(queue.info);
        }
        let raw = pointer(handle);
        // SAFETY: the queue is live, and each value has the size that the specification gives it.
        let (context, device, properties) = unsafe {
            (
                info!(clGetCommandQueueInfo(raw, CL_QUEUE_CONTEXT) -> usize)?,
                info!(clGetCommandQueueInfo(raw, CL_QUEUE_DEVICE) -> usize)?,
                info!(clGetCommandQueueInfo(raw, CL_QUEUE_PROPERTIES) -> u64)?,
            )
        };
        let device = self.devices().iter().position(|ours| ours.id == device);
        let Some(device) = device.filter(|_| context == self.context) else {
            return Err(Error::other_context("borrow_stream", "queue"));
        };
        if properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE != 0 {
            let message = "the queue runs its commands out of order";
            return Err(Error::new(ErrorKind::InvalidArgument, "borrow_stream", message)
                .with_help("create it without CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE"));
        }
        self.queues.release_unused();
        // SAFETY: the queue is live, in-order and on that device, and the reference is a new one.
        let queue =
            unsafe { call!(clRetainCommandQueue(raw)).map(|()| Queue::new(raw, device, true)) };
        Ok(self.queues.insert(queue?))
    }

    /// Destroys a queue without waiting. Its work still runs.
    ///
    /// # Safety
    ///
    /// If another library made it, the caller gives up that library's reference.
    pub unsafe fn destroy_queue(&self, handle: usize) -> Result<()> {
        let queue = self.queue(handle)?;
        // Whoever had its handle may have given it work.
        queue.count_command();
        self.queues.drain(&queue);
        self.queues.release_drained();
        // SAFETY: the caller gave up that reference.
        if queue.is_foreign { unsafe { call!(clReleaseCommandQueue(queue.raw())) } } else { Ok(()) }
    }

    /// Notes that the queue may have been given commands through its handle.
    #[inline]
    pub fn note_foreign_commands(&self, queue: usize) {
        // A failure to start them shows at the next call on the queue.
        _ = self.queue(queue).and_then(|queue| queue.submit(|_| Ok(())));
    }

    /// Whether the queue's commands are done. If no marker follows the last of them, this adds one
    /// and gives it a moment; should that not be enough, a later call sees it.
    pub fn query_queue(&self, queue: usize) -> Result<bool> {
        self.queue(queue)?.is_done(PATIENCE)
    }

    /// Waits for the queue's commands.
    pub fn finish_queue(&self, queue: usize) -> Result<()> {
        self.queue(queue)?.finish()
    }

    /// Waits for every queue of the device that was created or described.
    pub fn finish_device(&self, device: usize) -> Result<()> {
        let mut queues = self.queues.list();
        queues.extend(lock(&self.queues.draining).iter().cloned());
        queues
            .into_iter()
            .filter(|queue| queue.info.device == device)
            .try_for_each(|q| q.finish())?;
        self.queues.release_drained();
        Ok(())
    }
}
