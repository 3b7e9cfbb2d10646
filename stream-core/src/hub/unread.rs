//! Printing the findings that the program does not take, so that none is lost.
//!
//! They are printed when their runtime is dropped. But the runtimes of CUDA and OpenCL are never
//! dropped, and nor is one in a static, so they are also printed when the process exits. A program
//! on a real device is often ended by a signal instead, so there a timer prints them sooner.

use std::io::{Write as _, stderr};
use std::sync::{LazyLock, Once};
use std::time::Duration;

use super::{Finding, Hub, Listeners};
use crate::base::process::{self, Process};
use crate::base::{Arc, AtomicBool, Mutex, Ordering, WeakList};

/// How long a program on a real device has to take a finding before it is printed.
const GRACE: Duration = Duration::from_secs(1);

/// The hubs that have had a finding.
static AT_EXIT: LazyLock<WeakList<Hub>> = LazyLock::new(WeakList::default);

/// When a finding is printed to standard error.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Printing {
    /// If it is still unread when the runtime is dropped, the checker is turned off, or the process
    /// exits.
    #[default]
    AtEnd,
    /// As `AtEnd`, and also if it is still unread a moment after it was made.
    Soon,
    /// As it is made.
    AtOnce,
}

/// What a hub needs in order to print its unread findings.
#[derive(Default)]
pub(super) struct Printer {
    /// The child of a `fork()` has a copy of the findings, which are for its parent to print.
    process: Process,
    /// Held during a print, so that the process does not exit in the middle of the timer's print.
    print_lock: Mutex<()>,
    is_listed_for_exit: AtomicBool,
    has_timer: AtomicBool,
}

impl Hub {
    /// Sees to it that new findings are printed, now or if they stay unread.
    pub(super) fn print_or_schedule(self: &Arc<Self>, findings: &[Finding], printing: Printing) {
        for finding in findings {
            match printing {
                Printing::AtOnce => _ = writeln!(stderr(), "stream-core: {finding}"),
                Printing::AtEnd => self.print_at_exit(),
                Printing::Soon => {
                    self.print_at_exit();
                    self.print_soon();
                }
            }
        }
    }

    /// Prints the findings that are neither taken nor printed.
    fn print_unread(&self) {
        if !self.printer.process.has_forked() {
            let _printing = self.printer.print_lock.lock();
            let findings = self.listeners.lock().unprinted_findings();
            print(&findings);
        }
    }

    /// Prints what is still unread when the process exits.
    fn print_at_exit(self: &Arc<Self>) {
        extern "C" fn print_all() {
            for hub in AT_EXIT.alive() {
                hub.print_unread();
            }
        }
        static HOOK: Once = Once::new();
        if !self.printer.is_listed_for_exit.swap(true, Ordering::Relaxed) {
            AT_EXIT.add(self);
            HOOK.call_once(|| process::at_exit(print_all));
        }
    }

    /// Prints what is still unread after [`GRACE`], or when a timer that is running ends.
    fn print_soon(self: &Arc<Self>) {
        if self.printer.has_timer.swap(true, Ordering::SeqCst) {
            return;
        }
        let hub = Arc::downgrade(self);
        let timer = std::thread::Builder::new().name("stream-core".into()).spawn(move || {
            std::thread::sleep(GRACE);
            if let Some(hub) = hub.upgrade() {
                // A finding that is too late for this timer then starts the next.
                hub.printer.has_timer.store(false, Ordering::SeqCst);
                hub.print_unread();
            }
        });
        if timer.is_err() {
            self.printer.has_timer.store(false, Ordering::SeqCst);
            self.print_unread();
        }
    }
}

impl Listeners {
    /// The findings that are neither taken nor printed. They count as printed from now on.
    pub(super) fn unprinted_findings(&mut self) -> Vec<Finding> {
        match &mut self.checker {
            Some(checker) if self.printing != Printing::AtOnce => checker.unprinted_findings(),
            _ => Vec::new(),
        }
    }
}

/// Prints the findings, if there are any, to standard error.
pub(super) fn print(findings: &[Finding]) {
    if !findings.is_empty() {
        let text = format!("stream-core: nobody read {}\n", list(findings));
        _ = stderr().write_all(text.as_bytes());
    }
}

/// The count of the findings, and then the text of each.
pub(crate) fn list(findings: &[Finding]) -> String {
    let plural = if findings.len() == 1 { "" } else { "s" };
    let texts: Vec<String> = findings.iter().map(Finding::to_string).collect();
    format!("{} finding{plural}:\n\n{}", findings.len(), texts.join("\n\n"))
}
