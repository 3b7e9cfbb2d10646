//! A simulated GPU, for testing stream code with none.
//!
//! Work really runs, but late: when the host waits or polls, and in a seeded order that can be any
//! that the streams allow. Fresh memory is poisoned, time is virtual, and capture follows
//! recordings of the real driver. Kernels run from their PTX, with every access checked.
//! Mocks share no state, so tests run in parallel.
//!
#![doc = include_str!("mock.md")]

use std::fmt::Debug;

pub use backend_mock::{Call, Calls, Config, Injection, Live, Mock, POISON};

use crate::api::Lifetime;
use crate::base::{env, thread};
use crate::{Result, Runtime};

const SEED: &str = "STREAM_CORE_SEED";

impl Runtime {
    /// A new mock with one device, and the checker on. [`mock::runtime`](runtime) configures one.
    pub fn mock() -> Self {
        runtime(&Config::new()).expect("the default configuration is valid").0
    }
}

/// A new mock runtime with the checker on, and the [`Mock`] through which a test controls it.
///
/// # Errors
///
/// If the configuration is invalid.
pub fn runtime(config: &Config) -> Result<(Runtime, Mock)> {
    let backend = backend_mock::Driver::new(config)?;
    let mock = backend.mock();
    Ok((Runtime::open(backend, Lifetime::Handles), mock))
}

/// Runs `test` on a new mock under each of `schedules` seeds.
///
/// ```
/// stream_core::mock::explore(50, |runtime| {
///     let stream = runtime.device(0)?.stream()?;
///     let x = stream.alloc::<u32>(2)?;
///     stream.fork(2, |lanes| (0..2).try_for_each(|i| lanes.get(i)?.fill(&x.slice(i..=i), 7)))?;
///     assert_eq!(stream.download(&x)?, [7, 7]);
///     Ok::<(), stream_core::Error>(())
/// });
/// ```
///
/// # Panics
///
/// If `test` fails or panics, or leaves findings unread, or leaves work queued that then has a
/// finding or a fault. The message has the seed, and with `STREAM_CORE_SEED` set to it in the
/// environment only that schedule runs.
#[track_caller]
pub fn explore<E: Debug>(schedules: u64, test: impl FnMut(&Runtime) -> Result<(), E>) {
    explore_with(&Config::new(), schedules, test);
}

/// [`explore`] on mocks made from `config`, whose seed is replaced.
#[track_caller]
pub fn explore_with<E: Debug>(
    config: &Config,
    schedules: u64,
    mut test: impl FnMut(&Runtime) -> Result<(), E>,
) {
    assert!(schedules > 0, "exploring no schedules would test nothing");
    let seeds = match env::setting(SEED) {
        None => 0..=schedules - 1,
        Some(text) => match text.parse() {
            Ok(seed) => seed..=seed,
            Err(_) => panic!("{SEED} must be a whole number, not {text:?}"),
        },
    };
    for seed in seeds {
        let (runtime, mock) = match runtime(&config.clone().seed(seed)) {
            Ok(opened) => opened,
            Err(error) => panic!("{error}"),
        };
        let mut failures = match thread::contain(|| test(&runtime)) {
            Ok(Ok(())) => run_the_rest(&mock),
            Ok(Err(error)) => vec![format!("it returned {error:?}")],
            Err(panic) => vec![format!("it panicked: {panic}")],
        };
        failures.extend(runtime.findings().iter().map(ToString::to_string));
        let failures = failures.join("\n\n");
        assert!(
            failures.is_empty(),
            "the test failed under seed {seed}; repeat it with {SEED}={seed}\n\n{failures}"
        );
    }
}

/// Runs the work that a test left queued, as a kernel's mistakes show only when it runs. Returns the
/// faults that this work caused.
fn run_the_rest(mock: &Mock) -> Vec<String> {
    let earlier = mock.faults();
    mock.run_until_idle();
    let mut faults = mock.faults();
    faults.retain(|fault| !earlier.contains(fault));
    faults
}
