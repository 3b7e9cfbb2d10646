//! Watching what a runtime does.

mod check;
mod operation;

pub use check::{Finding, FindingKind, Side};
pub use operation::{Access, Action, EventId, GraphId, MemoryId, Operation, Scope};

/// Is told of every operation of a runtime.
pub trait Observer: Send + Sync + 'static {
    /// Called on the thread that makes the operation.
    fn observe(&self, operation: &Operation<'_>);
}
