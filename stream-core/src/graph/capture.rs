//! Beginning and ending a capture.

use std::marker::PhantomData;
use std::panic::Location;

use smallvec::SmallVec;

use super::contents::{Contents, Template};
use super::membership::{self, PATIENCE};
use super::recording::{Log, Owner, Recording};
use super::temporaries::Temporaries;
use super::{BROKEN_CAPTURE_HELP, Graph};
use crate::backend::{CaptureMode, Captures as _};
use crate::engine::log_failure;
use crate::observe::Action;
use crate::stream::Slot;
use crate::stream::latch::{CAPTURED, Change};
use crate::sync::{Arc, Mutex, Ordering, back_off};
use crate::{Error, ErrorKind, Result, Stream, thread};

const OP: &str = "capture";

/// How a stream is captured. A [`CaptureMode`] converts into one.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct CaptureOptions {
    mode: CaptureMode,
    any_thread: bool,
}

impl CaptureOptions {
    /// A thread-local capture, to which only the capturing thread adds work.
    pub fn new() -> Self {
        Self::default()
    }

    /// Which calls the driver forbids meanwhile.
    ///
    /// This library's own calls break no capture in any mode. Unless the mode is relaxed, it
    /// refuses waits and downloads on the capturing thread; other threads' go ahead.
    pub fn mode(mut self, mode: CaptureMode) -> Self {
        self.mode = mode;
        self
    }

    /// Whether other threads' calls on the capture's streams go into the graph, rather than fail.
    pub fn any_thread(mut self, allowed: bool) -> Self {
        self.any_thread = allowed;
        self
    }
}

impl From<CaptureMode> for CaptureOptions {
    fn from(mode: CaptureMode) -> Self {
        Self::new().mode(mode)
    }
}

/// An open capture. Dropping it discards what was captured, and leaves every stream usable.
///
/// The driver wants a capture ended on the thread that began it, so this is not `Send`.
#[must_use = "dropping a capture discards it"]
pub struct Capture {
    /// `None` once it has ended.
    recording: Option<Arc<Recording>>,
    stream: Stream,
    location: &'static Location<'static>,
    _thread: PhantomData<*const ()>,
}

/// A capture that ended well.
pub(super) struct Captured {
    pub(super) template: Template,
    pub(super) contents: Box<Contents>,
    /// For each allocation in it, whether that outlived it.
    pub(super) lasting: Vec<bool>,
}

impl Stream {
    /// Turns the work that `body` queues, on this stream and its forks, into a graph. None of it
    /// runs until the graph is [launched](Self::launch).
    ///
    /// The graph keeps alive all that the work declared. If `body` fails or panics, the capture is
    /// discarded and every stream is usable again.
    ///
    /// # Errors
    ///
    /// If the stream is a shared or the legacy default one, or is already capturing; if a stream
    /// joined the capture and was not joined back; or if another library's call broke it.
    #[track_caller]
    pub fn capture<E: From<Error>>(
        &self,
        body: impl FnOnce(&Stream) -> Result<(), E>,
    ) -> Result<Graph, E> {
        self.capture_with(CaptureOptions::new(), body).map(|(graph, ())| graph)
    }

    /// [`capture`](Self::capture), with a [`CaptureMode`] or fuller [`CaptureOptions`]. It also
    /// returns the value of `body`, such as an output buffer, which each launch fills.
    #[track_caller]
    pub fn capture_with<T, E: From<Error>>(
        &self,
        options: impl Into<CaptureOptions>,
        body: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<(Graph, T), E> {
        let capture = self.begin_capture_with(options)?;
        let value = body(self)?;
        Ok((capture.end()?, value))
    }

    /// [`capture`](Self::capture) with no closure.
    #[track_caller]
    pub fn begin_capture(&self) -> Result<Capture> {
        self.begin_capture_with(CaptureOptions::new())
    }

    /// [`capture_with`](Self::capture_with) with no closure.
    #[track_caller]
    pub fn begin_capture_with(&self, options: impl Into<CaptureOptions>) -> Result<Capture> {
        self.slot.admit(OP)?;
        self.slot.engine().reap();
        Capture::begin(self, options.into(), Temporaries::default(), Location::caller())
    }
}

impl Capture {
    pub(super) fn begin(
        stream: &Stream,
        CaptureOptions { mode, any_thread }: CaptureOptions,
        temporaries: Temporaries,
        location: &'static Location<'static>,
    ) -> Result<Self> {
        let (slot, engine) = (&stream.slot, stream.slot.engine());
        let nested = || {
            Error::new(ErrorKind::Capture, OP, format!("{} is already capturing", slot.describe()))
                .with_help("use `GraphCache` in code that may be captured; it then runs inline")
        };
        slot.check_may_capture(OP)?;
        match slot.member(OP, true)? {
            Some(member) if !member.recording.is_open() => return Err(in_operation()),
            Some(_) => return Err(nested()),
            None => {}
        }
        if thread::with(|state| state.reaping.get()) {
            return Err(Error::new(
                ErrorKind::Busy,
                OP,
                "the destructor of a kept value may not capture",
            ));
        }
        let owner = Owner::Ours { thread: thread::token(), mode, any_thread };
        let recording = Recording::new(slot, owner, 0, temporaries);
        engine.captures.open(&recording);
        let begin = || {
            let _change = slot.change(OP)?;
            if slot.latch.flags() & CAPTURED != 0 {
                return Err(nested());
            }
            slot.seal_if_unfenced()?;
            slot.attach(OP, &recording)?;
            // SAFETY: the stream is held.
            unsafe { engine.backend.begin_capture(slot.raw, mode) }
                .inspect_err(|_| slot.leave_capture())
        };
        begin().inspect_err(|_| engine.captures.close(&recording))?;
        thread::with(|state| state.captures.set(state.captures.get() + 1));
        membership::make_current(&recording);
        let graph = recording.id;
        engine
            .hub
            .emit(Some(graph), location, || Action::CaptureBegan { stream: slot.id(), graph });
        let (stream, open) = (stream.clone(), Some(recording.clone()));
        let capture = Self { recording: open, stream, location, _thread: PhantomData };
        recording.driver_id.store(slot.driver_status()?.1, Ordering::Relaxed);
        Ok(capture)
    }

    /// Ends the capture, and instantiates its graph.
    ///
    /// # Errors
    ///
    /// If a stream joined the capture and was not joined back, or another library's call broke it.
    /// The capture is over all the same.
    pub fn end(self) -> Result<Graph> {
        Graph::new(self.finish()?)
    }

    /// Ends the capture, and hands over the driver's graph, a `CUgraph` on CUDA, not instantiated.
    /// The caller must destroy it.
    ///
    /// What its work declared lives until it, and every executable graph made from it, is
    /// destroyed. The library sees none of their launches, so the checker does not either, and the
    /// host cannot use the graph's pinned buffers meanwhile.
    #[track_caller]
    pub fn end_raw(self) -> Result<usize> {
        let slot = &self.stream.slot;
        slot.engine().admit(OP)?;
        let keeper = Arc::new(Keeper::default());
        let relaxed = slot.engine().relax();
        // SAFETY: the stream is held and capturing; the driver refuses if the capture is broken.
        unsafe { slot.engine().backend.retain_in_capture(slot.raw, Box::new(keeper.clone())) }?;
        drop(relaxed);
        let Captured { mut template, mut contents, .. } = self.finish()?;
        contents
            .allocations
            .iter()
            .try_for_each(|allocation| allocation.block.wait_until_ready())?;
        contents.lend_pinned(OP)?;
        contents.note_locals_built();
        // The graph is the caller's from here on, and may outlive every handle of its device.
        contents.partitions.push(template.device.clone());
        let handed_over = || Action::GraphHandedOver { graph: contents.id };
        contents.engine.hub.emit(None, Location::caller(), handed_over);
        *keeper.0.lock() = Some(contents);
        template.owned = false;
        Ok(template.raw.0)
    }

    pub(super) fn finish(mut self) -> Result<Captured> {
        self.stream.slot.engine().admit(OP)?;
        let recording = self.recording.take().expect("only ending it takes the recording");
        end(&self.stream, &recording, self.location)
    }
}

/// What the driver holds for a graph that was handed over.
#[derive(Default)]
struct Keeper(Mutex<Option<Box<Contents>>>);

impl Drop for Keeper {
    fn drop(&mut self) {
        _ = thread::as_callback(|| drop(self.0.get_mut().take()));
    }
}

/// Keeps operations off all of the streams at once. It gives up if this thread is inside an
/// operation, as that may be the one that it is waiting for.
fn change_all(slots: &[Arc<Slot>]) -> Option<SmallVec<[Change<'_>; 8]>> {
    let mut tries = 0;
    loop {
        let changes: Option<_> = slots.iter().map(|slot| slot.latch.try_change()).collect();
        if changes.is_some() || thread::in_operation() && tries > PATIENCE {
            return changes;
        }
        back_off(&mut tries);
    }
}

fn in_operation() -> Error {
    Error::new(ErrorKind::Busy, OP, "a capture cannot end inside one of its own operations")
        .with_help(
            "it is discarded when that operation ends; end it outside closures and observers",
        )
}

fn end(
    stream: &Stream,
    recording: &Arc<Recording>,
    location: &'static Location<'static>,
) -> Result<Captured> {
    let (origin, engine) = (&stream.slot, stream.slot.engine());
    let close = |log: &mut Log| {
        recording.open.store(false, Ordering::Release);
        log.slots.clone()
    };
    let slots = recording.edit(close).unwrap_or_default();
    let Some(changes) = engine.is_callable().then(|| change_all(&slots)).flatten() else {
        let (stream, recording) = (stream.clone(), Some(recording.clone()));
        let later = Capture { recording, stream, location, _thread: PhantomData };
        thread::after_operation(move || drop(later));
        return Err(in_operation());
    };
    // SAFETY: the stream is held.
    let ended = unsafe { engine.backend.end_capture(origin.raw) };
    slots.iter().filter(|slot| slot.is_in(recording)).for_each(|slot| slot.leave_capture());
    let log = recording.take_log();
    drop(changes);
    engine.captures.close(recording);
    membership::forget_current(recording);
    thread::with(|state| state.captures.set(state.captures.get() - 1));

    let mut log = log.expect("only ending one of our captures takes its log");
    let (lasting, settled) = log.settle_temporaries();
    let template = ended
        .map(|raw| Template {
            raw,
            device: origin.device.clone(),
            partitions: log.contents.partitions.clone(),
            owned: true,
        })
        .map_err(|error| explain(error, &log, &slots));
    let template = template.and_then(|template| settled.map(|()| template));
    engine.hub.emit(None, location, || Action::CaptureEnded {
        graph: recording.id,
        ok: template.is_ok(),
    });
    Ok(Captured { template: template?, contents: log.contents, lasting })
}

/// Adds what the library knows to the driver's word on a failed capture.
#[cold]
fn explain(error: Error, log: &Log, slots: &[Arc<Slot>]) -> Error {
    if error.kind() != ErrorKind::CaptureFailed {
        return error;
    }
    let unjoined = (1..slots.len()).filter(|&i| log.clocks[0].get(i) < log.clocks[i].get(i));
    let names: Vec<String> = unjoined.map(|i| slots[i].describe()).collect();
    if names.is_empty() {
        return error.with_help(BROKEN_CAPTURE_HELP);
    }
    error.with_help(format!(
        "work on {} was not joined; before the capture ends, call `wait_stream` with it on {}, or use `fork`",
        names.join(" and on "),
        slots[0].describe(),
    ))
}

impl Drop for Capture {
    fn drop(&mut self) {
        let Some(recording) = self.recording.take() else { return };
        if self.stream.slot.engine().process.has_forked() {
            return std::mem::forget(recording);
        }
        match end(&self.stream, &recording, self.location) {
            Err(error) if matches!(error.kind(), ErrorKind::CaptureFailed | ErrorKind::Busy) => {}
            result => drop(log_failure(result)),
        }
    }
}

opaque_debug!(Capture);
