//! Where a cache keeps one key's graph, so that an allocation on any thread can take it away.
//!
//! A graph keeps the buffers that its step used, even once the user has dropped them. If memory runs
//! out, each graph that has such a buffer is dropped, and its key's next step builds a new one.

use std::ops::DerefMut;

use super::step::StepGraph;
use crate::base::{Arc, Mutex};
use crate::queue::{Reclaim, RuntimeShared, Shortage};

/// It is empty after a key's eager step, after a step whose graph could not be built, and once its
/// graph has made way.
pub(crate) struct GraphSlot {
    graph: Mutex<Option<StepGraph>>,
}

impl GraphSlot {
    pub(crate) fn new(runtime: &RuntimeShared) -> Arc<Self> {
        let slot = Arc::new(Self { graph: Mutex::new(None) });
        runtime.reclaimable.add(&(slot.clone() as Arc<dyn Reclaim>));
        slot
    }

    /// Takes the graph out until the result is dropped, so that no lock is held while a step runs. Only
    /// the cache calls this, through its `&mut self`.
    pub(crate) fn take(&self) -> impl DerefMut<Target = Option<StepGraph>> {
        let taken = self.graph.lock().take();
        scopeguard::guard(taken, |graph| {
            // A step that failed after it began to launch early has left a mix of itself and the last one.
            if let Some(mut graph) = graph
                && !graph.pieces().is_some_and(|pieces| pieces.is_half_changed)
            {
                *self.graph.lock() = Some(graph);
            }
        })
    }

    /// Asks something of the graph, if there is one.
    pub(crate) fn read<T>(&self, ask: impl FnOnce(&StepGraph) -> T) -> Option<T> {
        self.graph.lock().as_ref().map(ask)
    }
}

impl Reclaim for GraphSlot {
    fn reclaim(&self, shortage: Shortage) -> bool {
        let graph =
            self.graph.lock().take_if(|graph| graph.retained.holds_dropped_memory(shortage));
        graph.is_some()
    }
}
