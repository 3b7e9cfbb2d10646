//! A device's pools.

use std::sync::OnceLock;

use super::spare;
use crate::backend::{
    DeviceInfo, Devices as _, EventFlags, Events as _, RawEvent, RawStream, Streams as _,
};
use crate::engine::{Engine, log_failure};
use crate::memory::PinnedCache;
use crate::pool::{Fit, Pool};
use crate::retire::Thing;
use crate::shared::Ref;
use crate::stream::{Origin, Slot};
use crate::sync::{Arc, AtomicBool, AtomicUsize, Mutex, Ordering, fence};
use crate::{ErrorKind, Result, StreamId, thread};

/// How many threads can use a pool with a front each.
const FRONTS: usize = 16;
/// How many streams the pool asks the driver about before it settles for a busy one.
const PROBES: usize = 8;

pub(crate) enum Role {
    Primary,
    /// It uses the events and memory of its primary device. `_parent` is what it was split from.
    Partition {
        primary: Ref<DeviceState>,
        _parent: Ref<DeviceState>,
    },
    /// Another library's context, which `_owner` keeps alive. It needs events of its own.
    Foreign {
        primary: Ref<DeviceState>,
        _owner: Arc<dyn Send + Sync>,
    },
}

pub(crate) struct DeviceState {
    pub(crate) engine: Ref<Engine>,
    pub(crate) ordinal: usize,
    pub(crate) serial: u64,
    pub(crate) info: DeviceInfo,
    pub(crate) role: Role,
    pub(crate) pinned: PinnedCache,
    pub(crate) live_streams: AtomicUsize,
    pub(crate) live_events: AtomicUsize,
    /// One pool for each priority level, non-blocking and blocking.
    streams: Box<[OnceLock<Pool<Arc<Slot>>>]>,
    /// One pool for each combination of flags.
    events: [Pool<RawEvent>; 4],
    /// The stream for allocations and frees that belong to no user's stream. It never waits.
    housekeeping: Mutex<Option<RawStream>>,
    closed: AtomicBool,
}

impl DeviceState {
    pub(crate) fn new(
        engine: &Ref<Engine>,
        ordinal: usize,
        mut info: DeviceInfo,
        role: Role,
    ) -> Ref<Self> {
        info.priorities = (*info.priorities.start()).clamp(*StreamId::LEVELS.start(), 0)
            ..=(*info.priorities.end()).clamp(0, *StreamId::LEVELS.end());
        let immortal = engine.is_immortal() && matches!(role, Role::Primary);
        let state = Self {
            engine: engine.clone(),
            ordinal,
            serial: thread::serial(),
            streams: (0..2 * info.priorities.clone().count()).map(|_| OnceLock::new()).collect(),
            info,
            role,
            pinned: PinnedCache::default(),
            live_streams: AtomicUsize::new(0),
            live_events: AtomicUsize::new(0),
            events: std::array::from_fn(|_| Pool::new(FRONTS)),
            housekeeping: Mutex::default(),
            closed: AtomicBool::new(false),
        };
        Ref::new(state, immortal)
    }

    /// A priority level's place among the device's.
    #[inline]
    pub(crate) fn level_index(&self, priority: i32) -> usize {
        priority.abs_diff(*self.info.priorities.start()) as usize
    }

    fn stream_pool(&self, priority: i32, blocking: bool) -> &Pool<Arc<Slot>> {
        self.streams[2 * self.level_index(priority) + usize::from(blocking)]
            .get_or_init(|| Pool::new(FRONTS))
    }

    pub(crate) fn put_stream(&self, slot: Arc<Slot>) {
        self.stream_pool(slot.priority, slot.blocking).put(thread::token(), slot);
        // Either this sees the close, or the close sees the stream.
        fence(Ordering::SeqCst);
        if self.is_closed() {
            self.destroy_idle_streams();
        }
    }

    pub(crate) fn destroy_idle_streams(&self) {
        let pools = self.streams.iter().filter_map(OnceLock::get);
        pools.flat_map(Pool::drain).for_each(Slot::destroy);
    }

    pub(crate) fn idle_streams(&self) -> usize {
        self.streams.iter().filter_map(OnceLock::get).map(Pool::len).sum()
    }

    fn event_pool(&self, flags: EventFlags) -> &Pool<RawEvent> {
        &self.events[2 * usize::from(flags.timed) + usize::from(flags.sleeping)]
    }

    #[inline]
    pub(crate) fn take_event(&self, flags: EventFlags) -> Result<RawEvent> {
        let spare = (flags == EventFlags::default()).then(|| spare::take(self)).flatten();
        spare.map_or_else(|| self.unpool_event(flags), Ok)
    }

    fn unpool_event(&self, flags: EventFlags) -> Result<RawEvent> {
        let idle = self.event_pool(flags).take(thread::token(), |_, _| Fit::Good);
        idle.map_or_else(|| self.create_event(flags), Ok)
    }

    #[cold]
    fn create_event(&self, flags: EventFlags) -> Result<RawEvent> {
        // SAFETY: the context lives as long as `self`, and partitions use their device's events.
        let event = unsafe { self.engine.backend.create_event(self.info.context, flags) }?;
        self.live_events.fetch_add(1, Ordering::Relaxed);
        Ok(event)
    }

    pub(crate) fn pool_event(&self, flags: EventFlags, event: RawEvent) {
        self.event_pool(flags).put(thread::token(), event);
    }

    /// Destroys an event that the caller owns, at once if this thread may.
    pub(crate) fn destroy_event(&self, event: RawEvent) {
        self.live_events.fetch_sub(1, Ordering::Relaxed);
        let context = self.info.context;
        self.engine.now_or_later(move |engine| {
            // SAFETY: the caller gave the event up. Its context is a primary one, which is never
            // destroyed, or a foreign one, whose owner this state lets go of only after its chores.
            log_failure(unsafe { engine.backend.destroy_event(context, event) });
            true
        });
    }

    pub(crate) fn destroy_idle_events(&self) {
        self.events.iter().flat_map(Pool::drain).for_each(|event| self.destroy_event(event));
    }

    pub(crate) fn idle_events(&self) -> usize {
        self.events.iter().map(Pool::len).sum()
    }

    /// The housekeeping stream, which lives as long as `self`.
    pub(crate) fn housekeeping(&self) -> Result<RawStream> {
        if let Some(stream) = *self.housekeeping.lock() {
            return Ok(stream);
        }
        let (backend, context) = (&self.engine.backend, self.info.context);
        // SAFETY: the context lives as long as `self`, and every context has level 0.
        let handle = unsafe { backend.create_stream(context, 0, false) }?;
        let ours = RawStream { context, handle };
        let winner = *self.housekeeping.lock().get_or_insert(ours);
        if winner != ours {
            // SAFETY: it was just made, and nobody else has seen it.
            log_failure(unsafe { backend.destroy_stream(ours) });
        }
        Ok(winner)
    }

    /// Waits for the housekeeping stream's allocations and frees, if there is one.
    pub(crate) fn settle_housekeeping(&self) -> Result<()> {
        let Some(stream) = *self.housekeeping.lock() else { return Ok(()) };
        let _relaxed = self.engine.relax();
        // SAFETY: the stream lives as long as `self`.
        unsafe { self.engine.backend.synchronize_stream(stream) }
    }

    /// No handle is left: streams that come back are destroyed.
    pub(crate) fn close(&self) {
        self.closed.store(true, Ordering::SeqCst);
        fence(Ordering::SeqCst);
        self.destroy_idle_streams();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst)
    }
}

impl Ref<DeviceState> {
    /// Returns whether this thread has kept the plain event for its next record.
    #[inline]
    pub(crate) fn keep_spare(&self, event: RawEvent) -> bool {
        self.as_immortal().is_some_and(|device| spare::put(device, event))
    }

    /// The whole device, which owns the memory.
    #[inline]
    pub(crate) fn primary(&self) -> &Self {
        match &self.role {
            Role::Primary => self,
            Role::Partition { primary, .. } | Role::Foreign { primary, .. } => primary,
        }
    }

    /// The state whose events this one's streams can record.
    #[inline]
    pub(crate) fn event_owner(&self) -> &Self {
        match &self.role {
            Role::Partition { primary, .. } => primary,
            Role::Primary | Role::Foreign { .. } => self,
        }
    }

    /// A vacant stream that is in no capture: an idle one, or else a busy one, or else a new one.
    pub(crate) fn take_stream(
        &self,
        op: &'static str,
        priority: i32,
        blocking: bool,
    ) -> Result<Arc<Slot>> {
        let mut probes = 0;
        let fit = |slot: &Arc<Slot>, choosy: bool| match (slot.is_capturing(), slot.may_be_busy()) {
            (true, _) => Fit::Unusable,
            (false, false) => Fit::Good,
            (false, true) if !choosy || probes == PROBES => Fit::Poor,
            (false, true) => {
                probes += 1;
                if slot.peek_idle() { Fit::Good } else { Fit::Poor }
            }
        };
        match self.stream_pool(priority, blocking).take(thread::token(), fit) {
            Some(slot) => Ok(slot),
            None => self.create_stream(op, priority, blocking),
        }
    }

    #[cold]
    pub(crate) fn create_stream(
        &self,
        op: &'static str,
        priority: i32,
        blocking: bool,
    ) -> Result<Arc<Slot>> {
        let (limit, context) = (&self.engine.limits.streams_per_device, self.info.context);
        if self.live_streams.load(Ordering::Relaxed) >= limit.get() {
            // Idle streams of other kinds are in the way.
            self.destroy_idle_streams();
        }
        let live = self.live_streams.fetch_add(1, Ordering::Relaxed) + 1;
        let created = limit.check(op, live).and_then(|()| {
            // SAFETY: the context lives as long as `self`, and the caller resolved the level.
            unsafe { self.engine.backend.create_stream(context, priority, blocking) }
        });
        let handle = created.inspect_err(|_| {
            self.live_streams.fetch_sub(1, Ordering::Relaxed);
        })?;
        Ok(Slot::new(self, handle, Origin::Created, priority, blocking))
    }
}

impl Drop for DeviceState {
    fn drop(&mut self) {
        if self.engine.process.has_forked() {
            return;
        }
        self.destroy_idle_events();
        self.pinned.clear();
        let housekeeping = self.housekeeping.get_mut().take();
        let context = self.info.context;
        // A partition's parent, or a foreign context's owner, must outlast this, so it goes along.
        let role = std::mem::replace(&mut self.role, Role::Primary);
        let chore = move |engine: &Engine| {
            if let Some(stream) = housekeeping {
                // SAFETY: only this state used the stream, and it never captures.
                log_failure(unsafe { engine.backend.destroy_stream(stream) });
            }
            if let Role::Partition { .. } = &role {
                // SAFETY: the partition is live. Its streams are destroyed, but may have work left.
                let wait = || unsafe { engine.backend.synchronize_device(context) };
                if log_failure(wait()).is_none()
                    && wait().is_err_and(|error| error.kind() != ErrorKind::DeviceFault)
                {
                    return;
                }
                // SAFETY: each of its streams kept this state alive until it was destroyed.
                log_failure(unsafe { engine.backend.destroy_partition(context) });
            }
        };
        self.engine.retire([], Thing::Disruptive(Box::new(chore)));
    }
}
