//! The events of a context that are kept for reuse.

use crate::backend::{EventFlags, RawEvent};
use crate::base::{AtomicBool, AtomicUsize, Mutex, Ordering};

#[derive(Default)]
pub(super) struct EventPool {
    /// One list for each combination of flags.
    idle: [Mutex<Vec<RawEvent>>; 4],
    /// One idle event with no flags, or 0. A loop of records and waits needs no lock to reuse it.
    at_hand: AtomicUsize,
    /// How many events the library has yet to destroy, whether they are idle or in use.
    pub(super) live: AtomicUsize,
    /// Whether a stream that records these events has ever been in a capture.
    pub(super) any_capture: AtomicBool,
}

impl EventPool {
    fn list(&self, flags: EventFlags) -> &Mutex<Vec<RawEvent>> {
        &self.idle[2 * usize::from(flags.timed) + usize::from(flags.sleeping)]
    }

    /// Puts `event` at hand, and returns the event that was there.
    fn swap_at_hand(&self, event: Option<RawEvent>) -> Option<RawEvent> {
        let previous = self.at_hand.swap(event.map_or(0, |event| event.0), Ordering::AcqRel);
        (previous != 0).then_some(RawEvent(previous))
    }

    /// Takes out an idle event that was made with these flags.
    #[inline]
    pub(super) fn take(&self, flags: EventFlags) -> Option<RawEvent> {
        let at_hand = if flags == EventFlags::default() { self.swap_at_hand(None) } else { None };
        at_hand.or_else(|| self.list(flags).lock().pop())
    }

    #[inline]
    pub(super) fn put(&self, flags: EventFlags, event: RawEvent) {
        let is_plain = flags == EventFlags::default();
        let left_over = if is_plain { self.swap_at_hand(Some(event)) } else { Some(event) };
        if let Some(event) = left_over {
            self.list(flags).lock().push(event);
        }
    }

    pub(super) fn idle_count(&self) -> usize {
        let listed: usize = self.idle.iter().map(|idle| idle.lock().len()).sum();
        listed + usize::from(self.at_hand.load(Ordering::Relaxed) != 0)
    }

    /// Takes out every idle event.
    pub(super) fn drain(&self) -> Vec<RawEvent> {
        let listed = self.idle.iter().flat_map(|idle| std::mem::take(&mut *idle.lock()));
        listed.chain(self.swap_at_hand(None)).collect()
    }
}
