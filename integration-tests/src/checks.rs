//! Assertions that tests of every kind make.

use std::panic::{AssertUnwindSafe, catch_unwind};

use stream_core::{CaptureStatus, Error, ErrorKind, Finding, FindingKind, Result, Runtime, Stream};

/// The error, which must be of this kind.
#[track_caller]
pub fn fails<T>(result: Result<T>, kind: ErrorKind) -> Error {
    let Err(error) = result else { panic!("it succeeded, where {kind:?} was expected") };
    assert_eq!(error.kind(), kind, "{error}");
    error
}

/// [`fails`], with a message that contains `text`.
#[track_caller]
pub fn refused<T>(result: Result<T>, kind: ErrorKind, text: &str) {
    let message = fails(result, kind).to_string();
    assert!(message.contains(text), "{message:?} does not mention {text:?}");
}

/// The message with which `body` must panic.
#[track_caller]
pub fn panic_of<T>(body: impl FnOnce() -> T) -> String {
    let Err(payload) = catch_unwind(AssertUnwindSafe(body)) else { panic!("it did not panic") };
    let message = payload.downcast_ref::<String>().map(String::as_str);
    message.or(payload.downcast_ref::<&str>().copied()).expect("the panic has a message").to_owned()
}

/// `body` must panic with a message that contains `text`.
#[track_caller]
pub fn panics<T>(text: &str, body: impl FnOnce() -> T) {
    let message = panic_of(body);
    assert!(message.contains(text), "it panicked with {message:?}, not {text:?}");
}

/// The stream is in no capture, and runs work. It takes no other stream from the pool.
#[track_caller]
pub fn assert_usable(stream: &Stream) -> anyhow::Result<()> {
    assert_eq!(stream.capture_status()?, CaptureStatus::None, "{stream:?}");
    let values = stream.upload(&[1u32, 2, 3])?;
    stream.fill(&values.slice(1..2), 9)?;
    assert_eq!(stream.download(&values)?, [1, 9, 3], "{stream:?}");
    Ok(())
}

/// The stream is in no capture, and runs work on the lanes of a fork.
#[track_caller]
pub fn assert_can_fork(stream: &Stream) -> anyhow::Result<()> {
    assert_eq!(stream.capture_status()?, CaptureStatus::None, "{stream:?}");
    let x = stream.alloc::<u32>(2)?;
    stream.fork(2, |lanes| (0..2).try_for_each(|i| lanes.get(i)?.fill(&x.slice(i..=i), 77)))?;
    assert_eq!(stream.download(&x)?, [77, 77], "{stream:?}");
    Ok(())
}

/// Takes the checker's findings, and gives their kinds.
pub fn findings(runtime: &Runtime) -> Vec<FindingKind> {
    runtime.findings().iter().map(Finding::kind).collect()
}
