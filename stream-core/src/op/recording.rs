//! One capture while it is open: which streams are in it, and what their work needs.

use smallvec::SmallVec;

use super::{Entry, Op, Planner, Retained, Target, Temporaries};
use crate::base::{Arc, AtomicBool, AtomicU64, Clock, Confined, Ordering, Ref, thread};
use crate::driver::Context;
use crate::memory::{Backing, Use};
use crate::observe::GraphId;
use crate::queue::{Local, StreamState};
use crate::{Error, ErrorKind, Result, StreamId};

pub(crate) struct Recording {
    pub(crate) id: GraphId,
    /// The stream on which it began or, for another library's capture, was first noticed.
    pub(super) origin: StreamId,
    pub(super) context: Ref<Context>,
    /// The capture is another library's.
    foreign: bool,
    /// It is of a planned step, and is no capture to the driver.
    planned: bool,
    /// The token of the only thread that may add to it, if there is just one.
    only_thread: Option<u64>,
    driver_id: AtomicU64,
    open: AtomicBool,
    ended: AtomicBool,
    /// `None` once the capture is over or, for another library's, once its graph is gone.
    log: Confined<Option<Log>>,
}

type Targets = SmallVec<[Arc<Target>; 8]>;

/// What a capture has collected so far.
pub(crate) struct Log {
    /// The streams of one of this library's captures, the origin first.
    pub(crate) targets: Targets,
    /// For each stream, the captured work that its next operation will follow. A planned step has
    /// no such order.
    pub(crate) clocks: Vec<Clock>,
    pub(crate) planner: Option<Box<Planner>>,
    pub(super) temporaries: Temporaries,
    pub(crate) retained: Box<Retained>,
}

/// A stream's place in a capture.
#[derive(Clone)]
pub(crate) struct Member {
    pub(crate) recording: Arc<Recording>,
    /// The stream's chain in the capture's clocks.
    pub(super) index: usize,
}

impl Recording {
    /// The recording of a capture that is about to begin on `origin`, or with a planner of a
    /// planned step.
    pub(crate) fn new(
        origin: &Target,
        id: GraphId,
        only_thread: Option<u64>,
        temporaries: Temporaries,
        mut planner: Option<Box<Planner>>,
    ) -> Arc<Self> {
        let Some(spares) = &mut planner else {
            let recording = Arc::new(Self::open(origin, id, only_thread, temporaries, None));
            origin.recordings.all.add(&recording);
            return recording;
        };
        let mut spare = spares.spare_recording.take();
        let new = Self::open(origin, id, only_thread, temporaries, planner);
        match spare.as_mut().and_then(Arc::get_mut) {
            Some(unshared) => *unshared = new,
            None => return Arc::new(new),
        }
        spare.expect("it was just filled")
    }

    pub(super) fn foreign(noticed_on: &Target, driver_id: u64) -> Arc<Self> {
        let ours =
            Self::open(noticed_on, GraphId(thread::serial()), None, Temporaries::default(), None);
        let recording = Arc::new(Self { foreign: true, driver_id: driver_id.into(), ..ours });
        noticed_on.recordings.all.add(&recording);
        recording
    }

    fn open(
        origin: &Target,
        id: GraphId,
        only_thread: Option<u64>,
        temporaries: Temporaries,
        mut planner: Option<Box<Planner>>,
    ) -> Self {
        let (state, planned) = (&origin.state, planner.is_some());
        let spare = planner.as_mut().and_then(|planner| planner.spare_retained.take());
        let mut retained = spare.unwrap_or_else(|| Retained::new(&state.runtime));
        retained.id = id;
        let clocks = Vec::with_capacity(if planned { 0 } else { 8 });
        let log = Log { targets: Targets::new(), clocks, planner, temporaries, retained };
        Self {
            id,
            origin: state.id(),
            context: state.context().clone(),
            foreign: false,
            planned,
            only_thread,
            driver_id: AtomicU64::new(0),
            open: AtomicBool::new(true),
            ended: AtomicBool::new(false),
            log: Confined::new(only_thread, Some(log)),
        }
    }

    /// Has the driver keep the log of another library's capture for as long as its graph can run.
    pub(super) fn tie_to_graph(self: &Arc<Self>, stream: &StreamState) -> Result<()> {
        struct Tie(Arc<Recording>);
        impl Drop for Tie {
            fn drop(&mut self) {
                self.0.close();
                self.0.take_log();
            }
        }
        stream.handle.retain_in_capture(Tie(self.clone())).inspect_err(|_| drop(self.close()))
    }

    pub(crate) fn is_open(&self) -> bool {
        self.open.load(Ordering::Acquire)
    }

    /// Whether it is one of ours that is closed, but that the driver has not yet ended.
    pub(crate) fn is_ending(&self) -> bool {
        !self.is_open() && !self.is_foreign() && !self.ended.load(Ordering::Acquire)
    }

    /// Lets no more streams join it, and returns those that have.
    pub(crate) fn close(&self) -> Targets {
        // A stream joins under the log's lock, so it is either listed or refused.
        self.open.store(false, Ordering::Release);
        self.note(|log| log.targets.clone())
    }

    pub(crate) fn take_log(&self) -> Option<Log> {
        self.ended.store(true, Ordering::Release);
        self.log.with(Option::take).flatten()
    }

    pub(crate) fn is_foreign(&self) -> bool {
        self.foreign
    }

    #[inline]
    pub(crate) fn is_planned(&self) -> bool {
        self.planned
    }

    pub(super) fn driver_id(&self) -> u64 {
        self.driver_id.load(Ordering::Relaxed)
    }

    pub(crate) fn set_driver_id(&self, id: u64) {
        self.driver_id.store(id, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn check_thread(&self, op: &'static str) -> Result<()> {
        let may_add = self.only_thread.is_none_or(|only| only == thread::token());
        if may_add { Ok(()) } else { Err(self.wrong_thread(op)) }
    }

    #[cold]
    fn wrong_thread(&self, op: &'static str) -> Error {
        let message =
            format!("another thread is capturing {}, or has drawn this stream in", self.origin);
        Error::new(ErrorKind::WrongThread, op, message).with_help(
            "capture with `any_thread` to let this call into the graph, \
             or use `GraphCache`, which captures on a stream of its own",
        )
    }

    /// Runs `edit` under the log's lock, so it must drop nothing that reaches user code.
    #[inline(always)]
    pub(super) fn edit<R>(&self, op: &'static str, edit: impl FnOnce(&mut Log) -> R) -> Result<R> {
        self.log.with(|log| log.as_mut().map(edit)).flatten().ok_or_else(|| ended(op))
    }

    /// [`edit`](Self::edit), for a note that no longer matters if the capture is over.
    #[inline(always)]
    pub(super) fn note<R: Default>(&self, edit: impl FnOnce(&mut Log) -> R) -> R {
        self.log.with(|log| log.as_mut().map(edit)).flatten().unwrap_or_default()
    }

    pub(super) fn add_member(
        self: &Arc<Self>,
        op: &'static str,
        target: &Arc<Target>,
    ) -> Result<Member> {
        self.edit(op, |Log { targets, clocks, planner, retained, .. }| {
            if !self.is_open() {
                return Err(ended(op));
            }
            // It is listed already if an earlier try to join failed.
            if let Some(index) = targets.iter().position(|known| Arc::ptr_eq(known, target)) {
                return Ok(Member { recording: self.clone(), index });
            }
            let context = target.state.context();
            context.note_capture();
            if !self.context.is(context)
                && !retained.partitions.iter().any(|known| known.is(context))
            {
                retained.partitions.push(context.clone());
            }
            if !self.is_foreign() {
                targets.push(target.clone());
            }
            retained.topology.streams.push(target.state.id());
            match planner {
                Some(planner) if target.state.is_exposed() => planner.watch(&target.state),
                Some(_) => {}
                None => clocks.push(Clock::default()),
            }
            Ok(Member { recording: self.clone(), index: retained.topology.streams.len() - 1 })
        })?
    }
}

#[cold]
fn ended(op: &'static str) -> Error {
    Error::new(ErrorKind::Capture, op, "the capture ended during the call")
}

impl Log {
    /// Notes that the driver has made a member wait for the work before `clock`.
    pub(super) fn note_wait(&mut self, member: usize, clock: &Clock) {
        self.clocks[member].join(clock.epochs());
        self.retained.topology.add_wait(member, clock);
    }
}

impl Member {
    pub(super) fn clock(&self) -> Clock {
        self.recording.note(|log| log.clocks.get(self.index).cloned().unwrap_or_default())
    }

    pub(super) fn note_wait(&self, clock: &Clock) {
        if !clock.is_empty() {
            self.recording.note(|log| log.note_wait(self.index, clock));
        }
    }

    /// Runs `build`, which makes one of a stream's values, and tells whether it queued any work.
    pub(crate) fn set_up<T>(&self, build: impl FnOnce() -> T) -> (T, bool) {
        /// Ends the set-up, on panic too.
        struct SetUp<'a>(&'a Recording);
        impl Drop for SetUp<'_> {
            fn drop(&mut self) {
                self.0.note(|log| log.temporaries.setting_up -= 1);
            }
        }
        let before = self.recording.note(|log| {
            log.temporaries.setting_up += 1;
            log.planner.iter_mut().for_each(|planner| planner.note_set_up());
            log.retained.topology.work
        });
        let _set_up = SetUp(&self.recording);
        (build(), self.recording.note(|log| log.retained.topology.work) != before)
    }

    /// Makes the graph keep a stream's value. With `sets_up`, its work is what builds that value.
    pub(crate) fn use_local(&self, local: &Arc<Local>, sets_up: bool) {
        self.recording.note(|Log { retained, planner, .. }| {
            planner.iter_mut().for_each(|planner| planner.note_local(local));
            retained.uses_locals = true;
            retained.kept.get_mut().push(Box::new(local.clone()));
            if sets_up && !self.recording.is_foreign() {
                local.await_launch_of(Some(self.recording.id));
                retained.sets_up_locals = true;
                retained.locals_to_set_up.get_mut().push(local.clone());
            }
        });
    }

    /// Makes the graph keep all that `op` needs.
    #[inline]
    pub(super) fn retain(&self, entry: &Entry<'_>, op: &mut Op<'_>) -> Result<()> {
        let (recording, call) = (&*self.recording, entry.call.op);
        recording.edit(call, |log| self.retain_in(log, entry, op))??;
        // Another library's launches are not seen, so they cannot be made to wait for memory.
        for used in op.uses.iter().filter(|_| recording.is_foreign()) {
            if let Backing::Device(allocation) = &used.region.backing {
                allocation.block.wait_until_ready()?;
            }
        }
        Ok(())
    }

    /// [`retain`](Self::retain), for one of this library's captures, whose log the caller has.
    #[inline(always)]
    pub(super) fn retain_in(
        &self,
        log: &mut Log,
        entry: &Entry<'_>,
        op: &mut Op<'_>,
    ) -> Result<()> {
        for used in op.uses {
            match &used.region.backing {
                // A plan's nodes keep their buffers, and its edges order the uses of its own blocks.
                Backing::Device(allocation) if self.recording.planned => {
                    if !allocation.is_from(self.recording.id) {
                        let usable = allocation.check_usable_outside_its_capture(entry.call.op);
                        usable.map_err(|error| used.region.blame(error))?;
                    }
                }
                Backing::Device(allocation) if allocation.origin.is_none() => {
                    log.retained.add_allocation(allocation)
                }
                _ => self
                    .retain_memory(entry, log, used)
                    .map_err(|error| used.region.blame(error))?,
            }
        }
        log.retained.add_code_and_values(op);
        Ok(())
    }

    #[inline(never)]
    fn retain_memory(&self, entry: &Entry<'_>, log: &mut Log, used: &Use<'_>) -> Result<()> {
        let (recording, op) = (&*self.recording, entry.call.op);
        match &used.region.backing {
            Backing::Device(allocation) => match &allocation.origin {
                Some(origin) if origin.graph == recording.id => {
                    log.wait_for_block(entry, self.index, origin)?
                }
                _ => {
                    allocation.check_usable_outside_its_capture(op)?;
                    log.retained.add_allocation(allocation);
                }
            },
            Backing::Pinned(pinned) => {
                let retained = &mut log.retained;
                retained.add_pinned(pinned, used.write);
                if recording.is_foreign() {
                    retained.lend_pinned(op).inspect_err(|_| retained.pop_pinned())?;
                } else {
                    entry.runtime.captures.note_pinned(
                        recording.id,
                        used.region.addresses.clone(),
                        used.write,
                    );
                }
            }
            Backing::Staging(block) => log.retained.kept.get_mut().push(Box::new(block.clone())),
            Backing::Foreign { uncapturable: Some(cure), .. } => {
                let message = "the declared memory's owner would break the capture";
                return Err(Error::new(ErrorKind::Capture, op, message).with_help(**cure));
            }
            Backing::Foreign { uncapturable: None, .. } => {}
        }
        Ok(())
    }

    /// The next operation, which is entered in the log when the result is dropped. That is after
    /// the driver has it, so that no clock claims work that an event lacks.
    pub(super) fn step<'a>(&'a self, name: &'a str, uses: &'a [Use<'a>]) -> Step<'a> {
        Step { member: self, name, uses }
    }
}

pub(super) struct Step<'a> {
    member: &'a Member,
    name: &'a str,
    uses: &'a [Use<'a>],
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        let Member { recording, index } = self.member;
        recording.note(|log| {
            let epoch = log.clocks[*index].tick(*index);
            log.retained.topology.add_work(*index, self.name, self.uses);
            for used in self.uses {
                if let Backing::Device(allocation) = &used.region.backing
                    && let Some(origin) =
                        allocation.origin.as_ref().filter(|origin| origin.graph == recording.id)
                {
                    log.temporaries.note_use(origin, epoch);
                }
            }
        });
    }
}
