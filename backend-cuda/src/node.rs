//! Building a graph node by node, and patching the nodes of an executable one.

use std::ffi::c_void;
use std::ptr;

use crate::error::need;
use crate::sys::{
    self, GraphEdgeData, Handle, HostNodeParams, KernelNodeAttrValue, KernelNodeParams, Memcpy3D,
    MemsetNodeParams,
};
use crate::{Context, Copy2d, Driver, Error, ErrorKind, Event, Exec, Graph, Launch, Result};

/// A `CUgraphNode`. It lives as long as its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node(pub usize);

/// What a node does.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum NodeWork<'a> {
    /// Runs a kernel.
    Kernel(Launch<'a>),
    /// Copies memory. Each side is device or pinned memory.
    Copy {
        /// The first byte read.
        from: u64,
        /// The first byte written.
        to: u64,
        /// How many bytes; at least one.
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
        /// How many writes; at least one.
        count: usize,
    },
    /// Runs a host function, as [`Driver::launch_host`] does.
    Host {
        /// The function.
        function: unsafe extern "C" fn(*mut c_void),
        /// Its argument.
        data: *mut c_void,
    },
    /// Runs a clone of a graph, which has no allocation, free or conditional nodes.
    Child(Graph),
    /// Records an event.
    Record(Event),
    /// Only orders other nodes.
    Empty,
}

/// An edge into a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edge {
    /// The node that comes first.
    pub from: Node,
    /// Whether the edge is programmatic: the later kernel may start once the earlier one has run
    /// `griddepcontrol.launch_dependents`, and orders itself with `griddepcontrol.wait`.
    pub overlap: bool,
}

impl Driver {
    /// Creates a graph with no nodes.
    ///
    /// # Safety
    ///
    /// The context is live.
    pub unsafe fn create_graph(&self, context: Context) -> Result<Graph> {
        let api = need(&self.graph_nodes)?;
        // SAFETY: the context is live, and the call only writes its output.
        unsafe {
            let _bound = self.enter(context)?;
            self.output(|graph| api.cuGraphCreate(graph, 0)).map(Graph)
        }
    }

    /// Adds a node that runs after those in `after`. Only a kernel has a priority. A partition's
    /// node belongs to its whole device.
    ///
    /// # Errors
    ///
    /// If the driver refuses the node or an edge. The graph may then hold the node without some of
    /// its edges, so it is fit only to be destroyed.
    ///
    /// # Safety
    ///
    /// The context, the graph and what `work` names are live, and no other thread is using a graph
    /// among them. The edges come from nodes of `graph`. A kernel's arguments are its parameters.
    pub unsafe fn add_node(
        &self,
        context: Context,
        graph: Graph,
        work: &NodeWork<'_>,
        priority: i32,
        after: impl IntoIterator<Item = Edge>,
    ) -> Result<Node> {
        let api = need(&self.graph_nodes)?;
        let (mut plain, mut overlapping) = (Vec::new(), Vec::new());
        for Edge { from, overlap } in after {
            if overlap { &mut overlapping } else { &mut plain }.push(from.0);
        }
        let count = plain.len();
        let after = if count == 0 { ptr::null() } else { plain.as_ptr() };
        let (graph, on, mut node) = (graph.0, context.driver_handle(), 0);
        // SAFETY: the caller vouches for the handles and the work, and `after` has `count` nodes.
        unsafe {
            let _bound = self.enter(context)?;
            let out = &mut node;
            self.check(match *work {
                NodeWork::Kernel(ref launch) => {
                    api.cuGraphAddKernelNode(out, graph, after, count, &kernel(launch))
                }
                NodeWork::Copy { from, to, bytes } => {
                    let copy = Memcpy3D::linear(from, to, bytes);
                    api.cuGraphAddMemcpyNode(out, graph, after, count, &copy, on)
                }
                NodeWork::Copy2d(copy) => self.with_copy_graph(context, copy, |child| {
                    api.cuGraphAddChildGraphNode(out, graph, after, count, child)
                })?,
                NodeWork::Fill { address, pattern, stride, count: writes } => {
                    let fill = memset(address, pattern, stride, writes)?;
                    api.cuGraphAddMemsetNode(out, graph, after, count, &fill, on)
                }
                NodeWork::Host { function, data } => {
                    let call = HostNodeParams { function, data };
                    api.cuGraphAddHostNode(out, graph, after, count, &call)
                }
                NodeWork::Child(child) => {
                    api.cuGraphAddChildGraphNode(out, graph, after, count, child.0)
                }
                NodeWork::Record(event) => need(&self.event_nodes)?
                    .cuGraphAddEventRecordNode(out, graph, after, count, event.0),
                NodeWork::Empty => api.cuGraphAddEmptyNode(out, graph, after, count),
            })?;
            if priority != 0 && matches!(work, NodeWork::Kernel(_)) {
                self.set_priority(node, priority)?;
            }
            for from in overlapping {
                let (api, data) = (need(&self.edge_data)?, GraphEdgeData::programmatic());
                self.check(api.cuGraphAddDependencies(graph, &from, &node, &data, 1))?;
            }
        }
        Ok(Node(node))
    }

    /// Gives one node of an executable graph new work, or returns `false` if the driver cannot.
    /// Pending launches keep what they had, and so does the graph that the node is in.
    ///
    /// # Safety
    ///
    /// As for [`add_node`](Self::add_node). The executable graph is live, no other thread is using
    /// it, and the node is in the live graph from which it was made.
    #[inline]
    pub unsafe fn patch_node(
        &self,
        context: Context,
        exec: Exec,
        node: Node,
        work: &NodeWork<'_>,
    ) -> Result<bool> {
        let Ok(api) = &self.node_patches else { return Ok(false) };
        let (exec, node, on) = (exec.0, node.0, context.driver_handle());
        // SAFETY: the caller vouches for the handles and the work.
        self.check_accepted(unsafe {
            let _bound = self.enter(context)?;
            match *work {
                NodeWork::Kernel(ref launch) => {
                    api.cuGraphExecKernelNodeSetParams(exec, node, &kernel(launch))
                }
                NodeWork::Copy { from, to, bytes } => {
                    let copy = Memcpy3D::linear(from, to, bytes);
                    api.cuGraphExecMemcpyNodeSetParams(exec, node, &copy, on)
                }
                NodeWork::Copy2d(copy) => self.with_copy_graph(context, copy, |child| {
                    api.cuGraphExecChildGraphNodeSetParams(exec, node, child)
                })?,
                NodeWork::Fill { address, pattern, stride, count } => {
                    let fill = memset(address, pattern, stride, count)?;
                    api.cuGraphExecMemsetNodeSetParams(exec, node, &fill, on)
                }
                NodeWork::Host { function, data } => {
                    api.cuGraphExecHostNodeSetParams(exec, node, &HostNodeParams { function, data })
                }
                NodeWork::Child(child) => {
                    api.cuGraphExecChildGraphNodeSetParams(exec, node, child.0)
                }
                NodeWork::Record(event) => {
                    need(&self.event_nodes)?.cuGraphExecEventRecordNodeSetEvent(exec, node, event.0)
                }
                NodeWork::Empty => {
                    let api = need(&self.graph_edits)?;
                    let kind = self.output(|out| api.cuGraphNodeGetType(node, out))?;
                    return Ok(kind == sys::GRAPH_NODE_TYPE_EMPTY);
                }
            }
        })
    }

    /// How many nodes a graph has. A child graph counts as one.
    ///
    /// # Safety
    ///
    /// The graph is live, and no other thread is using it.
    pub unsafe fn count_nodes(&self, graph: Graph) -> Result<usize> {
        let api = need(&self.graph_edits)?;
        self.output(|count| {
            // SAFETY: the graph is live, and with no list the call only writes the count.
            self.on_thread(|| unsafe { api.cuGraphGetNodes(graph.0, ptr::null_mut(), count) })
        })
    }

    /// The nodes that record an event, in a graph and its child graphs, each with that event.
    ///
    /// # Safety
    ///
    /// Both are live, and no other thread is using the graph.
    pub unsafe fn record_nodes(
        &self,
        context: Context,
        graph: Graph,
    ) -> Result<Vec<(Event, Node)>> {
        let (api, mut found) = (need(&self.event_nodes)?, Vec::new());
        // SAFETY: both are live, and only the nodes that have an event are asked for it.
        unsafe {
            let _bound = self.enter(context)?;
            self.for_each_node(graph.0, &mut |node, kind| {
                if kind == sys::GRAPH_NODE_TYPE_EVENT_RECORD {
                    let event = self.output(|out| api.cuGraphEventRecordNodeGetEvent(node, out))?;
                    found.push((Event(event), Node(node)));
                }
                Ok(())
            })?;
        }
        Ok(found)
    }

    /// `node` must be a kernel node of a live graph that no other thread is using.
    pub(crate) unsafe fn set_priority(&self, node: Handle, priority: i32) -> Result<()> {
        const PRIORITY: u32 = sys::KERNEL_NODE_ATTRIBUTE_PRIORITY;
        let (api, value) = (need(&self.graph_edits)?, KernelNodeAttrValue::with_priority(priority));
        // SAFETY: the node is a live kernel node, and the value has the attribute's type.
        self.check(unsafe { api.cuGraphKernelNodeSetAttribute(node, PRIORITY, &value) })
    }
}

#[inline]
fn kernel(launch: &Launch<'_>) -> KernelNodeParams {
    KernelNodeParams {
        function: launch.function.0,
        blocks: launch.blocks,
        threads: launch.threads,
        shared_memory: launch.shared_memory,
        arguments: launch.arguments.as_ptr(),
        extra: ptr::null_mut(),
        kernel: 0,
        context: 0,
    }
}

fn memset(address: u64, pattern: &[u8], stride: usize, count: usize) -> Result<MemsetNodeParams> {
    let (value, element_size) = match *pattern {
        [a] => (a.into(), 1),
        [a, b] => (u16::from_ne_bytes([a, b]).into(), 2),
        [a, b, c, d] => (u32::from_ne_bytes([a, b, c, d]), 4),
        _ => {
            let message = "a pattern is 1, 2 or 4 bytes long";
            return Err(Error::new(ErrorKind::InvalidArgument, "fill", message));
        }
    };
    // A strided fill is a 2D one, with `count` rows of one element.
    let is_dense = stride == pattern.len() || count == 1;
    let (pitch, width, height) = if is_dense { (0, count, 1) } else { (stride, 1, count) };
    Ok(MemsetNodeParams { address, pitch, value, element_size, width, height })
}
