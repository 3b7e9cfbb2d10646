//! Other libraries' streams, and finding a stream by its id.

use std::panic::Location;

use super::latch::{EXPOSED, GONE};
use super::{Hold, Origin, Slot};
use crate::backend::{Captures as _, RawStream, StreamInfo, Streams as _};
use crate::device::{DeviceState, Role};
use crate::runtime::{Anchor, World};
use crate::shared::{Ref, WeakRef};
use crate::sync::{Arc, Ordering};
use crate::{Device, Error, ErrorKind, Result, Runtime, Stream, StreamId, StreamKind};

/// How many streams keep their identity and lanes after their last borrow is dropped.
const REMEMBERED: usize = 64;

/// One borrow. While it lives, the handle is valid.
pub(crate) struct Loan {
    pub(super) handle: usize,
    owner: Arc<dyn Send + Sync>,
}

/// What tells a stream from an earlier one with the same handle.
#[derive(Clone, Copy, PartialEq)]
enum Proof {
    Id(u64),
    /// The driver tells no id in a capture, but there the capture's own serves.
    Capture(u64),
    None,
}

#[derive(Default)]
pub(crate) struct Borrowed {
    /// The least recently borrowed first.
    streams: Vec<(Proof, Hold<Slot>)>,
    /// Partitions and foreign contexts.
    contexts: Vec<WeakRef<Anchor>>,
}

impl Borrowed {
    pub(crate) fn note_context(&mut self, anchor: &Ref<Anchor>) {
        self.contexts.retain(WeakRef::is_alive);
        self.contexts.push(anchor.downgrade());
    }

    /// Finds the stream's identity, and makes it the most recent.
    fn find(&mut self, device: &DeviceState, handle: usize, proof: Proof) -> Option<Hold<Slot>> {
        let index = self.streams.iter().rposition(|(known, slot)| {
            slot.raw.handle == handle
                && slot.device.is(device)
                && match (*known, proof) {
                    (Proof::Id(a), Proof::Id(b)) => a == b,
                    (Proof::Capture(a), Proof::Capture(b)) if a == b => true,
                    _ => slot.is_on_loan(),
                }
        })?;
        let (known, slot) = self.streams.remove(index);
        self.streams.push((if let Proof::Id(_) = proof { proof } else { known }, slot.clone()));
        Some(slot)
    }

    /// Takes out the oldest streams that nobody borrows, until `keep` of them are left.
    fn evict(&mut self, keep: usize) -> Vec<(Proof, Hold<Slot>)> {
        let returned = self.streams.iter().filter(|(_, slot)| !slot.is_on_loan()).count();
        let mut excess = returned.saturating_sub(keep);
        let evicted = self.streams.extract_if(.., |(_, slot)| {
            let evict = !slot.is_on_loan() && (excess > 0 || slot.device.is_closed());
            excess = excess.saturating_sub(usize::from(evict));
            evict
        });
        evicted.collect()
    }
}

impl Slot {
    fn is_on_loan(&self) -> bool {
        self.tenant.lock().loans.iter().any(|loan| loan.strong_count() > 0)
    }

    /// What keeps a borrowed stream alive, for values that may need it when they are dropped.
    pub(crate) fn owners(&self) -> Vec<Arc<dyn Send + Sync>> {
        if self.origin != Origin::Borrowed {
            return Vec::new();
        }
        let loans: Vec<_> =
            self.tenant.lock().loans.iter().filter_map(std::sync::Weak::upgrade).collect();
        loans.iter().map(|loan| loan.owner.clone()).collect()
    }

    /// A borrow of it, which keeps its handle valid.
    pub(crate) fn loan(&self) -> Option<Arc<Loan>> {
        self.tenant.lock().loans.iter().find_map(std::sync::Weak::upgrade)
    }
}

impl World {
    pub(crate) fn forget_returned_streams(&self) {
        let evicted = self.borrowed.lock().evict(0);
        drop(evicted);
    }
}

impl Runtime {
    /// The live stream with this id.
    ///
    /// # Errors
    ///
    /// If its last holder has let go, or it never was one of this runtime's.
    pub fn stream(&self, id: StreamId) -> Result<Stream> {
        self.engine().admit("Runtime::stream")?;
        let slots = self.engine().slots();
        let held = slots.iter().filter(|slot| slot.id() == id).find_map(Hold::join);
        // The slot may have changed hands just before it was joined.
        held.filter(|slot| slot.id() == id).and_then(|slot| self.rewrap(slot)).ok_or_else(|| {
            let message = format!("no live stream has the id {:#x}", id.to_bits());
            Error::invalid("Runtime::stream", message)
                .with_help("an id does not keep its stream alive")
        })
    }

    fn rewrap(&self, slot: Hold<Slot>) -> Option<Stream> {
        let device = match slot.device.role {
            Role::Primary => self.device(slot.device.ordinal).ok()?,
            _ => self.find_context(|state| slot.device.is(state))?,
        };
        let loan = if slot.origin == Origin::Borrowed { Some(slot.loan()?) } else { None };
        Some(Stream { loan, ..device.wrap(slot) })
    }

    fn find_context(&self, wanted: impl Fn(&DeviceState) -> bool) -> Option<Device> {
        let borrowed = &self.anchor.world().borrowed;
        let all: Vec<_> = borrowed.lock().contexts.iter().filter_map(WeakRef::upgrade).collect();
        all.into_iter().find_map(|anchor| match &*anchor {
            Anchor::Context { home, .. } if wanted(&home.state) => {
                Some(Device { ordinal: home.state.ordinal, anchor })
            }
            _ => None,
        })
    }

    /// The device, or the foreign context on one, in which a stream lives.
    fn device_of(&self, info: &StreamInfo, owner: &Arc<dyn Send + Sync>) -> Result<Device> {
        let device = self.device(info.device)?;
        if device.state().info.context == info.context {
            return Ok(device);
        }
        Ok(self.find_context(|state| state.info.context == info.context).unwrap_or_else(|| {
            let mut context = device.state().info.clone();
            context.context = info.context;
            device.child(
                context,
                Role::Foreign { primary: device.state().clone(), _owner: owner.clone() },
            )
        }))
    }

    /// Uses another library's stream, and keeps `owner` (or `()`) until the last clone of the
    /// result is dropped, and the values that were kept with the stream or its work are too. A
    /// stream's [`local`](Stream::local) values stay until [`Device::trim`], or until 64 others are
    /// borrowed.
    ///
    /// The driver is asked for its device and context. Borrowing it again gives the same id and the
    /// same lanes, in a primary context also after that drop; a new stream that got its handle does
    /// not.
    ///
    /// A capture that its owner began is respected: forks, side streams and buffers work inside it,
    /// and the owner's graph keeps what it uses alive.
    ///
    /// Handles 0 and 1 are the legacy default stream and 2 is the per-thread one, in the thread's
    /// CUDA context or, if it has none, on the [current device](Self::current_device). The handle
    /// of one of this runtime's own streams gives that stream.
    ///
    /// # Safety
    ///
    /// `raw` is a live stream's handle, and stays so until the last clone of the result is dropped.
    /// If its context is not a primary one, that stays alive until `owner` is dropped, which for
    /// the first borrow in it is put off until the library has destroyed the streams and events
    /// that it made there.
    #[track_caller]
    pub unsafe fn borrow_stream(
        &self,
        raw: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Stream> {
        let loan = Arc::new(Loan { handle: raw, owner: Arc::new(owner) });
        // SAFETY: the caller's duty is the same.
        unsafe { self.borrow(loan, Location::caller()) }
    }

    /// # Safety
    ///
    /// As [`borrow_stream`](Self::borrow_stream).
    unsafe fn borrow(
        &self,
        loan: Arc<Loan>,
        location: &'static Location<'static>,
    ) -> Result<Stream> {
        const OP: &str = "borrow_stream";
        let (World { engine, borrowed, .. }, handle) = (self.anchor.world(), loan.handle);
        engine.admit(OP)?;
        // SAFETY: the caller vouches for the handle.
        let info = unsafe { engine.backend.describe_stream(handle) }?;
        let device = info
            .as_ref()
            .map_or_else(|| self.current_device(), |info| self.device_of(info, &loan.owner))?;
        let info = match (handle, info) {
            (RawStream::NULL | RawStream::LEGACY, _) => {
                return Ok(Stream { loan: Some(loan), ..device.default_stream()? });
            }
            (RawStream::PER_THREAD, _) => {
                return Ok(Stream { loan: Some(loan), ..device.per_thread_stream()? });
            }
            (_, info) => info.ok_or_else(|| Error::invalid(OP, "the stream has no context"))?,
        };
        // SAFETY: the caller vouches for the handle.
        let capture = || unsafe {
            engine.backend.capture_status(RawStream { context: info.context, handle })
        };
        let proof = match info.unique_id {
            Some(id) => Proof::Id(id),
            None => Some(capture()?.1).filter(|&id| id != 0).map_or(Proof::None, Proof::Capture),
        };
        let lend = |slot: &Slot| {
            let loans = &mut slot.tenant.lock().loans;
            loans.retain(|loan| loan.strong_count() > 0);
            loans.push(Arc::downgrade(&loan));
        };
        let known = borrowed.lock().find(device.state(), handle, proof).inspect(|slot| lend(slot));
        let slot = match known {
            Some(slot) => slot,
            None => {
                if let Some(own) = self.own_stream(OP, handle)? {
                    return Ok(Stream { loan: Some(loan), ..own });
                }
                let new = foreign_slot(&device, handle, Origin::Borrowed, &info, location);
                let mut borrowed = borrowed.lock();
                // Another thread may have borrowed it meanwhile.
                let slot = borrowed.find(device.state(), handle, proof).unwrap_or_else(|| {
                    borrowed.streams.push((proof, new.clone()));
                    new.clone()
                });
                lend(&slot);
                let evicted = borrowed.evict(REMEMBERED);
                drop(borrowed);
                drop(evicted);
                slot
            }
        };
        Ok(Stream { loan: Some(loan), ..device.wrap(slot) })
    }

    /// The stream with this handle, if the runtime owns one.
    fn own_stream(&self, op: &'static str, handle: usize) -> Result<Option<Stream>> {
        let ours = |slot: &Arc<Slot>| {
            slot.is_owned() && slot.raw.handle == handle && slot.latch.flags() & GONE == 0
        };
        let Some(slot) = self.engine().slots().into_iter().find(ours) else { return Ok(None) };
        let stream = Hold::join(&slot).and_then(|slot| self.rewrap(slot)).ok_or_else(|| {
            Error::invalid(op, "the handle is of one of this runtime's streams, which was dropped")
        })?;
        stream.slot.latch.set(EXPOSED);
        Ok(Some(stream))
    }

    /// Takes over another library's stream, and destroys it after the last clone of the result is
    /// dropped. On an error it is still the caller's.
    ///
    /// # Errors
    ///
    /// If it is a default stream, or this runtime already owns or borrows it.
    ///
    /// # Safety
    ///
    /// `raw` is a live stream's handle, and nobody else destroys it. If its context is not a
    /// primary one, that is never destroyed.
    #[track_caller]
    pub unsafe fn adopt_stream(&self, raw: usize) -> Result<Stream> {
        const OP: &str = "adopt_stream";
        let World { engine, borrowed, .. } = self.anchor.world();
        engine.admit(OP)?;
        let on_loan = |(_, slot): &(Proof, Hold<Slot>)| slot.raw.handle == raw && slot.is_on_loan();
        let is_borrowed = borrowed.lock().streams.iter().any(on_loan);
        if raw <= RawStream::PER_THREAD || is_borrowed || self.own_stream(OP, raw)?.is_some() {
            let message = "the stream is a default one, or one that the runtime already has";
            return Err(Error::new(ErrorKind::InvalidArgument, OP, message).with_help("borrow it"));
        }
        // SAFETY: the caller vouches for the handle.
        let info = unsafe { engine.backend.describe_stream(raw) }?
            .ok_or_else(|| Error::invalid(OP, "the stream has no context"))?;
        let device = self.device_of(&info, &(Arc::new(()) as _))?;
        let stale: Vec<_> =
            borrowed.lock().streams.extract_if(.., |(_, s)| s.raw.handle == raw).collect();
        drop(stale);
        device.state().live_streams.fetch_add(1, Ordering::Relaxed);
        Ok(device.wrap(foreign_slot(&device, raw, Origin::Adopted, &info, Location::caller())))
    }
}

fn foreign_slot(
    device: &Device,
    handle: usize,
    origin: Origin,
    info: &StreamInfo,
    location: &'static Location<'static>,
) -> Hold<Slot> {
    let levels = device.priority_range();
    let priority = info.priority.clamp(*levels.start(), *levels.end());
    let slot = Slot::new(device.state(), handle, origin, priority, info.blocking.unwrap_or(false));
    slot.occupy(StreamKind::External, None, location)
}
