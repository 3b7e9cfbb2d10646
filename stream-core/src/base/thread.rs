//! What the calling thread is in the middle of.
//!
//! This state has no destructor, so it can be read at any point in a thread's life.

use std::any::Any;
use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

pub(crate) use stream_core_types::thread_token as token;

/// An action that waits until its thread holds no lock and is inside no operation.
struct Postponed {
    action: Box<dyn FnOnce()>,
    /// Whether it must also wait until the thread is in no host callback.
    calls_driver: bool,
}

pub(crate) struct ThreadState {
    /// The latest result of [`serial`].
    serial: Cell<u64>,
    /// The thread is running a host callback or a twin, where the driver takes no call.
    pub(crate) in_callback: Cell<bool>,
    /// How many operations the thread is inside. User code, such as an observer, can nest them.
    operations: Cell<u32>,
    /// How many [`HoldsLock`] marks the thread has.
    locks: Cell<u32>,
    postponed: Cell<ManuallyDrop<Vec<Postponed>>>,
    has_postponed: Cell<bool>,
    /// The thread is releasing what the device is done with, which runs users' destructors.
    pub(crate) releasing: Cell<bool>,
    /// The thread is running an audited step, which checks that no kernel writes an `In` argument.
    pub(crate) auditing: Cell<bool>,
    /// How many captures this thread has open, in any runtime.
    pub(crate) captures: Cell<usize>,
    /// While the thread runs a cached step, the id of the stream that the user ran it on. Otherwise 0.
    pub(crate) outer_stream: Cell<u64>,
    /// The running step has asked for the raw handle of `outer_stream`, and will fail for that.
    pub(crate) took_outer_handle: Cell<bool>,
}

thread_local! {
    static STATE: ThreadState = const {
        ThreadState {
            serial: Cell::new(0),
            in_callback: Cell::new(false),
            operations: Cell::new(0),
            postponed: Cell::new(ManuallyDrop::new(Vec::new())),
            has_postponed: Cell::new(false),
            locks: Cell::new(0),
            releasing: Cell::new(false),
            auditing: Cell::new(false),
            captures: Cell::new(0),
            outer_stream: Cell::new(0),
            took_outer_handle: Cell::new(false),
        }
    };
}

#[inline]
pub(crate) fn with<R>(read: impl FnOnce(&ThreadState) -> R) -> R {
    // `LocalKey::try_with` is inlined into the hot paths, and `LocalKey::with` is not.
    STATE.try_with(read).expect("the state is never destroyed")
}

impl ThreadState {
    fn postpone(&self, postponed: Postponed) {
        let mut list = self.postponed.take();
        list.push(postponed);
        self.postponed.set(list);
        self.has_postponed.set(true);
    }

    #[inline]
    fn run_postponed_if_free(&self) {
        if self.has_postponed.get() && self.locks.get() == 0 && self.operations.get() == 0 {
            self.run_postponed();
        }
    }

    #[cold]
    fn run_postponed(&self) {
        let mut ready = ManuallyDrop::into_inner(self.postponed.take());
        self.has_postponed.set(false);
        for waiting in ready.extract_if(.., |next| next.calls_driver && self.in_callback.get()) {
            self.postpone(waiting);
        }
        for postponed in ready {
            _ = contain(postponed.action);
        }
    }
}

/// Marks this thread as inside an operation on a stream, until it is dropped.
///
/// User code that runs meanwhile, such as a device closure or an observer, must not wait for that
/// operation to end.
pub(crate) struct InOperation(PhantomData<*const ()>);

impl InOperation {
    #[inline]
    pub(crate) fn begin() -> Self {
        with(|thread| thread.operations.set(thread.operations.get() + 1));
        Self(PhantomData)
    }
}

impl Drop for InOperation {
    #[inline]
    fn drop(&mut self) {
        with(|thread| {
            thread.operations.set(thread.operations.get() - 1);
            thread.run_postponed_if_free();
        });
    }
}

pub(crate) fn in_operation() -> bool {
    with(|thread| thread.operations.get() > 0)
}

/// Marks this thread as holding a lock, for which a nested call of the library could wait, until it
/// is dropped. A guard has it as its last field, so that the lock is released first.
pub(crate) struct HoldsLock(PhantomData<*const ()>);

impl HoldsLock {
    #[inline]
    pub(crate) fn begin() -> Self {
        with(|thread| thread.locks.set(thread.locks.get() + 1));
        Self(PhantomData)
    }
}

impl Drop for HoldsLock {
    #[inline]
    fn drop(&mut self) {
        with(|thread| {
            thread.locks.set(thread.locks.get() - 1);
            thread.run_postponed_if_free();
        });
    }
}

/// Runs `action`, which may call the driver, once this thread has left the operation or the host
/// callback that it is in, and holds no lock. A panic in the action is contained.
pub(crate) fn after_operation(action: impl FnOnce() + 'static) {
    with(|thread| thread.postpone(Postponed { action: Box::new(action), calls_driver: true }));
}

/// Runs `action`, which may call user code, as soon as this thread holds no lock and is inside no
/// operation. That may be at once. A panic in the action is contained.
pub(super) fn when_unlocked(action: impl FnOnce() + 'static) {
    with(|thread| {
        thread.postpone(Postponed { action: Box::new(action), calls_driver: false });
        thread.run_postponed_if_free();
    });
}

/// A reference that dies when this thread exits.
pub(crate) fn lifetime() -> Weak<()> {
    thread_local!(static ALIVE: Arc<()> = Arc::new(()));
    ALIVE.try_with(Arc::downgrade).unwrap_or_default()
}

/// A number, never 0, that nothing else in the process has. Threads take them in blocks, so that
/// they seldom touch the shared counter.
#[inline]
pub(crate) fn serial() -> u64 {
    const BLOCK: u64 = 128;
    static NEXT: AtomicU64 = AtomicU64::new(0);
    with(|thread| {
        let mut last = thread.serial.get();
        if last.is_multiple_of(BLOCK) {
            last = NEXT.fetch_add(BLOCK, Ordering::Relaxed);
        }
        thread.serial.set(last + 1);
        last + 1
    })
}

/// Runs `body` with one field of the thread's state set to `value`, and restores it on panic too.
pub(crate) fn while_set<T: Copy, R>(
    field: impl FnOnce(&ThreadState) -> &Cell<T>,
    value: T,
    body: impl FnOnce() -> R,
) -> R {
    with(|thread| {
        let cell = field(thread);
        let previous = cell.replace(value);
        scopeguard::defer! { cell.set(previous) }
        body()
    })
}

/// Runs user code in a place that must not unwind, such as a destructor. A panic becomes its message.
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

/// [`contain`] for code that the driver calls, and that may therefore not call the driver.
pub(crate) fn as_callback<R>(body: impl FnOnce() -> R) -> Result<R, String> {
    while_set(|thread| &thread.in_callback, true, || contain(body))
}

fn panic_message(payload: &(dyn Any + Send)) -> &str {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
