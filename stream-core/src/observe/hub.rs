//! The hook through which every operation is reported to the checker and to observers.

use std::io::Write as _;
use std::panic::Location;

use super::check::Checker;
use super::{Action, EventId, Finding, GraphId, Observer, Operation, Scope};
use crate::Result;
use crate::base::sync::{Arc, AtomicBool, Mutex, Ordering};
use crate::base::thread;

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

/// See [`Hub::enter`].
#[must_use]
pub(crate) struct Entered<'a>(Option<&'a Hub>);

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.inspect(|hub| hub.check(Checker::leave));
    }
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

    /// Reports a wait or a poll by the host. `wait` performs it, and returns whether the work is
    /// done.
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

    /// Tells the checker, if it is on, of something that observers do not see.
    #[inline]
    pub(crate) fn check(&self, tell: impl FnOnce(&mut Checker)) {
        if self.is_active() {
            self.listeners.lock().checker.as_mut().map(tell);
        }
    }

    /// Marks this thread as running `callback` or, with none, as polling, until the result is dropped.
    #[inline]
    pub(crate) fn enter(&self, callback: Option<EventId>) -> Entered<'_> {
        let mut entered = Entered(None);
        self.check(|checker| {
            checker.enter(callback);
            entered.0 = Some(self);
        });
        entered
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
