//! Running part of a test on other threads. A panic there is passed on to the caller.

use std::panic::resume_unwind;
use std::thread::{ScopedJoinHandle, scope};

use anyhow::Result;

/// Runs `body` on a new thread, and waits until that has exited and dropped its thread-locals.
pub fn on_thread<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    scope(|scope| join(scope.spawn(body)))
}

/// [`on_thread`] for `count` threads at once, each given its index.
pub fn on_threads<T: Send>(
    count: usize,
    body: impl Fn(usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let body = &body;
    scope(|scope| {
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || body(index))).collect();
        threads.into_iter().map(join).collect()
    })
}

fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}
