//! The OpenCL backend of stream-core.
//!
//! Applications depend on `stream-core` with its `opencl` feature, not on this crate. It is a thin
//! layer that trusts its caller: `stream-core` validates, and this crate makes the driver calls. It
//! builds with no OpenCL installed, as cl3 loads the system's loader at run time.
//!
//! | In stream-core | In OpenCL |
//! |---|---|
//! | A runtime | The devices of a [`Platform`] that have shared virtual memory. Those with the same limit on a buffer's size share a context. |
//! | A stream | An in-order queue with profiling. Its handle is the `cl_command_queue`. |
//! | An event | The marker of its latest record |
//! | A wait | A barrier |
//! | A gate, a host function | A barrier on a user event |
//! | Device memory | Shared virtual memory, which is kept for reuse when it is freed |
//! | Pinned memory | Fine-grained shared virtual memory, or else a mapped buffer |
//!
//! Each command is flushed as it is queued, so work starts with no further call. No object but an
//! event is released while a command waits for a user event; see `release.rs`.

#[macro_use]
mod sys;

mod cache;
mod error;
mod installed;
mod platform;
mod release;
mod scratch;

pub use installed::Installed;
pub use platform::Platform;
