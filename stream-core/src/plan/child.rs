//! Child graphs, and telling whether an operation is what it was in the last step.

use std::ops::Range;
use std::panic::Location;
use std::time::Duration;

use crate::backend::{RawArgument, RawKernel};
use crate::base::{Arc, Mutex};
use crate::driver::{GraphContents, GraphHandle};
use crate::memory::{Layout, Use};
use crate::op::{Kind, Op};
use crate::queue::{Kept, Local};
use crate::{Grid, StreamId};

/// An operation that was captured into a graph of its own, because it cannot be made into nodes.
pub(crate) struct Child {
    /// The name of the operation.
    pub(crate) name: String,
    pub(crate) graph: GraphHandle,
    pub(crate) contents: GraphContents,
    /// A later operation with the same fingerprint can use the graph again.
    pub(crate) fingerprint: Option<Fingerprint>,
    pub(crate) closure: Closure,
    /// The serial of the context that it was captured in.
    pub(crate) context: u64,
    /// The values that the operation keeps. The mutex only makes it `Sync`.
    pub(crate) _kept: Mutex<Kept>,
}

/// What a device closure has used, or has so far if it is running.
pub(crate) struct Closure {
    /// The stream that it was called for. The pool's next holder of that has another id.
    pub(crate) stream: StreamId,
    /// The streams' values that it may use.
    pub(crate) locals: Vec<Arc<Local>>,
    /// It has built one of `locals`, so its work may set that up, which a later step must not do again.
    pub(crate) has_set_up: bool,
}

/// All that an operation's work depends on.
#[derive(PartialEq)]
pub(crate) struct Fingerprint {
    name: String,
    location: &'static Location<'static>,
    /// The addresses and the layout of each use, and whether it is written.
    uses: Vec<(Range<u64>, Option<Arc<Layout>>, bool)>,
    duration: Option<Duration>,
    /// A kernel's function, twin and grid.
    kernel: Option<(RawKernel, usize, Grid)>,
    /// A kernel's arguments, or a closure's key.
    bytes: Vec<u8>,
}

impl Fingerprint {
    /// `None` for a closure with no key, which may depend on anything.
    pub(crate) fn of(op: &Op<'_>, location: &'static Location<'static>) -> Option<Self> {
        let (kernel, bytes) = match &op.kind {
            Kind::Kernel(launch) => {
                let bytes = launch.arguments.iter().flat_map(RawArgument::bytes).copied().collect();
                let twin = op.simulation.map_or(0, |twin| twin.twin_id);
                (Some((launch.function.raw, twin, *launch.grid)), bytes)
            }
            Kind::Closure { key, .. } => (None, (*key)?.to_vec()),
            _ => return None,
        };
        let describe = |&Use { region, write, .. }: &Use<'_>| {
            (region.addresses.clone(), region.layout.clone(), write)
        };
        let uses = op.uses.iter().map(describe).collect();
        let duration = op.simulation.map(|simulation| simulation.duration);
        Some(Self { name: op.name.to_owned(), location, uses, duration, kernel, bytes })
    }
}
