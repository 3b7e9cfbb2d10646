//! Graphs that are built node by node.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::sim::{Action, Body, Fill};
use crate::{
    Call, Context, Copy2d, DeviceMemory, Driver, Edge, Event, Exec, Graph, Module, Node, Result,
};

/// A kernel's body. An error or a panic in it faults the device.
pub type KernelBody = dyn Fn(&mut DeviceMemory<'_>) -> Result<(), String> + Send + Sync;

/// What a node does.
#[non_exhaustive]
pub enum NodeWork<'a> {
    /// Runs a kernel that only takes time.
    Delay(Duration),
    /// Runs a kernel.
    Kernel {
        /// Its name, for messages.
        name: &'a str,
        /// How much virtual time it takes.
        duration: Duration,
        /// The module that must be loaded whenever it runs.
        module: Option<Module>,
        /// What it does.
        body: Box<KernelBody>,
    },
    /// Copies memory, as [`Driver::copy`] does.
    Copy {
        /// The first byte read.
        from: u64,
        /// The first byte written.
        to: u64,
        /// How many bytes.
        bytes: usize,
    },
    /// Copies rows, as [`Driver::copy_2d`] does.
    Copy2d(Copy2d),
    /// Writes a pattern, as [`Driver::fill`] does.
    Fill {
        /// The first byte written.
        address: u64,
        /// 1, 2 or 4 bytes.
        pattern: &'a [u8],
        /// The bytes from the start of one write to that of the next.
        stride: usize,
        /// How many writes.
        count: usize,
    },
    /// Runs a host function.
    Host(Arc<dyn Fn() + Send + Sync>),
    /// Runs a clone of a graph that allocates no memory. The clone shares its retained values.
    Child(Graph),
    /// Records an event, as [`Driver::capture_record`] does.
    Record(Event),
    /// Only orders other nodes.
    Empty,
}

impl fmt::Debug for NodeWork<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Delay(duration) => write!(f, "Delay({duration:?})"),
            Self::Kernel { name, .. } => write!(f, "Kernel({name:?})"),
            Self::Copy { from, to, bytes } => write!(f, "Copy({from:#x}, {to:#x}, {bytes})"),
            Self::Copy2d(copy) => copy.fmt(f),
            Self::Fill { address, count, .. } => write!(f, "Fill({address:#x}, {count})"),
            Self::Host(_) => f.write_str("Host"),
            Self::Child(graph) => write!(f, "Child({graph:?})"),
            Self::Record(event) => write!(f, "Record({event:?})"),
            Self::Empty => f.write_str("Empty"),
        }
    }
}

impl Driver {
    /// Creates a graph with no nodes.
    pub fn create_graph(&self, context: Context) -> Result<Graph> {
        self.call(Call::CreateGraph, |state| state.create_graph(context))
    }

    /// Adds a node that runs after those in `after`, which are distinct nodes of the same graph. A
    /// kernel's priority counts as that of the stream on which it could have been captured.
    pub fn add_node(
        &self,
        context: Context,
        graph: Graph,
        work: NodeWork<'_>,
        priority: i32,
        after: &[Edge],
    ) -> Result<Node> {
        // The state only borrows the action, so that a refused one is dropped outside the lock.
        let action = self.action(work);
        self.call(Call::AddNode, |state| {
            state.add_node(context, graph, action.as_ref().map_err(Clone::clone)?, priority, after)
        })
    }

    /// Gives one node of an executable graph new work. Pending launches keep what they had, and so
    /// does the graph that the node is in, which must still be live.
    ///
    /// It changes nothing and returns `false` if the executable graph was not made with that node,
    /// or the work differs in its kind, in a kernel's device or partition, or in the shape of a copy or
    /// a fill that has gaps. A child graph follows the rules of [`update`](Self::update).
    ///
    /// # Safety
    ///
    /// Whoever launches the executable graph from now on meets the duties of the new work.
    pub unsafe fn patch_node(
        &self,
        context: Context,
        exec: Exec,
        node: Node,
        work: NodeWork<'_>,
    ) -> Result<bool> {
        let action = self.action(work);
        self.call(Call::PatchNode, |state| {
            state.patch_node(context, exec, node, action.as_ref().map_err(Clone::clone)?)
        })
    }

    /// How many nodes a graph has. A child graph counts as one.
    pub fn count_nodes(&self, graph: Graph) -> Result<usize> {
        self.call(Call::DescribeGraph, |state| state.count_nodes(graph))
    }

    /// The graph's own nodes that record an event, each with that event.
    pub fn record_nodes(&self, graph: Graph) -> Result<Vec<(Event, Node)>> {
        self.call(Call::DescribeGraph, |state| state.record_nodes(graph))
    }

    fn action(&self, work: NodeWork<'_>) -> Result<Action> {
        Ok(match work {
            NodeWork::Delay(duration) => Action::Kernel { duration, body: None },
            NodeWork::Kernel { name, duration, module, body } => {
                let function = match module {
                    Some(module) => self.while_loaded(module, body)?,
                    None => body,
                };
                let body = Some(Arc::new(Body { name: name.to_owned(), function }));
                Action::Kernel { duration, body }
            }
            NodeWork::Copy { from, to, bytes } => Action::copy(from, to, bytes, None)?,
            NodeWork::Copy2d(copy) => Action::copy_2d(copy)?,
            NodeWork::Fill { address, pattern, stride, count } => {
                Action::Fill(Fill::new(address, pattern, stride, count)?)
            }
            NodeWork::Host(function) => Action::Host(function),
            NodeWork::Child(graph) => self.world.lock().child(graph)?,
            NodeWork::Record(event) => self.world.lock().record_action(event)?,
            NodeWork::Empty => Action::Marker,
        })
    }
}
