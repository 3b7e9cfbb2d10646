//! The retire queue: it holds a thing until the device is done with it.
//!
//! `Drop` only enqueues. A later call reaps: it gets a fence from each stream that used the thing,
//! and releases the thing once they have all passed. Things wait in one line per stream, so a reap
//! polls one fence per stream however many things there are.

use std::collections::{HashMap, VecDeque};

use smallvec::SmallVec;

use crate::backend::Memory as _;
use crate::device::DeviceState;
use crate::engine::{Engine, log_failure};
use crate::event::Fence;
use crate::shared::Ref;
use crate::stream::{Hold, Slot};
use crate::sync::{Arc, AtomicUsize, Mutex, Ordering};
use crate::{Error, thread};

/// How many disruptive things may wait before any call releases them.
const DISRUPTIVE_BACKLOG: usize = 64;

/// How many rounds in a row may fail before a closed runtime leaks what is left.
const DRAIN_TRIES: usize = 3;

/// How many things may be retired before a call that is too frequent to reap each time does reap.
const BACKLOG: usize = 32;

pub(crate) type Slots = SmallVec<[Arc<Slot>; 2]>;
type Disruptive = Box<dyn FnOnce(&Engine) + Send>;

pub(crate) enum Thing {
    /// Device memory to free.
    Memory { device: Ref<DeviceState>, address: u64, size: usize },
    /// Values that were kept with one stream's work, to drop in order.
    Kept(Vec<Box<dyn Send>>),
    /// A value to drop.
    Value(Box<dyn Send>),
    /// Something to try at each reap until it returns `true`.
    Chore(Box<dyn FnMut(&Engine) -> bool + Send>),
    /// Something that may synchronise the whole device, as destroying a cuBLAS handle does. It is
    /// done only while nothing captures, and seldom outside calls that wait for the device anyway.
    Disruptive(Disruptive),
}

struct Waiting {
    fences: SmallVec<[Arc<Fence>; 2]>,
    thing: Thing,
}

#[derive(Default)]
pub(crate) struct RetireQueue {
    inbox: Mutex<Vec<(Slots, Thing)>>,
    /// How many things and kept values `inbox` has. It changes only under that lock.
    backlog: AtomicUsize,
    /// By the stream of each entry's last fence.
    lines: Mutex<Lines>,
    /// How many things are in the two above, or on their way between them.
    pending: AtomicUsize,
    disruptive: Mutex<Vec<Disruptive>>,
}

#[derive(Default)]
struct Lines {
    by_stream: HashMap<u64, VecDeque<Waiting>>,
    ready: Vec<Thing>,
}

impl Lines {
    fn push(&mut self, waiting: Waiting) {
        match waiting.fences.last() {
            Some(fence) => self.by_stream.entry(fence.stream).or_default().push_back(waiting),
            None => self.ready.push(waiting.thing),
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
    pub(crate) fn len(&self) -> usize {
        self.pending.load(Ordering::Relaxed) + self.disruptive.lock().len()
    }

    #[inline]
    fn is_pending(&self) -> bool {
        self.pending.load(Ordering::Relaxed) > 0
    }

    fn push(&self, after: Slots, thing: Thing) {
        self.pending.fetch_add(1, Ordering::Relaxed);
        let mut inbox = self.inbox.lock();
        inbox.push((after, thing));
        self.change_backlog(1);
    }

    fn change_backlog(&self, by: isize) {
        let backlog = self.backlog.load(Ordering::Relaxed);
        self.backlog.store(backlog.saturating_add_signed(by), Ordering::Relaxed);
    }

    /// Whether enough was retired since the last reap to be worth a fence and a poll.
    #[inline]
    pub(crate) fn has_backlog(&self) -> bool {
        self.backlog.load(Ordering::Relaxed) >= BACKLOG
    }

    /// Takes back a dropped block of this size that no stream but `slot` has used. In that stream's
    /// order it is as good as a new one.
    pub(crate) fn reuse(&self, slot: &Slot, wanted: usize) -> Option<u64> {
        let suits = |(after, thing): &(Slots, Thing)| match (thing, &after[..]) {
            (Thing::Memory { device, address, size }, [only])
                if *size == wanted
                    && only.serial == slot.serial
                    && slot.device.primary().is(device) =>
            {
                Some(*address)
            }
            _ => None,
        };
        let mut inbox = self.inbox.lock();
        let mut recent = inbox.iter().enumerate().rev().take(BACKLOG);
        let (index, address) = recent.find_map(|(index, entry)| Some((index, suits(entry)?)))?;
        // The caller holds the stream and its device, so this drops no last reference.
        inbox.remove(index);
        self.change_backlog(-1);
        self.pending.fetch_sub(1, Ordering::Relaxed);
        Some(address)
    }
}

impl Engine {
    /// Releases `thing` once the work so far on the streams `after` is done. Safe from any `Drop`.
    pub(crate) fn retire(&self, after: impl IntoIterator<Item = Arc<Slot>>, thing: Thing) {
        if self.process.has_forked() {
            // Another thread may have held the queue's lock at the fork.
            return std::mem::forget(thing);
        }
        self.retired.push(after.into_iter().collect(), thing);
        if self.is_closed() {
            self.drain();
        }
    }

    /// Drops `values` once the work so far on `slot` is done. Those of consecutive calls share one
    /// entry, and so one fence.
    pub(crate) fn retire_kept(
        &self,
        slot: &Hold<Slot>,
        values: impl ExactSizeIterator<Item = Box<dyn Send>>,
    ) {
        let mut inbox = self.retired.inbox.lock();
        if let Some((after, Thing::Kept(kept))) = inbox.last_mut()
            && matches!(&after[..], [only] if only.serial == slot.serial)
            && !self.is_closed()
        {
            self.retired.change_backlog(values.len() as isize);
            return kept.extend(values);
        }
        drop(inbox);
        self.retire([slot.to_arc()], Thing::Kept(values.collect()));
    }

    /// Does a chore that breaks no capture: at once if it can be done, or else at a later reap.
    pub(crate) fn now_or_later(&self, mut chore: impl FnMut(&Engine) -> bool + Send + 'static) {
        if !(self.is_callable() && chore(self)) {
            self.retire([], Thing::Chore(Box::new(chore)));
        }
    }

    /// Releases what the device is done with. The caller holds no lock and no pass.
    #[inline]
    pub(crate) fn reap(&self) {
        // A capturing thread leaves it for later, as users' destructors may launch work.
        if self.retired.is_pending() && thread::with(|state| state.captures.get()) == 0 {
            self.reaping(|| {
                self.release_ready();
                if self.retired.disruptive.lock().len() >= DISRUPTIVE_BACKLOG {
                    self.release_disruptive();
                }
            });
        }
    }

    /// [`reap`](Self::reap), for a caller that may wait for the whole device.
    pub(crate) fn reap_disruptive(&self) {
        self.reaping(|| {
            self.release_ready();
            while self.release_disruptive() {
                self.release_ready();
            }
        });
    }

    /// Waits for all that was dropped, and releases it. It stops at what it cannot wait for.
    pub(crate) fn drain(&self) {
        self.reaping(|| {
            let mut fruitless = 0;
            while fruitless < DRAIN_TRIES {
                let mut released = self.release_ready();
                let lines = self.retired.lines.lock();
                let waiting = lines.by_stream.values().flatten();
                let fences: Vec<Arc<Fence>> = waiting.flat_map(|w| w.fences.clone()).collect();
                drop(lines);
                log_failure(fences.into_iter().try_for_each(|fence| fence.wait()));
                released |= self.release_ready() | self.release_disruptive() | self.release_ready();
                // Other threads go on retiring things in an open runtime, so there one round is
                // all.
                if !self.is_closed() || self.retired.len() == 0 {
                    return;
                }
                fruitless = if released { 0 } else { fruitless + 1 };
            }
        });
    }

    fn reaping(&self, body: impl FnOnce()) {
        if self.is_callable()
            && !thread::in_operation()
            && !thread::with(|state| state.reaping.get())
        {
            let _relaxed = self.relax();
            thread::setting(|state| &state.reaping, true, body);
        }
    }

    /// Gives each newly retired thing its fences, so that a wait which follows covers them. It runs
    /// no user code. `entered` is a stream on which the caller holds an uncaptured pass.
    #[inline]
    pub(crate) fn fence_retired(&self, entered: Option<&Slot>) {
        if self.retired.is_pending() {
            self.sort_inbox(entered);
        }
    }

    fn sort_inbox(&self, entered: Option<&Slot>) {
        let queue = &self.retired;
        let inbox = {
            let mut inbox = queue.inbox.lock();
            queue.backlog.store(0, Ordering::Relaxed);
            std::mem::take(&mut *inbox)
        };
        for (after, thing) in inbox {
            // Memory that only one stream used needs no fence: the driver frees it in that order.
            if let (Thing::Memory { device, address, .. }, [only]) = (&thing, &after[..])
                && only.device.primary().is(device)
                && only.try_free(*address, entered.is_some_and(|slot| std::ptr::eq(slot, &**only)))
            {
                queue.pending.fetch_sub(1, Ordering::Relaxed);
                continue;
            }
            match after.iter().filter_map(|slot| slot.fence().transpose()).collect() {
                Ok(fences) => queue.lines.lock().push(Waiting { fences, thing }),
                Err(error) => {
                    put_off(&error);
                    queue.inbox.lock().push((after, thing));
                }
            }
        }
    }

    /// Returns whether anything was released.
    fn release_ready(&self) -> bool {
        let queue = &self.retired;
        let mut chores = Vec::new();
        let mut any = false;
        // A value that is dropped may retire more, as a closure does with the buffers in it.
        for _ in 0..8 {
            self.sort_inbox(None);
            let mut passed = Vec::new();
            let mut lines = queue.lines.lock();
            lines.advance(&mut passed);
            let ready = std::mem::take(&mut lines.ready);
            drop(lines);
            drop(passed);
            let mut released = false;
            for thing in chores.drain(..).chain(ready).collect::<Vec<_>>() {
                match self.release(thing) {
                    Some(unfinished) => chores.push(unfinished),
                    None => {
                        queue.pending.fetch_sub(1, Ordering::Relaxed);
                        released = true;
                    }
                }
            }
            any |= released;
            if !released || !queue.is_pending() {
                break;
            }
        }
        if !chores.is_empty() {
            queue.lines.lock().ready.append(&mut chores);
        }
        any
    }

    /// Gives the thing back if it must be tried again.
    fn release(&self, thing: Thing) -> Option<Thing> {
        match thing {
            Thing::Memory { device, address, size } => {
                let Some(stream) = log_failure(device.housekeeping()) else {
                    return Some(Thing::Memory { device, address, size });
                };
                // SAFETY: the stream is the memory's device's, and never captures; every use of
                // the memory is done.
                log_failure(unsafe { self.backend.free(stream, address) });
            }
            Thing::Kept(values) => {
                let _binding = self.keep_binding();
                values.into_iter().for_each(|value| contain_destructor(|| drop(value)));
            }
            Thing::Value(value) => self.run_destructor(|| drop(value)),
            Thing::Chore(mut chore) => return (!chore(self)).then_some(Thing::Chore(chore)),
            Thing::Disruptive(action) => self.retired.disruptive.lock().push(action),
        }
        None
    }

    /// Returns whether anything was released.
    fn release_disruptive(&self) -> bool {
        if self.retired.disruptive.lock().is_empty() {
            return false;
        }
        let hush = self.hush("release", None).inspect_err(put_off);
        let Ok(_hush) = hush else { return false };
        let actions = std::mem::take(&mut *self.retired.disruptive.lock());
        actions.into_iter().map(|action| self.run_destructor(|| action(self))).count() > 0
    }

    fn run_destructor(&self, destructor: impl FnOnce()) {
        let _binding = self.keep_binding();
        contain_destructor(destructor);
    }
}

fn contain_destructor(destructor: impl FnOnce()) {
    if let Err(panic) = thread::contain(destructor) {
        tracing::error!(panic, "a value that was kept alive panicked when it was dropped");
    }
}

fn put_off(error: &Error) {
    tracing::debug!(%error, "a release is put off");
}
