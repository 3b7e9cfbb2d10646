//! GPU streams.

pub mod backend;
mod error;
pub mod observe;
mod stream;

pub use error::{BoxError, Error, ErrorKind, Result};
pub use stream::{StreamId, StreamKind};
