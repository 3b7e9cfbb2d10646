//! Capture and graphs.

use std::any::Any;
use std::sync::{Arc, Mutex};

use crate::{
    Call, CaptureMode, CaptureStatus, Context, Driver, Exec, Graph, GraphMemory, GraphNode,
    GraphPriority, Result, Stream,
};

impl Driver {
    /// Sets which captures restrict this thread, and returns the earlier mode.
    ///
    /// While such a capture is under way, these fail and break that capture: queries and
    /// host waits, allocations and frees that are not captured, and the making, updating and
    /// destroying of executable graphs.
    pub fn exchange_capture_mode(&self, mode: CaptureMode) -> CaptureMode {
        self.infallible(Call::ExchangeCaptureMode, |state| {
            state.threads.change(|thread| thread.mode = mode).mode
        })
    }

    /// Whether the stream is in a capture. It disturbs none, but fails for a legacy stream while a
    /// blocking stream of its context is capturing.
    pub fn capture_status(&self, stream: Stream) -> Result<CaptureStatus> {
        self.call(Call::CaptureStatus, |state| {
            state.stream(stream).and_then(|key| state.capture_status(key))
        })
    }

    /// Begins a capture.
    pub fn begin_capture(&self, stream: Stream, mode: CaptureMode) -> Result<()> {
        self.call(Call::BeginCapture, |state| {
            state.stream(stream).and_then(|key| state.begin_capture(key, mode))
        })
    }

    /// Ends the capture that began on this stream. It is over even if it yields no graph.
    pub fn end_capture(&self, stream: Stream) -> Result<Graph> {
        let (mut state, injected, graph) = self.enter_regardless(Call::EndCapture, |state| {
            state.find_stream(stream).and_then(|key| state.end_capture(key))
        })?;
        if injected.is_err() {
            state.destroy_graph(graph)?;
        }
        injected.map(|()| graph)
    }

    /// Keeps `value` until the graph that the stream is capturing, the executable graphs that hold
    /// its arguments, and their launches are gone.
    pub fn retain_in_capture(&self, stream: Stream, value: Box<dyn Any + Send>) -> Result<()> {
        let value = Arc::new(Mutex::new(value));
        self.call(Call::RetainInCapture, |state| {
            state.stream(stream).and_then(|key| state.retain_in_capture(key, &value))
        })
    }

    /// A graph's nodes, in the order in which they were captured or added.
    pub fn graph_nodes(&self, graph: Graph) -> Result<Vec<GraphNode>> {
        self.call(Call::DescribeGraph, |state| state.graph_nodes(graph))
    }

    /// Counts a graph's copies and allocations.
    pub fn graph_memory(&self, graph: Graph) -> Result<GraphMemory> {
        self.call(Call::DescribeGraph, |state| state.graph_memory(graph))
    }

    /// Destroys a graph. Executable graphs made from it live on.
    pub fn destroy_graph(&self, graph: Graph) -> Result<()> {
        self.destroy(Call::DestroyGraph, |state| state.destroy_graph(graph))
    }

    /// Makes an executable graph. A graph that allocates can have only one at a time.
    pub fn instantiate(
        &self,
        context: Context,
        graph: Graph,
        priority: GraphPriority,
    ) -> Result<Exec> {
        self.call(Call::Instantiate, |state| state.instantiate(context, graph, priority, false))
    }

    /// [`instantiate`](Self::instantiate), with launches that first free what the last one
    /// allocated and nobody has freed.
    pub fn instantiate_auto_free(
        &self,
        context: Context,
        graph: Graph,
        priority: GraphPriority,
    ) -> Result<Exec> {
        self.call(Call::Instantiate, |state| state.instantiate(context, graph, priority, true))
    }

    /// Gives an executable graph the arguments of `graph`. Pending launches keep theirs.
    ///
    /// It changes nothing and returns `false` if the graphs allocate memory, or differ in shape,
    /// in a node's kind, device or partition, in a fill's size or width, or in the priority at
    /// which a kernel would run.
    pub fn update(&self, exec: Exec, graph: Graph) -> Result<bool> {
        self.call(Call::Update, |state| state.update(exec, graph))
    }

    /// Queues a launch on a stream of the graph's device that is not capturing. The launches of
    /// one executable graph run one after another, whatever their streams.
    ///
    /// # Safety
    ///
    /// The duties of each call that was captured in the graph, and those of the like call for
    /// each node that was added to it, hold until the launch is done.
    pub unsafe fn launch_graph(&self, exec: Exec, stream: Stream) -> Result<()> {
        self.queue(Call::LaunchGraph, stream, |state, key| state.launch_graph(exec, key))
    }

    /// Destroys an executable graph. Its pending launches still run.
    pub fn destroy_exec(&self, exec: Exec) -> Result<()> {
        self.destroy(Call::DestroyExec, |state| state.destroy_exec(exec))
    }
}
