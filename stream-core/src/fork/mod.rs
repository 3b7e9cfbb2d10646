//! Fork and join.

mod set;

use std::borrow::Cow;
use std::ops::Deref;
use std::panic::Location;

pub(crate) use set::IdleLanes;
use set::{Class, LaneSet};

use crate::engine::{Engine, log_failure};
use crate::retire::Thing;
use crate::stream::latch::{DEFAULT, EXPOSED, Pass};
use crate::stream::{Hold, Slot};
use crate::sync::Ordering;
use crate::{Device, Error, ErrorKind, Event, Priority, Result, Stream, StreamKind};

const OP: &str = "fork";

/// How a fork's lanes, other than lane 0, differ from their parent. A [`Priority`] converts into
/// one.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ForkOptions {
    priority: Option<Priority>,
    blocking: Option<bool>,
    device: Option<Device>,
}

impl ForkOptions {
    /// Lanes with the parent's priority, flags and partition. Those of a default stream are
    /// non-blocking, as blocking ones would wait for lane 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// How urgent the lanes' work is, in a graph too.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = Some(priority);
        self
    }

    /// Whether the lanes are ordered with the legacy default stream.
    pub fn blocking(mut self, blocking: bool) -> Self {
        self.blocking = Some(blocking);
        self
    }

    /// Where the lanes run: a partition of the parent's GPU, or the whole of it.
    pub fn device(mut self, device: &Device) -> Self {
        self.device = Some(device.clone());
        self
    }
}

impl From<Priority> for ForkOptions {
    fn from(priority: Priority) -> Self {
        Self::new().priority(priority)
    }
}

/// The lanes of an open fork. See [`Stream::fork`].
pub struct Lanes<'a> {
    /// `None` for a fork of one lane, and after the join.
    set: Option<Box<LaneSet>>,
    count: usize,
    parent: Cow<'a, Stream>,
    /// The lanes' device, where it was chosen.
    device: Option<Device>,
    location: &'static Location<'static>,
}

impl Stream {
    /// Runs `body` with `lanes` streams that start from this one's work so far, then makes this one
    /// wait for them all, whether `body` succeeds, fails or panics.
    ///
    /// Lane 0 is this stream. The others start when first asked for, so one that never is costs
    /// nothing, and lane `i` is the same stream from one fork to the next. Forks nest. In a capture
    /// the lanes become branches of the graph, which is where forking small kernels pays.
    ///
    /// ```
    /// # #[cfg(feature = "mock")] {
    /// # let stream = stream_core::Runtime::mock().device(0)?.stream()?;
    /// let out = stream.alloc::<u32>(4)?;
    /// stream.fork(2, |lanes| {
    ///     lanes.get(0)?.fill(&out.slice(..2), 1)?;
    ///     lanes.get(1)?.fill(&out.slice(2..), 2)
    /// })?;
    /// assert_eq!(stream.download(&out)?, [1, 1, 2, 2]);
    /// # }
    /// # Ok::<(), stream_core::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If `lanes` is zero or past the limit. An error from `body` takes precedence over the join's.
    #[inline]
    #[track_caller]
    pub fn fork<T, E: From<Error>>(
        &self,
        lanes: usize,
        body: impl FnOnce(&Lanes<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        self.fork_with(lanes, ForkOptions::new(), body)
    }

    /// [`fork`](Self::fork), with a [`Priority`] or fuller [`ForkOptions`] for the new lanes.
    #[inline]
    #[track_caller]
    pub fn fork_with<T, E: From<Error>>(
        &self,
        lanes: usize,
        options: impl Into<ForkOptions>,
        body: impl FnOnce(&Lanes<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut lanes =
            Lanes::open(Cow::Borrowed(self), lanes, options.into(), Location::caller())?;
        let value = body(&lanes)?;
        lanes.join()?;
        Ok(value)
    }

    /// [`fork`](Self::fork) with no closure, for a fork that must live in a struct.
    #[track_caller]
    pub fn begin_fork(&self, lanes: usize) -> Result<Fork> {
        self.begin_fork_with(lanes, ForkOptions::new())
    }

    /// [`fork_with`](Self::fork_with) with no closure.
    #[track_caller]
    pub fn begin_fork_with(&self, lanes: usize, options: impl Into<ForkOptions>) -> Result<Fork> {
        Lanes::open(Cow::Owned(self.clone()), lanes, options.into(), Location::caller()).map(Fork)
    }
}

impl Class {
    #[inline]
    fn of(slot: &Slot, options: &ForkOptions) -> Result<Self> {
        let device = options.device.as_ref().map_or(&slot.device, Device::state);
        if !device.event_owner().is(slot.device.event_owner()) {
            let message = "the lanes' device is not the parent's GPU, or a partition of it";
            return Err(Error::new(ErrorKind::Mismatch, OP, message)
                .with_help("order streams of different devices with `wait_stream`"));
        }
        let priority = match options.priority {
            Some(priority) => priority.resolve(OP, &device.info.priorities)?,
            None => slot.priority,
        };
        let is_default = slot.latch.flags() & DEFAULT != 0;
        let inherited = slot.blocking && !is_default && device.is(&slot.device);
        Ok(Self {
            device: device.serial,
            priority,
            blocking: options.blocking.unwrap_or(inherited),
        })
    }
}

/// The lanes for a fork of `count`, with the fork point recorded. A fork of one has none.
fn start(
    parent: &Hold<Slot>,
    count: usize,
    options: &ForkOptions,
    location: &'static Location<'static>,
) -> Result<Option<Box<LaneSet>>> {
    parent.admit(OP)?;
    if count == 0 {
        return Err(Error::invalid(OP, "a fork needs at least one lane; lane 0 is the parent"));
    }
    parent.engine().limits.fork_width.check(OP, count)?;
    let class = Class::of(parent, options)?;
    if count == 1 {
        return Ok(None);
    }
    if parent.latch.flags() == 0 && !parent.engine().hub.is_active() {
        let mut set = LaneSet::take(parent, class, location)?;
        set.prepare(count - 1, None);
        set.event.record_plainly(OP, parent)?;
        return Ok(Some(set));
    }
    start_with_care(parent, count, class, location).map(Some)
}

#[inline(never)]
fn start_with_care(
    parent: &Hold<Slot>,
    count: usize,
    class: Class,
    location: &'static Location<'static>,
) -> Result<Box<LaneSet>> {
    let member = parent.member(OP, true)?;
    let mut set = LaneSet::take(parent, class, location)?;
    set.prepare(count - 1, member.as_ref());
    set.event.record_as(OP, parent, member, true, location)?;
    Ok(set)
}

impl<'a> Lanes<'a> {
    #[inline(always)]
    fn open(
        parent: Cow<'a, Stream>,
        count: usize,
        options: ForkOptions,
        location: &'static Location<'static>,
    ) -> Result<Self> {
        let set = start(&parent.slot, count, &options, location)?;
        Ok(Self { set, count, parent, device: options.device, location })
    }

    /// How many lanes there are, the parent included.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Lane `index`, which from its first use on follows the parent's work before the fork.
    ///
    /// A clone may outlive the fork. That stream is then not lent again while it is held, and the
    /// join does not cover what it is given afterwards.
    ///
    /// # Errors
    ///
    /// If `index` is out of range, or no stream can be had.
    #[inline]
    #[track_caller]
    pub fn get(&self, index: usize) -> Result<&Stream> {
        if index == 0 {
            return Ok(&self.parent);
        }
        let Some(set) = self.set.as_ref().filter(|_| index < self.count) else {
            return Err(self.out_of_range(index));
        };
        let lane = &set.lanes[index - 1];
        let stream = match lane.stream.get() {
            Some(stream) => stream,
            None => self.fill(set, index)?,
        };
        // Two threads may both get here, and a second wait does no harm.
        if !lane.started.load(Ordering::Acquire) {
            stream.wait_at(OP, &set.event, Location::caller())?;
            lane.started.store(true, Ordering::Release);
        }
        Ok(stream)
    }

    #[cold]
    fn out_of_range(&self, index: usize) -> Error {
        Error::invalid(
            "Lanes::get",
            format!("there is no lane {index} in a fork of {}", self.count),
        )
    }

    #[cold]
    fn fill<'s>(&self, set: &'s LaneSet, index: usize) -> Result<&'s Stream> {
        self.parent.slot.engine().admit(OP)?;
        let device = self.device.clone().unwrap_or_else(|| self.parent.device());
        let slot = device.state().take_stream(OP, set.class.priority, set.class.blocking)?;
        let name = match self.parent.name() {
            Some(parent) => format!("{parent} lane {index}"),
            None => format!("lane {index}"),
        };
        let slot = slot.occupy(StreamKind::Pooled, Some(name.into()), self.location);
        slot.report_through(&self.parent.slot);
        Ok(set.lanes[index - 1].stream.get_or_init(|| device.wrap_lent(slot)))
    }

    /// Joins every lane that started, even if some joins fail, and reports the first failure.
    fn join(&mut self) -> Result<()> {
        let Some(mut set) = self.set.take() else { return Ok(()) };
        let mut result = Ok(());
        let pass = self.parent.slot.is_unwatched().then(|| self.parent.slot.latch.pass());
        // A join that draws the parent into a capture cannot be made under a pass.
        let mut pass = pass.filter(|pass| pass.flags & !EXPOSED == 0);
        let LaneSet { event, lanes, .. } = &mut *set;
        for lane in &mut lanes[..self.count - 1] {
            if std::mem::take(lane.started.get_mut())
                && let Some(stream) = lane.stream.get()
                && let Err(error) = self.join_lane(stream, event, &mut pass)
            {
                pass = None;
                self.insist(stream, event);
                result = result.and(Err(error));
            }
        }
        drop(pass);
        event.reset();
        self.parent.slot.lanes.put(set);
        result
    }

    /// `pass` is on the parent, if that needs nothing but the driver's calls.
    #[inline(always)]
    fn join_lane(
        &self,
        lane: &Stream,
        event: &mut Event,
        pass: &mut Option<Pass<'_>>,
    ) -> Result<()> {
        let parent = &self.parent.slot;
        if pass.is_some() && lane.slot.is_plain(0) {
            lane.slot.record_plainly(OP, &event.handle)?;
            return parent.wait_for(&event.handle);
        }
        *pass = None;
        self.join_with_care(lane, event)
    }

    #[inline(never)]
    fn join_with_care(&self, lane: &Stream, event: &mut Event) -> Result<()> {
        let parent = &self.parent.slot;
        if let Some(ours) = parent.own_member()
            && let Some(theirs) = lane.slot.own_member()
            && parent.is_unwatched()
        {
            lane.slot.record(&event.handle)?;
            return parent.wait_for(&event.handle).map(|()| ours.absorb(&theirs));
        }
        lane.slot.admit(OP)?;
        event.record_at(OP, &lane.slot, false, self.location)?;
        self.parent.wait_at(OP, event, self.location)
    }

    /// After a failed join: tries again, and failing that waits for the lane on the host.
    #[cold]
    fn insist(&self, lane: &Stream, event: &mut Event) {
        if self.join_with_care(lane, event).is_err() {
            let wait = || lane.slot.synchronize().map(|()| true);
            let scope = [crate::observe::Scope::Stream(lane.id())];
            let entry = lane.slot.enter_uncaptured(OP, "a join by the host");
            log_failure(
                entry.and_then(|_entry| {
                    lane.slot.engine().hub.host_waits(&scope, self.location, wait)
                }),
            );
        }
    }
}

impl Drop for Lanes<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.set.is_some() {
            self.join_unasked();
        }
    }
}

impl Lanes<'_> {
    #[inline(never)]
    fn join_unasked(&mut self) {
        let engine = self.parent.slot.engine().clone();
        if engine.is_callable() {
            log_failure(self.join());
        } else {
            let (parent, device) = (Cow::Owned(Stream::clone(&self.parent)), self.device.take());
            let Self { count, location, .. } = *self;
            let mut later = Lanes { set: self.set.take(), count, parent, device, location };
            let chore = move |_: &Engine| {
                log_failure(later.join());
                true
            };
            engine.retire([], Thing::Chore(Box::new(chore)));
        }
    }
}

/// An open fork, which is joined when dropped. See [`Stream::begin_fork`].
///
/// Dropped inside a host callback, where no call can be made, it is joined only by a later call.
#[must_use = "dropping a fork joins it"]
pub struct Fork(Lanes<'static>);

impl Fork {
    /// Makes the parent wait for every lane that started. Unlike a drop, it reports a failure.
    pub fn join(mut self) -> Result<()> {
        self.0.parent.slot.engine().admit("join")?;
        self.0.join()
    }
}

impl Deref for Fork {
    type Target = Lanes<'static>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

opaque_debug!(Lanes<'_>, Fork);
