//! Stream capture.

use std::any::Any;
use std::ffi::c_void;

use stream_core_types::{
    CaptureMode, CaptureStatus, Error, ErrorKind, RawGraph, RawStream, Result,
};

use crate::Driver;
use crate::error::reclassify;
use crate::sys::{self, Handle, code};

impl Driver {
    /// Sets which captures forbid this thread's calls, and returns the earlier setting. If the
    /// driver cannot, nothing changes and the answer is the mode that threads start in.
    #[inline]
    pub fn exchange_capture_mode(&self, mode: CaptureMode) -> CaptureMode {
        self.try_exchange_capture_mode(mode).unwrap_or(CaptureMode::Global)
    }

    #[inline]
    fn try_exchange_capture_mode(&self, mode: CaptureMode) -> Option<CaptureMode> {
        let mut raw = raw_mode(mode);
        // SAFETY: the call only reads and writes its argument.
        let status =
            self.on_thread(|| unsafe { self.api.cuThreadExchangeStreamCaptureMode(&mut raw) });
        (status.code == code::SUCCESS).then_some(match raw {
            sys::STREAM_CAPTURE_MODE_THREAD_LOCAL => CaptureMode::ThreadLocal,
            sys::STREAM_CAPTURE_MODE_RELAXED => CaptureMode::Relaxed,
            _ => CaptureMode::Global,
        })
    }

    /// Puts the thread in relaxed mode until the guard is dropped. One-time set-up, such as
    /// creating a pool, can happen inside any call, and must not break a capture that is open then.
    pub(crate) fn relax(&self) -> impl Sized + '_ {
        let restore = |previous| _ = self.exchange_capture_mode(previous);
        let previous = self.try_exchange_capture_mode(CaptureMode::Relaxed);
        previous.map(|previous| scopeguard::guard(previous, restore))
    }

    /// Whether the stream is in a capture and, if that is active, the driver's id of it. Asking
    /// disturbs no capture.
    ///
    /// # Errors
    ///
    /// [`Capture`](ErrorKind::Capture) for the legacy default stream while a blocking stream is
    /// capturing.
    ///
    /// # Safety
    ///
    /// The stream is live.
    #[inline]
    pub unsafe fn capture_status(&self, stream: RawStream) -> Result<(CaptureStatus, u64)> {
        let mut status = 0;
        let mut id = 0;
        // SAFETY: the stream is live, and the call only writes its outputs.
        self.check(unsafe {
            self.on_stream(stream, || {
                let id = Some(&mut id);
                self.api.cuStreamGetCaptureInfo(stream.handle, &mut status, id, None, None, None)
            })
        }?)?;
        Ok(match status {
            sys::STREAM_CAPTURE_STATUS_NONE => (CaptureStatus::None, 0),
            sys::STREAM_CAPTURE_STATUS_ACTIVE => (CaptureStatus::Active, id),
            _ => (CaptureStatus::Invalidated, 0),
        })
    }

    /// How many nodes the graph has that the stream is capturing, or 0 with no active capture.
    ///
    /// # Safety
    ///
    /// The stream is live.
    pub unsafe fn count_captured(&self, stream: RawStream) -> Result<usize> {
        // SAFETY: the stream is live, and the driver lets an active capture's graph be read.
        unsafe {
            let _bound = self.enter(stream.context)?;
            match self.captured_graph(stream)? {
                (sys::STREAM_CAPTURE_STATUS_ACTIVE, graph) => self.count_nodes(RawGraph(graph)),
                _ => Ok(0),
            }
        }
    }

    /// The status of a live stream's capture and, if that is active, its graph.
    pub(crate) unsafe fn captured_graph(&self, stream: RawStream) -> Result<(u32, Handle)> {
        // SAFETY: the stream is live, and the call only writes its outputs.
        self.output(|(status, graph)| unsafe {
            self.api.cuStreamGetCaptureInfo(stream.handle, status, None, Some(graph), None, None)
        })
    }

    /// Begins a capture.
    ///
    /// # Safety
    ///
    /// The stream is live.
    pub unsafe fn begin_capture(&self, stream: RawStream, mode: CaptureMode) -> Result<()> {
        // SAFETY: the stream is live.
        self.check(unsafe {
            let _bound = self.enter(stream.context)?;
            self.api.cuStreamBeginCapture(stream.handle, raw_mode(mode))
        })
        .map_err(wrong_capture_state)
    }

    /// Ends the capture that began on this stream.
    ///
    /// # Safety
    ///
    /// The stream is live.
    pub unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        const END: &str = "cuStreamEndCapture";
        let mut graph = 0;
        // SAFETY: the stream is live, and a graph that the driver returns is owned by this call.
        unsafe {
            let _bound = self.enter(stream.context)?;
            if let Err(error) = self.check(self.api.cuStreamEndCapture(stream.handle, &mut graph)) {
                if graph != 0 {
                    let _ = self.api.cuGraphDestroy(graph);
                }
                return Err(wrong_capture_state(error));
            }
        }
        if graph == 0 {
            return Err(Error::new(ErrorKind::CaptureFailed, END, "there is no graph"));
        }
        Ok(RawGraph(graph))
    }

    /// Keeps `value` until the graph that the stream is capturing, every graph made from it, and
    /// their launches are gone. If this fails, the value is dropped.
    ///
    /// # Safety
    ///
    /// The stream is live, and no other thread ends its capture meanwhile. The value's `Drop`,
    /// which runs on a thread of the driver's, makes no driver call and never unwinds.
    pub unsafe fn retain_in_capture(
        &self,
        stream: RawStream,
        value: Box<dyn Any + Send>,
    ) -> Result<()> {
        unsafe extern "C" fn release(data: *mut c_void) {
            // SAFETY: it is the box made below, and this runs once for each.
            drop(unsafe { Box::from_raw(data.cast::<Box<dyn Any + Send>>()) });
        }

        // SAFETY: the stream is live and its capture's graph outlasts this call. The box belongs
        // to the user object once that exists, and the object's one reference is moved or released.
        unsafe {
            let _bound = self.enter(stream.context)?;
            let (status, graph) = self.captured_graph(stream)?;
            if status != sys::STREAM_CAPTURE_STATUS_ACTIVE {
                return Err(not_active(status));
            }

            let data = Box::into_raw(Box::new(value)).cast();
            let flags = sys::USER_OBJECT_NO_DESTRUCTOR_SYNC;
            let mut object = 0;
            let created = self.api.cuUserObjectCreate(&mut object, data, release, 1, flags);
            if let Err(error) = self.check(created) {
                release(data);
                return Err(error);
            }
            let flags = sys::GRAPH_USER_OBJECT_MOVE;
            let retained = self.check(self.api.cuGraphRetainUserObject(graph, object, 1, flags));
            if retained.is_err() {
                let _ = self.api.cuUserObjectRelease(object, 1);
            }
            retained
        }
    }
}

#[inline]
fn raw_mode(mode: CaptureMode) -> u32 {
    match mode {
        CaptureMode::ThreadLocal => sys::STREAM_CAPTURE_MODE_THREAD_LOCAL,
        CaptureMode::Relaxed => sys::STREAM_CAPTURE_MODE_RELAXED,
        _ => sys::STREAM_CAPTURE_MODE_GLOBAL,
    }
}

/// The driver reports beginning a capture twice, or ending none, with a general code. This gives
/// such an error the kind `Capture`.
fn wrong_capture_state(error: Error) -> Error {
    reclassify(error, &[code::ILLEGAL_STATE], ErrorKind::Capture)
}

fn not_active(status: u32) -> Error {
    let (kind, message) = match status {
        sys::STREAM_CAPTURE_STATUS_NONE => (ErrorKind::Capture, "the stream is not capturing"),
        _ => (ErrorKind::CaptureFailed, "an earlier call broke the stream's capture"),
    };
    Error::new(kind, "tie memory to a graph", message)
}
