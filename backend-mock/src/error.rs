//! The driver's errors.

use std::borrow::Cow;

/// A result whose error is the mock's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! codes {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $number:expr;)*) => {
        /// Why a call failed, in the CUDA driver's terms.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Code {
            $($(#[$doc])* $variant,)*
        }

        impl Code {
            /// CUDA's name for it, without `CUDA_ERROR_`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// CUDA's number for it. A deadlock has none: the real driver hangs.
            pub fn number(self) -> Option<i32> {
                match self {
                    $(Self::$variant => $number,)*
                }
            }
        }
    };
}

codes! {
    /// An argument is out of range, or is an event of a capture that is over.
    InvalidValue = "INVALID_VALUE", Some(1);
    /// Device or pinned memory ran out.
    OutOfMemory = "OUT_OF_MEMORY", Some(2);
    /// No device has that ordinal.
    InvalidDevice = "INVALID_DEVICE", Some(101);
    /// A handle is dead, made up, or unfit for the call.
    InvalidHandle = "INVALID_HANDLE", Some(400);
    /// A capture was begun twice, or was never begun.
    IllegalState = "ILLEGAL_STATE", Some(401);
    /// The work is not done yet.
    NotReady = "NOT_READY", Some(600);
    /// The device touched memory that is not allocated. The fault is sticky.
    IllegalAddress = "ILLEGAL_ADDRESS", Some(700);
    /// A kernel failed. The fault is sticky.
    LaunchFailed = "LAUNCH_FAILED", Some(719);
    /// The call came from inside a host function or a kernel's body.
    NotPermitted = "NOT_PERMITTED", Some(800);
    /// The machine cannot do what was asked.
    NotSupported = "NOT_SUPPORTED", Some(801);
    /// The call is not allowed during a capture.
    CaptureUnsupported = "STREAM_CAPTURE_UNSUPPORTED", Some(900);
    /// An earlier error broke the capture.
    CaptureInvalidated = "STREAM_CAPTURE_INVALIDATED", Some(901);
    /// The wait would have merged two captures.
    CaptureMerge = "STREAM_CAPTURE_MERGE", Some(902);
    /// The capture began on another stream.
    CaptureUnmatched = "STREAM_CAPTURE_UNMATCHED", Some(903);
    /// Captured work was not joined to the stream on which the capture began.
    CaptureUnjoined = "STREAM_CAPTURE_UNJOINED", Some(904);
    /// A capture would have depended on work outside it.
    CaptureIsolation = "STREAM_CAPTURE_ISOLATION", Some(905);
    /// The legacy default stream would have depended on a capture.
    CaptureImplicit = "STREAM_CAPTURE_IMPLICIT", Some(906);
    /// The event was recorded in a capture that is under way.
    CapturedEvent = "CAPTURED_EVENT", Some(907);
    /// The capture began on another thread.
    CaptureWrongThread = "STREAM_CAPTURE_WRONG_THREAD", Some(908);
    /// A test injected the failure.
    Unknown = "UNKNOWN", Some(999);
    /// A wait can never end.
    Deadlock = "DEADLOCK", None;
}

/// A failed call on the mock.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}: {message}", code.name())]
pub struct Error {
    code: Code,
    message: Cow<'static, str>,
    dead_handle: bool,
}

impl Error {
    #[cold]
    pub(crate) fn new(code: Code, message: impl Into<Cow<'static, str>>) -> Self {
        Self { code, message: message.into(), dead_handle: false }
    }

    pub(crate) fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(Code::InvalidValue, message)
    }

    pub(crate) fn dead_handle(what: &str, handle: u64) -> Self {
        let message = format!("{handle:#x} is not a live {what}");
        Self { dead_handle: true, ..Self::new(Code::InvalidHandle, message) }
    }

    pub(crate) fn dead_address(what: &str, address: u64) -> Self {
        Self { code: Code::InvalidValue, ..Self::dead_handle(what, address) }
    }

    pub(crate) fn is_dead_handle(&self) -> bool {
        self.dead_handle
    }

    /// Why the call failed.
    pub fn code(&self) -> Code {
        self.code
    }

    /// The details, without the code's name.
    pub fn message(&self) -> &str {
        &self.message
    }
}
