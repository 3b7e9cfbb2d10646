//! The one error type.

use std::borrow::Cow;
use std::fmt;

/// A result whose error is this crate's [`Error`] unless another is named.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error, boxed: what device closures return, so that `?` works on every library's errors.
pub type BoxError = Box<dyn std::error::Error + Send + Sync + 'static>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The driver's library is not installed.
    DriverNotFound,
    /// The library found is the toolkit's link-time stub, not a driver.
    DriverStub,
    /// The driver is older than this crate needs, or does not match its kernel module.
    DriverTooOld,
    /// There is no device, or none with the ordinal asked for.
    NoDevice,
    /// The backend, driver or device lacks an optional ability.
    Unsupported,
    /// An argument is out of range, or arguments do not fit together.
    InvalidArgument,
    /// Device or pinned memory ran out.
    OutOfMemory,
    /// One of the runtime's configurable limits was reached.
    LimitExceeded,
    /// An object belongs to another device or another runtime.
    Mismatch,
    /// An event was used before it was recorded.
    NotRecorded,
    /// The call does not fit a capture that is under way, or uses an event of one that is over.
    Capture,
    /// A capture failed, and yields no graph.
    CaptureFailed,
    /// A cache has no graph that it can replay, so the step must be run.
    NoGraph,
    /// The object may not be used from this thread.
    WrongThread,
    /// The object is in use, by the device or by the host.
    Busy,
    /// A host callback called into the library, or panicked.
    Callback,
    /// A wait ran out of time.
    Timeout,
    /// A wait can never end. Only the mock can tell.
    Deadlock,
    /// Work on the device failed. The device runs nothing more in this process.
    DeviceFault,
    /// The runtime was opened before the process forked, and this is the child.
    Forked,
    /// The driver failed in some other way; see [`Error::code`].
    Driver,
    /// The user's own error; see [`Error::other`].
    Other,
}

/// What failed, in which operation, and what to do about it.
///
/// It has no `From` impls, because even one would stop Rust from inferring the error type of the
/// closures passed to `fork` and `capture`. Wrap your own errors with [`Error::other`], or return
/// your own error type from those closures.
pub struct Error(Box<Details>);

struct Details {
    kind: ErrorKind,
    operation: &'static str,
    message: Cow<'static, str>,
    code: Option<i32>,
    help: Option<Cow<'static, str>>,
    source: Option<BoxError>,
    has_partly_run: bool,
}

impl Error {
    /// An error of `kind` in `operation`. Backends report their failures with it.
    #[cold]
    pub fn new(
        kind: ErrorKind,
        operation: &'static str,
        message: impl Into<Cow<'static, str>>,
    ) -> Self {
        Self(Box::new(Details {
            kind,
            operation,
            message: message.into(),
            code: None,
            help: None,
            source: None,
            has_partly_run: false,
        }))
    }

    /// Wraps an error of your own. One of this crate's comes back unchanged.
    #[cold]
    pub fn other(error: impl Into<BoxError>) -> Self {
        match error.into().downcast::<Self>() {
            Ok(ours) => *ours,
            Err(theirs) => {
                let mut error = Self::new(ErrorKind::Other, "user code", theirs.to_string());
                error.0.source = Some(theirs);
                error
            }
        }
    }

    /// Adds the driver's own code for the failure.
    #[must_use]
    pub fn with_code(mut self, code: i32) -> Self {
        self.0.code = Some(code);
        self
    }

    /// Adds what to do about the failure.
    #[must_use]
    pub fn with_help(mut self, help: impl Into<Cow<'static, str>>) -> Self {
        self.0.help = Some(help.into());
        self
    }

    /// Adds the driver's code and the help, each only if there is one.
    #[doc(hidden)]
    pub fn with_details(mut self, code: Option<i32>, help: Option<&'static str>) -> Self {
        self.0.code = code;
        self.0.help = help.map(Cow::from);
        self
    }

    /// Changes the kind, for a driver's code that means more in one call than it usually does.
    #[doc(hidden)]
    pub fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    /// Adds `text`, such as a compiler's log, to the end of the message.
    #[doc(hidden)]
    pub fn followed_by(mut self, text: &str) -> Self {
        self.0.message.to_mut().push_str(text);
        self
    }

    /// What happened, without the operation, the code and the help.
    #[doc(hidden)]
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The operation that failed: a method of this crate, or a function of the driver.
    pub fn operation(&self) -> &'static str {
        self.0.operation
    }

    /// The driver's code, if the driver reported the failure.
    pub fn code(&self) -> Option<i32> {
        self.0.code
    }

    /// What to do about it, where that is known.
    pub fn help(&self) -> Option<&str> {
        self.0.help.as_deref()
    }

    /// The error given to [`Error::other`] or returned by a device closure, if it is an `E`.
    pub fn downcast_ref<E: std::error::Error + 'static>(&self) -> Option<&E> {
        self.0.source.as_ref()?.downcast_ref()
    }

    /// Whether `GraphCache::run_early` had launched some of its step, which still runs. It is also
    /// `true` if that step had no graph, as such a step queues its work as it goes, and if a replay
    /// failed between two pieces of a step.
    pub fn has_partly_run(&self) -> bool {
        self.0.has_partly_run
    }

    /// Says that the failed step has partly run.
    #[doc(hidden)]
    pub fn after_partial_run(mut self) -> Self {
        self.0.has_partly_run = true;
        self
    }

    /// Adds the operation and the context to a user's error. This crate's errors have their own.
    #[doc(hidden)]
    pub fn within(mut self, operation: &'static str, context: &str) -> Self {
        if self.0.kind == ErrorKind::Other {
            self.0.operation = operation;
            self.0.message = format!("{context}: {}", self.0.message).into();
        }
        self
    }

    /// Names the user's call in place of the driver's function that failed in it.
    #[doc(hidden)]
    pub fn during(mut self, operation: &'static str) -> Self {
        self.0.operation = operation;
        self
    }

    /// Adds the user's name for the thing that it is about.
    #[doc(hidden)]
    pub fn about(mut self, name: &str) -> Self {
        self.0.message = format!("{name:?}: {}", self.0.message).into();
        self
    }

    /// The error for an object, such as an "event", that is used with another runtime's.
    #[cold]
    #[doc(hidden)]
    pub fn other_runtime(operation: &'static str, object: &str) -> Self {
        Self::new(
            ErrorKind::Mismatch,
            operation,
            format!("the {object} belongs to another runtime"),
        )
        .with_help("make all objects that work together from one `Runtime`")
    }

    /// The error for an ability that the backend lacks.
    #[cold]
    #[doc(hidden)]
    pub fn unsupported(operation: &'static str, ability: &str) -> Self {
        Self::new(ErrorKind::Unsupported, operation, format!("this backend has no {ability}"))
    }

    /// An error of kind [`ErrorKind::InvalidArgument`].
    #[cold]
    #[doc(hidden)]
    pub fn invalid(operation: &'static str, message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::InvalidArgument, operation, message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.0.operation, self.0.message)?;
        if let Some(code) = self.0.code {
            write!(f, " (driver code {code})")?;
        }
        if self.0.has_partly_run {
            f.write_str("; the step has partly run, and what it launched is not undone")?;
        }
        if let Some(help) = &self.0.help {
            write!(f, "; {help}")?;
        }
        Ok(())
    }
}

// `main` and `unwrap` print this form, so it reads as a sentence too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{:?}] {self}", self.0.kind)
    }
}

impl std::error::Error for Error {
    // The wrapped error's own text is already the message.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_ref()?.source()
    }
}
