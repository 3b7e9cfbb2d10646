//! Noticing `fork()`. The driver does not work in the child, yet some of its calls report success.

use std::sync::atomic::{AtomicU32, Ordering};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process in which a runtime was opened.
#[derive(Clone, Copy)]
pub(crate) struct Process(u32);

impl Process {
    pub(crate) fn current() -> Self {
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

    /// Whether this is a child of that process.
    #[inline]
    pub(crate) fn has_forked(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}
