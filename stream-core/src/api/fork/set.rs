//! The lanes that a parent keeps from one fork to the next.

use std::collections::{HashMap, HashSet};
use std::panic::Location;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;

use crate::api::pools::StreamInner;
use crate::base::{Arc, AtomicBool, Mutex, MutexGuard, Ordering};
use crate::driver::EventHandle;
use crate::op::EventState;
use crate::queue::Flags;
use crate::{Result, Stream};

/// The streams of one fork.
pub(super) struct LaneSet {
    pub(super) class: Class,
    /// The fork point, and then each join in turn.
    pub(super) event: EventState,
    /// From lane 1.
    pub(super) lanes: Vec<Lane>,
}

/// What kind of stream a fork's lanes are.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Class {
    /// The serial of their context.
    pub(super) context: u64,
    pub(super) priority: i32,
    pub(super) blocking: bool,
}

#[derive(Default)]
pub(super) struct Lane {
    pub(super) stream: OnceLock<Stream>,
    pub(super) started: AtomicBool,
}

/// An `Option<Box<LaneSet>>` that threads swap. As an integer in a general atomic cell, the box
/// would lose its provenance.
#[derive(Default)]
struct Top(AtomicPtr<LaneSet>);

impl Top {
    fn swap(&self, set: Option<Box<LaneSet>>) -> Option<Box<LaneSet>> {
        let old = self.0.swap(set.map_or(null_mut(), Box::into_raw), Ordering::AcqRel);
        // SAFETY: any pointer here but null came from `Box::into_raw`, and one swap alone gets it.
        (!old.is_null()).then(|| unsafe { Box::from_raw(old) })
    }

    fn take(&self) -> Option<Box<LaneSet>> {
        self.swap(None)
    }
}

impl Drop for Top {
    fn drop(&mut self) {
        self.take();
    }
}

#[allow(clippy::vec_box, reason = "a fork moves a set out and back, and one word is cheapest")]
type Sets = Vec<Box<LaneSet>>;

/// A stack of the sets of one parent's forks that are not open now. The outermost fork's is on top.
#[derive(Default)]
pub(crate) struct IdleLanes {
    /// Kept apart from the rest, so that a repeated fork takes no lock.
    top: Top,
    rest: Mutex<Sets>,
    /// Whether a set was ever taken, so that clearing a stream that never forked costs one load.
    used: AtomicBool,
}

impl IdleLanes {
    pub(super) fn put(&self, set: Box<LaneSet>) {
        if let Some(below) = self.top.swap(Some(set)) {
            self.put_below(below);
        }
    }

    #[inline(never)]
    fn put_below(&self, set: Box<LaneSet>) {
        self.rest.lock().push(set);
    }

    /// All of the sets. None leaves the lock, so another thread may look while the parent is in use.
    fn sets(&self) -> MutexGuard<'_, Sets> {
        let mut sets = self.rest.lock();
        sets.extend(self.top.take());
        sets
    }

    pub(crate) fn for_each(&self, visit: impl FnMut(&Stream)) {
        self.sets().iter().flat_map(|set| set.streams()).for_each(visit);
    }

    /// Drops every set, as the parent's last handle was dropped.
    #[inline]
    pub(crate) fn clear(&self) {
        if self.used.load(Ordering::Relaxed) {
            self.used.store(false, Ordering::Relaxed);
            // Forks nest to any depth, so the lanes' own lanes are dropped without recursion.
            let mut sets = std::mem::take(&mut *self.sets());
            while let Some(set) = sets.pop() {
                for lane in set.streams().filter(|lane| lane.inner.is_only_holder()) {
                    sets.append(&mut lane.inner.lanes.sets());
                }
            }
        }
    }
}

/// Lets go of the lanes that `parents` keep between forks. A lane stays if it, or one below it, has
/// a user's local value or is in a capture.
pub(crate) fn release_idle_lanes(parents: &[Arc<StreamInner>]) {
    let is_in_use = |lane: &Stream| {
        let state = lane.state();
        state.flags().contains(Flags::CAPTURED) || !state.holder.lock().locals.is_empty()
    };
    let (mut parent_of, mut in_use) = (HashMap::new(), Vec::new());
    for parent in parents {
        parent.lanes.for_each(|lane| {
            parent_of.insert(lane.state().serial, parent.state.serial);
            in_use.extend(is_in_use(lane).then(|| lane.state().serial));
        });
    }
    let mut staying = HashSet::new();
    while let Some(serial) = in_use.pop() {
        if staying.insert(serial) {
            in_use.extend(parent_of.get(&serial));
        }
    }
    let is_spare = |lane: &Stream| !staying.contains(&lane.state().serial) && !is_in_use(lane);
    let mut spare = Vec::new();
    for parent in parents {
        for lane in parent.lanes.sets().iter_mut().flat_map(|set| &mut set.lanes) {
            if lane.stream.get().is_some_and(is_spare) {
                spare.push(lane.stream.take());
            }
        }
    }
    // Dropping a stream calls observers, so it is done under no lock.
    drop(spare);
}

impl LaneSet {
    /// The parent's topmost idle set of that class, or else a new one.
    pub(super) fn take(
        parent: &Stream,
        class: Class,
        location: &'static Location<'static>,
    ) -> Result<Box<Self>> {
        match parent.inner.lanes.top.take() {
            Some(set) if set.class == class => Ok(set),
            top => Self::take_from_below(parent, top, class, location),
        }
    }

    #[inline(never)]
    fn take_from_below(
        parent: &Stream,
        top: Option<Box<Self>>,
        class: Class,
        location: &'static Location<'static>,
    ) -> Result<Box<Self>> {
        parent.inner.lanes.used.store(true, Ordering::Relaxed);
        let mut rest = parent.inner.lanes.rest.lock();
        rest.extend(top);
        if let Some(index) = rest.iter().rposition(|set| set.class == class) {
            return Ok(rest.remove(index));
        }
        let on_dead_partitions: Vec<_> = rest.extract_if(.., |set| set.is_dead()).collect();
        drop(rest);
        drop(on_dead_partitions);
        let handle = EventHandle::plain(parent.context())?;
        Ok(Box::new(Self {
            class,
            event: EventState::new(parent.runtime(), handle, location),
            lanes: Vec::new(),
        }))
    }

    fn streams(&self) -> impl Iterator<Item = &Stream> {
        self.lanes.iter().filter_map(|lane| lane.stream.get())
    }

    fn is_dead(&self) -> bool {
        self.streams().any(|stream| stream.inner.pools.is_closed())
    }

    /// Makes room for `count` lanes, after the fork point is recorded. A stream that the user still
    /// holds, or that is in another capture, is let go.
    #[inline(always)]
    pub(super) fn prepare(&mut self, count: usize) {
        if self.lanes.len() < count {
            self.lanes.resize_with(count, Lane::default);
        }
        for lane in &mut self.lanes[..count] {
            let lendable = |s: &Stream| {
                s.inner.is_only_holder() && s.target().is_free_for(self.event.capture())
            };
            if lane.stream.get().is_some_and(|stream| !lendable(stream)) {
                lane.stream.take();
            }
        }
    }
}
