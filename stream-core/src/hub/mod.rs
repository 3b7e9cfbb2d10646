//! The hook through which every operation is reported to the checker and to observers.

mod unread;

use std::panic::Location;

pub(crate) use stream_core_checker::{
    Access, Action, Internal, Operation, ResourceId, Scope, Task,
};
use stream_core_checker::{Checker, Finding};
pub(crate) use stream_core_types::{EventId, GraphId, MemoryId};

use self::unread::Printer;
pub(crate) use self::unread::{Printing, list};
use crate::Result;
use crate::base::sync::{Arc, AtomicBool, Mutex, Ordering};
use crate::base::{Call, log, thread};

/// Receives every operation of a runtime. See
/// [`Runtime::add_observer`](crate::Runtime::add_observer).
pub trait Observer: Send + Sync + 'static {
    /// Called on the thread that makes the operation, which may be in a destructor or a host
    /// callback, and in the middle of an operation. So it should be quick, and must not call the
    /// library. A panic is caught and logged.
    fn observe(&self, operation: &Operation<'_>);
}

/// Passes a runtime's operations to its listeners. With none, an operation costs one branch.
#[derive(Default)]
pub(crate) struct Hub {
    /// Whether there is a checker or an observer.
    is_active: AtomicBool,
    listeners: Mutex<Listeners>,
    printer: Printer,
}

#[derive(Default)]
struct Listeners {
    checker: Option<Checker>,
    printing: Printing,
    /// Observers are called with no lock held, so a change replaces the whole list.
    observers: Arc<[Arc<dyn Observer>]>,
}

fn tell(observers: &[Arc<dyn Observer>], operation: &Operation<'_>) {
    for observer in observers {
        if let Err(panic) = thread::contain(|| observer.observe(operation)) {
            log::error(format_args!("an observer panicked: {panic}"));
        }
    }
}

impl Hub {
    pub(crate) fn is_active(&self) -> bool {
        self.is_active.load(Ordering::Relaxed)
    }

    /// Reports an action of the user's call at `location`. `capture` is that of the action's stream.
    pub(crate) fn emit<'a, A: Into<Action<'a>>>(
        self: &Arc<Self>,
        capture: Option<GraphId>,
        location: &'static Location<'static>,
        action: impl FnOnce() -> A,
    ) {
        if self.is_active() {
            self.deliver(&Operation::new(action().into(), capture, location));
        }
    }

    /// Reports an internal action that is not captured, and that no finding could name.
    pub(crate) fn emit_internal(self: &Arc<Self>, action: Internal<'_>) {
        self.emit(None, Location::caller(), || action);
    }

    fn deliver(self: &Arc<Self>, operation: &Operation<'_>) {
        let mut listeners = self.listeners.lock();
        let findings = match &mut listeners.checker {
            Some(checker) => checker.observe(operation),
            None => Vec::new(),
        };
        let is_internal = matches!(operation.action, Action::Internal(_));
        if is_internal && findings.is_empty() {
            return;
        }
        let printing = listeners.printing;
        let observers = listeners.observers.clone();
        drop(listeners);

        self.print_or_schedule(&findings, printing);
        if !is_internal {
            tell(&observers, operation);
        }
        for finding in &findings {
            let found = Action::Found { finding };
            tell(&observers, &Operation::new(found, operation.capture, operation.location));
        }
    }

    /// Reports a wait or a poll by the host. `wait` performs it, and returns whether the work is
    /// done. Its error names the user's call.
    pub(crate) fn host_waits(
        self: &Arc<Self>,
        scopes: &[Scope],
        Call { op, location }: Call,
        wait: impl FnOnce() -> Result<bool>,
    ) -> Result<bool> {
        let wait = || wait().map_err(|error| error.during(op));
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

    /// Reports that this thread has seen the device reach `event`.
    pub(crate) fn host_reached(
        self: &Arc<Self>,
        event: EventId,
        location: &'static Location<'static>,
    ) {
        _ = self.host_waits(&[Scope::Event(event)], Call { op: "await", location }, || Ok(true));
    }

    /// Reports that this thread is doing `task`, until the result is dropped.
    #[must_use]
    pub(crate) fn begin_task(self: &Arc<Self>, task: Task) -> impl Sized + '_ {
        self.emit_internal(Internal::TaskBegan(task));
        scopeguard::guard(self, |hub| hub.emit_internal(Internal::TaskEnded))
    }

    /// Changes the listeners, and then works out whether any are left.
    fn change<R>(&self, change: impl FnOnce(&mut Listeners) -> R) -> R {
        let mut listeners = self.listeners.lock();
        let result = change(&mut listeners);
        let is_active = listeners.checker.is_some() || !listeners.observers.is_empty();
        self.is_active.store(is_active, Ordering::Relaxed);
        result
    }

    /// Prints the findings that are unread at the moment of a change to the listeners.
    fn print_unread_and_change(&self, change: impl FnOnce(&mut Listeners)) {
        let findings = self.change(|listeners| {
            let findings = listeners.unprinted_findings();
            change(listeners);
            findings
        });
        unread::print(&findings);
    }

    pub(crate) fn add_observer(&self, observer: Arc<dyn Observer>) {
        self.edit_observers(|observers| observers.push(observer));
    }

    pub(crate) fn remove_observer<O: Observer + ?Sized>(&self, observer: &Arc<O>) {
        self.edit_observers(|observers| {
            observers.retain(|known| !std::ptr::addr_eq(Arc::as_ptr(known), Arc::as_ptr(observer)));
        });
    }

    /// Replaces the list of observers with what `edit` makes of it.
    fn edit_observers(&self, edit: impl FnOnce(&mut Vec<Arc<dyn Observer>>)) {
        // The old list is dropped outside the lock, as it may hold an observer's last reference.
        let _old = self.change(|listeners| {
            let mut observers = listeners.observers.to_vec();
            edit(&mut observers);
            std::mem::replace(&mut listeners.observers, observers.into())
        });
    }

    pub(crate) fn enable_checker(&self) {
        self.change(|listeners| _ = listeners.checker.get_or_insert_default());
    }

    /// Turns the checker off, and prints the findings that are unread.
    pub(crate) fn disable_checker(&self) {
        self.print_unread_and_change(|listeners| listeners.checker = None);
    }

    /// Sets the checker's mode, if it is on.
    pub(crate) fn set_strict(&self, strict: bool) {
        if let Some(checker) = &mut self.listeners.lock().checker {
            checker.set_strict(strict);
        }
    }

    /// Takes the unread findings. It returns `None` if the checker is off.
    pub(crate) fn take_findings(&self) -> Option<Vec<Finding>> {
        self.listeners.lock().checker.as_mut().map(Checker::take_findings)
    }

    /// Sets when later findings are printed. Those that are unread so far are printed now.
    pub(crate) fn set_printing(&self, printing: Printing) {
        self.print_unread_and_change(|listeners| listeners.printing = printing);
    }
}
