//! Watching what a runtime does: the checker, and observers of your own.
//!
//! Every operation passes one hook, which costs one branch when nobody listens. So observers work
//! on every backend.
//!
//! The checker finds races between declared accesses from the order that the program asks for, not
//! from what happened to run when. It is on for the mock. On a GPU, turn it on with
//! [`Runtime::set_checking`] or with `STREAM_CORE_CHECK=1`. It sees only what goes through this
//! library: order made with raw handles is unknown to it.
//!
//! ```
//! # #[cfg(feature = "mock")] {
//! # let runtime = stream_core::Runtime::mock();
//! # let device = runtime.device(0)?;
//! let (a, b) = (device.stream()?, device.stream()?);
//! let x = a.alloc::<f32>(8)?;
//! a.work("produce").writes(&x).submit()?;
//! b.work("consume").reads(&x).submit()?; // `b.wait_stream(&a)` is missing.
//! assert_eq!(runtime.findings()[0].kind(), stream_core::FindingKind::ReadAfterWrite);
//! # }
//! # Ok::<(), stream_core::Error>(())
//! ```

mod check;
mod hub;
mod operation;
mod timeline;

use std::sync::Arc;

pub use check::{Finding, FindingKind, Side};
pub(crate) use hub::{Hub, Milestone};
pub use operation::{Access, Action, EventId, GraphId, MemoryId, Operation, Scope};
pub use timeline::Timeline;

use crate::Runtime;

/// Is told of every operation of a runtime. See [`Runtime::add_observer`].
pub trait Observer: Send + Sync + 'static {
    /// Called on the thread that makes the operation, which may be in a destructor or a host
    /// callback, and in the middle of an operation. So it should be quick, and must not call the
    /// library. A panic is caught and logged.
    fn observe(&self, operation: &Operation<'_>);
}

impl Runtime {
    /// Tells `observer` of every operation from now on.
    pub fn add_observer(&self, observer: Arc<dyn Observer>) {
        self.engine().hub.add_observer(observer);
    }

    /// Stops telling `observer`. A call that another thread has begun may still reach it.
    pub fn remove_observer<O: Observer + ?Sized>(&self, observer: &Arc<O>) {
        self.engine().hub.remove_observer(observer);
    }

    /// Turns the checker on or off. It knows nothing of what happened while it was off.
    pub fn set_checking(&self, on: bool) {
        let hub = &self.engine().hub;
        if on { hub.enable_checker(false) } else { hub.disable_checker() }
    }

    /// Takes the checker's findings since the last call. There are none if it is off.
    ///
    /// Findings that nobody takes are printed when the runtime is dropped.
    pub fn findings(&self) -> Vec<Finding> {
        self.engine().hub.take_findings().unwrap_or_default()
    }

    /// Takes the checker's findings, and fails the test if there are any.
    ///
    /// # Panics
    ///
    /// With all of the findings, or if the checker is off.
    #[track_caller]
    pub fn assert_clean(&self) {
        let Some(findings) = self.engine().hub.take_findings() else {
            panic!(
                "the checker is off; call `Runtime::set_checking(true)` or set STREAM_CORE_CHECK=1"
            );
        };
        assert!(findings.is_empty(), "the checker has {}", list(&findings));
    }
}

fn list(findings: &[Finding]) -> String {
    let plural = if findings.len() == 1 { "" } else { "s" };
    let texts: Vec<String> = findings.iter().map(Finding::to_string).collect();
    format!("{} finding{plural}:\n\n{}", findings.len(), texts.join("\n\n"))
}
