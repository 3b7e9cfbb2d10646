//! What goes wrong with streams in practice, and what this library does about it.
//!
//! The numbered scenarios are reduced from public bug reports against other stream libraries. Each
//! is tried on every kind of stream and every way of capturing that it applies to. The sweep then
//! fails each driver call of some whole programs in turn.

/// Makes each named `fn(&Rig) -> anyhow::Result<()>` two tests, `mock::NAME` and `cuda::NAME`.
macro_rules! scenarios {
    ($($name:ident),+ $(,)?) => {
        mod mock {$(
            #[test]
            fn $name() {
                for seed in 0..2 {
                    crate::rig::on_mock(&stream_core::mock::Config::new().seed(seed), super::$name);
                }
            }
        )+}
        mod cuda {$(
            #[test]
            #[ignore = "needs a GPU: cargo xtask test-gpu"]
            fn $name() {
                integration_tests::harness::on_cuda(|runtime| {
                    super::$name(&crate::rig::Rig::new(runtime, None)?)
                });
            }
        )+}
    };
}

mod cached_steps;
mod captures;
mod child;
mod devices;
mod misuse;
mod neighbour;
mod process;
mod races;
mod rig;
mod sweep;
