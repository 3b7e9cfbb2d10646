//! Errors, and what each of the driver's codes means to a caller.

use std::ffi::{CStr, c_char};
use std::ptr;

use crate::sys::code;
use crate::sys::table::{ErrorTexts, Missing, Optional, Status};

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The driver's library could not be loaded.
    DriverNotFound,
    /// The library is the toolkit's link-time stub.
    DriverStub,
    /// The driver predates CUDA 12.0, or does not match its kernel module.
    DriverTooOld,
    /// The library lacks a function that every supported driver has.
    MissingSymbol,
    /// There is no device, or none with that ordinal.
    NoDevice,
    /// The driver or device lacks an optional ability.
    Unsupported,
    /// An argument was refused.
    InvalidArgument,
    /// Device or pinned memory ran out.
    OutOfMemory,
    /// The work asked about is not done.
    NotReady,
    /// The call does not fit the state of a capture.
    Capture,
    /// A capture yields no graph.
    CaptureFailed,
    /// A capture was ended on a thread that may not end it.
    WrongThread,
    /// Work on the device failed, and its context runs nothing more.
    DeviceFault,
    /// Anything else, codes unknown to this crate included.
    Driver,
}

/// What failed, where, and what to do about it. It is one pointer wide.
#[derive(Debug, thiserror::Error)]
#[error("{}: {}", .0.operation, .0.message)]
pub struct Error(Box<Details>);

#[derive(Debug)]
struct Details {
    kind: ErrorKind,
    operation: &'static str,
    message: String,
    code: Option<i32>,
    help: Option<&'static str>,
}

pub(crate) const UPDATE_DRIVER: &str = "install a newer NVIDIA driver";
pub(crate) const FIND_DEVICE: &str = "check that `nvidia-smi` lists a GPU, that \
    CUDA_VISIBLE_DEVICES does not hide it, and that a container was given access to it";

impl Error {
    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The driver function that failed, or the step that was refused before any was called.
    pub fn operation(&self) -> &'static str {
        self.0.operation
    }

    /// What happened: the driver's name and description of its code, if it gave one.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The driver's `CUresult`, if the driver reported the failure.
    pub fn code(&self) -> Option<i32> {
        self.0.code
    }

    /// What to do about it, where that is known.
    pub fn help(&self) -> Option<&'static str> {
        self.0.help
    }

    #[cold]
    pub(crate) fn new(
        kind: ErrorKind,
        operation: &'static str,
        message: impl Into<String>,
    ) -> Self {
        Self(Box::new(Details { kind, operation, message: message.into(), code: None, help: None }))
    }

    pub(crate) fn with_help(mut self, help: &'static str) -> Self {
        self.0.help = Some(help);
        self
    }

    /// Adds a compiler's log to the message.
    pub(crate) fn with_log(mut self, log: &str) -> Self {
        if !log.is_empty() {
            self.0.message = format!("{}\n{log}", self.0.message);
        }
        self
    }

    /// Changes the kind if the code is one of `codes`, which mean more for this call than usual.
    #[cold]
    pub(crate) fn reclassify(mut self, codes: &[i32], kind: ErrorKind) -> Self {
        if self.0.code.is_some_and(|code| codes.contains(&code)) {
            self.0.kind = kind;
        }
        self
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn from_status(status: Status, texts: &Optional<ErrorTexts>) -> Self {
        let Status { function: &operation, code } = status;
        let (kind, help) = classify(code);
        let message = texts.as_ref().ok().and_then(|texts| describe(texts, code));
        let message = message.unwrap_or_else(|| "an error that the driver does not name".into());
        Self(Box::new(Details { kind, operation, message, code: Some(code), help }))
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn unsupported(missing: &Missing) -> Self {
        let message = format!("the driver lacks this function, needed for {}", missing.ability);
        Self::new(ErrorKind::Unsupported, missing.symbol, message).with_help(UPDATE_DRIVER)
    }
}

/// The table of an optional ability, or the error that says why there is none.
#[inline]
pub(crate) fn need<T>(table: &Optional<T>) -> Result<&T> {
    table.as_ref().map_err(Error::unsupported)
}

fn describe(texts: &ErrorTexts, code: i32) -> Option<String> {
    let read = |get: unsafe fn(&ErrorTexts, i32, &mut *const c_char) -> Status| {
        let mut text = ptr::null();
        // SAFETY: both functions take any code, and give a static C string if they succeed.
        unsafe {
            let known = get(texts, code, &mut text).code == code::SUCCESS && !text.is_null();
            known.then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        }
    };
    let name = read(ErrorTexts::cuGetErrorName)?;
    Some(match read(ErrorTexts::cuGetErrorString) {
        Some(description) => format!("{name}: {description}"),
        None => name,
    })
}

fn classify(code: i32) -> (ErrorKind, Option<&'static str>) {
    use ErrorKind as Kind;
    use code::*;

    let (kind, help) = match code {
        // Callers free memory that pending work uses when they see a fault, so only codes that
        // end the context belong here. A launch that was merely refused does not.
        ILLEGAL_ADDRESS
        | ASSERT
        | HARDWARE_STACK_ERROR
        | ILLEGAL_INSTRUCTION
        | MISALIGNED_ADDRESS
        | INVALID_ADDRESS_SPACE
        | INVALID_PC
        | LAUNCH_FAILED
        | TENSOR_MEMORY_LEAK => (
            Kind::DeviceFault,
            "an earlier kernel failed and the process must restart; run it under \
             compute-sanitizer or with CUDA_LAUNCH_BLOCKING=1 to find which",
        ),
        LAUNCH_TIMEOUT => (
            Kind::DeviceFault,
            "restart the process, and shorten the kernel or use a GPU that drives no display",
        ),
        ECC_UNCORRECTABLE | NVLINK_UNCORRECTABLE | CONTAINED | MPS_CLIENT_TERMINATED => {
            (Kind::DeviceFault, "restart the process, and check the GPU with `nvidia-smi -q`")
        }

        STUB_LIBRARY => (
            Kind::DriverStub,
            "install the NVIDIA driver, and take the toolkit's `stubs` directory off the library \
             search path",
        ),
        INSUFFICIENT_DRIVER => (Kind::DriverTooOld, UPDATE_DRIVER),
        SYSTEM_DRIVER_MISMATCH => (
            Kind::DriverTooOld,
            "the library and the kernel module differ in version; reboot if the driver was just \
             updated, or else reinstall it",
        ),
        COMPAT_NOT_SUPPORTED_ON_DEVICE => (
            Kind::DriverTooOld,
            "take the `compat` directory off the library search path, or install a newer driver",
        ),
        NO_DEVICE | INVALID_DEVICE => (Kind::NoDevice, FIND_DEVICE),
        CALL_REQUIRES_NEWER_DRIVER => (Kind::Unsupported, UPDATE_DRIVER),
        NOT_SUPPORTED => return (Kind::Unsupported, None),
        INVALID_VALUE | INVALID_HANDLE => return (Kind::InvalidArgument, None),
        INVALID_PTX | INVALID_IMAGE | INVALID_SOURCE => return (Kind::InvalidArgument, None),
        UNSUPPORTED_PTX_VERSION => (
            Kind::Unsupported,
            "compile the PTX with an older toolkit, or install a newer NVIDIA driver",
        ),
        NO_BINARY_FOR_GPU => {
            (Kind::Unsupported, "compile the kernels for this GPU's architecture, or to PTX")
        }
        OUT_OF_MEMORY => (Kind::OutOfMemory, "free some memory, or ask for less"),
        NOT_READY => (Kind::NotReady, "wait for the work first"),

        STREAM_CAPTURE_UNSUPPORTED => (Kind::Capture, "make this call outside the capture"),
        STREAM_CAPTURE_MERGE => (Kind::Capture, "keep each capture's streams and events apart"),
        STREAM_CAPTURE_UNMATCHED => (Kind::Capture, "end the capture on the stream that began it"),
        STREAM_CAPTURE_ISOLATION => {
            (Kind::Capture, "wait for work outside the capture before the capture begins")
        }
        STREAM_CAPTURE_IMPLICIT => (
            Kind::Capture,
            "capture on a non-blocking stream, or keep off the legacy default stream meanwhile",
        ),
        CAPTURED_EVENT => (Kind::Capture, "record the event again outside the capture"),
        STREAM_CAPTURE_INVALIDATED => (
            Kind::CaptureFailed,
            "an earlier call, perhaps another library's, broke the capture; look for a host wait \
             or an allocation made during it",
        ),
        STREAM_CAPTURE_UNJOINED => {
            (Kind::CaptureFailed, "join every forked stream before the capture ends")
        }
        STREAM_CAPTURE_WRONG_THREAD => (
            Kind::WrongThread,
            "end the capture on the thread that began it, or capture in relaxed mode",
        ),

        // It may have ended the context, or only have failed this call.
        EXTERNAL_DEVICE => (
            Kind::Driver,
            "a device outside the GPU failed; if every later call fails too, restart the process",
        ),
        NOT_INITIALIZED => {
            (Kind::Driver, "if this process was forked from one that used CUDA, spawn it instead")
        }
        DEINITIALIZED => (Kind::Driver, "finish GPU work before the process starts to exit"),
        DEVICE_UNAVAILABLE => {
            (Kind::Driver, "check the GPU's compute mode and its other users with `nvidia-smi`")
        }
        CONTEXT_IS_DESTROYED => {
            (Kind::Driver, "do not reset a device or destroy a context while it is in use")
        }
        SYSTEM_NOT_READY => {
            (Kind::Driver, "check that the driver's services, such as the fabric manager, run")
        }
        _ => return (Kind::Driver, None),
    };
    (kind, Some(help))
}
