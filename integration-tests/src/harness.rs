//! Running one test on every backend.

use anyhow::Result;
use stream_core::Runtime;
use stream_core::mock::{self, Config, Live, Mock};

/// Makes tests of each named `fn(&Runtime) -> anyhow::Result<()>`: `mock::NAME`, and `cuda::NAME`
/// and `cuda::unobserved::NAME`, which are ignored unless `cargo xtask test-gpu` runs them.
///
/// With no observer the hot calls take shorter paths, so each also runs with the checker off. A
/// test that reads findings turns it on for itself; a list that begins with `checked:` has only
/// such.
#[macro_export]
macro_rules! on_both {
    (checked: $($name:ident),+ $(,)?) => {
        mod mock {$(
            #[test]
            fn $name() {
                $crate::harness::on_mock(super::$name);
            }
        )+}
        $crate::on_gpu!($($name),+);
    };
    ($($name:ident),+ $(,)?) => {
        mod mock {$(
            #[test]
            fn $name() {
                $crate::harness::on_mock(super::$name);
                $crate::harness::on_mock(|runtime| $crate::harness::unobserved(runtime, super::$name));
            }
        )+}
        $crate::on_gpu!($($name),+; mod unobserved {$(
            #[test]
            #[ignore = "needs a GPU: cargo xtask test-gpu"]
            fn $name() {
                $crate::harness::on_cuda(|runtime| $crate::harness::unobserved(runtime, super::super::$name));
            }
        )+});
    };
}

/// Like [`on_both`], with only the `cuda::NAME` tests.
#[macro_export]
macro_rules! on_gpu {
    ($($name:ident),+ $(,)? $(; $more:item)?) => {
        mod cuda {$($more)? $(
            #[test]
            #[ignore = "needs a GPU: cargo xtask test-gpu"]
            fn $name() {
                $crate::harness::on_cuda(super::$name);
            }
        )+}
    };
}

/// Runs `test` on the mock under a few seeds, with the checks of [`with_mock`].
pub fn on_mock(test: fn(&Runtime) -> Result<()>) {
    for seed in 0..3 {
        with_mock(&Config::new().seed(seed), |runtime, _| test(runtime));
    }
}

/// Runs `test` with the checker off, unless it turns that on.
pub fn unobserved(runtime: &Runtime, test: impl FnOnce(&Runtime) -> Result<()>) -> Result<()> {
    runtime.set_checking(false);
    let result = test(runtime);
    runtime.set_checking(true);
    result
}

/// Runs `test` on a new mock. It must succeed, leave no finding unread, use no dead handle, and
/// leak nothing once the runtime is dropped.
pub fn with_mock(config: &Config, test: impl FnOnce(&Runtime, &Mock) -> Result<()>) {
    let (runtime, mock) = mock::runtime(config).expect("the configuration is valid");
    if let Err(error) = test(&runtime, &mock) {
        panic!("under seed {}: {error:?}", mock.seed());
    }
    runtime.assert_clean();
    // A kept value may hold the runtime until it is reaped. A faulted device refuses the wait.
    for ordinal in 0..runtime.device_count() {
        _ = runtime.device(ordinal).and_then(|device| device.synchronize());
    }
    drop(runtime);
    assert_eq!(mock.dead_handle_uses(), 0, "a handle was used after it was destroyed");
    assert_eq!(mock.live(), Live::default(), "objects outlived the runtime");
}

/// Runs `test` on CUDA with the checker on. It must succeed, and leave no finding unread and no
/// capture open. The runtime is the process's, so such tests run one at a time.
pub fn on_cuda(test: fn(&Runtime) -> Result<()>) {
    let runtime = Runtime::cuda().unwrap_or_else(|error| panic!("{error}"));
    runtime.set_checking(true);
    if let Err(error) = test(&runtime) {
        panic!("{error:?}");
    }
    runtime.assert_clean();
    runtime.device(0).and_then(|device| device.synchronize()).expect("the device still works");
}

/// The GPU if there is one; otherwise says why not, and gives a mock made from `config`.
pub fn gpu_or_mock(config: &Config) -> Result<(Runtime, Option<Mock>)> {
    match Runtime::cuda() {
        Ok(runtime) => Ok((runtime, None)),
        Err(error) => {
            println!("No GPU: {error}.\nUsing the mock instead.\n");
            let (runtime, mock) = mock::runtime(config)?;
            Ok((runtime, Some(mock)))
        }
    }
}
