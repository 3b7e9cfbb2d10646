//! Captures, graphs and executable graphs.

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;

use stream_core_types::{
    CaptureMode, CaptureStatus, Captures, Error, ErrorKind, GraphMemory, GraphPriority, HostFn,
    NodeEdge, NodeWork, RawContext, RawEvent, RawExec, RawGraph, RawNode, RawStream, Result,
};

use crate::Driver;
use crate::capture::{not_active, raw_mode, wrong_capture_state};
use crate::error::need;
use crate::handles::Context;
use crate::kernel::{argument_pointers, launch_attributes};
use crate::node::{kernel_params, memset, not_compiled};
use crate::sys::{
    self, GraphEdgeData, GraphExecUpdateResultInfo, HostNodeParams, LaunchAttribute,
    MemAllocNodeParams, Memcpy3D,
};

impl Captures for Driver {
    /// If the driver cannot, nothing changes and the answer is the mode that threads start in.
    fn exchange_capture_mode(&self, mode: CaptureMode) -> CaptureMode {
        self.try_exchange_capture_mode(mode).unwrap_or(CaptureMode::Global)
    }

    unsafe fn capture_status(&self, stream: RawStream) -> Result<(CaptureStatus, u64)> {
        let mut status = 0;
        let mut id = 0;
        // SAFETY: the stream is live, and the call only writes its outputs.
        self.check(unsafe {
            self.on_stream(stream, || {
                let id = Some(&mut id);
                self.api.cuStreamGetCaptureInfo(stream.handle, &mut status, id, None, None, None)
            })
        }?)?;
        Ok(match status {
            sys::STREAM_CAPTURE_STATUS_NONE => (CaptureStatus::None, 0),
            sys::STREAM_CAPTURE_STATUS_ACTIVE => (CaptureStatus::Active, id),
            _ => (CaptureStatus::Invalidated, 0),
        })
    }

    unsafe fn begin_capture(&self, stream: RawStream, mode: CaptureMode) -> Result<()> {
        // SAFETY: the stream is live.
        self.check(unsafe {
            let _bound = self.enter(stream.context)?;
            self.api.cuStreamBeginCapture(stream.handle, raw_mode(mode))
        })
        .map_err(wrong_capture_state)
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        const END: &str = "cuStreamEndCapture";
        let mut graph = 0;
        // SAFETY: the stream is live, and a graph that the driver returns is owned by this call.
        unsafe {
            let _bound = self.enter(stream.context)?;
            if let Err(error) = self.check(self.api.cuStreamEndCapture(stream.handle, &mut graph)) {
                if graph != 0 {
                    let _ = self.api.cuGraphDestroy(graph);
                }
                return Err(wrong_capture_state(error));
            }
        }
        if graph == 0 {
            return Err(Error::new(ErrorKind::CaptureFailed, END, "there is no graph"));
        }
        Ok(RawGraph(graph))
    }

    /// If this fails, the value is dropped.
    unsafe fn retain_in_capture(
        &self,
        stream: RawStream,
        value: Box<dyn Any + Send>,
    ) -> Result<()> {
        unsafe extern "C" fn release(data: *mut c_void) {
            // SAFETY: it is the box made below, and this runs once for each.
            drop(unsafe { Box::from_raw(data.cast::<Box<dyn Any + Send>>()) });
        }

        // SAFETY: the stream is live and its capture's graph outlasts this call. The box belongs
        // to the user object once that exists, and the object's one reference is moved or released.
        unsafe {
            let _bound = self.enter(stream.context)?;
            let (status, graph) = self.captured_graph(stream)?;
            if status != sys::STREAM_CAPTURE_STATUS_ACTIVE {
                return Err(not_active(status));
            }

            let data = Box::into_raw(Box::new(value)).cast();
            let flags = sys::USER_OBJECT_NO_DESTRUCTOR_SYNC;
            let mut object = 0;
            let created = self.api.cuUserObjectCreate(&mut object, data, release, 1, flags);
            if let Err(error) = self.check(created) {
                release(data);
                return Err(error);
            }
            let flags = sys::GRAPH_USER_OBJECT_MOVE;
            let retained = self.check(self.api.cuGraphRetainUserObject(graph, object, 1, flags));
            if retained.is_err() {
                let _ = self.api.cuUserObjectRelease(object, 1);
            }
            retained
        }
    }

    unsafe fn capture_record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        // SAFETY: both are live.
        self.check(unsafe {
            self.on_stream(stream, move || {
                self.api.cuEventRecordWithFlags(event.0, stream.handle, sys::EVENT_RECORD_EXTERNAL)
            })
        }?)
    }

    /// Those of child graphs are listed too.
    unsafe fn record_nodes(
        &self,
        context: RawContext,
        graph: RawGraph,
    ) -> Result<Vec<(RawEvent, RawNode)>> {
        let mut found = Vec::new();
        // SAFETY: both are live, and only the nodes that have an event are asked for it.
        unsafe {
            let _bound = self.enter(context)?;
            self.for_each_node(graph.0, &mut |node, kind| {
                if kind == sys::GRAPH_NODE_TYPE_EVENT_RECORD {
                    let event =
                        self.output(|out| self.api.cuGraphEventRecordNodeGetEvent(node, out))?;
                    found.push((RawEvent(event), RawNode(node)));
                }
                Ok(())
            })?;
        }
        Ok(found)
    }

    unsafe fn create_graph(&self, context: RawContext) -> Result<RawGraph> {
        // SAFETY: the context is live, and the call only writes its output.
        unsafe {
            let _bound = self.enter(context)?;
            self.output(|graph| self.api.cuGraphCreate(graph, 0)).map(RawGraph)
        }
    }

    /// A partition's node belongs to its whole device. A child graph has no allocation, free or
    /// conditional nodes.
    ///
    /// An edge that overlaps is a programmatic one: the later kernel may start once the earlier one
    /// has run `griddepcontrol.launch_dependents`, and orders itself with `griddepcontrol.wait`.
    unsafe fn add_node(
        &self,
        context: RawContext,
        graph: RawGraph,
        work: NodeWork<'_>,
        priority: i32,
        after: &[NodeEdge],
    ) -> Result<RawNode> {
        let mut plain = Vec::new();
        let mut overlapping = Vec::new();
        for edge in after {
            let list = if edge.overlap { &mut overlapping } else { &mut plain };
            list.push(edge.from.0);
        }
        let count = plain.len();
        let after = if count == 0 { ptr::null() } else { plain.as_ptr() };
        let graph = graph.0;
        let mut node = 0;
        // SAFETY: the caller vouches for the handles and the work, and `after` has `count` nodes.
        unsafe {
            let _bound = self.enter(context)?;
            let on = Context::of(context).bound;
            let out = &mut node;
            self.check(match work {
                NodeWork::Kernel(ref launch) => {
                    let arguments = argument_pointers(launch);
                    let kernel = kernel_params(launch, &arguments);
                    self.api.cuGraphAddKernelNode(out, graph, after, count, &kernel)
                }
                NodeWork::Copy { from, to, bytes } => {
                    let copy = Memcpy3D::linear(from, to, bytes);
                    self.api.cuGraphAddMemcpyNode(out, graph, after, count, &copy, on)
                }
                NodeWork::Copy2d(copy) => self.with_copy_graph(context, copy, |child| {
                    self.api.cuGraphAddChildGraphNode(out, graph, after, count, child)
                })?,
                NodeWork::Fill { address, pattern, stride, count: writes } => {
                    let fill = memset(address, pattern, stride, writes)?;
                    self.api.cuGraphAddMemsetNode(out, graph, after, count, &fill, on)
                }
                NodeWork::Host(HostFn { function, data }) => {
                    let call = HostNodeParams { function, data };
                    self.api.cuGraphAddHostNode(out, graph, after, count, &call)
                }
                NodeWork::Child(child) => {
                    self.api.cuGraphAddChildGraphNode(out, graph, after, count, child.0)
                }
                NodeWork::Record(event) => {
                    self.api.cuGraphAddEventRecordNode(out, graph, after, count, event.0)
                }
                NodeWork::Empty => self.api.cuGraphAddEmptyNode(out, graph, after, count),
                _ => return Err(not_compiled()),
            })?;
            if let NodeWork::Kernel(launch) = &work {
                for LaunchAttribute { id, value } in launch_attributes(&launch.grid) {
                    self.check(self.api.cuGraphKernelNodeSetAttribute(node, id, &value))?;
                }
                if priority != 0 {
                    self.set_priority(node, sys::flip_priority(priority))?;
                }
            }
            for from in overlapping {
                let api = need(&self.edge_data)?;
                let data = GraphEdgeData::programmatic();
                self.check(api.cuGraphAddDependencies(graph, &from, &node, &data, 1))?;
            }
        }
        Ok(RawNode(node))
    }

    /// A kernel's node keeps its cluster shape, and stays cooperative or not.
    unsafe fn patch_node(
        &self,
        context: RawContext,
        exec: RawExec,
        node: RawNode,
        work: NodeWork<'_>,
    ) -> Result<bool> {
        let exec = exec.0;
        let node = node.0;
        // SAFETY: the caller vouches for the handles and the work.
        self.check_accepted(unsafe {
            let _bound = self.enter(context)?;
            let on = Context::of(context).bound;
            match work {
                NodeWork::Kernel(ref launch) => {
                    let arguments = argument_pointers(launch);
                    let kernel = kernel_params(launch, &arguments);
                    self.api.cuGraphExecKernelNodeSetParams(exec, node, &kernel)
                }
                NodeWork::Copy { from, to, bytes } => {
                    let copy = Memcpy3D::linear(from, to, bytes);
                    self.api.cuGraphExecMemcpyNodeSetParams(exec, node, &copy, on)
                }
                NodeWork::Copy2d(copy) => self.with_copy_graph(context, copy, |child| {
                    self.api.cuGraphExecChildGraphNodeSetParams(exec, node, child)
                })?,
                NodeWork::Fill { address, pattern, stride, count } => {
                    let fill = memset(address, pattern, stride, count)?;
                    self.api.cuGraphExecMemsetNodeSetParams(exec, node, &fill, on)
                }
                NodeWork::Host(HostFn { function, data }) => self.api.cuGraphExecHostNodeSetParams(
                    exec,
                    node,
                    &HostNodeParams { function, data },
                ),
                NodeWork::Child(child) => {
                    self.api.cuGraphExecChildGraphNodeSetParams(exec, node, child.0)
                }
                NodeWork::Record(event) => {
                    self.api.cuGraphExecEventRecordNodeSetEvent(exec, node, event.0)
                }
                NodeWork::Empty => {
                    let kind = self.output(|out| self.api.cuGraphNodeGetType(node, out))?;
                    return Ok(kind == sys::GRAPH_NODE_TYPE_EMPTY);
                }
                _ => return Err(not_compiled()),
            }
        })
    }

    unsafe fn count_nodes(&self, graph: RawGraph) -> Result<usize> {
        self.output(|count| {
            // SAFETY: the graph is live, and with no list the call only writes the count.
            self.on_thread(|| unsafe { self.api.cuGraphGetNodes(graph.0, ptr::null_mut(), count) })
        })
    }

    unsafe fn count_captured(&self, stream: RawStream) -> Result<usize> {
        // SAFETY: the stream is live, and the driver lets an active capture's graph be read.
        unsafe {
            let _bound = self.enter(stream.context)?;
            match self.captured_graph(stream)? {
                (sys::STREAM_CAPTURE_STATUS_ACTIVE, graph) => self.count_nodes(RawGraph(graph)),
                _ => Ok(0),
            }
        }
    }

    /// The description is empty if no kernel has an attribute that an update keeps. It is `None` if
    /// the driver cannot show all of the graph, as with the body of a conditional node.
    unsafe fn fixed_attributes(
        &self,
        context: RawContext,
        graph: RawGraph,
    ) -> Result<Option<Vec<u32>>> {
        let mut nodes = Vec::new();
        let mut description = Vec::new();
        let mut has_hidden_kernels = false;
        // SAFETY: both are live, and only kernel nodes are asked for their attributes.
        unsafe {
            let _bound = self.enter(context)?;
            self.for_each_node(graph.0, &mut |node, kind| {
                has_hidden_kernels |= kind == sys::GRAPH_NODE_TYPE_CONDITIONAL;
                if kind == sys::GRAPH_NODE_TYPE_KERNEL {
                    self.describe_kernel(node, nodes.len() as u32, &mut description)?;
                }
                nodes.push(node);
                Ok(())
            })?;
            if has_hidden_kernels {
                return Ok(None);
            }
            if description.is_empty() {
                return Ok(Some(description));
            }
            // An update pairs nodes by their edges, and not by their order in the list. Equal
            // indices mean the same pairs only if the edges between those indices are equal too.
            if self.edge_data.is_err() {
                return Ok(None);
            }
            self.describe_edges(&nodes, &mut description)?;
        }
        Ok(Some(description))
    }

    /// The bodies of conditional nodes are left out.
    unsafe fn graph_memory(&self, context: RawContext, graph: RawGraph) -> Result<GraphMemory> {
        let mut found = GraphMemory::default();
        let mut copies = Vec::new();
        let mut allocated = Vec::new();
        // For each address, its allocations less its frees. A graph uses an address many times.
        let mut balances = BTreeMap::<u64, isize>::new();
        // SAFETY: both are live, and each node is asked for the parameters of its own type.
        unsafe {
            let _bound = self.enter(context)?;
            self.for_each_node(graph.0, &mut |node, kind| {
                match kind {
                    sys::GRAPH_NODE_TYPE_MEMCPY => {
                        let mut copy = Memcpy3D::default();
                        found.copies += 1;
                        // A copy that these parameters cannot describe is given the benefit of the doubt.
                        if self
                            .check_accepted(self.api.cuGraphMemcpyNodeGetParams(node, &mut copy))?
                        {
                            copies.push(copy);
                        }
                    }
                    sys::GRAPH_NODE_TYPE_MEM_ALLOC => {
                        let MemAllocNodeParams { address, bytes, .. } =
                            self.output(|out| self.api.cuGraphMemAllocNodeGetParams(node, out))?;
                        allocated.push(address..address + bytes as u64);
                        *balances.entry(address).or_default() += 1;
                    }
                    sys::GRAPH_NODE_TYPE_MEM_FREE => {
                        let address =
                            self.output(|out| self.api.cuGraphMemFreeNodeGetParams(node, out))?;
                        *balances.entry(address).or_default() -= 1;
                    }
                    _ => {}
                }
                Ok(())
            })?;
        }
        for Memcpy3D { from, to, .. } in &copies {
            if self.is_unpinned(from, &allocated)? || self.is_unpinned(to, &allocated)? {
                found.unpinned_copies += 1;
            }
        }
        found.allocations = allocated.len();
        found.unfreed_allocations = balances.values().filter(|&&balance| balance > 0).count();
        Ok(found)
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        // SAFETY: the graph is live, and is not used again.
        self.check(self.on_thread(|| unsafe { self.api.cuGraphDestroy(graph.0) }))
    }

    /// The kernels inside a conditional node keep the priority at which they were captured.
    unsafe fn instantiate(
        &self,
        context: RawContext,
        graph: RawGraph,
        priority: GraphPriority,
    ) -> Result<RawExec> {
        const BY_NODE: u64 = sys::GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY;
        // SAFETY: both are live, and no other thread uses the graph.
        unsafe {
            let _bound = self.enter(context)?;
            let instantiate = |graph, flags| {
                let flags = flags | sys::GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
                self.output(|exec| self.api.cuGraphInstantiateWithFlags(exec, graph, flags))
                    .map(RawExec)
            };
            match priority {
                GraphPriority::AsCaptured => instantiate(graph.0, BY_NODE),
                GraphPriority::AtLeast(level) => {
                    // Only the nodes of the very graph that was instantiated can be patched, so it
                    // is changed and changed back rather than cloned.
                    let mut raised = Vec::new();
                    let exec = self
                        .raise(graph.0, sys::flip_priority(level), &mut raised)
                        .and_then(|()| instantiate(graph.0, BY_NODE));
                    let restored =
                        raised.into_iter().try_for_each(|(node, was)| self.set_priority(node, was));
                    let exec = exec?;
                    if let Err(error) = restored {
                        let _ = self.api.cuGraphExecDestroy(exec.0);
                        return Err(error);
                    }
                    Ok(exec)
                }
                _ => instantiate(graph.0, 0),
            }
        }
    }

    unsafe fn update(&self, context: RawContext, exec: RawExec, graph: RawGraph) -> Result<bool> {
        // SAFETY: all three are live, and no other thread uses either graph.
        let status = unsafe {
            let _bound = self.enter(context)?;
            self.api.cuGraphExecUpdate(exec.0, graph.0, &mut GraphExecUpdateResultInfo::default())
        };
        self.check_accepted(status)
    }

    unsafe fn launch(&self, exec: RawExec, stream: RawStream) -> Result<()> {
        // SAFETY: the caller vouches for the stream, the graph and its work.
        self.check(unsafe {
            let _bound = self.enter(stream.context)?;
            self.api.cuGraphLaunch(exec.0, stream.handle)
        })
    }

    unsafe fn destroy_exec(&self, exec: RawExec) -> Result<()> {
        // SAFETY: the graph is live, and is not used again.
        self.check(self.on_thread(|| unsafe { self.api.cuGraphExecDestroy(exec.0) }))
    }
}
