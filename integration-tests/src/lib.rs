//! What the tests, the examples, the demo and the benchmarks share.

pub mod harness;
pub mod heap;
pub mod kernels;
