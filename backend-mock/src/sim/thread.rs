//! What the driver keeps for each host thread.

use std::collections::BTreeMap;

use stream_core_types::{CaptureMode, RawContext, thread_token};

/// A thread's number: never zero, never reused, and readable in a thread-local's destructor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ThreadKey(pub(super) u64);

impl ThreadKey {
    pub(crate) fn current() -> Self {
        Self(thread_token())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Settings {
    pub(crate) mode: CaptureMode,
    pub(crate) context: Option<RawContext>,
}

const INITIAL: Settings = Settings { mode: CaptureMode::Global, context: None };

/// Only threads whose settings are not the initial ones take up room.
#[derive(Default)]
pub(crate) struct Threads(BTreeMap<ThreadKey, Settings>);

impl Threads {
    pub(crate) fn current(&self) -> Settings {
        self.0.get(&ThreadKey::current()).copied().unwrap_or(INITIAL)
    }

    /// Changes this thread's settings, and returns the earlier ones.
    pub(crate) fn change(&mut self, change: impl FnOnce(&mut Settings)) -> Settings {
        let before = self.current();
        let mut after = before;
        change(&mut after);
        if after == INITIAL {
            self.0.remove(&ThreadKey::current());
        } else {
            self.0.insert(ThreadKey::current(), after);
        }
        before
    }
}
