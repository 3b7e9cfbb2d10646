//! Noticing `fork()`, and the end of the process. The driver does not work in the child of a fork,
//! yet some of its calls report success.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering};

/// How many forks lie between the first process and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process in which a runtime was opened.
#[derive(Clone, Copy)]
pub(crate) struct Process(u32);

impl Default for Process {
    /// The calling process.
    fn default() -> Self {
        #[cfg(unix)]
        {
            extern "C" fn in_child() {
                FORKS.fetch_add(1, Ordering::Relaxed);
            }
            static HOOK: std::sync::Once = std::sync::Once::new();
            HOOK.call_once(|| {
                // SAFETY: the handler only adds to an atomic, which is async-signal-safe.
                unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
            });
        }
        Self(FORKS.load(Ordering::Relaxed))
    }
}

impl Process {
    /// Whether the calling process is a descendant of the one that `self` stands for.
    #[inline]
    pub(crate) fn has_forked(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// Has `handler` called when `main` returns or `exit` is called.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    unsafe extern "C" {
        fn atexit(handler: extern "C" fn()) -> c_int;
    }
    // SAFETY: every platform's C library has this function, with this signature. It only stores
    // the handler, which is a safe function.
    unsafe { atexit(handler) };
}
