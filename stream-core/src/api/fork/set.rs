//! The lanes that a parent keeps from one fork to the next.

use std::panic::Location;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;

use crate::base::{AtomicBool, Mutex, Ordering};
use crate::driver::EventHandle;
use crate::op::EventState;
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

/// A stack of the sets of one parent's forks that are not open now. The outermost fork's is on top.
#[derive(Default)]
pub(crate) struct IdleLanes {
    /// Kept apart from the rest, so that a repeated fork takes no lock.
    top: Top,
    #[allow(clippy::vec_box, reason = "a fork moves a set out and back, and one word is cheapest")]
    rest: Mutex<Vec<Box<LaneSet>>>,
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

    pub(crate) fn for_each(&self, visit: impl FnMut(&Stream)) {
        let (top, rest) = (self.top.take(), self.rest.lock());
        let lanes = top.iter().chain(rest.iter()).flat_map(|set| &set.lanes);
        lanes.filter_map(|lane| lane.stream.get()).for_each(visit);
        drop(rest);
        top.into_iter().for_each(|set| self.put(set));
    }

    /// Drops every set, as the parent's last handle was dropped.
    pub(crate) fn clear(&self) {
        if self.used.load(Ordering::Relaxed) {
            self.used.store(false, Ordering::Relaxed);
            let rest = std::mem::take(&mut *self.rest.lock());
            drop((rest, self.top.take()));
        }
    }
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

    fn is_dead(&self) -> bool {
        self.lanes.iter().filter_map(|lane| lane.stream.get()).any(|s| s.inner.pools.is_closed())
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
