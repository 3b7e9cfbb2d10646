//! Whether the library told `tracing` of an injected failure.

use std::cell::Cell;
use std::fmt::Debug;
use std::sync::Once;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

thread_local!(static SEEN: Cell<bool> = const { Cell::new(false) });

/// Runs `body`, and tells whether this thread logged an injected failure meanwhile.
pub(super) fn watch<T>(body: impl FnOnce() -> T) -> (T, bool) {
    // A global one, as `tracing` caches for all threads whether anybody listens to a call site.
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| tracing::subscriber::set_global_default(Watcher).unwrap());
    SEEN.set(false);
    (body(), SEEN.get())
}

struct Watcher;

impl Subscriber for Watcher {
    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &Field, value: &dyn Debug| {
            if format!("{value:?}").contains("injected failure") {
                SEEN.set(true);
            }
        });
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
