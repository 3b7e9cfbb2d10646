//! Fork and join.
//!
//! 1. Opening a fork takes a set of lanes that the parent kept from an earlier one, and records an
//!    event on the parent.
//! 2. The first [`Lanes::get`] of a lane makes it wait for that event.
//! 3. The join makes the parent wait for each lane that started, and gives the set back.

mod set;

use std::borrow::Cow;
use std::ops::Deref;

pub(super) use set::IdleLanes;
use set::{LaneKind, LaneSet};

use crate::base::{Call, Ordering, Weak, log_failure, thread};
use crate::driver::Origin;
use crate::hub::Scope;
use crate::queue::{Deferred, Flags};
use crate::sink::EventState;
use crate::{Device, Error, ErrorKind, Priority, Result, Stream, StreamKind};

const OP: &str = "fork";

/// How much of its parent's name a lane's name has, in bytes. Names would otherwise grow with the
/// depth of forks.
const NAME_LIMIT: usize = 200;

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
    call: Call,
    /// If the parent is a thread's default stream, this dies with that thread.
    parents_thread: Option<Weak<()>>,
}

impl Stream {
    /// Runs `body` with `lanes` streams that start from this one's work so far, then makes this one
    /// wait for them all, whether `body` succeeds, fails or panics.
    ///
    /// Lane 0 is this stream. The others start when first asked for, so one that never is costs
    /// nothing, and lane `i` is the same stream from one fork to the next, unless [`Device::trim`]
    /// or the limit on streams takes back one that has no [`local`](Self::local) value. Forks nest.
    /// In a capture the lanes become branches of the graph, which is where forking small kernels
    /// pays.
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
    #[track_caller]
    pub fn fork<T, E: From<Error>>(
        &self,
        lanes: usize,
        body: impl FnOnce(&Lanes<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        self.fork_with(lanes, ForkOptions::new(), body)
    }

    /// [`fork`](Self::fork), with a [`Priority`] or fuller [`ForkOptions`] for the new lanes.
    #[track_caller]
    pub fn fork_with<T, E: From<Error>>(
        &self,
        lanes: usize,
        options: impl Into<ForkOptions>,
        body: impl FnOnce(&Lanes<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut lanes = Lanes::open(Cow::Borrowed(self), lanes, options.into())?;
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
        Lanes::open(Cow::Owned(self.clone()), lanes, options.into()).map(Fork)
    }
}

impl ForkOptions {
    /// The kind of stream that these options give the lanes of `parent`.
    fn lane_kind(&self, parent: &Stream) -> Result<LaneKind> {
        let context = self.device.as_ref().map_or(parent.context(), Device::context);
        if !context.unpartitioned().is(parent.context().unpartitioned()) {
            let message = "the lanes' device is not the parent's GPU, or a partition of it";
            return Err(Error::new(ErrorKind::Mismatch, OP, message)
                .with_help("order streams of different devices with `wait_stream`"));
        }
        let priority = match self.priority {
            Some(priority) => priority.resolve(OP, &context.info.priorities)?,
            None => parent.priority(),
        };
        let is_default = parent.state().flags().contains(Flags::DEFAULT);
        let inherits_blocking = parent.is_blocking() && !is_default && context.is(parent.context());
        let blocking = self.blocking.unwrap_or(inherits_blocking);
        Ok(LaneKind { context: context.serial, priority, blocking })
    }
}

impl<'a> Lanes<'a> {
    /// Takes lanes from those that the parent keeps, and records the point from which they start.
    #[track_caller]
    fn open(parent: Cow<'a, Stream>, count: usize, options: ForkOptions) -> Result<Self> {
        let call = Call::new(OP);
        parent.state().check_usable(OP)?;
        if count == 0 {
            return Err(Error::invalid(OP, "a fork needs at least one lane; lane 0 is the parent"));
        }
        parent.runtime().limits.fork_width.check(OP, count)?;
        let kind = options.lane_kind(&parent)?;
        let is_per_thread = matches!(parent.state().handle.origin, Origin::PerThread(_));
        let parents_thread = is_per_thread.then(thread::lifetime);
        let mut lanes =
            Self { set: None, count, parent, device: options.device, call, parents_thread };
        if count > 1 {
            // If the record fails, dropping `lanes` gives the set back.
            let set = lanes.set.insert(LaneSet::take(&lanes.parent, kind, call.location)?);
            lanes.parent.target().record(call, &mut set.event, true)?;
            set.prepare(count - 1);
        }
        Ok(lanes)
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
    #[track_caller]
    pub fn get(&self, index: usize) -> Result<&Stream> {
        if index == 0 {
            return Ok(&self.parent);
        }
        let Some(set) = self.set.as_ref().filter(|_| index < self.count) else {
            let message = format!("there is no lane {index} in a fork of {}", self.count);
            return Err(Error::invalid("Lanes::get", message));
        };
        let lane = &set.lanes[index - 1];
        let stream = match lane.stream.get() {
            Some(stream) => stream,
            None => self.lease_lane(set, index)?,
        };
        // Two threads may both get here, and a second wait does no harm.
        if !lane.started.load(Ordering::Acquire) {
            stream.target().wait(Call::new(OP), &set.event)?;
            lane.started.store(true, Ordering::Release);
        }
        Ok(stream)
    }

    /// Gives a lane a stream from the pool.
    fn lease_lane<'s>(&self, set: &'s LaneSet, index: usize) -> Result<&'s Stream> {
        let device = self.device.clone().unwrap_or_else(|| self.parent.device());
        device.driver().check_callable(OP)?;
        let stream = device.pools().take(OP, set.kind.priority, set.kind.blocking)?;
        let name = match self.parent.name() {
            Some(parent) if parent.len() > NAME_LIMIT => {
                let end = (0..=NAME_LIMIT).rfind(|&end| parent.is_char_boundary(end));
                format!("{}... lane {index}", &parent[..end.unwrap_or(0)])
            }
            Some(parent) => format!("{parent} lane {index}"),
            None => format!("lane {index}"),
        };
        let stream = stream.lease(StreamKind::Pooled, Some(name.into()), self.call.location);
        stream.state.report_panics_through(self.parent.state());
        Ok(set.lanes[index - 1].stream.get_or_init(|| Stream {
            inner: stream,
            loan: None,
            owner: None,
        }))
    }

    /// Joins every lane that started, even if some joins fail, and reports the first failure.
    fn join(&mut self) -> Result<()> {
        let Some(mut set) = self.set.take() else { return Ok(()) };
        let mut result = Ok(());
        for lane in set.lanes.iter_mut().take(self.count - 1) {
            if std::mem::take(lane.started.get_mut())
                && let Some(stream) = lane.stream.get()
                && let Err(error) = self.join_lane(stream, &mut set.event)
            {
                // The parent must follow the lane all the same, if need be by a wait of the host's.
                if self.join_lane(stream, &mut set.event).is_err() {
                    log_failure(self.wait_on_host(stream));
                }
                result = result.and(Err(error));
            }
        }
        set.event.reset();
        self.parent.inner.lanes.put(set);
        result
    }

    fn join_lane(&self, lane: &Stream, event: &mut EventState) -> Result<()> {
        lane.target().record(self.call, event, false)?;
        self.parent.target().wait(self.call, event)
    }

    fn wait_on_host(&self, lane: &Stream) -> Result<bool> {
        let entry = lane.target().enter_uncaptured(self.call, "a join by the host")?;
        let wait = || entry.synchronize().map(|()| true);
        entry.runtime.hub.host_waits(&[Scope::Stream(lane.id())], self.call, wait)
    }

    /// Leaves the join to the parent's next operation, as a host callback cannot call the driver.
    fn join_later(&mut self) {
        let mut lanes = Lanes {
            set: self.set.take(),
            count: self.count,
            parent: Cow::Owned(Stream::clone(&self.parent)),
            device: self.device.take(),
            call: self.call,
            parents_thread: None,
        };
        let state = self.parent.state().clone();
        state.before_next_operation(move || {
            log_failure(lanes.join());
            // This may be the last handle of a borrowed stream, whose owner is a value of the user's.
            for owner in lanes.parent.state().owners() {
                lanes.parent.runtime().retire([], Deferred::value(owner));
            }
        });
        // The parent may have no next operation, and the lanes must not hold it for ever.
        let thread = self.parents_thread.take();
        self.parent.runtime().retry(move || {
            // Any thread may get here. One that may not use the parent leaves the join for later,
            // unless no thread ever can. The host then waits for the lanes.
            let may_use =
                state.check_usable(OP).is_ok() && !state.flags().contains(Flags::CAPTURED);
            if may_use || thread.as_ref().is_some_and(|thread| thread.strong_count() == 0) {
                state.run_due();
            }
            !state.flags().contains(Flags::DUE)
        });
    }
}

impl Drop for Lanes<'_> {
    fn drop(&mut self) {
        if self.set.is_none() {
            return;
        }
        let driver = &self.parent.context().driver;
        if driver.is_callable() {
            log_failure(self.join());
        } else if driver.has_forked() {
            std::mem::forget(self.set.take());
        } else {
            self.join_later();
        }
    }
}

/// An open fork, which is joined when dropped. See [`Stream::begin_fork`].
///
/// Dropped inside a host callback, where no call can be made, it is joined before its parent's next
/// operation.
#[must_use = "dropping a fork joins it"]
pub struct Fork(Lanes<'static>);

impl Fork {
    /// Makes the parent wait for every lane that started. Unlike a drop, it reports a failure.
    pub fn join(mut self) -> Result<()> {
        self.0.parent.context().driver.check_callable("join")?;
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
