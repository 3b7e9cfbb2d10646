//! Running one test on every backend.

use anyhow::Result;
use stream_core::Runtime;
use stream_core::mock::{self, Config, Live, Mock};

/// Makes each named `fn(&Runtime) -> anyhow::Result<()>` two tests: `mock::NAME`, and `cuda::NAME`,
/// which is ignored unless `cargo xtask test-gpu` runs it.
#[macro_export]
macro_rules! on_both {
    ($($name:ident),+ $(,)?) => {
        mod mock {$(
            #[test]
            fn $name() {
                $crate::harness::on_mock(super::$name);
            }
        )+}
        $crate::on_gpu!($($name),+);
    };
}

/// Like [`on_both`], with only the `cuda::NAME` tests.
#[macro_export]
macro_rules! on_gpu {
    ($($name:ident),+ $(,)?) => {
        mod cuda {$(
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

/// Runs `test` on a new mock. It must succeed, leave no finding unread, use no dead handle, and leak
/// nothing once the runtime is dropped.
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
