//! Other libraries' streams, and finding a stream by its id.

use scopeguard::ScopeGuard;

use crate::api::pools::StreamInner;
use crate::backend::{RawStream, StreamInfo};
use crate::base::{Arc, Call, Lease, Ordering};
use crate::driver::{Origin, StreamHandle};
use crate::queue::{Flags, Loan};
use crate::{Device, Error, ErrorKind, Result, Runtime, Stream, StreamId, StreamKind};

/// How many streams keep their id and lanes after their last borrow is dropped.
const REMEMBERED: usize = 64;

/// What tells a stream from an earlier one that had the same handle.
#[derive(Clone, Copy, PartialEq)]
enum Identity {
    Id(u64),
    /// In a capture the driver tells no id, but there the capture's own id serves.
    Capture(u64),
    Unknown,
}

/// The streams that are or were borrowed, the least recently borrowed first.
#[derive(Default)]
pub(crate) struct Borrowed(Vec<Remembered>);

struct Remembered {
    identity: Identity,
    stream: Lease<StreamInner>,
}

impl Remembered {
    fn is(&self, handle: &StreamHandle, identity: Identity) -> bool {
        let state = &self.stream.state;
        if state.handle.raw() != handle.raw() || !state.context().is(&handle.context) {
            return false;
        }
        match (self.identity, identity) {
            (Identity::Id(known), Identity::Id(id)) => known == id,
            (Identity::Capture(known), Identity::Capture(id)) if known == id => true,
            // While a stream is on loan, no other stream can get its handle.
            _ => state.is_on_loan(),
        }
    }
}

impl Borrowed {
    /// Finds a stream, adds `loan` to it, and makes it the most recent.
    fn find(
        &mut self,
        handle: &StreamHandle,
        identity: Identity,
        loan: &Arc<Loan>,
    ) -> Option<Lease<StreamInner>> {
        let index = self.0.iter().rposition(|known| known.is(handle, identity))?;
        let mut known = self.0.remove(index);
        if let Identity::Id(_) = identity {
            known.identity = identity;
        }
        let stream = known.stream.clone();
        stream.state.add_loan(loan);
        self.0.push(known);
        Some(stream)
    }

    /// Takes out the oldest streams that nobody borrows, until `keep` of them are left. The caller
    /// drops them under no lock.
    fn evict(&mut self, keep: usize) -> Vec<Remembered> {
        let returned = self.0.iter().filter(|known| !known.stream.state.is_on_loan()).count();
        let mut excess = returned.saturating_sub(keep);
        let evicted = self.0.extract_if(.., |Remembered { stream, .. }| {
            let evict = !stream.state.is_on_loan() && (excess > 0 || stream.pools.is_closed());
            if evict {
                excess = excess.saturating_sub(1);
            }
            evict
        });
        evicted.collect()
    }
}

impl Device {
    /// [`Runtime::borrow_stream`] for a stream that is known to be on this device. Handles 0, 1 and
    /// 2 are this device's default streams, whatever the thread's context is. PyTorch's usual stream
    /// is handle 0 on every device, so borrow its streams with this.
    ///
    /// # Errors
    ///
    /// If the stream is on another device.
    ///
    /// # Safety
    ///
    /// As for [`Runtime::borrow_stream`].
    #[track_caller]
    pub unsafe fn borrow_stream(
        &self,
        raw: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Stream> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.runtime().borrow_on(Some(self), raw, Arc::new(owner)) }
    }

    /// A further handle of one of its streams, if that is still held and, if borrowed, on loan.
    fn rejoin(&self, stream: &Arc<StreamInner>) -> Option<Stream> {
        let loan = stream.state.loans().pop();
        if loan.is_none() && stream.state.handle.origin == Origin::Borrowed {
            return None;
        }
        Some(Stream { loan, ..self.wrap(Lease::join(stream)?) })
    }
}

impl Runtime {
    /// Forgets the borrowed streams that are no longer on loan.
    pub(in crate::api) fn forget_returned_streams(&self) {
        let evicted = self.owner.runtime().borrowed.lock().evict(0);
        drop(evicted);
    }

    /// The live stream with this id.
    ///
    /// # Errors
    ///
    /// If its last handle was dropped, or it never was one of this runtime's.
    pub fn stream(&self, id: StreamId) -> Result<Stream> {
        const OP: &str = "Runtime::stream";
        self.shared().driver.check_callable(OP)?;
        let found = self.find_stream(|stream| stream.state.id() == id);
        // The stream may have changed hands just before it was joined.
        let held = found
            .and_then(|(device, stream)| device.rejoin(&stream))
            .filter(|stream| stream.id() == id);
        held.ok_or_else(|| {
            Error::invalid(OP, format!("no live stream has the id {:#x}", id.to_bits()))
                .with_help("an id does not keep its stream alive")
        })
    }

    /// The device, or the foreign context on one, in which a stream lives.
    ///
    /// # Safety
    ///
    /// `info` is from the driver, and `owner` keeps its context alive if that is a foreign one.
    unsafe fn device_of(&self, info: &StreamInfo, owner: &Arc<dyn Send + Sync>) -> Result<Device> {
        let device = self.device(info.device)?;
        if device.context().raw() == info.context {
            return Ok(device);
        }
        let known =
            self.open_devices().into_iter().find(|known| known.context().raw() == info.context);
        // SAFETY: the caller's duty is the same.
        let foreign = || unsafe { device.context().foreign(info.context, owner.clone()) };
        Ok(known.unwrap_or_else(|| device.child(foreign())))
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
    /// The library protects a capture only on a stream that it knows. A capture on any other stream is
    /// broken by [`Device::synchronize`]. It may also be broken when a drop leads to unloading a
    /// module, unpinning memory or destroying a `local` value. While you hold a borrow of the stream,
    /// those are refused or put off.
    ///
    /// Each operation on a borrowed or a default stream costs a status query and an event more.
    ///
    /// Handles 0 and 1 are the legacy default stream and 2 is the per-thread one, in the thread's
    /// CUDA context or, if it has none, on the [current device](Self::current_device). To name
    /// their device, use [`Device::borrow_stream`]. The handle of one of this runtime's own streams
    /// gives that stream.
    ///
    /// # Safety
    ///
    /// `raw` is a live stream's handle, and stays so until the last clone of the result is dropped
    /// and any capture or step that the stream joined has ended. `owner` is kept for that long.
    /// If its context is not a primary one, that stays alive until `owner` is dropped, which for
    /// the first borrow in it is put off until the library has destroyed the streams and events
    /// that it made there.
    #[track_caller]
    pub unsafe fn borrow_stream(
        &self,
        raw: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Stream> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.borrow_on(None, raw, Arc::new(owner)) }
    }

    /// Borrows a stream of the `named` device, or else of the one that the driver tells.
    ///
    /// # Safety
    ///
    /// As for [`borrow_stream`](Self::borrow_stream).
    #[track_caller]
    unsafe fn borrow_on(
        &self,
        named: Option<&Device>,
        raw: usize,
        owner: Arc<dyn Send + Sync>,
    ) -> Result<Stream> {
        let call = Call::new("borrow_stream");
        let driver = &self.shared().driver;
        let owner = Arc::new(driver.owner(owner));
        let loan = Arc::new(Loan { handle: raw, owner, runtime: self.shared().clone() });
        driver.check_callable(call.op)?;
        let info = match named {
            Some(_) if raw <= RawStream::PER_THREAD => None,
            // SAFETY: the caller vouches for the handle.
            _ => unsafe { driver.describe_stream(raw) }?,
        };
        // Until a handle has the description, an error must tell the backend to forget it.
        let described = scopeguard::guard(info, |info| driver.forget_stream(raw, info));
        let device = match (info, named) {
            (Some(info), Some(named)) if info.device != named.ordinal => {
                let message =
                    format!("the stream is on device {}, not {}", info.device, named.ordinal);
                return Err(Error::new(ErrorKind::Mismatch, call.op, message)
                    .with_help("borrow it from its own device"));
            }
            // SAFETY: the caller vouches for the stream's context.
            (Some(info), _) => unsafe { self.device_of(&info, &loan.owner) }?,
            (None, Some(named)) => named.clone(),
            (None, None) => self.current_device()?,
        };
        let stream = match (raw, info) {
            (RawStream::NULL | RawStream::LEGACY, _) => device.default_stream()?,
            (RawStream::PER_THREAD, _) => device.per_thread_stream()?,
            (_, None) => return Err(Error::invalid(call.op, "the stream has no context")),
            (_, Some(info)) => {
                ScopeGuard::into_inner(described);
                // SAFETY: a borrowed stream is used only through a handle that holds a loan.
                let handle = unsafe {
                    StreamHandle::foreign(device.context(), raw, Origin::Borrowed, &info)
                };
                self.borrow(call, &device, handle, &info, &loan)?
            }
        };
        Ok(Stream { loan: Some(loan), ..stream })
    }

    /// The stream that the runtime already has for `handle`, or else a new one.
    fn borrow(
        &self,
        call: Call,
        device: &Device,
        handle: StreamHandle,
        info: &StreamInfo,
        loan: &Arc<Loan>,
    ) -> Result<Stream> {
        let identity = match info.unique_id {
            Some(id) => Identity::Id(id),
            None => match handle.capture_status()? {
                (_, 0) => Identity::Unknown,
                (_, capture) => Identity::Capture(capture),
            },
        };
        let borrowed = &self.owner.runtime().borrowed;
        if let Some(stream) = borrowed.lock().find(&handle, identity, loan) {
            return Ok(device.wrap(stream));
        }
        if let Some(own) = self.own_stream(call.op, handle.raw())? {
            return Ok(own);
        }
        let new = device.pools().add(handle).lease(StreamKind::External, None, call.location);
        let mut borrowed = borrowed.lock();
        // Another thread may have borrowed it meanwhile.
        let stream = borrowed.find(&new.state.handle, identity, loan).unwrap_or_else(|| {
            new.state.add_loan(loan);
            borrowed.0.push(Remembered { identity, stream: new.clone() });
            new.clone()
        });
        let evicted = borrowed.evict(REMEMBERED);
        drop(borrowed);
        drop(evicted);
        Ok(device.wrap(stream))
    }

    /// The stream with this handle, if the runtime owns one.
    fn own_stream(&self, op: &'static str, handle: usize) -> Result<Option<Stream>> {
        let found = self.find_stream(|StreamInner { state, .. }| {
            state.handle.is_owned()
                && state.handle.raw() == handle
                && !state.flags().contains(Flags::GONE)
        });
        let Some((device, stream)) = found else { return Ok(None) };
        let stream = device.rejoin(&stream).ok_or_else(|| {
            Error::invalid(op, "the handle is of one of this runtime's streams, which was dropped")
        })?;
        stream.state().expose();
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
        let Call { op, location } = Call::new("adopt_stream");
        let driver = &self.shared().driver;
        let borrowed = &self.owner.runtime().borrowed;
        driver.check_callable(op)?;
        let has_handle = |known: &Remembered| known.stream.state.handle.raw() == raw;
        let is_on_loan = |known: &Remembered| has_handle(known) && known.stream.state.is_on_loan();
        let is_borrowed = borrowed.lock().0.iter().any(is_on_loan);
        if raw <= RawStream::PER_THREAD || is_borrowed || self.own_stream(op, raw)?.is_some() {
            let message = "the stream is a default one, or one that the runtime already has";
            return Err(Error::invalid(op, message).with_help("borrow it"));
        }
        // SAFETY: the caller vouches for the handle and its context, and gives the stream up.
        let (device, handle) = unsafe {
            let info = driver
                .describe_stream(raw)?
                .ok_or_else(|| Error::invalid(op, "the stream has no context"))?;
            let device = self.device_of(&info, &(Arc::new(()) as _))?;
            let handle = StreamHandle::foreign(device.context(), raw, Origin::Adopted, &info);
            (device, handle)
        };
        let stale: Vec<_> = borrowed.lock().0.extract_if(.., |known| has_handle(known)).collect();
        drop(stale);
        device.pools().live.fetch_add(1, Ordering::Relaxed);
        Ok(device.wrap(device.pools().add(handle).lease(StreamKind::External, None, location)))
    }
}
