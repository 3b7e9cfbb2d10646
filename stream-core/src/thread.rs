//! What the calling thread is in the middle of. None of it has a destructor, so it can be read at
//! any point in a thread's life.

use std::any::Any;
use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) struct ThreadState {
    token: Cell<u64>,
    serial: Cell<u64>,
    /// Running a host callback or a twin, where the driver takes no call.
    pub(crate) in_callback: Cell<bool>,
    /// How many operations it is inside. User code, such as an observer, can nest them.
    operations: Cell<u32>,
    /// What must wait until it is inside none.
    postponed: Cell<ManuallyDrop<Vec<Box<dyn FnOnce()>>>>,
    has_postponed: Cell<bool>,
    /// Releasing retired things.
    pub(crate) reaping: Cell<bool>,
    /// How many captures this thread has open, in any runtime.
    pub(crate) captures: Cell<usize>,
    /// The id of the stream whose cached step is running, or 0.
    pub(crate) outer_stream: Cell<u64>,
}

thread_local! {
    static STATE: ThreadState = const {
        ThreadState {
            token: Cell::new(0),
            serial: Cell::new(0),
            in_callback: Cell::new(false),
            operations: Cell::new(0),
postponed: Cell::new(ManuallyDrop::new(Vec::new())),
has_postponed: Cell::new(false),
            reaping: Cell::new(false),
            captures: Cell::new(0),
            outer_stream: Cell::new(0),
        }
    };
}

#[inline]
pub(crate) fn with<R>(read: impl FnOnce(&ThreadState) -> R) -> R {
    STATE.with(read)
}

/// Marks this thread as inside an operation on a stream, until it is dropped.
///
/// User code that runs meanwhile, such as a device closure or an observer, must not wait for that
/// operation to end.
pub(crate) struct InOperation(PhantomData<*const ()>);

impl InOperation {
    #[inline]
    pub(crate) fn begin() -> Self {
        with(|state| state.operations.set(state.operations.get() + 1));
        Self(PhantomData)
    }
}

impl Drop for InOperation {
    #[inline]
    fn drop(&mut self) {
        with(|state| {
            state.operations.set(state.operations.get() - 1);
            if state.has_postponed.get() {
                run_postponed(state);
            }
        });
    }
}

pub(crate) fn in_operation() -> bool {
    with(|state| state.operations.get() > 0)
}

/// Runs `action` the next time that this thread leaves its outermost operation.
pub(crate) fn after_operation(action: impl FnOnce() + 'static) {
    with(|state| {
        let mut actions = state.postponed.take();
        actions.push(Box::new(action));
        state.postponed.set(actions);
        state.has_postponed.set(true);
    });
}

#[cold]
fn run_postponed(state: &ThreadState) {
    if state.operations.get() == 0 && !state.in_callback.get() {
        state.has_postponed.set(false);
        ManuallyDrop::into_inner(state.postponed.take()).into_iter().for_each(|action| action());
    }
}

/// A number that no other thread ever has. Threads are numbered in turn, from 1.
#[inline]
pub(crate) fn token() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    with(|state| {
        if state.token.get() == 0 {
            state.token.set(NEXT.fetch_add(1, Ordering::Relaxed));
        }
        state.token.get()
    })
}

/// A number, never 0, that nothing else in the process has. Threads take them in blocks, so that
/// they seldom touch the shared counter.
#[inline]
pub(crate) fn serial() -> u64 {
    const BLOCK: u64 = 128;
    static NEXT: AtomicU64 = AtomicU64::new(0);
    with(|state| {
        let mut last = state.serial.get();
        if last.is_multiple_of(BLOCK) {
            last = NEXT.fetch_add(BLOCK, Ordering::Relaxed);
        }
        state.serial.set(last + 1);
        last + 1
    })
}

/// Runs `body` with one field of the state set to `value`, and restores it on panic too.
#[inline]
pub(crate) fn setting<T: Copy, R, F: Fn(&ThreadState) -> &Cell<T>>(
    field: F,
    value: T,
    body: impl FnOnce() -> R,
) -> R {
    struct Restore<T: Copy, F: Fn(&ThreadState) -> &Cell<T>>(F, T);
    impl<T: Copy, F: Fn(&ThreadState) -> &Cell<T>> Drop for Restore<T, F> {
        #[inline]
        fn drop(&mut self) {
            with(|state| self.0(state).set(self.1));
        }
    }
    let previous = with(|state| field(state).replace(value));
    let _restore = Restore(field, previous);
    body()
}

/// Runs user code from where a panic may not escape, and gives the panic's message.
pub(crate) fn contain<R>(body: impl FnOnce() -> R) -> Result<R, String> {
    catch_unwind(AssertUnwindSafe(body)).map_err(|payload| {
        let message = panic_message(&*payload).to_owned();
        // A payload's own `Drop` may panic too.
        if let Err(again) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
            std::mem::forget(again);
        }
        message
    })
}

/// [`contain`] for code that the device's scheduler calls.
pub(crate) fn as_callback<R>(body: impl FnOnce() -> R) -> Result<R, String> {
    setting(|state| &state.in_callback, true, || contain(body))
}

pub(crate) fn panic_message(payload: &(dyn Any + Send)) -> &str {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
