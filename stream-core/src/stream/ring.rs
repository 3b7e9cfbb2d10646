//! Shared streams, handed out in turn.

use std::panic::Location;
use std::sync::OnceLock;

use super::{Hold, Slot, front};
use crate::sync::{AtomicUsize, Ordering};
use crate::{Device, Priority, Result, Stream, StreamKind};

pub(crate) struct Ring {
    streams: Box<[OnceLock<Hold<Slot>>]>,
    /// Where the next thread starts. After that each thread counts for itself.
    next_start: AtomicUsize,
}

impl Device {
    /// The next of this priority level's shared streams, of which there are 32 unless
    /// [`Limits`](crate::Limits) says otherwise. Each is created when first needed.
    ///
    /// Shared streams alias: an unrelated caller may get the same one, and then your work queues
    /// behind theirs. For that reason they cannot capture; [`GraphCache`](crate::GraphCache) serves
    /// them. [`stream`](Self::stream) never aliases.
    #[inline]
    #[track_caller]
    pub fn shared_stream(&self, priority: Priority) -> Result<Stream> {
        const OP: &str = "shared_stream";
        let (home, state) = (self.home(), self.state());
        state.engine.admit(OP)?;
        let priority = priority.resolve(OP, &state.info.priorities)?;
        let level = state.level_index(priority);
        let ring = home.rings[level].get_or_init(|| Ring {
            streams: (0..state.engine.limits.shared_streams.get())
                .map(|_| OnceLock::new())
                .collect(),
            next_start: AtomicUsize::new(0),
        });
        let len = ring.streams.len();
        let index = front::with(OP, state, |front| {
            let cursor = &mut front.cursors[level];
            let index =
                cursor.unwrap_or_else(|| ring.next_start.fetch_add(1, Ordering::Relaxed) % len);
            *cursor = Some(if index + 1 == len { 0 } else { index + 1 });
            index
        })?;
        let place = &ring.streams[index];
        Ok(self.wrap(match place.get() {
            Some(slot) => slot.clone(),
            None => {
                let slot = state.take_stream(OP, priority, false)?;
                self.keep_for_good(place, slot.occupy(StreamKind::Shared, None, Location::caller()))
            }
        }))
    }

    /// Stores `slot` in one of the device's places, unless another thread was first, and returns
    /// what is there.
    #[cold]
    pub(super) fn keep_for_good(
        &self,
        place: &OnceLock<Hold<Slot>>,
        slot: Hold<Slot>,
    ) -> Hold<Slot> {
        let kept = place.get_or_init(|| {
            let mut kept = slot.clone();
            if self.state().is_immortal() {
                kept.immortalize();
            }
            kept
        });
        kept.clone()
    }
}
