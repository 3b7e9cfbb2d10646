//! Knowing how far a stream has got, so that memory is released only once the device is done.
//!
//! On a stream that the library owns, an operation merely sets `unfenced`, and whoever later needs
//! to know records a fence. That is impossible on the others: a borrowed handle may have died, and
//! a default one may mean another stream by then. There each operation ends with a fence.

use super::latch::{CAPTURED, EXPOSED, FOREIGN, GONE};
use super::{Hold, Slot};
use crate::backend::{EventFlags, Memory as _};
use crate::engine::log_failure;
use crate::event::{EventHandle, Fence};
use crate::retire::{Slots, Thing};
use crate::sync::{Arc, AtomicBool, AtomicU64, Mutex, Ordering};
use crate::{Error, ErrorKind, Result};

impl Slot {
    #[inline]
    pub(crate) fn note_work(&self) {
        self.note_busy(true);
        self.unfenced.store(true, Ordering::Release);
    }

    /// Records a fence now. The caller holds a pass or a change, and saw no capture.
    pub(crate) fn seal(&self) -> Result<Arc<Fence>> {
        self.seal_into(&mut self.fence.lock())
    }

    /// [`seal`](Self::seal), unless the last fence already covers all work.
    pub(crate) fn seal_if_needed(&self) -> Result<Arc<Fence>> {
        let mut last = self.fence.lock();
        match &*last {
            Some(fence) if !self.unfenced.load(Ordering::Acquire) => Ok(fence.clone()),
            _ => self.seal_into(&mut last),
        }
    }

    fn seal_into(&self, last: &mut Option<Arc<Fence>>) -> Result<Arc<Fence>> {
        // A swap, so that work noted from here on is noted after it.
        self.unfenced.swap(false, Ordering::AcqRel);
        let recorded = EventHandle::take(&self.device, EventFlags::default()).and_then(|event| {
            self.record(&event)?;
            // Another library may have begun a capture just now, and taken the record into it.
            if self.is_owned() && self.check_capturing()? {
                Err(self.unfenceable())
            } else {
                Ok(event)
            }
        });
        let event = recorded.inspect_err(|_| self.unfenced.store(true, Ordering::Release))?;
        self.lost.store(false, Ordering::Relaxed);
        let position = self.fences.fetch_add(1, Ordering::Relaxed);
        let fence = Fence { event, stream: self.serial, position, passed: AtomicBool::new(false) };
        match last.as_mut().and_then(Arc::get_mut) {
            Some(unshared) => *unshared = fence,
            None => *last = Some(Arc::new(fence)),
        }
        Ok(last.clone().expect("it was just set"))
    }

    /// After a failed [`seal`](Self::seal), waits for the stream and returns whether that worked.
    /// If not, nothing that the stream used is released until a later fence is recorded.
    pub(crate) fn wait_instead_of_fence(&self) -> bool {
        let failed = self.synchronize().is_err_and(|error| error.kind() != ErrorKind::DeviceFault);
        if failed {
            let _last = self.fence.lock();
            self.lost.store(true, Ordering::Relaxed);
        }
        !failed
    }

    /// Makes the last fence cover all work. The caller holds a change.
    pub(crate) fn seal_if_unfenced(&self) -> Result<()> {
        // The change keeps out everyone who could be sealing.
        if self.unfenced.load(Ordering::Acquire) {
            self.cover(&mut self.fence.lock())
        } else {
            Ok(())
        }
    }

    fn cover(&self, last: &mut Option<Arc<Fence>>) -> Result<()> {
        if !self.is_owned() && self.lost.load(Ordering::Relaxed) {
            let message = format!("two failures of the driver left {} with no fence", self.id());
            return Err(Error::new(ErrorKind::Driver, "fence", message));
        }
        if !self.is_owned()
            || !self.unfenced.load(Ordering::Acquire)
            || self.latch.flags() & GONE != 0
        {
            return Ok(());
        }
        if self.check_capturing()? {
            return Err(self.unfenceable());
        }
        match self.seal_into(last) {
            Err(error) if error.kind() != ErrorKind::DeviceFault => return Err(error),
            // The device runs nothing more, so there is nothing to wait for.
            Err(error) => self.engine().note_fault(&error),
            Ok(_) => {}
        }
        Ok(())
    }

    /// A fence behind every finished operation of the library's on the stream, unless the device is
    /// known to be done with them. Any thread may ask, at any time.
    pub(crate) fn fence(&self) -> Result<Option<Arc<Fence>>> {
        let _pass = self.latch.pass();
        let mut last = self.fence.lock();
        self.cover(&mut last)?;
        Ok(last.clone().filter(|fence| !fence.is_known_passed()))
    }

    #[cold]
    fn unfenceable(&self) -> Error {
        let message =
            format!("{} is capturing, so its earlier work cannot be waited for", self.id());
        Error::new(ErrorKind::Busy, "fence", message).with_help("try again when that capture ends")
    }

    /// Orders this stream, on which the caller holds a pass, after `other`'s work so far.
    pub(crate) fn follow(&self, other: &Slot) -> Result<()> {
        if other.serial != self.serial
            && let Some(fence) = other.fence()?
        {
            self.wait_for(&fence.event)?;
        }
        Ok(())
    }

    pub(crate) fn forget_finished_fence(&self) {
        let finished = self.fence.lock().take_if(|fence| fence.has_passed());
        drop(finished);
    }

    /// Frees memory that no other stream used, in this one's order, if that is surely not captured.
    /// `entered` says that the caller has just seen it so.
    pub(crate) fn try_free(&self, address: u64, entered: bool) -> bool {
        let pass = self.latch.pass();
        if !entered && pass.flags & (CAPTURED | FOREIGN | EXPOSED | GONE) != 0 {
            return false;
        }
        let _relaxed = self.engine().relax();
        // SAFETY: the pass keeps the stream live and out of captures, and it made every use of the
        // memory, which the caller gives up.
        log_failure(unsafe { self.engine().backend.free(self.raw, address) });
        self.note_work();
        self.has_frees.store(true, Ordering::Relaxed);
        true
    }

    /// Puts the stream's frees in the retire queue, where an allocation that failed waits for them.
    pub(crate) fn retire_frees(self: &Arc<Self>) {
        if self.has_frees.swap(false, Ordering::Relaxed) {
            self.engine().retire([self.clone()], Thing::Value(Box::new(())));
        }
    }

    fn is_gone_and_done(&self) -> bool {
        self.latch.flags() & GONE != 0
            && !self.lost.load(Ordering::Relaxed)
            && self.fence.lock().as_ref().is_none_or(|f| f.has_passed())
    }
}

/// The streams that have used something.
#[derive(Default)]
pub(crate) struct Uses {
    /// Serials of slots that are in `slots`, so that a repeated use takes no lock.
    seen: [AtomicU64; 12],
    slots: Mutex<Slots>,
}

impl Uses {
    /// `false` may be wrong; `true` is not.
    #[inline]
    pub(crate) fn has(&self, slot: &Slot) -> bool {
        self.seen.iter().any(|seen| seen.load(Ordering::Acquire) == slot.serial)
    }

    #[inline]
    pub(crate) fn add(&self, slot: &Hold<Slot>) {
        if !self.has(slot) {
            self.insert(slot);
        }
    }

    fn insert(&self, slot: &Hold<Slot>) {
        let mut slots = self.slots.lock();
        let mut finished = Slots::new();
        if !slots.iter().any(|known| known.serial == slot.serial) {
            if slots.len() == slots.capacity() {
                // A buffer may outlive any number of streams.
                (finished, *slots) = slots.drain(..).partition(|known| known.is_gone_and_done());
            }
            slots.push(slot.to_arc());
        }
        let vacant = self.seen.iter().find(|seen| seen.load(Ordering::Relaxed) == 0);
        let seen = vacant.unwrap_or(&self.seen[slot.serial as usize % self.seen.len()]);
        seen.store(slot.serial, Ordering::Release);
        drop(slots);
        drop(finished);
    }

    /// Makes the next use by each stream look new.
    pub(crate) fn forget_seen(&self) {
        self.seen.iter().for_each(|seen| seen.store(0, Ordering::Release));
    }

    pub(crate) fn are_within(&self, only: Option<&Slot>) -> bool {
        self.slots.lock().iter().all(|slot| only.is_some_and(|only| only.serial == slot.serial))
    }

    pub(crate) fn take(&mut self) -> Slots {
        std::mem::take(self.slots.get_mut())
    }
}
