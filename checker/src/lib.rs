//! stream-core's race checker.
//!
//! A [`Checker`] hears of a program as a series of [`Action`]s, and returns [`Finding`]s. It knows
//! nothing of any driver. Applications depend on `stream-core`, which re-exports what they need.
//!
//! # How it works
//!
//! Work is arranged in *chains*, in which each piece is ordered after the one before. An *epoch* is
//! one piece of work: a chain and a position in it, its *tick*.
//!
//! | File | Job |
//! |---|---|
//! | `checker.rs` | Applies each action to the parts below |
//! | `chains.rs`, `clock.rs` | Assign chains to streams; vector clocks over those chains |
//! | `order.rs`, `hosts.rs` | Keep a clock for each stream, event and graph, and for each thread and callback |
//! | `shadow.rs`, `history.rs` | Keep each allocation's accesses that a later one could still race with |
//! | `capture.rs`, `graph.rs` | Check a capture by itself, and sum it up for its launches |
//! | `report.rs` | Collects findings, and counts their repeats |
//! | `compact.rs` | Merges epochs in a periodic *sweep*, which keeps all of this small |
//!
//! # What is guaranteed
//!
//! Two accesses *race* if they share a byte, one of them writes, and the earlier is not ordered
//! before the later.
//!
//! - **No false alarm.** The two sides of a reported race do race, on every byte reported.
//! - **No miss.** An operation is reported, as a new finding or as a repeat, if and only if it
//!   races with an earlier one, however many races those bytes have seen before.
//!
//! Not every racing pair is named. An earlier access is left out only if another is named that
//! races with the same operation on the same byte, and waiting for the named one would also wait
//! for the one left out.
//!
//! A callback declares its accesses only when it runs. By then an access that it races with may
//! have been replaced by a later one that it does not, and that race is missed.
//!
//! # Cost
//!
//! An operation takes logarithmic time for each run of bytes that it touches, and a read skips the
//! runs that an earlier read has been through. Runs merge once no wait can tell their accesses
//! apart, if they share a call site. A write is also compared with each access still stored for its
//! bytes. The rows of a strided access count as one run until other accesses tell them apart.

mod capture;
mod chains;
mod checker;
mod clock;
mod compact;
mod finding;
mod graph;
mod history;
mod hosts;
mod internal;
mod operation;
mod order;
mod report;
mod shadow;
mod side;
#[cfg(test)]
mod tests;

pub use checker::Checker;
pub use finding::{Finding, FindingKind};
pub use internal::{Internal, ResourceId, Task};
pub use operation::{Access, Action, Operation, Scope};
pub use side::Side;
use stream_core_types::{EventId, GraphId, MemoryId, StreamId, StreamKind, thread_token};

/// The keys are the library's own, so a fixed seed is safe, and it makes runs repeat.
type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;

/// Shrinks a map that was once much fuller, since iterating takes time in proportion to capacity.
fn shrink<K: Eq + std::hash::Hash, V>(map: &mut Map<K, V>) {
    map.shrink_to(2 * map.len() + 16);
}
