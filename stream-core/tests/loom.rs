//! Models of the pool, of `Hold` and of `Latch`, over every interleaving and memory order.
//!
//! They run the library's own source files, beside a `sync` module made of loom's primitives. Loom
//! fails a model if two threads reach a [`Cell`] with nothing to order them, or an `Arc` leaks.

#[allow(dead_code, reason = "the models need only some of it")]
#[path = "../src/stream/hold.rs"]
mod hold;
#[allow(dead_code, reason = "the models need only some of it")]
#[path = "../src/stream/latch.rs"]
mod latch;
#[allow(dead_code, reason = "the models need only some of it")]
#[path = "../src/pool.rs"]
mod pool;

mod sync {
    pub(crate) use loom::sync::atomic::{AtomicU64, AtomicUsize, Ordering, fence};
    pub(crate) use loom::sync::{Arc, MutexGuard};

    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }

    pub(crate) fn back_off(_: &mut u32) {
        loom::thread::yield_now();
    }
}

use std::rc::Rc;

use hold::{Hold, Holdable};
use latch::{CAPTURED, EXPOSED, Latch};
use loom::model;
use loom::thread::{JoinHandle, spawn};
use pool::{Fit, Pool};
use sync::{Arc, AtomicUsize, Ordering};

/// Plain memory, which only the code under test protects.
#[derive(Default)]
struct Cell(loom::cell::UnsafeCell<usize>);

// SAFETY: loom runs one thread at a time, and panics before an access that would be a race.
unsafe impl Sync for Cell {}

impl Cell {
    fn get(&self) -> usize {
        // SAFETY: as for `Sync`.
        self.0.with(|value| unsafe { *value })
    }

    fn bump(&self) {
        // SAFETY: as for `Sync`.
        self.0.with_mut(|value| unsafe { *value += 1 });
    }
}

/// Runs `body` on another thread. Loom does not see the `Rc`, so that orders nothing.
fn beside<S: 'static, T: 'static>(
    shared: &Rc<S>,
    body: impl FnOnce(&S) -> T + 'static,
) -> JoinHandle<T> {
    let shared = shared.clone();
    spawn(move || body(&shared))
}

fn take<T>(pool: &Pool<T>, thread: u64) -> Option<T> {
    pool.take(thread, |_, _| Fit::Good)
}

#[test]
fn a_pool_is_never_seen_empty_while_it_has_an_object() {
    model(|| {
        let pool = Rc::new(Pool::new(2));
        pool.put(1, 'a');
        // It keeps an object in the pool at every instant, though not in the same front.
        let mover = beside(&pool, |pool| {
            pool.put(0, 'b');
            take(pool, 1)
        });
        let ours = take(&pool, 0);
        let mut taken = [ours, mover.join().unwrap()];
        taken.sort_unstable();
        assert_eq!(taken, [Some('a'), Some('b')]);
    });
}

#[test]
fn a_pool_skips_unusable_objects_and_a_drain_gets_each_of_the_rest_once() {
    model(|| {
        let pool = Rc::new(Pool::new(2));
        pool.put(0, 1);
        pool.put(1, 2);
        let trimmer = beside(&pool, Pool::drain);
        let taken = pool.take(0, |&item, _| if item == 1 { Fit::Unusable } else { Fit::Poor });
        assert_ne!(taken, Some(1));
        pool.put(0, 3);
        let mut all = [trimmer.join().unwrap(), Vec::from_iter(taken), pool.drain()].concat();
        all.sort_unstable();
        assert_eq!((all, pool.len()), (vec![1, 2, 3], 0));
    });
}

/// A stream in miniature: its holders read `tenant`, and between holders it is changed.
struct Slot {
    holders: AtomicUsize,
    tenant: Cell,
    pool: std::sync::Arc<Pool<Arc<Slot>>>,
}

impl Holdable for Slot {
    fn holders(&self) -> &AtomicUsize {
        &self.holders
    }

    fn vacate(this: Arc<Self>) {
        this.tenant.bump();
        this.pool.clone().put(1, this);
    }
}

fn new_slot() -> Arc<Slot> {
    let pool = std::sync::Arc::new(Pool::new(2));
    Arc::new(Slot { holders: AtomicUsize::new(0), tenant: Cell::default(), pool })
}

/// The slot's tenant was changed this often, and it is in the pool exactly once.
#[track_caller]
fn assert_idle(slot: &Slot, changes: usize) {
    assert_eq!((slot.pool.drain().len(), slot.tenant.get()), (1, changes));
    assert_eq!(slot.holders.load(Ordering::Relaxed), 0);
}

#[test]
fn the_last_holder_vacates_once_and_after_every_use() {
    model(|| {
        let slot = new_slot();
        let ours = Hold::first(slot.clone());
        let theirs = ours.clone();
        let thread = spawn(move || assert_eq!(theirs.clone().tenant.get(), 0));
        assert_eq!(ours.to_arc().tenant.get(), 0);
        drop(ours);
        thread.join().unwrap();
        assert_idle(&slot, 1);
    });
}

#[test]
fn joining_never_revives_a_vacated_object() {
    model(|| {
        let slot = new_slot();
        let hold = Hold::first(slot.clone());
        let finder =
            beside(&Rc::new(slot.clone()), |slot| Hold::join(slot).map(|s| s.tenant.get()));
        drop(hold);
        assert!(matches!(finder.join().unwrap(), None | Some(0)));
        assert_idle(&slot, 1);
    });
}

#[test]
fn the_only_holder_comes_after_those_who_left() {
    model(|| {
        let slot = new_slot();
        let ours = Hold::first(slot.clone());
        let theirs = ours.clone();
        let thread = spawn(move || {
            let alone = theirs.is_only_holder();
            if alone {
                theirs.tenant.bump();
            }
            alone
        });
        assert_eq!(ours.tenant.get(), 0);
        drop(ours);
        assert_idle(&slot, 1 + usize::from(thread.join().unwrap()));
    });
}

#[test]
fn a_lease_passes_to_the_next_thread_only_after_its_last_holder() {
    model(|| {
        let slot = new_slot();
        let first = Hold::first(slot.clone());
        let second = first.clone();
        let next = beside(&Rc::new(slot.pool.clone()), move |pool| {
            assert_eq!(second.tenant.get(), 0);
            drop(second);
            take(pool, 0).map(|slot| Hold::first(slot).tenant.get())
        });
        assert_eq!(first.tenant.get(), 0);
        drop(first);
        let seen = next.join().unwrap();
        assert!(matches!(seen, None | Some(1)));
        assert_idle(&slot, 1 + usize::from(seen.is_some()));
    });
}

#[test]
fn a_look_up_that_meets_a_new_lease_sees_it_whole() {
    model(|| {
        let slot = Rc::new(new_slot());
        let finder = beside(&slot, |slot| Hold::join(slot).map(|found| found.tenant.get()));
        slot.tenant.bump();
        let lease = Hold::first(Arc::clone(&slot));
        assert!(matches!(finder.join().unwrap(), None | Some(1)));
        drop(lease);
        assert_idle(&slot, 2);
    });
}

/// A latch, and how often its stream has entered or left a capture.
type Latched = (Latch, Cell);

/// Begins or ends a capture, unless an operation is under way.
fn toggle((latch, changes): &Latched) -> bool {
    let Some(_change) = latch.try_change() else { return false };
    changes.bump();
    match changes.get() % 2 {
        1 => latch.set(CAPTURED),
        _ => latch.clear(CAPTURED),
    }
    true
}

fn operate((latch, changes): &Latched) {
    let pass = latch.pass();
    assert_eq!(pass.flags & CAPTURED != 0, changes.get() % 2 == 1);
}

fn latched() -> Rc<Latched> {
    Rc::new((Latch::new(0), Cell::default()))
}

#[test]
fn no_capture_begins_or_ends_during_an_operation() {
    model(|| {
        let shared = latched();
        let operator = beside(&shared, operate);
        if toggle(&shared) {
            toggle(&shared);
        }
        operator.join().unwrap();
        assert!(toggle(&shared), "the latch is free again");
    });
}

#[test]
fn changes_exclude_each_other_and_lose_no_flag() {
    model(|| {
        let shared = latched();
        let rival = beside(&shared, toggle);
        shared.0.set(EXPOSED);
        let won = usize::from(toggle(&shared)) + usize::from(rival.join().unwrap());
        assert!(won > 0 && won == shared.1.get());
        assert_eq!(shared.0.flags(), if won == 1 { EXPOSED | CAPTURED } else { EXPOSED });
    });
}

#[test]
fn operations_do_not_exclude_each_other() {
    model(|| {
        let shared = latched();
        let _pass = shared.0.pass();
        let other = beside(&shared, |shared| {
            operate(shared);
            toggle(shared)
        });
        operate(&shared);
        assert!(!other.join().unwrap());
    });
}
