//! The thread's capture mode, and the state of a stream's capture.

use stream_core_types::{CaptureMode, Error, ErrorKind, RawStream, Result};

use crate::Driver;
use crate::error::reclassify;
use crate::sys::{self, Handle, code};

impl Driver {
    #[inline]
    pub(crate) fn try_exchange_capture_mode(&self, mode: CaptureMode) -> Option<CaptureMode> {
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
        let restore = |previous| _ = self.try_exchange_capture_mode(previous);
        let previous = self.try_exchange_capture_mode(CaptureMode::Relaxed);
        previous.map(|previous| scopeguard::guard(previous, restore))
    }

    /// The status of a live stream's capture and, if that is active, its graph.
    pub(crate) unsafe fn captured_graph(&self, stream: RawStream) -> Result<(u32, Handle)> {
        // SAFETY: the stream is live, and the call only writes its outputs.
        self.output(|(status, graph)| unsafe {
            self.api.cuStreamGetCaptureInfo(stream.handle, status, None, Some(graph), None, None)
        })
    }
}

#[inline]
pub(crate) fn raw_mode(mode: CaptureMode) -> u32 {
    match mode {
        CaptureMode::ThreadLocal => sys::STREAM_CAPTURE_MODE_THREAD_LOCAL,
        CaptureMode::Relaxed => sys::STREAM_CAPTURE_MODE_RELAXED,
        _ => sys::STREAM_CAPTURE_MODE_GLOBAL,
    }
}

/// The driver reports beginning a capture twice, or ending none, with a general code. This gives
/// such an error the kind `Capture`.
pub(crate) fn wrong_capture_state(error: Error) -> Error {
    reclassify(error, &[code::ILLEGAL_STATE], ErrorKind::Capture)
}

pub(crate) fn not_active(status: u32) -> Error {
    let (kind, message) = match status {
        sys::STREAM_CAPTURE_STATUS_NONE => (ErrorKind::Capture, "the stream is not capturing"),
        _ => (ErrorKind::CaptureFailed, "an earlier call broke the stream's capture"),
    };
    Error::new(kind, "tie memory to a graph", message)
}
