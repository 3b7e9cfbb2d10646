//! Tools for tests, on any backend.

mod gate;

pub use gate::{Gate, SendGate};
