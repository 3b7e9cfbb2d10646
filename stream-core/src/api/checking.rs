//! Turning the checker on, reading its findings, and adding observers.

use std::panic::Location;
use std::sync::Arc;

use crate::observe::{Action, Observer, list};
use crate::{AsRegion, Finding, Region, Runtime};

impl Runtime {
    /// Tells `observer` of every operation from now on.
    pub fn add_observer(&self, observer: Arc<dyn Observer>) {
        self.shared().hub.add_observer(observer);
    }

    /// Stops telling `observer`. A call that another thread has begun may still reach it.
    pub fn remove_observer<O: Observer + ?Sized>(&self, observer: &Arc<O>) {
        self.shared().hub.remove_observer(observer);
    }

    /// Turns the checker on or off. It knows nothing of what happened while it was off.
    pub fn set_checking(&self, on: bool) {
        let hub = &self.shared().hub;
        if on { hub.enable_checker(false) } else { hub.disable_checker() }
    }

    /// Takes the checker's findings since the last call. There are none if it is off.
    ///
    /// Findings that nobody takes are printed when the runtime is dropped.
    pub fn findings(&self) -> Vec<Finding> {
        self.shared().hub.take_findings().unwrap_or_default()
    }

    /// Takes the checker's findings, and fails the test if there are any.
    ///
    /// # Panics
    ///
    /// With all of the findings, or if the checker is off.
    #[track_caller]
    pub fn assert_clean(&self) {
        let Some(findings) = self.shared().hub.take_findings() else {
            panic!(
                "the checker is off; call `Runtime::set_checking(true)` or set STREAM_CORE_CHECK=1"
            );
        };
        assert!(findings.is_empty(), "the checker has {}", list(&findings));
    }
}

/// Telling the checker what the host does to memory behind the library's back.
impl Runtime {
    /// Declares that the host reads `memory` now.
    #[track_caller]
    pub fn host_reads(&self, memory: &(impl AsRegion + ?Sized)) {
        self.host_access(&memory.region(), false);
    }

    /// Declares that the host writes `memory` now.
    #[track_caller]
    pub fn host_writes(&self, memory: &(impl AsRegion + ?Sized)) {
        self.host_access(&memory.region(), true);
    }

    #[track_caller]
    fn host_access(&self, region: &Region, write: bool) {
        if let Some(access) = &region.access(write) {
            self.shared().hub.emit(None, Location::caller(), || Action::HostAccess { access });
        }
    }

    /// Declares that another library's `memory` is freed, or handed to a new owner, now. A free in
    /// a stream's order is, to the checker, a write on that stream.
    #[track_caller]
    pub fn host_frees(&self, memory: &(impl AsRegion + ?Sized)) {
        let bytes = &memory.addresses();
        self.shared().hub.emit(None, Location::caller(), || Action::ForeignFreed { bytes });
    }
}
