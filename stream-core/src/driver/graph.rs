//! Graphs and executable graphs.

use super::Context;
use crate::Result;
use crate::backend::{Captures as _, GraphPriority, RawExec, RawGraph};
use crate::base::Ref;

/// A captured graph that is not instantiated.
pub(crate) struct GraphHandle {
    /// `None` once it was handed to the user.
    pub(super) raw: Option<RawGraph>,
    pub(crate) context: Ref<Context>,
    /// The other contexts that its work runs in.
    pub(super) partitions: Vec<Ref<Context>>,
}

/// An executable graph.
pub(crate) struct ExecHandle {
    pub(super) raw: RawExec,
    pub(crate) priority: GraphPriority,
    context: Ref<Context>,
    partitions: Vec<Ref<Context>>,
}

impl GraphHandle {
    fn raw(&self) -> RawGraph {
        self.raw.expect("only `into_raw` takes the graph")
    }

    /// Makes it keep alive the other contexts that its work runs in.
    pub(crate) fn spanning(mut self, partitions: &[Ref<Context>]) -> Self {
        self.partitions = partitions.to_vec();
        self
    }

    /// Gives up the graph, which the caller must destroy.
    pub(crate) fn into_raw(mut self) -> usize {
        let raw = self.raw();
        self.raw = None;
        raw.0
    }

    pub(crate) fn instantiate(&mut self, priority: GraphPriority) -> Result<ExecHandle> {
        let (context, partitions) = (self.context.clone(), self.partitions.clone());
        // SAFETY: both are live, and `&mut self` excludes other threads.
        let raw = context.driver.relaxed(|backend| unsafe {
            backend.instantiate(context.raw(), self.raw(), priority)
        })?;
        Ok(ExecHandle { raw, priority, context, partitions })
    }

    /// Gives `exec` this graph's arguments, and returns whether the driver could.
    pub(crate) fn update(&mut self, exec: &mut ExecHandle) -> Result<bool> {
        if !exec.context.is(&self.context) {
            return Ok(false);
        }
        for partition in &self.partitions {
            if !exec.partitions.iter().any(|known| known.is(partition)) {
                exec.partitions.push(partition.clone());
            }
        }
        let context = &self.context;
        // SAFETY: all three are live, and the two `&mut` exclude other threads.
        context
            .driver
            .relaxed(|backend| unsafe { backend.update(context.raw(), exec.raw, self.raw()) })
    }
}

impl Drop for GraphHandle {
    fn drop(&mut self) {
        let Some(raw) = self.raw else { return };
        let contexts = (self.context.clone(), std::mem::take(&mut self.partitions));
        self.context.driver.clean_up(move |driver| {
            let _alive = contexts;
            // SAFETY: this was its only owner, and its contexts are alive.
            driver.relaxed(|backend| unsafe { backend.destroy_graph(raw) })
        });
    }
}

impl Drop for ExecHandle {
    fn drop(&mut self) {
        let (raw, contexts) =
            (self.raw, (self.context.clone(), std::mem::take(&mut self.partitions)));
        self.context.driver.clean_up(move |driver| {
            let _alive = contexts;
            // SAFETY: this was its only owner, its contexts are alive, and whoever launched it
            // promised to keep it until the launch was done.
            driver.relaxed(|backend| unsafe { backend.destroy_exec(raw) })
        });
    }
}
