//! The one hook that every operation passes.

use std::io::Write as _;
use std::panic::Location;

use super::check::Checker;
use super::{Action, EventId, Finding, GraphId, Observer, Operation, Scope};
use crate::engine::Engine;
use crate::shared::Ref;
use crate::sync::{Arc, AtomicBool, Mutex, Ordering};
use crate::{Result, StreamId, thread};

#[derive(Default)]
pub(crate) struct Hub {
    active: AtomicBool,
    listeners: Mutex<Listeners>,
}

#[derive(Default)]
struct Listeners {
    checker: Option<Checker>,
    /// Whether findings are printed as they are made.
    print: bool,
    observers: Option<Arc<[Arc<dyn Observer>]>>,
}

impl Hub {
    #[inline]
    pub(crate) fn is_active(&self) -> bool {
        self.active.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn emit<'a>(
        &self,
        capture: Option<GraphId>,
        location: &'static Location<'static>,
        action: impl FnOnce() -> Action<'a>,
    ) {
        if self.is_active() {
            self.deliver(&Operation { action: action(), capture, location });
        }
    }

    #[cold]
    fn deliver(&self, operation: &Operation<'_>) {
        let mut listeners = self.listeners.lock();
        let findings = listeners.checker.as_mut().map(|c| c.observe(operation)).unwrap_or_default();
        let (print, observers) = (listeners.print, listeners.observers.clone());
        drop(listeners);
        let tell = |operation: &Operation<'_>| {
            for observer in observers.iter().flat_map(|all| all.iter()) {
                if let Err(panic) = thread::contain(|| observer.observe(operation)) {
                    tracing::error!(panic, "an observer panicked");
                }
            }
        };
        tell(operation);
        for finding in &findings {
            if print {
                _ = writeln!(std::io::stderr(), "stream-core: {finding}");
            }
            tell(&Operation { action: Action::Found { finding }, ..*operation });
        }
    }

    /// Reports a wait or a poll by the host. `wait` says whether the work is done.
    #[inline]
    pub(crate) fn host_waits(
        &self,
        scopes: &[Scope],
        location: &'static Location<'static>,
        wait: impl FnOnce() -> Result<bool>,
    ) -> Result<bool> {
        if !self.is_active() {
            return wait();
        }
        for &scope in scopes {
            self.emit(None, location, || Action::Synchronizing { scope });
        }
        let result = wait();
        let done = matches!(result, Ok(true));
        for &scope in scopes.iter().rev() {
            self.emit(None, location, || Action::Synchronized { scope, done });
        }
        result
    }

    fn change<R>(&self, change: impl FnOnce(&mut Listeners) -> R) -> R {
        let mut listeners = self.listeners.lock();
        let result = change(&mut listeners);
        let active = listeners.checker.is_some() || listeners.observers.is_some();
        self.active.store(active, Ordering::Relaxed);
        result
    }

    pub(crate) fn add_observer(&self, observer: Arc<dyn Observer>) {
        self.edit_observers(|all| all.push(observer));
    }

    pub(crate) fn remove_observer<O: Observer + ?Sized>(&self, observer: &Arc<O>) {
        let same = |known: &Arc<dyn Observer>| {
            std::ptr::addr_eq(Arc::as_ptr(known), Arc::as_ptr(observer))
        };
        self.edit_observers(|all| all.retain(|known| !same(known)));
    }

    /// Replaces the list of observers with what `edit` makes of it.
    fn edit_observers(&self, edit: impl FnOnce(&mut Vec<Arc<dyn Observer>>)) {
        // The old list is dropped outside the lock, as it may hold an observer's last reference.
        let _old = self.change(|listeners| {
            let mut all = listeners.observers.as_deref().unwrap_or_default().to_vec();
            edit(&mut all);
            std::mem::replace(&mut listeners.observers, (!all.is_empty()).then(|| all.into()))
        });
    }

    pub(crate) fn enable_checker(&self, print: bool) {
        self.change(|listeners| {
            listeners.checker.get_or_insert_default();
            listeners.print |= print;
        });
    }

    pub(crate) fn disable_checker(&self) {
        self.report_unread();
        self.change(|listeners| listeners.checker = None);
    }

    /// `None` if the checker is off.
    pub(crate) fn take_findings(&self) -> Option<Vec<Finding>> {
        self.listeners.lock().checker.as_mut().map(Checker::take_findings)
    }

    pub(crate) fn report_unread(&self) {
        let findings = self.take_findings().unwrap_or_default();
        if !findings.is_empty() && !self.listeners.lock().print {
            let mut stderr = std::io::stderr().lock();
            _ = writeln!(stderr, "stream-core: nobody read {}", super::list(&findings));
        }
    }
}

/// A point in a stream, as observers know it, for where the library itself waits on a fence for
/// the user: a future, a pinned buffer, a callback.
pub(crate) struct Milestone {
    engine: Ref<Engine>,
    event: EventId,
}

impl Milestone {
    /// `None` if nobody listens.
    pub(crate) fn record(
        engine: &Ref<Engine>,
        stream: StreamId,
        location: &'static Location<'static>,
    ) -> Option<Arc<Self>> {
        engine.hub.is_active().then(|| {
            let event = EventId(thread::serial());
            engine.hub.emit(None, location, || Action::EventCreated { event });
            engine.hub.emit(None, location, || Action::Record { stream, event });
            Arc::new(Self { engine: engine.clone(), event })
        })
    }

    /// The library has made `stream` wait for it, on the user's behalf.
    pub(crate) fn precedes(&self, stream: StreamId, location: &'static Location<'static>) {
        self.engine.hub.emit(None, location, || Action::Wait { stream, event: self.event });
    }

    /// The host knows that the stream has reached it.
    pub(crate) fn reached(&self, location: &'static Location<'static>) {
        _ = self.engine.hub.host_waits(&[Scope::Event(self.event)], location, || Ok(true));
    }
}

impl Drop for Milestone {
    fn drop(&mut self) {
        if !self.engine.process.has_forked() {
            let action = || Action::EventDropped { event: self.event };
            self.engine.hub.emit(None, Location::caller(), action);
        }
    }
}
