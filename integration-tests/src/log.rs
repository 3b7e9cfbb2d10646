//! What the library tells `tracing`.

use std::cell::RefCell;
use std::fmt::Debug;
use std::sync::Once;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

thread_local!(static LOG: RefCell<Option<Vec<String>>> = const { RefCell::new(None) });

/// Runs `body`, and also returns each event that this thread logged meanwhile, as its level and
/// its fields.
pub fn logged<T>(body: impl FnOnce() -> T) -> (T, Vec<String>) {
    // A global one, as `tracing` caches for all threads whether anybody listens to a call site.
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| tracing::subscriber::set_global_default(Watcher).unwrap());
    LOG.set(Some(Vec::new()));
    (body(), LOG.take().unwrap_or_default())
}

struct Watcher;

impl Subscriber for Watcher {
    fn event(&self, event: &Event<'_>) {
        let mut line = event.metadata().level().to_string();
        event.record(&mut |_: &Field, value: &dyn Debug| line += &format!(" {value:?}"));
        // A thread may log while its local values are destroyed.
        _ = LOG.try_with(|log| log.borrow_mut().as_mut().map(|log| log.push(line)));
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
