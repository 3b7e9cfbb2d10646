//! Graphs and executable graphs.
//!
//! A [`GraphHandle`] comes from a capture, or is built node by node. Instantiating it gives an
//! [`ExecHandle`], which can be launched, patched, and updated from another graph. Each keeps alive
//! the contexts that its work runs in, until the driver has destroyed it.

use super::Context;
use crate::Result;
use crate::backend::{
    GraphMemory, GraphPriority, NodeEdge, NodeWork, RawEvent, RawExec, RawGraph, RawNode,
};
use crate::base::Arc;

/// A graph that is not instantiated.
pub(crate) struct GraphHandle {
    /// `None` once it was handed to the user.
    pub(super) raw: Option<RawGraph>,
    pub(crate) context: Arc<Context>,
    /// The other contexts that its work runs in.
    pub(super) partitions: Vec<Arc<Context>>,
}

/// What the driver finds in a captured graph. Other libraries' work is seen only in this way.
pub(crate) struct GraphContents {
    pub(crate) memory: GraphMemory,
    /// See [`Captures::fixed_attributes`](crate::backend::Captures::fixed_attributes).
    fixed_attributes: Option<Vec<u32>>,
}

impl GraphContents {
    /// Whether an update from `old` to this graph, if the driver accepts it, changes all that differs.
    pub(crate) fn can_replace(&self, old: &Self) -> bool {
        self.fixed_attributes.is_some() && self.fixed_attributes == old.fixed_attributes
    }
}

/// An executable graph.
pub(crate) struct ExecHandle {
    pub(super) raw: RawExec,
    pub(crate) priority: GraphPriority,
    context: Arc<Context>,
    partitions: Vec<Arc<Context>>,
}

/// Adds a node, with its priority and the edges into it.
pub(crate) type AddNode<'a> = dyn Fn(NodeWork<'_>, i32, &[NodeEdge]) -> Result<RawNode> + 'a;
/// Gives a node new work, and returns whether the driver could.
type PatchNode<'a> = dyn Fn(RawNode, NodeWork<'_>) -> Result<bool> + 'a;

impl ExecHandle {
    /// Keeps alive further contexts that its work runs in.
    pub(crate) fn keep_partitions(&mut self, partitions: &[Arc<Context>]) {
        for partition in partitions {
            if !self.partitions.iter().any(|known| known.is(partition)) {
                self.partitions.push(partition.clone());
            }
        }
    }

    /// A graph with no nodes yet, which may have work in the same contexts as this one.
    pub(crate) fn empty_graph(&self) -> Result<GraphHandle> {
        Ok(GraphHandle::new(&self.context)?.with_partitions(&self.partitions))
    }

    /// Lends `body` a way to give a node new work, which returns whether the driver could.
    ///
    /// # Safety
    ///
    /// Each patch meets the conditions of
    /// [`Captures::patch_node`](crate::backend::Captures::patch_node).
    pub(crate) unsafe fn patch<T>(
        &mut self,
        body: impl FnOnce(&PatchNode<'_>) -> Result<T>,
    ) -> Result<T> {
        let context = self.context.unpartitioned().raw();
        let exec = self.raw;
        self.context.relaxed(|backend| {
            // SAFETY: both are live, `&mut self` excludes other threads, and the mode is relaxed.
            body(&|node, work| unsafe { backend.patch_node(context, exec, node, work) })
        })
    }
}

impl GraphHandle {
    /// A graph with no nodes yet.
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        // SAFETY: the context is live.
        let raw = context.relaxed(|backend| unsafe { backend.create_graph(context.raw()) })?;
        Ok(Self { raw: Some(raw), context: context.clone(), partitions: Vec::new() })
    }

    /// Lends `body` a way to add nodes, each with its priority and the nodes that it follows.
    ///
    /// # Safety
    ///
    /// Each node meets the conditions of [`Captures::add_node`](crate::backend::Captures::add_node).
    pub(crate) unsafe fn build<T>(
        &mut self,
        body: impl FnOnce(&AddNode<'_>) -> Result<T>,
    ) -> Result<T> {
        let context = self.context.unpartitioned().raw();
        let graph = self.raw();
        self.context.relaxed(|backend| {
            // SAFETY: both are live, `&mut self` excludes other threads, and the mode is relaxed.
            body(&|work, priority, after| unsafe {
                backend.add_node(context, graph, work, priority, after)
            })
        })
    }

    pub(crate) fn count_nodes(&mut self) -> Result<usize> {
        // SAFETY: the graph is live, and `&mut self` excludes other threads.
        self.context.relaxed(|backend| unsafe { backend.count_nodes(self.raw()) })
    }

    pub(crate) fn contents(&mut self) -> Result<GraphContents> {
        let context = self.context.raw();
        let graph = self.raw();
        // SAFETY: both are live, and `&mut self` excludes other threads.
        self.context.relaxed(|backend| unsafe {
            Ok(GraphContents {
                memory: backend.graph_memory(context, graph)?,
                fixed_attributes: backend.fixed_attributes(context, graph)?,
            })
        })
    }

    /// Its nodes that record an event, each with that event.
    pub(crate) fn record_nodes(&mut self) -> Result<Vec<(RawEvent, RawNode)>> {
        let context = self.context.unpartitioned().raw();
        // SAFETY: both are live, and `&mut self` excludes other threads.
        self.context.relaxed(|backend| unsafe { backend.record_nodes(context, self.raw()) })
    }

    pub(crate) fn raw(&self) -> RawGraph {
        self.raw.expect("only `into_raw` takes the graph")
    }

    /// Keeps alive the other contexts that its work runs in.
    pub(crate) fn with_partitions(mut self, partitions: &[Arc<Context>]) -> Self {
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
        let context = self.context.clone();
        // SAFETY: both are live, and `&mut self` excludes other threads.
        let raw = context.relaxed(|backend| unsafe {
            backend.instantiate(context.raw(), self.raw(), priority)
        })?;
        Ok(ExecHandle { raw, priority, context, partitions: self.partitions.clone() })
    }

    /// Gives `exec` this graph's arguments, and returns whether the driver could.
    pub(crate) fn update(&mut self, exec: &mut ExecHandle) -> Result<bool> {
        if !exec.context.is(&self.context) {
            return Ok(false);
        }
        exec.keep_partitions(&self.partitions);
        let context = &self.context;
        // SAFETY: all three are live, and the two `&mut` exclude other threads.
        context.relaxed(|backend| unsafe { backend.update(context.raw(), exec.raw, self.raw()) })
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
        let raw = self.raw;
        let contexts = (self.context.clone(), std::mem::take(&mut self.partitions));
        self.context.driver.clean_up(move |driver| {
            let _alive = contexts;
            // SAFETY: this was its only owner, its contexts are alive, and whoever launched it
            // promised to keep it until the launch was done.
            driver.relaxed(|backend| unsafe { backend.destroy_exec(raw) })
        });
    }
}
