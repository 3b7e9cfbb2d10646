//! Side streams and events that each thread keeps by index.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::panic::Location;

use super::front::{self, EventSlot};
use super::{Hold, Link, Slot};
use crate::{Device, Error, ErrorKind, Event, Result, Stream, StreamKind};

impl Stream {
    /// This thread's side stream `index` on this stream's device. Index 0 is this stream.
    ///
    /// It is created on first use, is the same from call to call, and goes back to the pool when
    /// the thread exits. Nothing orders it with this stream until you do; [`fork`](Self::fork) does
    /// that for you. It works in a capture. If the usual stream is caught in a capture that this
    /// one is not in, another takes its place.
    ///
    /// # Errors
    ///
    /// If `index` is past the limit, or a stream cannot be created. The cache is then as it was.
    #[inline]
    #[track_caller]
    pub fn side(&self, index: usize) -> Result<Stream> {
        const OP: &str = "side";
        self.slot.admit(OP)?;
        if index == 0 {
            return Ok(self.clone());
        }
        self.slot.engine().limits.cache_index.check(OP, index)?;
        // Asking also makes another library's capture known to the record that usually follows.
        let member = self.slot.member(OP, true)?;
        let cached = front::existing(&self.slot.device, |front| {
            let streams = front.sides.get_mut(index)?;
            if let [only] = &streams[..]
                && only.latch.flags() == 0
            {
                return Some(only.clone());
            }
            let joined =
                member.as_ref().and_then(|m| streams.iter().position(|s| s.is_in(&m.recording)));
            match joined
                .or_else(|| streams.iter().position(|side| side.is_free_for(member.as_ref())))?
            {
                0 => {}
                usable => streams.swap(0, usable),
            }
            Some(streams[0].clone())
        });
        match cached.flatten() {
            Some(slot) => Ok(Stream { slot, loan: None, link: Link::Strong(self.anchor()) }),
            None => self.device().add_side(index, Location::caller()),
        }
    }
}

impl Device {
    fn new_side(&self, index: usize, location: &'static Location<'static>) -> Result<Hold<Slot>> {
        let slot = self.state().take_stream("side", 0, false)?;
        Ok(slot.occupy(StreamKind::Pooled, Some(format!("side {index}").into()), location))
    }

    #[cold]
    fn add_side(&self, index: usize, location: &'static Location<'static>) -> Result<Stream> {
        let slot = self.new_side(index, location)?;
        front::with("side", self.state(), |f| grown(&mut f.sides, index).insert(0, slot.clone()))?;
        Ok(self.wrap(slot))
    }

    /// Fills this thread's caches ahead of time, so that [`Stream::side`] up to index `streams` and
    /// the first `events` of [`cached_event`](Self::cached_event) create nothing.
    ///
    /// # Errors
    ///
    /// If a count is past the limit, or a creation fails. The caches are then as they were.
    #[track_caller]
    pub fn reserve_cached(&self, streams: usize, events: usize) -> Result<()> {
        const OP: &str = "reserve_cached";
        let state = self.state();
        state.engine.admit(OP)?;
        state.engine.limits.cache_index.check(OP, streams.max(events.saturating_sub(1)))?;
        let (no_stream, no_event) = front::with(OP, state, |front| {
            let no_stream =
                (1..=streams).filter(|&i| front.sides.get(i).is_none_or(|s| s.is_empty()));
            let empty =
                |&i: &usize| front.events.get(i).is_none_or(|e| matches!(e, EventSlot::Empty));
            (no_stream.collect::<Vec<_>>(), (0..events).filter(empty).collect::<Vec<_>>())
        })?;
        let mut new_streams = Vec::new();
        for index in no_stream {
            new_streams.push((index, self.new_side(index, Location::caller())?));
        }
        let mut new_events = Vec::new();
        for index in no_event {
            new_events.push((index, self.event()?));
        }
        front::with(OP, state, |front| {
            for (index, slot) in new_streams {
                grown(&mut front.sides, index).insert(0, slot);
            }
            for (index, event) in new_events {
                *grown(&mut front.events, index) = EventSlot::Cached(event);
            }
        })
    }

    /// This thread's event `index` on this device, which keeps its latest record from one look-up
    /// to the next. It is created on first use.
    ///
    /// # Errors
    ///
    /// If `index` is past the limit, or the result of an earlier look-up of it is still alive.
    #[track_caller]
    pub fn cached_event(&self, index: usize) -> Result<CachedEvent> {
        const OP: &str = "cached_event";
        let state = self.state();
        state.engine.admit(OP)?;
        state.engine.limits.cache_index.check(OP, index)?;
        let lend = |front: &mut front::Front| {
            std::mem::replace(grown(&mut front.events, index), EventSlot::Lent)
        };
        let event = match front::with(OP, state, lend)? {
            EventSlot::Lent => {
                return Err(Error::new(
                    ErrorKind::Busy,
                    OP,
                    format!("event {index} is already lent"),
                )
                .with_help("drop the earlier `CachedEvent` first"));
            }
            EventSlot::Cached(event) => Some(event),
            EventSlot::Empty => None,
        };
        // If the creation fails, dropping this empties the slot again.
        let mut lent = CachedEvent { event, index, device: self.clone(), _thread: PhantomData };
        if lent.event.is_none() {
            lent.event = Some(self.event()?);
        }
        Ok(lent)
    }
}

fn grown<T: Default>(table: &mut Vec<T>, index: usize) -> &mut T {
    if table.len() <= index {
        table.resize_with(index + 1, T::default);
    }
    &mut table[index]
}

/// An [`Event`] lent from this thread's cache, to which it returns when dropped.
pub struct CachedEvent {
    event: Option<Event>,
    index: usize,
    device: Device,
    _thread: PhantomData<*const ()>,
}

impl Deref for CachedEvent {
    type Target = Event;

    fn deref(&self) -> &Event {
        self.event.as_ref().expect("it has its event until it is dropped")
    }
}

impl DerefMut for CachedEvent {
    fn deref_mut(&mut self) -> &mut Event {
        self.event.as_mut().expect("it has its event until it is dropped")
    }
}

impl Drop for CachedEvent {
    fn drop(&mut self) {
        front::existing(self.device.state(), |front| {
            front.events[self.index] =
                self.event.take().map_or(EventSlot::Empty, EventSlot::Cached);
        });
    }
}

opaque_debug!(CachedEvent);
