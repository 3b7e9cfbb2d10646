//! The retire queue: it holds what was dropped until the device is done with it.
//!
//! `Drop` only adds to the inbox. A later call gets a fence from each stream that used an entry,
//! and releases the entry once they have all passed. Entries wait in one line for each stream, so
//! that call polls one fence for each stream however many entries there are.

use std::collections::{HashMap, VecDeque};

use smallvec::SmallVec;

use super::{Fence, Locked, RuntimeShared, StreamState};
use crate::Error;
use crate::base::{Arc, AtomicUsize, Mutex, Ordering, log_failure, thread};
use crate::driver::MemoryHandle;

/// How large the inbox may grow before a call that is too frequent to release each time does so.
const BACKLOG: usize = 32;

/// How many rounds in a row may release nothing before a closed runtime leaks what is left.
const DRAIN_TRIES: usize = 3;

pub(crate) type Streams = SmallVec<[Arc<StreamState>; 2]>;

/// What is to be done once the device is ready for it.
pub(crate) enum Deferred {
    Free(MemoryHandle),
    Drop(Kept),
    /// It is tried at each release until it returns `true`.
    Retry(Box<dyn FnMut() -> bool + Send>),
}

impl Deferred {
    pub(crate) fn value(value: impl Send + 'static) -> Self {
        Self::values([value])
    }

    pub(crate) fn values(values: impl IntoIterator<Item: Send + 'static>) -> Self {
        Self::Drop(Kept(values.into_iter().map(|value| Box::new(value) as _).collect()))
    }
}

/// Values that are kept alive for the device's sake. They are dropped in order, and a panic in one
/// stops neither the others nor the caller.
#[derive(Default)]
pub(crate) struct Kept(Vec<Box<dyn Send>>);

impl Kept {
    pub(crate) fn push(&mut self, value: Box<dyn Send>) {
        self.0.push(value);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn append(&mut self, other: &mut Self) {
        self.0.append(&mut other.0);
    }
}

impl Drop for Kept {
    #[inline]
    fn drop(&mut self) {
        if !self.is_empty() {
            self.0.drain(..).for_each(thread::drop_contained);
        }
    }
}

#[derive(Default)]
pub(crate) struct RetireQueue {
    inbox: Mutex<Vec<(Streams, Deferred)>>,
    /// How many entries and kept values `inbox` has. It changes only under that lock.
    backlog: AtomicUsize,
    lines: Mutex<Lines>,
    /// How many entries are in `inbox` or `lines`, or on their way between them.
    pending: AtomicUsize,
}

struct Waiting {
    fences: SmallVec<[Arc<Fence>; 2]>,
    deferred: Deferred,
}

#[derive(Default)]
struct Lines {
    /// By the stream of each entry's last fence.
    by_stream: HashMap<u64, VecDeque<Waiting>>,
    ready: Vec<Deferred>,
}

impl Lines {
    fn push(&mut self, waiting: Waiting) {
        match waiting.fences.last() {
            Some(fence) => self.by_stream.entry(fence.stream).or_default().push_back(waiting),
            None => self.ready.push(waiting.deferred),
        }
    }

    /// Moves on every entry whose fence has passed. The fences go to `passed`, because dropping one
    /// can retire something.
    fn advance(&mut self, passed: &mut Vec<Arc<Fence>>) {
        loop {
            let mut moved = Vec::new();
            self.by_stream.retain(|_, line| {
                while line.front().and_then(|w| w.fences.last()).is_some_and(|f| f.has_passed()) {
                    moved.extend(line.pop_front());
                }
                !line.is_empty()
            });
            let again = moved.iter().any(|waiting| waiting.fences.len() > 1);
            for mut waiting in moved {
                passed.extend(waiting.fences.pop());
                self.push(waiting);
            }
            if !again {
                return;
            }
        }
    }
}

impl RetireQueue {
    fn is_pending(&self) -> bool {
        self.pending.load(Ordering::Relaxed) > 0
    }

    fn change_backlog(&self, by: isize) {
        let backlog = self.backlog.load(Ordering::Relaxed);
        self.backlog.store(backlog.saturating_add_signed(by), Ordering::Relaxed);
    }

    /// Whether enough was retired since the last release to be worth a fence and a poll.
    pub(crate) fn has_backlog(&self) -> bool {
        self.backlog.load(Ordering::Relaxed) >= BACKLOG
    }

    /// Takes back dropped memory of this size that no stream but `stream` has used. In that
    /// stream's order it is as good as new.
    pub(crate) fn reuse(&self, stream: &StreamState, size: usize) -> Option<MemoryHandle> {
        let suits = |entry: &(Streams, Deferred)| {
            sole_user(entry)
                .is_some_and(|(user, memory)| user.serial == stream.serial && memory.size == size)
        };
        let mut inbox = self.inbox.lock();
        let index = (0..inbox.len()).rev().take(BACKLOG).find(|&index| suits(&inbox[index]))?;
        self.change_backlog(-1);
        self.pending.fetch_sub(1, Ordering::Relaxed);
        match inbox.remove(index).1 {
            Deferred::Free(memory) => Some(memory),
            _ => unreachable!("only memory suits"),
        }
    }
}

/// For memory that only one stream used, and that on its own device: the stream and the memory.
fn sole_user(
    (users, deferred): &(Streams, Deferred),
) -> Option<(&Arc<StreamState>, &MemoryHandle)> {
    match (&users[..], deferred) {
        ([user], Deferred::Free(memory)) if user.context().primary().is(&memory.context) => {
            Some((user, memory))
        }
        _ => None,
    }
}

impl RuntimeShared {
    /// How many things were dropped and are not yet released.
    pub(crate) fn unreleased(&self) -> usize {
        self.retired.pending.load(Ordering::Relaxed) + self.driver.waiting_cleanups()
    }

    /// Does `deferred` once the work so far on the streams `after` is done. Any `Drop` may call it.
    pub(crate) fn retire(
        &self,
        after: impl IntoIterator<Item = Arc<StreamState>>,
        deferred: Deferred,
    ) {
        if self.driver.has_forked() {
            return std::mem::forget(deferred);
        }
        let entry = (after.into_iter().collect(), deferred);
        self.retired.pending.fetch_add(1, Ordering::Relaxed);
        let mut inbox = self.retired.inbox.lock();
        inbox.push(entry);
        self.retired.change_backlog(1);
        drop(inbox);
        if self.driver.is_closed() {
            self.drain();
        }
    }

    /// [`retire`](Self::retire) for the values of one operation. Those of consecutive operations on
    /// a stream share an entry, and so a fence.
    pub(crate) fn retire_kept(&self, stream: &Locked<'_>, values: &mut Kept) {
        let mut inbox = self.retired.inbox.lock();
        if let Some((after, Deferred::Drop(kept))) = inbox.last_mut()
            && matches!(&after[..], [only] if only.serial == stream.serial)
        {
            self.retired.change_backlog(values.0.len() as isize);
            return kept.append(values);
        }
        drop(inbox);
        self.retire([Arc::clone(stream)], Deferred::Drop(Kept(values.0.drain(..).collect())));
    }

    /// Tries `action` now if this thread may call the driver, and then until it returns `true`.
    pub(crate) fn retry(&self, mut action: impl FnMut() -> bool + Send + 'static) {
        if !(self.driver.is_callable() && action()) {
            self.retire([], Deferred::Retry(Box::new(action)));
        }
    }

    /// Releases what the device is done with. That runs users' destructors, so the caller holds no
    /// lock, and a thread that is capturing leaves it for later.
    #[inline]
    pub(crate) fn release_finished(&self) {
        let driver = &self.driver;
        if (self.retired.is_pending() || driver.has_postponed() || driver.has_disruptive_backlog())
            && thread::with(|thread| thread.captures.get()) == 0
        {
            self.releasing(|| {
                self.release_ready();
                if driver.has_disruptive_backlog() {
                    self.release_disruptive();
                }
            });
        }
    }

    /// [`release_finished`](Self::release_finished), for a call that may wait for the whole device.
    pub(crate) fn release_finished_disruptively(&self) {
        self.releasing(|| {
            self.release_ready();
            while self.release_disruptive() {
                self.release_ready();
            }
        });
    }

    /// Waits for all that was dropped, and releases it. It stops at what it cannot wait for.
    pub(crate) fn drain(&self) {
        self.releasing(|| {
            let mut fruitless = 0;
            while fruitless < DRAIN_TRIES {
                let mut released = self.release_ready();
                let lines = self.retired.lines.lock();
                let waiting = lines.by_stream.values().flatten();
                let fences: Vec<Arc<Fence>> = waiting.flat_map(|w| w.fences.clone()).collect();
                drop(lines);
                log_failure(fences.into_iter().try_for_each(|fence| fence.wait()));
                released |= self.release_ready() | self.release_disruptive() | self.release_ready();
                // In an open runtime other threads go on retiring, so there one round is all.
                if !self.driver.is_closed() || self.unreleased() == 0 {
                    return;
                }
                fruitless = if released { 0 } else { fruitless + 1 };
            }
        });
    }

    /// Runs `body`, unless this thread is somewhere that users' destructors must not run.
    fn releasing(&self, body: impl FnOnce()) {
        if self.driver.is_callable()
            && !thread::in_operation()
            && !thread::with(|thread| thread.releasing.get())
        {
            thread::setting(|thread| &thread.releasing, true, body);
        }
    }

    /// Gives each entry of the inbox its fences, so that a wait which follows covers them. It runs
    /// no user code. `uncaptured` is a stream that the caller has just seen to be in no capture.
    pub(crate) fn fence_retired(&self, uncaptured: Option<&Locked<'_>>) {
        let queue = &self.retired;
        if !queue.is_pending() {
            return;
        }
        let mut inbox = queue.inbox.lock();
        queue.backlog.store(0, Ordering::Relaxed);
        let entries = std::mem::take(&mut *inbox);
        drop(inbox);
        for (after, deferred) in
            entries.into_iter().filter_map(|entry| self.free_in_order(entry, uncaptured))
        {
            match after.iter().filter_map(|stream| stream.fence().transpose()).collect() {
                Ok(fences) => queue.lines.lock().push(Waiting { fences, deferred }),
                Err(error) => {
                    put_off(&error);
                    queue.inbox.lock().push((after, deferred));
                }
            }
        }
    }

    /// Frees memory that one stream alone used in that stream's order, which needs no fence. Any
    /// other entry is given back.
    fn free_in_order(
        &self,
        entry: (Streams, Deferred),
        uncaptured: Option<&Locked<'_>>,
    ) -> Option<(Streams, Deferred)> {
        let Some(user) = sole_user(&entry).map(|(user, _)| user.clone()) else {
            return Some(entry);
        };
        let guard = user.guard();
        let is_uncaptured =
            guard.flags.is_empty() || uncaptured.is_some_and(|known| known.serial == user.serial);
        match entry {
            // SAFETY: that stream is in no capture, is on the memory's device and is its only user.
            (_, Deferred::Free(memory)) if is_uncaptured => unsafe { guard.free(memory) },
            entry => return Some(entry),
        }
        self.retired.pending.fetch_sub(1, Ordering::Relaxed);
        None
    }

    /// Returns whether anything was released.
    fn release_ready(&self) -> bool {
        let queue = &self.retired;
        let (mut unfinished, mut any) = (Vec::new(), false);
        // A value that is dropped may retire more, as a closure does with the buffers in it.
        for _ in 0..8 {
            self.fence_retired(None);
            let mut passed = Vec::new();
            let mut lines = queue.lines.lock();
            lines.advance(&mut passed);
            unfinished.append(&mut lines.ready);
            drop(lines);
            drop(passed);
            let tried = unfinished.len();
            unfinished = unfinished.into_iter().filter_map(|ready| self.release(ready)).collect();
            let released = self.driver.run_postponed() || unfinished.len() < tried;
            any |= released;
            if !released || !queue.is_pending() {
                break;
            }
        }
        if !unfinished.is_empty() {
            queue.lines.lock().ready.append(&mut unfinished);
        }
        any
    }

    /// Gives the entry back if it must be tried again.
    fn release(&self, deferred: Deferred) -> Option<Deferred> {
        let again = match deferred {
            // SAFETY: a fence has passed on every stream that used the memory.
            Deferred::Free(memory) => unsafe { memory.free() }.map(Deferred::Free),
            Deferred::Retry(mut action) => (!action()).then_some(Deferred::Retry(action)),
            Deferred::Drop(values) => {
                self.driver.drop_foreign(values);
                None
            }
        };
        self.retired.pending.fetch_sub(usize::from(again.is_none()), Ordering::Relaxed);
        again
    }

    /// Returns whether anything was released.
    fn release_disruptive(&self) -> bool {
        self.driver.waiting_cleanups() > 0
            && self
                .pause_captures("release", None)
                .inspect_err(put_off)
                .is_ok_and(|_pause| self.driver.run_disruptive())
    }
}

fn put_off(error: &Error) {
    tracing::debug!(%error, "a release is put off");
}
