//! The lanes that a parent keeps from one fork to the next.

use std::panic::Location;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;

use crate::backend::EventFlags;
use crate::event::EventHandle;
use crate::graph::Member;
use crate::stream::Slot;
use crate::sync::{AtomicBool, Mutex, Ordering};
use crate::{Event, Result, Stream};

/// The streams of one fork.
pub(super) struct LaneSet {
    pub(super) class: Class,
    /// The fork point, and then each join in turn.
    pub(super) event: Event,
    /// From lane 1.
    pub(super) lanes: Vec<Lane>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Class {
    pub(super) device: u64,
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
    #[inline]
    fn swap(&self, set: Option<Box<LaneSet>>) -> Option<Box<LaneSet>> {
        let old = self.0.swap(set.map_or(null_mut(), Box::into_raw), Ordering::AcqRel);
        // SAFETY: any pointer here but null came from `Box::into_raw`, and one swap alone gets it.
        (!old.is_null()).then(|| unsafe { Box::from_raw(old) })
    }

    #[inline]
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
    /// Apart, so that a repeated fork takes no lock.
    top: Top,
    #[allow(clippy::vec_box, reason = "a fork moves a set out and back, and one word is cheapest")]
    rest: Mutex<Vec<Box<LaneSet>>>,
    /// Whether a set was ever taken, so that clearing a stream that never forked costs one load.
    used: AtomicBool,
}

impl IdleLanes {
    #[inline]
    pub(super) fn put(&self, set: Box<LaneSet>) {
        if let Some(below) = self.top.swap(Some(set)) {
            self.put_below(below);
        }
    }

    #[inline(never)]
    fn put_below(&self, set: Box<LaneSet>) {
        self.rest.lock().push(set);
    }

    /// The parent has no holder left.
    #[inline]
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
    #[inline]
    pub(super) fn take(
        parent: &Slot,
        class: Class,
        location: &'static Location<'static>,
    ) -> Result<Box<Self>> {
        match parent.lanes.top.take() {
            Some(set) if set.class == class => Ok(set),
            top => Self::take_from_below(parent, top, class, location),
        }
    }

    #[inline(never)]
    fn take_from_below(
        parent: &Slot,
        top: Option<Box<Self>>,
        class: Class,
        location: &'static Location<'static>,
    ) -> Result<Box<Self>> {
        parent.lanes.used.store(true, Ordering::Relaxed);
        let mut rest = parent.lanes.rest.lock();
        rest.extend(top);
        if let Some(index) = rest.iter().rposition(|set| set.class == class) {
            return Ok(rest.remove(index));
        }
        let on_dead_partitions: Vec<_> = rest.extract_if(.., |set| set.is_dead()).collect();
        drop(rest);
        drop(on_dead_partitions);
        let handle = EventHandle::take(&parent.device, EventFlags::default())?;
        Ok(Box::new(Self { class, event: Event::new(handle, location), lanes: Vec::new() }))
    }

    fn is_dead(&self) -> bool {
        self.lanes.iter().filter_map(|lane| lane.stream.get()).any(|s| s.slot.device.is_closed())
    }

    /// Makes room for `count` lanes, and lets go of those that cannot be lent to this fork.
    #[inline(always)]
    pub(super) fn prepare(&mut self, count: usize, parent: Option<&Member>) {
        if self.lanes.len() < count {
            self.lanes.resize_with(count, Lane::default);
        }
        for lane in &mut self.lanes[..count] {
            let lendable = |s: &Stream| s.slot.is_only_holder() && s.slot.is_free_for(parent);
            if lane.stream.get().is_some_and(|stream| !lendable(stream)) {
                lane.stream.take();
            }
        }
    }
}
