//! Graphs, and their instantiation, update and launch.

use std::any::Any;
use std::sync::{Arc, Mutex};

use super::keys::{Frontier, Place, TaskIds};
use super::space::is_device_address;
use super::{Action, State, StreamKey, TaskId};
use crate::{Context, Error, Exec, Graph, GraphNode, GraphPriority, NodeKind, Result};

/// A user's value. The mutex is never locked: it only makes the value `Sync`.
pub(super) type Retained = Arc<Mutex<Box<dyn Any + Send>>>;

pub(super) struct Node {
    pub(super) action: Action,
    pub(super) dependencies: Frontier,
    pub(super) place: Place,
    pub(super) priority: i32,
}

/// What was captured. The graph, its executable graphs and their launches share it.
pub(crate) struct GraphData {
    device: usize,
    /// In the order of capture, so each comes after its dependencies.
    pub(super) nodes: Vec<Node>,
    pub(super) retained: Vec<Retained>,
}

pub(super) struct ExecState {
    graph: Arc<GraphData>,
    priority: GraphPriority,
    last_launch: Option<TaskId>,
}

impl Node {
    fn kind(&self) -> NodeKind {
        match &self.action {
            Action::Kernel { .. } => NodeKind::Kernel,
            Action::Host(_) => NodeKind::Host,
            Action::Copy { .. } => NodeKind::Copy,
            Action::Fill(fill) => NodeKind::Fill(u32::from_le_bytes(fill.value)),
            Action::Map { .. } => NodeKind::Alloc,
            Action::Unmap(_) => NodeKind::Free,
            Action::Marker | Action::Stamp(_) | Action::Keep(_) => {
                unreachable!("markers are not captured")
            }
        }
    }

    /// The priority at which it runs, unless that is the launch stream's.
    fn own_priority(&self, mode: GraphPriority) -> Option<i32> {
        match mode {
            GraphPriority::OfLaunch => None,
            GraphPriority::AsCaptured => Some(self.priority),
            GraphPriority::AtLeast(floor) => Some(self.priority.max(floor)),
        }
    }

    /// Whether an update may replace this node with `new`.
    fn can_become(&self, new: &Self, mode: GraphPriority) -> bool {
        let fits = match (&self.action, &new.action) {
            (Action::Kernel { .. }, Action::Kernel { .. }) => {
                self.own_priority(mode) == new.own_priority(mode)
            }
            (Action::Host(_), Action::Host(_)) => true,
            (&Action::Copy { from: a, to: b, .. }, &Action::Copy { from, to, .. }) => {
                [a, b].map(is_device_address) == [from, to].map(is_device_address)
            }
            (Action::Fill(old), Action::Fill(new)) => {
                (old.width, old.stride, old.count) == (new.width, new.stride, new.count)
            }
            _ => false,
        };
        fits && self.place == new.place && self.dependencies == new.dependencies
    }
}

impl GraphData {
    pub(super) fn new(device: usize) -> Self {
        Self { device, nodes: Vec::new(), retained: Vec::new() }
    }

    /// The nodes on which no other depends.
    pub(super) fn leaves(&self) -> impl Iterator<Item = usize> + use<> {
        let mut is_leaf = vec![true; self.nodes.len()];
        for &dependency in self.nodes.iter().flat_map(|node| &node.dependencies) {
            is_leaf[dependency] = false;
        }
        (0..is_leaf.len()).filter(move |&node| is_leaf[node])
    }

    /// The device, address and size of each allocation node.
    pub(super) fn allocations(&self) -> impl Iterator<Item = (usize, u64, usize)> + Clone {
        self.nodes.iter().filter_map(|node| match node.action {
            Action::Map { address, bytes } => Some((node.place.device, address, bytes)),
            _ => None,
        })
    }

    /// Whether it allocates `address`, and does not yet free it.
    pub(super) fn holds(&self, address: u64) -> bool {
        let frees = |node: &Node| matches!(&node.action, Action::Unmap(f) if f.address == address);
        self.allocations().any(|(_, at, _)| at == address) && !self.nodes.iter().any(frees)
    }
}

impl State {
    pub(crate) fn graph_nodes(&self, graph: Graph) -> Result<Vec<GraphNode>> {
        let describe =
            |node: &Node| GraphNode { kind: node.kind(), dependencies: node.dependencies.to_vec() };
        Ok(self.graphs.get(graph.0)?.nodes.iter().map(describe).collect())
    }

    pub(crate) fn destroy_graph(&mut self, graph: Graph) -> Result<()> {
        let graph = self.graphs.remove(graph.0)?;
        self.scheduler.discard(Action::Keep(graph));
        Ok(())
    }

    pub(crate) fn instantiate(
        &mut self,
        context: Context,
        graph: Graph,
        priority: GraphPriority,
    ) -> Result<Exec> {
        self.context(context)?;
        let graph = Arc::clone(self.graphs.get(graph.0)?);
        self.check_thread_mode()?;
        let priority = match priority {
            GraphPriority::AtLeast(floor) => GraphPriority::AtLeast(self.clamp_priority(floor)),
            other => other,
        };
        Ok(Exec(self.execs.insert(ExecState { graph, priority, last_launch: None })))
    }

    pub(crate) fn update(&mut self, exec: Exec, graph: Graph) -> Result<bool> {
        let new = Arc::clone(self.graphs.get(graph.0)?);
        self.check_device(self.execs.get(exec.0)?.graph.device)?;
        self.check_thread_mode()?;
        let ExecState { graph: old, priority, .. } = self.execs.get_mut(exec.0)?;
        let fits = old.device == new.device
            && old.nodes.len() == new.nodes.len()
            && old.nodes.iter().zip(&new.nodes).all(|(old, new)| old.can_become(new, *priority));
        if fits {
            self.scheduler.discard(Action::Keep(std::mem::replace(old, new)));
        }
        Ok(fits)
    }

    pub(crate) fn destroy_exec(&mut self, exec: Exec) -> Result<()> {
        let device = self.execs.get(exec.0)?.graph.device;
        self.check_thread_mode()?;
        let exec = self.execs.remove(exec.0)?;
        self.scheduler.discard(Action::Keep(exec.graph));
        self.check_device(device)
    }

    pub(crate) fn launch_graph(&mut self, exec: Exec, key: StreamKey) -> Result<()> {
        let &ExecState { ref graph, priority: mode, last_launch } = self.execs.get(exec.0)?;
        let graph = Arc::clone(graph);
        self.refuse_if_capturing(key, "given a graph to launch")?;
        self.check_legacy(key)?;
        let (device, priority) = (self.streams[key].place.device, self.streams[key].priority);
        if device != graph.device {
            let message = format!("a graph of device {} cannot run on {device}", graph.device);
            return Err(Error::invalid(message));
        }
        self.memory.check_graph(key, graph.allocations())?;

        self.scheduler.charge_launch();
        let start = self.enqueue_marker(key, last_launch);
        let mut tasks = Vec::with_capacity(graph.nodes.len());
        for node in &graph.nodes {
            let mut after: TaskIds = node.dependencies.iter().map(|&node| tasks[node]).collect();
            if after.is_empty() {
                after.extend(start);
            }
            let action = self.memory.launch_node(key, node.place.device, &node.action);
            let priority = node.own_priority(mode).unwrap_or(priority);
            let task = self.add_held(action, node.place, priority, after);
            self.scheduler.release(task);
            tasks.push(task);
        }
        let leaves: TaskIds = graph.leaves().map(|leaf| tasks[leaf]).collect();
        let end = self.enqueue(key, Action::Keep(graph), &leaves);
        self.execs.get_mut(exec.0)?.last_launch = Some(end);
        Ok(())
    }
}
