//! Graphs and executable graphs.

use crate::error::need;
use crate::sys::{self, GraphExecUpdateResultInfo, Handle};
use crate::{Context, Driver, Result, Stream};

/// A `CUgraph`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Graph(pub usize);

/// A `CUgraphExec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exec(pub usize);

/// The priorities at which an executable graph's kernels run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GraphPriority {
    /// That of the stream on which it is launched.
    OfLaunch,
    /// Those of the streams on which they were captured.
    AsCaptured,
    /// As captured, but no less urgent than this level. The kernels inside a conditional node
    /// stay as captured.
    AtLeast(i32),
}

impl Driver {
    /// Destroys a graph; executable graphs made from it live on.
    ///
    /// # Safety
    ///
    /// The graph is live, and is not used again.
    pub unsafe fn destroy_graph(&self, graph: Graph) -> Result<()> {
        let api = need(&self.graphs)?;
        // SAFETY: the graph is live, and is not used again.
        self.check(self.on_thread(|| unsafe { api.cuGraphDestroy(graph.0) }))
    }

    /// Makes an executable graph, and leaves `graph` as it was. Each of its launches first frees
    /// what the last one allocated and nobody has freed.
    ///
    /// # Safety
    ///
    /// Both are live, and no other thread is using the graph.
    pub unsafe fn instantiate(
        &self,
        context: Context,
        graph: Graph,
        priority: GraphPriority,
    ) -> Result<Exec> {
        const BY_NODE: u64 = sys::GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY;
        let api = need(&self.graphs)?;
        // SAFETY: both are live, and no other thread uses the graph.
        unsafe {
            let _bound = self.enter(context)?;
            let instantiate = |graph, flags| {
                let flags = flags | sys::GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
                self.output(|exec| api.cuGraphInstantiateWithFlags(exec, graph, flags)).map(Exec)
            };
            match priority {
                GraphPriority::OfLaunch => instantiate(graph.0, 0),
                GraphPriority::AsCaptured => instantiate(graph.0, BY_NODE),
                GraphPriority::AtLeast(level) => {
                    // Only the nodes of the very graph that was instantiated can be patched, so it
                    // is changed and changed back rather than cloned.
                    let mut raised = Vec::new();
                    let exec = self
                        .raise(graph.0, level, &mut raised)
                        .and_then(|()| instantiate(graph.0, BY_NODE));
                    let restored =
                        raised.into_iter().try_for_each(|(node, was)| self.set_priority(node, was));
                    let exec = exec?;
                    restored.map(|()| exec).inspect_err(|_| {
                        let _ = api.cuGraphExecDestroy(exec.0);
                    })
                }
            }
        }
    }

    /// Gives an executable graph the arguments of `graph`, or returns `false` if the driver cannot.
    ///
    /// # Safety
    ///
    /// All three are live, and no other thread is using either graph.
    pub unsafe fn update(&self, context: Context, exec: Exec, graph: Graph) -> Result<bool> {
        let Ok(api) = &self.graph_updates else { return Ok(false) };
        // SAFETY: all three are live, and no other thread uses either graph.
        let status = unsafe {
            let _bound = self.enter(context)?;
            api.cuGraphExecUpdate(exec.0, graph.0, &mut GraphExecUpdateResultInfo::default())
        };
        self.check_accepted(status)
    }

    /// Queues a launch.
    ///
    /// # Safety
    ///
    /// Both are live, no other thread is using the graph, and the duties of each call that was
    /// captured in it hold until the launch is done.
    #[inline]
    pub unsafe fn launch(&self, exec: Exec, stream: Stream) -> Result<()> {
        let api = need(&self.graphs)?;
        // SAFETY: the caller vouches for the stream, the graph and its work.
        self.check(unsafe {
            let _bound = self.enter(stream.context)?;
            api.cuGraphLaunch(exec.0, stream.handle)
        })
    }

    /// Destroys an executable graph.
    ///
    /// # Safety
    ///
    /// It is live, and is not used again.
    pub unsafe fn destroy_exec(&self, exec: Exec) -> Result<()> {
        let api = need(&self.graphs)?;
        // SAFETY: the graph is live, and is not used again.
        self.check(self.on_thread(|| unsafe { api.cuGraphExecDestroy(exec.0) }))
    }

    /// Makes each kernel, those of child graphs too, at least as urgent as `level`. Lists each
    /// one that it changes, with its earlier level. The graph must be live, and no other thread may
    /// be using it.
    unsafe fn raise(
        &self,
        graph: Handle,
        level: i32,
        raised: &mut Vec<(Handle, i32)>,
    ) -> Result<()> {
        const PRIORITY: u32 = sys::KERNEL_NODE_ATTRIBUTE_PRIORITY;
        let api = need(&self.graph_edits)?;
        // SAFETY: the graph is live, and only kernel nodes are asked for their priority.
        unsafe {
            self.for_each_node(graph, &mut |node, kind| {
                if kind == sys::GRAPH_NODE_TYPE_KERNEL {
                    let value: sys::KernelNodeAttrValue =
                        self.output(|out| api.cuGraphKernelNodeGetAttribute(node, PRIORITY, out))?;
                    if value.priority > level {
                        self.set_priority(node, level)?;
                        raised.push((node, value.priority));
                    }
                }
                Ok(())
            })
        }
    }
}
