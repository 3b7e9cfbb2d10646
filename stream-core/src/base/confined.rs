//! A mutex that costs nothing while one thread alone may use it.

use std::cell::RefCell;

use super::{Mutex, MutexGuard, thread};

pub(crate) struct Confined<T> {
    /// The token of the only thread that may use it, or 0 if any may, under the lock.
    thread: u64,
    lock: Mutex<()>,
    value: RefCell<T>,
}

// SAFETY: `with` is the only way to the `RefCell`, and it lets one thread in at a time: the one
// with the token, which no other thread ever has, or the one with the lock.
unsafe impl<T: Send> Sync for Confined<T> {}

impl<T> Confined<T> {
    pub(crate) fn new(thread: Option<u64>, value: T) -> Self {
        Self { thread: thread.unwrap_or(0), lock: Mutex::default(), value: RefCell::new(value) }
    }

    /// `None` on a thread that may not use it.
    #[inline(always)]
    pub(crate) fn with<R>(&self, edit: impl FnOnce(&mut T) -> R) -> Option<R> {
        let _guard = if self.thread == thread::token() { None } else { Some(self.lock()?) };
        Some(edit(&mut *self.value.try_borrow_mut().ok()?))
    }

    #[cold]
    fn lock(&self) -> Option<MutexGuard<'_, ()>> {
        (self.thread == 0).then(|| self.lock.lock())
    }
}
