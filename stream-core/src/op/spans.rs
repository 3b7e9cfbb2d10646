//! Where each operation lies in a graph, for a timeline that sees inside it.
//!
//! A capture gets a timed event before and after each operation. A plan only notes the operation's
//! nodes, and is given its events when its graph is built.

use std::panic::Location;

use stream_core_trace::GraphSpan;

use super::Op;
use crate::driver::EventHandle;
use crate::hub::Access;

#[derive(Default)]
pub(crate) struct Spans {
    pub(crate) all: Vec<GraphSpan>,
    pub(crate) events: Vec<EventHandle>,
}

impl Spans {
    pub(crate) fn add(
        &mut self,
        op: &Op<'_>,
        location: &'static Location<'static>,
        bounds: [usize; 2],
    ) {
        let named = Access::named(op.uses.iter().flat_map(|used| used.accesses()));
        self.all.push(GraphSpan { name: op.name.into(), named, location, bounds });
    }
}
