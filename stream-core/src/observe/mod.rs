//! Watching what a runtime does: the checker, and observers of your own.
//!
//! Every operation passes one hook, which costs one branch when nobody listens. So observers work
//! on every backend.
//!
//! The checker finds races between declared accesses from the order that the program asks for, and
//! from what the host has seen finish; [strict mode](crate::Runtime::set_strict_checking) leaves out
//! what it saw by luck. The checker is on for the mock.
//! On a GPU, turn it on with
//! [`Runtime::set_checking`](crate::Runtime::set_checking) or with `STREAM_CORE_CHECK=1`.
//!
//! ```
//! # #[cfg(feature = "mock")] {
//! # let runtime = stream_core::Runtime::mock();
//! # let device = runtime.device(0)?;
//! let (a, b) = (device.stream()?, device.stream()?);
//! let x = a.alloc::<f32>(8)?;
//! a.work("produce").writes(&x).submit()?;
//! b.work("consume").reads(&x).submit()?; // `b.wait_stream(&a)` is missing.
//! assert_eq!(runtime.findings()[0].kind(), stream_core::FindingKind::ReadAfterWrite);
//! # }
//! # Ok::<(), stream_core::Error>(())
//! ```
//!
#![doc = include_str!("checker.md")]

mod timeline;

pub use stream_core_checker::{Access, Action, Finding, FindingKind, Operation, Scope, Side};
pub use stream_core_types::{EventId, GraphId, MemoryId};
pub use timeline::Timeline;

pub use crate::api::OrderToken;
pub use crate::hub::Observer;
