//! Host callbacks.

use crate::base::{Arc, Call};
use crate::op::Body;
use crate::{Result, Stream};

impl Stream {
    /// Runs `callback` on a thread of the driver's once the work so far is done. Later work waits
    /// for it, which costs the stream tens of microseconds; to wake a task, await
    /// [`completion`](Self::completion) instead.
    ///
    /// The callback may make no CUDA call, through any library. Calls into this one return an
    /// error, though dropping its objects is fine. The driver may run the callbacks of all streams
    /// one at a time, so one must never wait for another, or for queued work.
    ///
    /// A closure that runs once drops what it owns as it runs, on the driver's thread. If it would
    /// own something whose destructor calls CUDA, such as a cudarc slice, use
    /// [`repeating_callback`](Self::repeating_callback) instead.
    ///
    /// A panic is caught, and reported by the host's next wait for this stream or, for a lane, its
    /// parent. [`Device::synchronize`](crate::Device::synchronize) reports it too, once that stream
    /// is dropped or if it is a shared, side, borrowed or default one. After a device fault the
    /// callback is dropped unrun.
    ///
    /// # Errors
    ///
    /// In a capture, where it would have to run at each launch; see
    /// [`repeating_callback`](Self::repeating_callback).
    #[track_caller]
    pub fn callback(&self, callback: impl FnOnce() + Send + 'static) -> Result<()> {
        self.queue_callback(Body::Once(Box::new(callback)))
    }

    /// [`callback`](Self::callback) for code that may be captured: in a graph it runs at each
    /// launch, and otherwise once.
    ///
    /// What the closure owns is never dropped on the driver's thread, but by a later call, as a
    /// [kept](crate::Work::keep) value is.
    #[track_caller]
    pub fn repeating_callback(&self, callback: impl Fn() + Send + Sync + 'static) -> Result<()> {
        self.queue_callback(Body::Repeating(Arc::new(callback)))
    }

    #[track_caller]
    fn queue_callback(&self, body: Body) -> Result<()> {
        self.runtime().release_finished();
        self.target().submit_callback(Call::new("callback"), body)
    }
}
