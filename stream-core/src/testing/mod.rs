//! Tools for tests, on any backend.
//!
//! - A [`Gate`] holds a stream back, so that a test can look at pending work.
//! - [`conformance`] checks that a backend keeps its contract.
//! - With the `proptest` feature, `any_program` and `clean_program` make random stream programs.
//!   They suit tests of an observer or a backend.

pub mod conformance;
mod gate;
#[cfg(feature = "proptest")]
mod program;

pub use gate::{Gate, SendGate};
#[cfg(feature = "proptest")]
pub use program::{Program, any_program, clean_program};
