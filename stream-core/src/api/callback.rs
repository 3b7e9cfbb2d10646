//! Host callbacks.

use crate::base::{Arc, Call};
use crate::op::{Body, Callback, Kind, Op};
use crate::{Result, Stream};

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
        self.queue_callback(Body::Once(Box::new(callback)))
    }

    /// [`callback`](Self::callback) for code that may be captured: in a graph it runs at each
    /// launch.
    #[track_caller]
    pub fn repeating_callback(&self, callback: impl Fn() + Send + Sync + 'static) -> Result<()> {
        self.queue_callback(Body::Repeating(Arc::new(callback)))
    }

    #[track_caller]
    fn queue_callback(&self, body: Body) -> Result<()> {
        self.runtime().release_finished();
        let entry = self.target().enter(Call::new("callback"))?;
        entry.submit(&mut Op::new("callback", &[], Kind::Host(Callback::new(&entry, body)?)))
    }
}
