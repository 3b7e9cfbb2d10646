//! One capture while it is open: which streams are in it, and what their work uses.

use std::ops::{Deref, Range};
use std::rc::Rc;

use super::Clock;
use super::confined::Confined;
use super::contents::Contents;
use super::temporaries::Temporaries;
use crate::backend::CaptureMode;
use crate::callback::Callback;
use crate::device::DeviceState;
use crate::memory::{Allocation, Backing, Use};
use crate::observe::GraphId;
use crate::shared::Ref;
use crate::stream::{Hold, Local, Slot};
use crate::sync::{Arc, AtomicBool, AtomicU64, Ordering};
use crate::{Error, ErrorKind, Result, StreamId, thread};

#[derive(Clone, Copy)]
pub(super) enum Owner {
    Ours { thread: u64, mode: CaptureMode, any_thread: bool },
    Foreign,
}

impl Owner {
    /// The token of the one thread that may add to the capture, if it is so.
    pub(super) fn only_thread(self) -> Option<u64> {
        match self {
            Self::Ours { thread, any_thread: false, .. } => Some(thread),
            _ => None,
        }
    }
}

pub(crate) struct Recording {
    pub(crate) id: GraphId,
    /// The stream on which it began or, for another library's, was first noticed.
    pub(super) origin: StreamId,
    pub(super) device: Ref<DeviceState>,
    pub(super) owner: Owner,
    pub(super) driver_id: AtomicU64,
    pub(super) open: AtomicBool,
    /// `None` once the capture is over or, for another library's, once its graph is gone.
    log: Confined<Option<Log>>,
}

pub(super) struct Log {
    /// The streams of one of our own captures, the origin first.
    pub(super) slots: Vec<Arc<Slot>>,
    /// Where each stream is now.
    pub(super) clocks: Vec<Clock>,
    /// The pinned addresses that its work touches, with whether it writes them.
    pub(super) pinned: Vec<(Range<u64>, bool)>,
    pub(super) temporaries: Temporaries,
    pub(super) contents: Box<Contents>,
}

impl Recording {
    pub(super) fn new(
        slot: &Slot,
        owner: Owner,
        driver_id: u64,
        temporaries: Temporaries,
    ) -> Arc<Self> {
        let id = GraphId(thread::serial());
        let contents = Contents::new(slot.engine(), id);
        Arc::new(Self {
            id,
            origin: slot.id(),
            device: slot.device.clone(),
            owner,
            driver_id: AtomicU64::new(driver_id),
            open: AtomicBool::new(true),
            log: Confined::new(
                owner.only_thread(),
                Some(Log {
                    slots: Vec::with_capacity(8),
                    clocks: Vec::with_capacity(8),
                    pinned: Vec::new(),
                    temporaries,
                    contents,
                }),
            ),
        })
    }

    pub(crate) fn is_open(&self) -> bool {
        self.open.load(Ordering::Acquire)
    }

    pub(crate) fn is_foreign(&self) -> bool {
        matches!(self.owner, Owner::Foreign)
    }

    pub(super) fn driver_id(&self) -> u64 {
        self.driver_id.load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn check_thread(&self, op: &'static str) -> Result<()> {
        match self.owner {
            Owner::Ours { thread, any_thread: false, .. } if thread != thread::token() => {
                let message = format!(
                    "another thread is capturing {}, or has drawn this stream in",
                    self.origin
                );
                Err(Error::new(ErrorKind::WrongThread, op, message).with_help(
                    "capture with `any_thread` to let this call into the graph, \
                     or use `GraphCache`, which captures on a stream of its own",
                ))
            }
            _ => Ok(()),
        }
    }

    /// Runs `edit` on the log. Nothing that reaches user code may be dropped inside it.
    #[inline]
    pub(super) fn edit<R>(&self, edit: impl FnOnce(&mut Log) -> R) -> Option<R> {
        self.log.with(|log| log.as_mut().map(edit)).flatten()
    }

    pub(super) fn take_log(&self) -> Option<Log> {
        self.log.with(Option::take).flatten()
    }
}

#[cold]
pub(super) fn ended(op: &'static str) -> Error {
    Error::new(ErrorKind::Capture, op, "the capture ended during the call")
}

/// A stream's place in a capture.
pub(crate) struct Member {
    pub(crate) recording: Handle,
    pub(super) index: usize,
}

/// The capturing thread's reference, whose clones it counts with no atomic operation.
#[allow(clippy::redundant_allocation, reason = "the two counts are the point")]
pub(crate) type Own = Rc<Arc<Recording>>;

pub(crate) enum Handle {
    Own(Own),
    Shared(Arc<Recording>),
}

impl Deref for Handle {
    type Target = Arc<Recording>;

    #[inline]
    fn deref(&self) -> &Arc<Recording> {
        match self {
            Self::Own(recording) => recording,
            Self::Shared(recording) => recording,
        }
    }
}

impl Member {
    /// The driver has made the stream wait for all of `other`, of the same capture, so far.
    pub(crate) fn absorb(&self, other: &Self) {
        self.recording.edit(|Log { clocks, contents, .. }| {
            if let Ok([ours, theirs]) = clocks.get_disjoint_mut([self.index, other.index]) {
                ours.merge(theirs);
                contents.outline.wait(self.index, theirs);
            }
        });
    }

    pub(crate) fn clock(&self) -> Clock {
        self.recording.edit(|log| log.clocks[self.index].clone()).unwrap_or_default()
    }

    /// The driver has made the stream wait for this point.
    pub(crate) fn wait(&self, clock: &Clock) {
        self.recording.edit(|log| {
            log.clocks[self.index].merge(clock);
            log.contents.outline.wait(self.index, clock);
        });
    }

    pub(crate) fn keep(&self, value: Box<dyn Send>) {
        let mut value = Some(value);
        self.recording.edit(|log| log.contents.kept.get_mut().extend(value.take()));
        // With no log left, nothing tells how long the work may run.
        std::mem::forget(value);
    }

    /// How many steps all of the capture's streams have added.
    pub(crate) fn steps(&self) -> u32 {
        let own_steps = |(index, clock): (usize, &Clock)| clock.get(index);
        self.recording.edit(|log| log.clocks.iter().enumerate().map(own_steps).sum()).unwrap_or(0)
    }

    /// With `sets_up`, this graph's work is what builds the value.
    pub(crate) fn use_local(&self, local: &Arc<Local>, sets_up: bool) {
        self.recording.edit(|Log { contents, .. }| {
            contents.uses_locals = true;
            contents.kept.get_mut().push(Box::new(local.clone()));
            if sets_up && !self.recording.is_foreign() {
                local.set_built_by(Some(self.recording.id));
                contents.unbuilt_locals.get_mut().push(local.clone());
            }
        });
    }

    pub(crate) fn add_callback(&self, callback: &Arc<Callback>) {
        self.recording.edit(|log| log.contents.callbacks.push(callback.clone()));
    }

    /// Whether [`prepare`](Self::prepare) has nothing to do for it. `false` may be wrong.
    #[inline]
    pub(crate) fn already_keeps(&self, allocation: &Allocation) -> bool {
        allocation.kept_by.load(Ordering::Relaxed) == self.recording.id.0
            && !self.recording.is_foreign()
    }

    /// Makes the graph keep what the next step uses.
    pub(crate) fn prepare(&self, op: &'static str, slot: &Hold<Slot>, uses: &[Use]) -> Result<()> {
        let recording = &**self.recording;
        recording.edit(|log| self.enter_uses(op, log, slot, uses)).ok_or_else(|| ended(op))??;
        for used in uses.iter().filter(|_| recording.is_foreign()) {
            if let Backing::Device(allocation) = &used.region.backing {
                allocation.block.wait_until_ready()?;
            }
        }
        Ok(())
    }

    fn enter_uses(&self, op: &'static str, log: &mut Log, slot: &Slot, uses: &[Use]) -> Result<()> {
        let recording = &**self.recording;
        for used in uses {
            match &used.region.backing {
                Backing::Device(allocation) => match &allocation.birth {
                    Some(birth) if birth.graph == recording.id => {
                        log.await_birth(birth, self.index, slot)?
                    }
                    _ => {
                        allocation
                            .check_usable_outside_its_capture(op)
                            .map_err(|error| used.region.blame(error))?;
                        if allocation.kept_by.load(Ordering::Relaxed) != recording.id.0 {
                            allocation.kept_by.store(recording.id.0, Ordering::Relaxed);
                            log.contents.allocations.push(allocation.clone());
                        }
                    }
                },
                Backing::Pinned(pinned) => {
                    log.pinned.push((used.region.addresses.clone(), used.write));
                    let contents = &mut log.contents;
                    match contents.pinned.iter_mut().find(|(known, _)| Arc::ptr_eq(known, pinned)) {
                        Some((_, write)) => *write |= used.write,
                        None => contents.pinned.push((pinned.clone(), used.write)),
                    }
                    if recording.is_foreign() {
                        contents
                            .lend_pinned(op)
                            .inspect_err(|_| drop(contents.pinned.pop()))
                            .map_err(|error| used.region.blame(error))?;
                    }
                }
                Backing::Foreign { uncapturable: Some(cure) } => {
                    let message = "the declared memory's owner would break the capture";
                    return Err(Error::new(ErrorKind::Capture, op, message).with_help(**cure));
                }
                Backing::Foreign { uncapturable: None } => {}
            }
        }
        Ok(())
    }

    /// The next step, which is entered in the log when the result is dropped.
    pub(crate) fn step<'a>(&'a self, name: &'a str, uses: &'a [Use<'a>]) -> Step<'a> {
        Step { member: self, name, uses }
    }
}

/// It is entered after the driver has the work, so that no clock claims what an event lacks.
pub(crate) struct Step<'a> {
    member: &'a Member,
    name: &'a str,
    uses: &'a [Use<'a>],
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        let Member { recording, index } = self.member;
        recording.edit(|log| {
            let steps = log.clocks[*index].tick(*index);
            log.contents.outline.step(*index, self.name, self.uses);
            if log.contents.blocks.is_empty() {
                return;
            }
            for used in self.uses {
                if let Backing::Device(allocation) = &used.region.backing
                    && let Some(birth) =
                        allocation.birth.as_ref().filter(|b| b.graph == recording.id)
                {
                    log.temporaries.note_use(birth, *index, steps);
                }
            }
        });
    }
}
