//! The stream on which a cache captures steps, and what those steps share.

use std::panic::Location;

use super::capture::{Capture, CaptureOptions};
use super::contents::{Contents, Exec};
use super::temporaries::{Arena, Temporaries};
use crate::engine::log_failure;
use crate::observe::Milestone;
use crate::stream::Submission;
use crate::sync::Arc;
use crate::{Error, Priority, Result, Stream, StreamOptions, thread};

pub(super) const OP: &str = "GraphCache::run";

/// Steps are kept apart by device and priority, so that urgent ones never wait for others' memory.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Place {
    device: u64,
    priority: i32,
}

impl Place {
    pub(super) fn of(stream: &Stream) -> Self {
        Self { device: stream.slot.device.serial, priority: stream.priority() }
    }
}

pub(super) struct Workshop {
    stream: Stream,
    arena: Arc<Arena>,
    /// Which allocations outlived the latest capture: the guess for a new key.
    pub(super) lasting: Vec<bool>,
    /// The end of the last step that may have used the streams' local values. The user cannot order
    /// those uses, so observers are told that the library does.
    locals_free: Option<Arc<Milestone>>,
}

#[track_caller]
fn stream_like(stream: &Stream) -> Result<Stream> {
    let options = StreamOptions::from(Priority::exact(stream.priority())).name("cached step");
    stream.device().stream_with(options)
}

impl Workshop {
    #[track_caller]
    pub(super) fn new(outer: &Stream) -> Result<Self> {
        let stream = stream_like(outer)?;
        Ok(Self { stream, arena: Arc::default(), lasting: Vec::new(), locals_free: None })
    }

    pub(super) fn place(&self) -> Place {
        Place::of(&self.stream)
    }

    /// Replaces the stream if a step has kept a clone of it.
    #[track_caller]
    pub(super) fn renew(&mut self) -> Result<()> {
        if !(self.stream.slot.is_only_holder() && self.stream.slot.is_free_for(None)) {
            self.stream = stream_like(&self.stream)?;
        }
        Ok(())
    }

    /// `lasting` says which allocations outlived this key's last capture.
    #[track_caller]
    pub(super) fn begin_capture(&self, lasting: Option<&[bool]>) -> Result<Capture> {
        let expected = lasting.unwrap_or(&self.lasting).to_vec();
        let temporaries = Temporaries::from_arena(&self.arena, expected);
        Capture::begin(&self.stream, CaptureOptions::new(), temporaries, Location::caller())
    }

    /// Calls `step` with this stream standing in for `outer`, which this thread may not use
    /// meanwhile.
    pub(super) fn run<T, E: From<Error>>(
        &self,
        outer: &Stream,
        step: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<T, E> {
        let _current = self.stream.stand_in_for(outer)?;
        thread::setting(|state| &state.outer_stream, outer.id().to_bits(), || step(&self.stream))
    }

    #[track_caller]
    pub(super) fn launch(
        &mut self,
        (exec, contents): &(Exec, Box<Contents>),
        outer: &Stream,
    ) -> Result<()> {
        let (entry, location) = (outer.slot.enter_uncaptured(OP, "a launch")?, Location::caller());
        if contents.uses_locals {
            self.take_locals(outer, location)?;
        } else if !contents.blocks.is_empty() {
            self.arena.move_to(&outer.slot)?;
        }
        contents.launch(exec, Submission::new(&outer.slot, entry, OP, location))?;
        if contents.uses_locals {
            self.locals_free = Milestone::record(outer.slot.engine(), outer.id(), location);
        }
        Ok(())
    }

    /// Orders `outer`, on which the caller holds a pass, after the steps that share memory with it.
    fn take_locals(&self, outer: &Stream, location: &'static Location<'static>) -> Result<()> {
        self.arena.move_to(&outer.slot)?;
        if let Some(milestone) = &self.locals_free {
            milestone.precedes(outer.id(), location);
        }
        Ok(())
    }

    /// Runs `step` with no capture, as a lane of `outer`.
    #[track_caller]
    pub(super) fn run_eagerly<T, E: From<Error>>(
        &mut self,
        outer: &Stream,
        step: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<T, E> {
        let location = Location::caller();
        let entry = outer.slot.enter_uncaptured(OP, "an eager step")?;
        self.take_locals(outer, location)?;
        drop(entry);
        self.stream.slot.report_through(&outer.slot);
        self.stream.wait_at(OP, &outer.record_for(OP, true, location)?, location)?;
        let mut open = EagerStep { workshop: self, outer, location, joined: false };
        let value = open.workshop.run(outer, step)?;
        open.join()?;
        Ok(value)
    }
}

/// Joins an eager step on error and panic too.
struct EagerStep<'a> {
    workshop: &'a mut Workshop,
    outer: &'a Stream,
    location: &'static Location<'static>,
    joined: bool,
}

impl EagerStep<'_> {
    fn join(&mut self) -> Result<()> {
        let Self { outer, location, .. } = *self;
        outer.wait_at(OP, &self.workshop.stream.record_for(OP, false, location)?, location)?;
        // The next step follows the outer stream's last fence, which must cover this one.
        let _entry = outer.slot.enter_uncaptured(OP, "an eager step")?;
        outer.slot.seal()?;
        self.workshop.locals_free = Milestone::record(outer.slot.engine(), outer.id(), location);
        self.joined = true;
        Ok(())
    }
}

impl Drop for EagerStep<'_> {
    fn drop(&mut self) {
        if !self.joined {
            log_failure(self.join().or_else(|_| self.workshop.stream.synchronize()));
        }
    }
}
