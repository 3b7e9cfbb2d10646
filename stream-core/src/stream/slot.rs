//! One of the driver's streams, through all the holders that it has in turn.

use std::any::Any;
use std::panic::Location;
use std::sync::{OnceLock, Weak};

use super::foreign::Loan;
use super::hold::{Hold, Holdable};
use super::latch::{CAPTURED, DEFAULT, EXPOSED, FOREIGN, GONE, Latch};
use super::local::Local;
use crate::backend::{CaptureStatus, Captures as _, Events as _, RawStream, Streams as _};
use crate::callback::Failure;
use crate::device::DeviceState;
use crate::engine::{Engine, log_failure};
use crate::event::{EventHandle, Fence};
use crate::fork::IdleLanes;
use crate::graph::Membership;
use crate::observe::Action;
use crate::retire::Thing;
use crate::shared::Ref;
use crate::sync::{Arc, AtomicBool, AtomicU64, AtomicUsize, Mutex, Ordering};
use crate::{Error, ErrorKind, Result, StreamId, StreamKind, thread};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Created,
    Adopted,
    Borrowed,
    Legacy,
    /// The default stream of the thread with this token.
    PerThread(u64),
}

/// What belongs to a stream's present holders, and goes when they do.
#[derive(Default)]
pub(crate) struct Tenant {
    pub(crate) name: Option<Arc<str>>,
    pub(crate) destroy_on_drop: bool,
    pub(crate) locals: Vec<Arc<Local>>,
    pub(crate) failure: Option<Arc<Failure>>,
    /// For a borrowed stream, the borrows that keep its handle valid.
    pub(crate) loans: Vec<Weak<Loan>>,
}

pub(crate) trait Wrapper: Any + Send + Sync {
    fn is_shared(&self) -> bool;
}

impl<T: Send + Sync + 'static> Wrapper for Arc<T> {
    fn is_shared(&self) -> bool {
        Arc::strong_count(self) > 1 || Arc::weak_count(self) > 0
    }
}

// Streams that different threads use should not share a cache line.
#[repr(align(128))]
pub(crate) struct Slot {
    pub(crate) device: Ref<DeviceState>,
    pub(crate) raw: RawStream,
    /// Names the slot, whoever holds it.
    pub(crate) serial: u64,
    pub(crate) origin: Origin,
    pub(crate) priority: i32,
    pub(crate) blocking: bool,
    pub(crate) latch: Latch,
    id: AtomicU64,
    holders: AtomicUsize,
    pub(crate) tenant: Mutex<Tenant>,
    /// They go with the tenant.
    pub(crate) lanes: IdleLanes,
    pub(crate) member: Membership,
    /// How many threads are waiting for it, each with a pass.
    pub(crate) host_waits: AtomicUsize,
    /// A hint for the pool: something was queued since it was last seen idle.
    busy: AtomicBool,
    /// Something that keeps memory in use was queued after `fence`.
    pub(super) unfenced: AtomicBool,
    /// Work was queued that neither a fence nor a wait could follow. It changes under `fence`.
    pub(super) lost: AtomicBool,
    /// Memory was freed in its order, and may not be available to other streams yet.
    pub(super) has_frees: AtomicBool,
    pub(super) fence: Mutex<Option<Arc<Fence>>>,
    /// How many fences it has had.
    pub(super) fences: AtomicU64,
    /// Another library's wrapper of the handle. While a clone of it lives, the slot is neither
    /// recycled nor destroyed.
    pub(crate) wrapper: OnceLock<Box<dyn Wrapper>>,
}

impl Slot {
    pub(crate) fn new(
        device: &Ref<DeviceState>,
        handle: usize,
        origin: Origin,
        priority: i32,
        blocking: bool,
    ) -> Arc<Self> {
        let slot = Arc::new(Self {
            device: device.clone(),
            raw: RawStream { context: device.info.context, handle },
            serial: thread::serial(),
            origin,
            priority,
            blocking,
            latch: Latch::new(match origin {
                Origin::Created => 0,
                Origin::Adopted | Origin::Borrowed => EXPOSED,
                Origin::Legacy | Origin::PerThread(_) => EXPOSED | DEFAULT,
            }),
            id: AtomicU64::new(0),
            holders: AtomicUsize::new(0),
            tenant: Mutex::default(),
            lanes: IdleLanes::default(),
            member: Membership::default(),
            host_waits: AtomicUsize::new(0),
            busy: AtomicBool::new(false),
            unfenced: AtomicBool::new(false),
            lost: AtomicBool::new(false),
            has_frees: AtomicBool::new(false),
            fence: Mutex::default(),
            fences: AtomicU64::new(0),
            wrapper: OnceLock::new(),
        });
        device.engine.register(&slot);
        slot
    }

    /// Gives a vacant slot a new identity and its first holder.
    pub(crate) fn occupy(
        self: Arc<Self>,
        kind: StreamKind,
        name: Option<Arc<str>>,
        location: &'static Location<'static>,
    ) -> Hold<Self> {
        let id = StreamId::new(
            kind,
            self.device.ordinal,
            self.priority,
            self.blocking,
            thread::serial(),
        );
        self.id.store(id.to_bits(), Ordering::Relaxed);
        if self.origin == Origin::Created && self.latch.flags() != 0 {
            // The pool saw it in no capture, and its last holder's handle is no longer valid.
            self.latch.clear(EXPOSED);
            self.leave_capture();
        }
        self.engine()
            .hub
            .emit(None, location, || Action::StreamCreated { stream: id, name: name.as_deref() });
        if name.is_some() {
            self.tenant.lock().name = name;
        }
        Hold::first(self)
    }

    #[inline]
    pub(crate) fn engine(&self) -> &Ref<Engine> {
        &self.device.engine
    }

    /// The id of its present holders, or else of its last ones.
    #[inline]
    pub(crate) fn id(&self) -> StreamId {
        StreamId::from_bits(self.id.load(Ordering::Relaxed))
    }

    /// Its name and id, for messages.
    pub(crate) fn describe(&self) -> String {
        match &self.tenant.lock().name {
            Some(name) => format!("{name:?}, {}", self.id()),
            None => self.id().to_string(),
        }
    }

    pub(crate) fn is_held(&self) -> bool {
        self.holders.load(Ordering::Relaxed) > 0
    }

    #[inline]
    pub(crate) fn is_legacy(&self) -> bool {
        self.origin == Origin::Legacy
    }

    /// Whether the library decides how long the handle is valid, and any thread may use it.
    #[inline]
    pub(crate) fn is_owned(&self) -> bool {
        matches!(self.origin, Origin::Created | Origin::Adopted)
    }

    /// The first step of every public operation on the stream.
    #[inline]
    pub(crate) fn admit(&self, op: &'static str) -> Result<()> {
        self.engine().admit(op)?;
        let outer = thread::with(|state| state.outer_stream.get());
        if outer == self.id.load(Ordering::Relaxed) || !self.is_usable_here() {
            return Err(self.refusal(op));
        }
        Ok(())
    }

    /// Whether an operation needs nothing but its driver call: it would be admitted, nobody
    /// listens, and the stream has no flag but those `allowed`.
    #[inline]
    pub(crate) fn is_plain(&self, allowed: u64) -> bool {
        self.latch.flags() & !allowed == 0 && self.is_unwatched()
    }

    /// Whether an operation on a stream that is not a default one would be admitted, unobserved.
    #[inline]
    pub(crate) fn is_unwatched(&self) -> bool {
        let engine = &**self.engine();
        let is_outer =
            thread::with(|state| state.outer_stream.get()) == self.id.load(Ordering::Relaxed);
        !is_outer && !engine.hub.is_active() && engine.is_callable()
    }

    #[inline]
    pub(crate) fn is_usable_here(&self) -> bool {
        !matches!(self.origin, Origin::PerThread(owner) if owner != thread::token())
    }

    #[cold]
    fn refusal(&self, op: &'static str) -> Error {
        if self.is_usable_here() {
            let message = format!("a cached step used its outer stream, {}", self.describe());
            Error::new(ErrorKind::Capture, op, message)
                .with_help("use the stream that the closure is given, or the work misses the graph")
        } else {
            Error::new(ErrorKind::WrongThread, op, format!("{} is another thread's", self.id()))
                .with_help("here its handle would mean this thread's; use `Device::stream`")
        }
    }

    /// Asks the driver. The caller knows that the handle is valid on this thread.
    #[inline]
    pub(crate) fn driver_status(&self) -> Result<(CaptureStatus, u64)> {
        // SAFETY: a holder, or the library's ownership, keeps the stream live.
        unsafe { self.engine().backend.capture_status(self.raw) }
    }

    /// Whether it is in a capture. The caller knows that the handle is valid.
    #[inline]
    pub(crate) fn check_capturing(&self) -> Result<bool> {
        let flags = self.latch.flags();
        if flags & CAPTURED != 0 || flags & (EXPOSED | FOREIGN) == 0 {
            return Ok(flags & CAPTURED != 0);
        }
        match self.driver_status() {
            Err(error) if error.kind() == ErrorKind::DeviceFault => Ok(false),
            answer => answer.map(|(status, _)| status != CaptureStatus::None),
        }
    }

    /// [`check_capturing`](Self::check_capturing), which assumes so if the driver does not say.
    #[inline]
    pub(crate) fn is_capturing(&self) -> bool {
        log_failure(self.check_capturing()).unwrap_or(true)
    }

    #[inline]
    pub(crate) fn note_busy(&self, busy: bool) {
        self.busy.store(busy, Ordering::Relaxed);
    }

    pub(crate) fn may_be_busy(&self) -> bool {
        self.busy.load(Ordering::Relaxed) || self.latch.flags() & EXPOSED != 0
    }

    /// Asks whether an owned stream that is in no capture has finished its work.
    pub(crate) fn peek_idle(&self) -> bool {
        let _relaxed = self.engine().relax();
        // SAFETY: the pool owns the stream.
        let idle =
            log_failure(unsafe { self.engine().backend.peek_stream(self.raw) }).unwrap_or(false);
        self.note_busy(!idle);
        idle
    }

    /// The caller knows that the handle is valid, and that the event is of this context.
    #[inline(always)]
    pub(crate) fn record(&self, event: &EventHandle) -> Result<()> {
        // SAFETY: both are live, and on one device.
        unsafe { self.engine().backend.record_event(event.raw, self.raw) }
    }

    /// The caller holds the stream, and knows that the event is of this runtime.
    #[inline(always)]
    pub(crate) fn wait_for(&self, event: &EventHandle) -> Result<()> {
        self.note_busy(true);
        // SAFETY: both are live.
        unsafe { self.engine().backend.wait_event(self.raw, event.raw) }
    }

    /// The caller holds the stream, and a pass or a change on it.
    pub(crate) fn synchronize(&self) -> Result<()> {
        let _relaxed = self.engine().relax();
        self.host_waits.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the stream is live.
        let result = unsafe { self.engine().backend.synchronize_stream(self.raw) };
        self.host_waits.fetch_sub(1, Ordering::Relaxed);
        self.note_busy(result.is_err());
        result.inspect_err(|error| self.engine().note_fault(error))
    }

    fn is_wrapped_elsewhere(&self) -> bool {
        self.wrapper.get().is_some_and(|wrapper| wrapper.is_shared())
    }

    /// Destroys a vacant, owned stream as soon as that disturbs nothing.
    pub(crate) fn destroy(self: Arc<Self>) {
        self.engine().clone().now_or_later(move |_| self.try_destroy());
    }

    fn try_destroy(self: &Arc<Self>) -> bool {
        let Some(change) = self.latch.try_change() else { return false };
        if self.is_wrapped_elsewhere()
            || self.is_capturing()
            || log_failure(self.seal_if_unfenced()).is_none()
        {
            return false;
        }
        self.latch.set(GONE);
        drop(change);
        // SAFETY: it is vacant and in no capture, and `GONE` stops the library's own calls on it.
        log_failure(unsafe { self.engine().backend.destroy_stream(self.raw) });
        self.device.live_streams.fetch_sub(1, Ordering::Relaxed);
        self.retire_frees();
        true
    }
}

impl Holdable for Slot {
    fn holders(&self) -> &AtomicUsize {
        &self.holders
    }

    fn vacate(this: Arc<Self>) {
        let device = this.device.clone();
        let engine = &device.engine;
        if engine.process.has_forked() {
            return std::mem::forget(this);
        }
        let Tenant { destroy_on_drop, locals, .. } = std::mem::take(&mut *this.tenant.lock());
        engine.hub.emit(None, Location::caller(), || Action::StreamDropped { stream: this.id() });
        this.lanes.clear();
        if !locals.is_empty() {
            if this.latch.flags() & EXPOSED != 0 {
                // Launches through the raw handle may be using them.
                this.note_work();
            }
            engine.retire([this.clone()], Thing::Value(Box::new(locals)));
        }
        if !this.is_owned() {
            this.latch.set(GONE);
        } else if destroy_on_drop || this.origin == Origin::Adopted {
            this.destroy();
        } else if this.is_wrapped_elsewhere() {
            let recycle = move |_: &Engine| {
                let free = !this.is_wrapped_elsewhere();
                if free {
                    this.note_busy(true);
                    this.device.put_stream(this.clone());
                }
                free
            };
            engine.retire([], Thing::Chore(Box::new(recycle)));
        } else {
            device.put_stream(this);
        }
    }
}
