//! A simulated GPU that answers as the CUDA driver does: the mock backend of `stream-core`.
//!
//! A [`Config`] describes the machine, a [`Driver`] is its driver, and a [`Mock`] is a test's
//! control over it. Each mock is a world of its own, with no global state and no lasting thread.
//!
//! - **Work runs late.** Nothing runs until the host waits or polls, or a stream holds more than
//!   1,024 operations, or the machine 65,536. The calling thread then runs ready work, from any
//!   stream, in a seeded order that can reach every interleaving that streams, events and
//!   durations allow.
//! - **Time is virtual.** A kernel takes exactly its duration, and has its effect at a seeded
//!   moment within it.
//! - **Kernels really run.** One that is [`Interpreted`] runs from its PTX, with every access checked.
//! - **Mistakes show.** Fresh memory holds [`POISON`], addresses and handles are reused at once,
//!   an access to freed memory faults the device, and a wait that cannot end is an error.
//! - **Capture follows recordings** of the real driver, which are kept in `traces/`.
//!
//! ```
//! use std::time::Duration;
//! use stream_core_backend_mock::{Config, Driver};
//!
//! let driver = Driver::new(&Config::new().seed(7))?;
//! let context = driver.open_device(0)?.context;
//! let a = driver.create_stream(context, 0, false)?;
//! let b = driver.create_stream(context, 0, false)?;
//! driver.delay(a, Duration::from_micros(30))?;
//! driver.delay(b, Duration::from_micros(50))?;
//! driver.synchronize_context(context)?;
//! assert_eq!(driver.mock().now(), Duration::from_micros(50));
//! # Ok::<(), stream_core_types::Error>(())
//! ```

mod backend;
mod call;
mod config;
mod control;
mod driver;
mod error;
mod hopper;
mod inject;
mod sim;
mod types;
mod world;

pub use call::{Call, Calls};
pub use config::Config;
pub use control::Mock;
pub use driver::{Driver, Interpreted};
pub use error::Code;
pub use inject::Injection;
pub use types::{GraphNode, Live, NodeKind, POISON};
