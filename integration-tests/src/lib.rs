//! What the tests, the examples, the demo and the benchmarks share.

#[cfg(doctest)]
mod compile_fail;
pub mod harness;
pub mod heap;
pub mod kernels;

/// The manual's examples, as doctests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../docs/guide.md")]
    mod guide {}
    #[doc = include_str!("../../docs/interop.md")]
    mod interop {}
    #[doc = include_str!("../../docs/timeline.md")]
    mod timeline {}
}
