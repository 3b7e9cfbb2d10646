//! A device's pools of streams.
//!
//! Every stream that the library makes for users comes from here. A fork's lanes, shared streams and
//! side streams are just holders of such streams.
//!
//! 1. [`Pools::take`] gives a stream that nobody holds, and creates one if it must.
//! 2. [`StreamInner::lease`] gives that stream a new id and its first holder.
//! 3. When the last holder is dropped, the stream loses its name, lanes and local values, and goes
//!    back to the pool with any work that it still has.
//! 4. An idle stream is destroyed by `trim`, at the limit on streams, or when its device closes.

use std::any::Any;
use std::collections::{HashMap, HashSet, VecDeque};
use std::panic::Location;
use std::sync::OnceLock;

use smallvec::SmallVec;

use super::fork::IdleLanes;
use super::{Lifetime, Owner};
use crate::base::{Arc, AtomicBool, AtomicUsize, Lease, Leased, Mutex, Ordering, Weak, WeakList};
use crate::driver::{Context, Origin, StreamHandle};
use crate::hub::{Action, Internal, ResourceId};
use crate::memory::PinnedCache;
use crate::queue::{Deferred, Flags, Holder, RuntimeShared, StreamState};
use crate::sink::{Recordings, Target};
use crate::{Result, StreamKind};

/// How many streams the pool asks the driver about before it settles for a busy one.
const PROBES: usize = 8;

/// How many of a pool's newest streams are searched for one that may be idle.
const SEARCHED: usize = 64;

/// Streams that nobody holds, the oldest first.
type Pool = Mutex<VecDeque<Arc<StreamInner>>>;

/// The pools of one device, partition or foreign context.
pub(crate) struct Pools {
    pub(crate) runtime: Arc<RuntimeShared>,
    pub(crate) context: Arc<Context>,
    /// The cache of the whole device, which its partitions share.
    pub(super) pinned: Arc<PinnedCache>,
    /// The recordings of the whole runtime.
    pub(super) recordings: Arc<Recordings>,
    /// The owner that has these pools.
    pub(super) owner: Weak<Owner>,
    pub(super) lifetime: Lifetime,
    /// All of its streams, held or not.
    pub(super) streams: WeakList<StreamInner>,
    /// How many streams it has made or adopted, and not yet destroyed.
    pub(super) live: AtomicUsize,
    /// One pool for each priority level, non-blocking and blocking.
    idle: Box<[Pool]>,
    /// A stream with local values was dropped since a user last took a stream.
    has_dropped_locals: AtomicBool,
    /// The device has no handle left.
    closed: AtomicBool,
}

/// What a [`Stream`](crate::Stream) refers to. It passes from holder to holder through the pool.
#[repr(align(128))]
pub(crate) struct StreamInner {
    pub(crate) target: Arc<Target>,
    /// The same as `target.state`.
    pub(crate) state: Arc<StreamState>,
    pub(crate) pools: Arc<Pools>,
    holders: AtomicUsize,
    /// The lanes of its earlier forks, which it keeps until its last handle is dropped.
    pub(super) lanes: IdleLanes,
    /// Another library's wrapper of the handle. While a clone of that lives, the stream is neither
    /// recycled nor destroyed.
    pub(crate) wrapper: OnceLock<Box<dyn Wrapper>>,
}

/// An `Arc` of another library's stream type, which differs with that library's version.
pub(crate) trait Wrapper: Any + Send + Sync {
    fn is_shared(&self) -> bool;
}

impl<T: Send + Sync + 'static> Wrapper for Arc<T> {
    fn is_shared(&self) -> bool {
        Arc::strong_count(self) > 1 || Arc::weak_count(self) > 0
    }
}

impl Pools {
    pub(super) fn new(
        context: Arc<Context>,
        pinned: Arc<PinnedCache>,
        recordings: Arc<Recordings>,
        owner: Weak<Owner>,
        lifetime: Lifetime,
    ) -> Arc<Self> {
        let levels = context.info.priorities.clone().count();
        Arc::new(Self {
            runtime: pinned.runtime.clone(),
            context,
            pinned,
            recordings,
            owner,
            lifetime,
            streams: WeakList::default(),
            live: AtomicUsize::new(0),
            idle: (0..2 * levels).map(|_| Pool::default()).collect(),
            has_dropped_locals: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        })
    }

    /// A priority level's place among the device's.
    pub(super) fn level_index(&self, priority: i32) -> usize {
        priority.abs_diff(*self.context.info.priorities.start()) as usize
    }

    fn pool(&self, priority: i32, blocking: bool) -> &Pool {
        &self.idle[2 * self.level_index(priority) + usize::from(blocking)]
    }

    /// Returns a stream to its pool, as the newest or at an earlier `place` there. If the device has
    /// no handle left, it is destroyed.
    fn put(&self, stream: Arc<StreamInner>, place: Option<usize>) {
        let StreamHandle { priority, blocking, .. } = stream.state.handle;
        let mut pool = self.pool(priority, blocking).lock();
        // `close` empties the pool under this lock, after it has set the flag.
        if self.is_closed() {
            drop(pool);
            return stream.destroy();
        }
        match place {
            Some(place) if place < pool.len() => pool.insert(place, stream),
            _ => pool.push_back(stream),
        }
    }

    /// Brings back the streams whose return was put off. Users' values are dropped only where a loop
    /// that takes streams would otherwise pile up their local values.
    pub(super) fn release_for_new_stream(&self) {
        if self.has_dropped_locals.load(Ordering::Relaxed) {
            self.has_dropped_locals.store(false, Ordering::Relaxed);
            self.runtime.release_finished();
        } else {
            self.runtime.release_memory(None);
        }
    }

    pub(super) fn idle_streams(&self) -> usize {
        self.idle.iter().map(|pool| pool.lock().len()).sum()
    }

    pub(super) fn destroy_idle(&self) {
        for pool in &self.idle {
            let streams = std::mem::take(&mut *pool.lock());
            for stream in streams {
                stream.destroy();
            }
        }
    }

    /// Lets go of the lanes that streams keep between forks. A lane stays if it, or one below it, has
    /// a user's local value or is in a capture.
    pub(super) fn release_idle_lanes(&self) {
        let is_in_use = |lane: &StreamState| {
            lane.flags().contains(Flags::CAPTURED) || !lane.holder.lock().locals.is_empty()
        };
        let parents = self.streams.alive();
        let mut parent_of = HashMap::new();
        let mut in_use = Vec::new();
        for parent in &parents {
            parent.lanes.for_each(|lane| {
                parent_of.insert(lane.state().serial, parent.state.serial);
                if is_in_use(lane.state()) {
                    in_use.push(lane.state().serial);
                }
            });
        }
        let mut staying = HashSet::new();
        while let Some(serial) = in_use.pop() {
            if staying.insert(serial) {
                in_use.extend(parent_of.get(&serial));
            }
        }
        let is_spare = |lane: &StreamState| !staying.contains(&lane.serial) && !is_in_use(lane);
        let spare: Vec<_> = parents.iter().map(|parent| parent.lanes.take_if(is_spare)).collect();
        // Dropping a stream calls observers, so it is done under no lock.
        drop(spare);
    }

    /// Notes that the device has no handle left. Streams that come back are then destroyed.
    pub(super) fn close(&self) {
        self.closed.store(true, Ordering::SeqCst);
        self.destroy_idle();
        let resource = ResourceId(self.context.serial);
        self.runtime.hub.emit_internal(Internal::ResourceDropped { resource });
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst)
    }

    /// A stream that nobody holds and that is in no capture: an idle one, or else a busy one, or
    /// else a new one.
    pub(super) fn take(
        self: &Arc<Self>,
        op: &'static str,
        priority: i32,
        blocking: bool,
    ) -> Result<Arc<StreamInner>> {
        match self.take_from_pool(self.pool(priority, blocking)) {
            Some(stream) => Ok(stream),
            None => self.create(op, priority, blocking),
        }
    }

    /// The driver is asked about a stream only while that is out of the pool, so that no lock is held
    /// meanwhile. One usable stream is out at a time, so no other thread creates one without need.
    fn take_from_pool(&self, pool: &Pool) -> Option<Arc<StreamInner>> {
        // The serials of the streams that proved to be busy.
        let mut busy = SmallVec::<[u64; PROBES]>::new();
        // The streams that proved to be in another library's capture, with their places.
        let mut capturing = Vec::new();
        let taken = loop {
            let may_poll =
                |state: &StreamState| busy.len() < PROBES && !busy.contains(&state.serial);
            let may_be_idle = |state: &StreamState| !state.may_be_busy() || may_poll(state);
            let Some((place, stream)) = take_candidate(pool, may_be_idle) else { break None };
            let state = &stream.state;
            if state.is_capturing() {
                capturing.push((place, stream));
            } else if state.may_be_busy() && may_poll(state) && !state.peek_idle() {
                busy.push(state.serial);
                self.put(stream, Some(place));
            } else {
                break Some(stream);
            }
        };
        for (place, stream) in capturing.into_iter().rev() {
            self.put(stream, Some(place));
        }
        taken
    }

    pub(super) fn create(
        self: &Arc<Self>,
        op: &'static str,
        priority: i32,
        blocking: bool,
    ) -> Result<Arc<StreamInner>> {
        let limit = &self.runtime.limits.streams_per_device;
        if self.live.load(Ordering::Relaxed) >= limit.get() {
            // Idle streams of other priorities or flags are in the way.
            self.destroy_idle();
        }
        if self.live.load(Ordering::Relaxed) >= limit.get() {
            self.release_idle_lanes();
            self.destroy_idle();
        }
        let live = self.live.fetch_add(1, Ordering::Relaxed) + 1;
        let created = limit
            .check(op, live)
            .and_then(|()| StreamHandle::create(&self.context, priority, blocking));
        if created.is_err() {
            self.live.fetch_sub(1, Ordering::Relaxed);
        }
        Ok(self.add(created?))
    }

    /// Makes a stream of the driver's one of this device's. Nobody holds it yet.
    pub(super) fn add(self: &Arc<Self>, handle: StreamHandle) -> Arc<StreamInner> {
        let state = StreamState::new(&self.runtime, handle);
        let stream = Arc::new(StreamInner {
            target: Target::new(state.clone(), &self.recordings),
            state,
            pools: self.clone(),
            holders: AtomicUsize::new(0),
            lanes: IdleLanes::default(),
            wrapper: OnceLock::new(),
        });
        self.streams.add(&stream);
        stream
    }
}

/// Takes the newest stream that `may_be_idle`, or else the oldest, and tells its place in the pool.
/// A stream that is in one of this library's captures is never taken.
fn take_candidate(
    pool: &Pool,
    may_be_idle: impl Fn(&StreamState) -> bool,
) -> Option<(usize, Arc<StreamInner>)> {
    let mut pool = pool.lock();
    let mut usable =
        (0..pool.len()).filter(|&at| !pool[at].state.flags().contains(Flags::CAPTURED));
    let newest = usable.clone().rev().take(SEARCHED).find(|&at| may_be_idle(&pool[at].state));
    let place = newest.or_else(|| usable.next())?;
    Some((place, pool.remove(place)?))
}

impl StreamInner {
    /// Gives a stream that nobody holds a new id and its first holder.
    pub(super) fn lease(
        self: Arc<Self>,
        kind: StreamKind,
        name: Option<Arc<str>>,
        location: &'static Location<'static>,
    ) -> Lease<Self> {
        let state = &self.state;
        state.renew(kind);
        // The pool has seen that it is in no capture.
        self.target.forget_foreign_capture();
        state.runtime.hub.emit(None, location, || Action::StreamCreated {
            stream: state.id(),
            name: name.as_deref(),
        });
        if name.is_some() {
            state.holder.lock().name = name;
        }
        Lease::first(self)
    }

    pub(super) fn is_held(&self) -> bool {
        self.holders.load(Ordering::Relaxed) > 0
    }

    fn is_wrapped_elsewhere(&self) -> bool {
        self.wrapper.get().is_some_and(|wrapper| wrapper.is_shared())
    }

    /// Destroys an owned stream that nobody holds, as soon as that disturbs nothing.
    fn destroy(self: Arc<Self>) {
        self.state.runtime.clone().retry(move || {
            let destroyed = !self.is_wrapped_elsewhere()
                && self.state.try_transition().is_some_and(|guard| guard.destroy());
            if destroyed {
                self.pools.live.fetch_sub(1, Ordering::Relaxed);
            }
            destroyed
        });
    }
}

impl Leased for StreamInner {
    fn holders(&self) -> &AtomicUsize {
        &self.holders
    }

    fn release(this: &Arc<Self>) {
        let (pools, state) = (&this.pools, &this.state);
        if pools.context.driver.has_forked() {
            return std::mem::forget(this.clone());
        }
        let Holder { destroy_on_drop, locals, panics, .. } =
            std::mem::take(&mut *state.holder.lock());
        if pools.context.is_partition() && !pools.is_closed() {
            let resource = ResourceId(pools.context.serial);
            let used = Internal::Used { stream: state.id(), resource, write: false };
            pools.runtime.hub.emit_internal(used);
        }
        pools.runtime.emit_drop(|| Action::StreamDropped { stream: state.id() });
        this.lanes.clear();
        if let Some(report) = panics {
            pools.runtime.panics.add(pools.context.ordinal, report);
        }
        if !locals.is_empty() {
            if state.is_exposed() {
                // Launches through the raw handle may be using them.
                state.mark_unfenced();
            }
            pools.runtime.retire([state.clone()], Deferred::values(locals));
            pools.has_dropped_locals.store(true, Ordering::Relaxed);
        }
        if !state.handle.is_owned() {
            state.mark_gone();
        } else if destroy_on_drop || state.handle.origin == Origin::Adopted {
            this.clone().destroy();
        } else if this.is_wrapped_elsewhere() {
            let this = this.clone();
            pools.runtime.retry(move || {
                let is_free = !this.is_wrapped_elsewhere();
                if is_free {
                    this.state.mark_busy();
                    this.pools.put(this.clone(), None);
                }
                is_free
            });
        } else {
            pools.put(this.clone(), None);
        }
    }
}
