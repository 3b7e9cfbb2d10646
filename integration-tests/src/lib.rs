//! What the tests share with each other, and with the benchmarks.
//!
//! Each folder of `tests/` is one binary, for one feature. Most tests run on the mock, on CUDA under
//! `cargo xtask test-gpu`, and on OpenCL under `cargo xtask test-opencl`; see [`on_both`]. Those that
//! need several devices, virtual time or injected faults run on the mock alone.

pub mod checks;
pub mod child;
#[cfg(doctest)]
mod compile_fail;
pub mod dot;
pub mod harness;
pub mod heap;
pub mod kernels;
pub mod lack;
pub mod load;
pub mod log;
pub mod other_library;
pub mod prelude;
pub mod raw_opencl;
pub mod threads;

/// The manual's examples, as doctests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    mod readme {}
    #[doc = include_str!("../../docs/guide.md")]
    mod guide {}
    #[doc = include_str!("../../docs/porting.md")]
    mod porting {}
    #[doc = include_str!("../../docs/memory.md")]
    mod memory {}
    #[doc = include_str!("../../docs/planned-steps.md")]
    mod planned_steps {}
    #[doc = include_str!("../../docs/testing.md")]
    mod testing {}
    #[doc = include_str!("../../docs/interop.md")]
    mod interop {}
    #[doc = include_str!("../../docs/backends.md")]
    mod backends {}
    #[doc = include_str!("../../docs/timeline.md")]
    mod timeline {}
    #[doc = include_str!("../../examples/decoder/README.md")]
    mod decoder {}
    #[doc = include_str!("manual-0.1.0.md")]
    mod released {}
}
