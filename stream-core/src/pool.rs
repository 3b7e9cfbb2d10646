//! The pool of idle objects, with a front for each thread.
//!
//! A thread puts into and takes from its own front, so threads share no cache line. When that has
//! nothing good it takes from the others, which is how an exiting thread's objects live on, with no
//! hook at exit. `tests/loom.rs` models this file.

use std::collections::VecDeque;

use crate::sync::{AtomicUsize, Mutex, MutexGuard, Ordering};

/// How well an idle object suits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fit {
    Good,
    /// Only if none is good.
    Poor,
    Unusable,
}

#[repr(align(128))]
struct Front<T> {
    items: Mutex<VecDeque<T>>,
    /// A hint, so that other threads pass an empty front without locking it.
    len: AtomicUsize,
}

impl<T> Front<T> {
    fn remove(&self, items: &mut VecDeque<T>, index: usize) -> Option<T> {
        let item = items.remove(index);
        self.len.store(items.len(), Ordering::Relaxed);
        item
    }
}

pub(crate) struct Pool<T> {
    fronts: Box<[Front<T>]>,
}

impl<T> Pool<T> {
    pub(crate) fn new(fronts: usize) -> Self {
        let front = || Front { items: Mutex::new(VecDeque::new()), len: AtomicUsize::new(0) };
        Self { fronts: (0..fronts).map(|_| front()).collect() }
    }

    pub(crate) fn put(&self, thread: u64, item: T) {
        let front = &self.fronts[thread as usize % self.fronts.len()];
        let mut items = front.items.lock();
        items.push_back(item);
        front.len.store(items.len(), Ordering::Relaxed);
    }

    /// The newest good object, or else the oldest poor one. `None` means that at one instant the
    /// pool had nothing usable, so a caller that then creates one stays within the peak need.
    ///
    /// `fit` runs under a lock. Its second argument is whether good and poor must be told apart.
    pub(crate) fn take(&self, thread: u64, mut fit: impl FnMut(&T, bool) -> Fit) -> Option<T> {
        let (before, from) = self.fronts.split_at(thread as usize % self.fronts.len());
        let stocked = || from.iter().chain(before).filter(|f| f.len.load(Ordering::Relaxed) > 0);
        for choosy in [true, false] {
            for front in stocked() {
                let mut items = front.items.lock();
                let found = if choosy {
                    items.iter().rposition(|item| fit(item, true) == Fit::Good)
                } else {
                    items.iter().position(|item| fit(item, false) != Fit::Unusable)
                };
                if let Some(index) = found {
                    return front.remove(&mut items, index);
                }
            }
        }
        // An object can move between fronts during a scan, so look at all of them at once.
        let mut all: Vec<MutexGuard<'_, _>> = self.fronts.iter().map(|f| f.items.lock()).collect();
        self.fronts.iter().zip(&mut all).find_map(|(front, items)| {
            let index = items.iter().position(|item| fit(item, false) != Fit::Unusable)?;
            front.remove(items, index)
        })
    }

    pub(crate) fn drain(&self) -> Vec<T> {
        let mut all = Vec::new();
        for front in &self.fronts {
            let mut items = front.items.lock();
            all.extend(items.drain(..));
            front.len.store(0, Ordering::Relaxed);
        }
        all
    }

    pub(crate) fn len(&self) -> usize {
        self.fronts.iter().map(|front| front.len.load(Ordering::Relaxed)).sum()
    }
}
