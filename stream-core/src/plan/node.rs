//! One node of a plan: its work, and the memory that it touches.
//!
//! A node is [set](Node::set) from an operation, and compared with the same place's operation in each
//! later step. Once it is replaced it is [cleared](Node::clear), and its vectors serve another node.

use std::mem::discriminant;
use std::ops::Range;
use std::time::Duration;

use arrayvec::ArrayVec;
use smallvec::SmallVec;
use stream_core_ptx::Hints;
use stream_core_ranges::{Area, Touch};

use super::access::Access;
use super::arguments::Arguments;
use super::child::{Child, Fingerprint};
use crate::Grid;
use crate::backend::{
    Copy2d, INLINE_ARGUMENTS, KernelLaunch, NodeWork, RawArgument, SimulatedBody, SimulatedWork,
};
use crate::base::{Arc, Call};
use crate::hub::GraphId;
use crate::memory::Use;
use crate::op::{Barrier, Callback, Function, KeptBuffer, Kind, Launch, Op};
use crate::queue::GraphEvent;

/// Closures may share state that they cannot declare, such as a library's handle. So they are
/// ordered as if they touched two bytes at which there is no memory. Each closure that keeps its order
/// writes this one.
const CLOSURE_ORDER: u64 = 0;
/// A closure that builds a stream's value writes this byte, and every other closure reads it.
const CLOSURE_SET_UP: u64 = 1;

#[derive(Clone, Default)]
pub(crate) struct Node {
    work: Work,
    pub(super) name: String,
    /// The launch that it stands for, whatever form its work has.
    kernel: Option<KernelCall>,
    /// A launch's arguments.
    arguments: Arguments,
    /// The addresses of a launch's indirect memory.
    indirect: Vec<Range<u64>>,
    pub(super) accesses: Vec<Access>,
    /// It is a closure that runs after the earlier closures for which this is set too.
    keeps_order: bool,
    /// Why it runs after all earlier nodes and before all later ones, if it does.
    pub(super) barrier: Option<Barrier>,
    pub(crate) priority: i32,
}

#[derive(Clone, Default)]
pub(crate) enum Work {
    /// There is nothing left to do, as the operation ran when it was added.
    #[default]
    Empty,
    Kernel,
    /// What a simulated device does in place of a kernel or a closure.
    Simulated(Arc<Simulated>),
    Transfer(Transfer),
    Host(Arc<Callback>),
    Record(Arc<GraphEvent>),
    Child(Arc<Child>),
}

#[derive(Clone, PartialEq)]
pub(crate) enum Transfer {
    Copy { from: u64, to: u64, bytes: usize },
    Copy2d(Copy2d),
    Fill { address: u64, pattern: ArrayVec<u8, 4>, stride: usize, count: usize },
}

pub(crate) struct Simulated {
    duration: Duration,
    body: Option<Arc<SimulatedBody>>,
    fingerprint: Option<Fingerprint>,
}

#[derive(Clone)]
struct KernelCall {
    function: Arc<Function>,
    grid: Grid,
    /// On a simulated device, its twin's id and its duration.
    twin: Option<(usize, Duration)>,
}

/// How a launch compares with the node at its place in the last step.
pub(crate) enum Likeness {
    Same,
    /// It has the same kernel, grid and memory.
    NewArguments,
    Other,
}

/// One node's part in overlap. It is chosen when a graph is built, and lasts through every patch.
#[derive(Clone, Copy, Default)]
pub(crate) struct Overlap {
    /// An overlapping edge leaves the node.
    pub(crate) has_early_dependent: bool,
    /// The place, among the node's accesses, of the input that it prefetches while it waits.
    pub(super) input: Option<usize>,
}

/// Something of the driver's that a graph's node names, and that must outlive the graph.
pub(crate) type Named = Arc<dyn Send + Sync>;

fn twin_of(op: &Op<'_>) -> Option<(usize, Duration)> {
    op.simulation.map(|simulation| (simulation.twin_id, simulation.duration))
}

impl Work {
    /// Keeps one of the commands of `op`.
    pub(crate) fn of(command: NodeWork<'_>, op: &Op<'_>, call: Call) -> Self {
        match (command, &op.kind) {
            (NodeWork::Kernel(_), _) => Self::Kernel,
            (NodeWork::Simulated(SimulatedWork { duration, body, .. }), _) => {
                let fingerprint = Fingerprint::of(op, call.location);
                Self::Simulated(Arc::new(Simulated { duration, body, fingerprint }))
            }
            (NodeWork::Copy { from, to, bytes }, _) => {
                Self::Transfer(Transfer::Copy { from, to, bytes })
            }
            (NodeWork::Copy2d(copy), _) => Self::Transfer(Transfer::Copy2d(copy)),
            (NodeWork::Fill { address, pattern, stride, count }, _) => {
                let pattern = pattern.iter().copied().collect();
                Self::Transfer(Transfer::Fill { address, pattern, stride, count })
            }
            (_, &Kind::Host(callback)) => Self::Host(callback.clone()),
            (_, &Kind::Record(event)) => Self::Record(event.clone()),
            _ => unreachable!("an operation has no other commands"),
        }
    }
}

impl Node {
    /// Makes it do `work` for `op`. Its accesses, priority and barrier stay as they are.
    pub(super) fn set(&mut self, op: &Op<'_>, work: Work) {
        self.work = work;
        op.name.clone_into(&mut self.name);
        self.keeps_order = matches!(op.kind, Kind::Closure { keeps_order: true, .. });
        if let Some(launch) = op.launch() {
            let function = launch.function.clone();
            self.kernel = Some(KernelCall { function, grid: *launch.grid, twin: twin_of(op) });
            self.arguments.set(launch.arguments, launch.kinds);
            launch.indirect.clone_into(&mut self.indirect);
        }
    }

    /// Lets go of all that it keeps alive.
    pub(super) fn clear(&mut self) {
        self.work = Work::Empty;
        self.kernel = None;
        self.accesses.clear();
    }

    /// Whether its accesses stand for `uses` of the open `step` too.
    #[inline]
    pub(super) fn has_uses(&self, uses: &[Use<'_>], step: GraphId) -> bool {
        self.accesses.len() == uses.len()
            && self.accesses.iter().zip(uses).all(|(access, used)| access.is(used, step))
    }

    /// Compares this node with `op` of the open `step`. `launch` is that operation's kernel launch.
    #[inline]
    pub(super) fn compare(&self, op: &Op<'_>, launch: &Launch<'_>, step: GraphId) -> Likeness {
        let Some(KernelCall { function, grid, twin }) = &self.kernel else {
            return Likeness::Other;
        };
        let is_alike = Arc::ptr_eq(function, launch.function)
            && self.indirect.len() == launch.indirect.len()
            && grid == launch.grid
            && *twin == twin_of(op)
            && self.is_plain()
            && self.has_uses(op.uses, step);
        if !is_alike {
            Likeness::Other
        } else if self.arguments.are(launch.arguments, launch.kinds) {
            Likeness::Same
        } else {
            Likeness::NewArguments
        }
    }

    /// Whether the driver gets its operation as it is, and not as a child graph or ahead of the plan.
    fn is_plain(&self) -> bool {
        !matches!(self.work, Work::Child(_) | Work::Empty)
    }

    pub(super) fn function(&self) -> Option<&Arc<Function>> {
        self.kernel.as_ref().map(|call| &call.function)
    }

    /// Whether it is a kernel that may start before its predecessors end, as it waits for them itself.
    /// A barrier may write constant memory, which a kernel that started early could read too soon.
    pub(crate) fn overlaps(&self) -> bool {
        let can_overlap = |call: &KernelCall| call.function.overlaps && !call.grid.is_cooperative();
        self.is_plain() && self.barrier.is_none() && self.kernel.as_ref().is_some_and(can_overlap)
    }

    /// What its kernel does before it waits, if it has that part in `overlap`.
    pub(super) fn hints(&self, overlap: Overlap) -> Hints {
        let Some(KernelCall { grid, .. }) = &self.kernel else { return Hints::default() };
        // The addresses are always those of an access that the node has now.
        let access = overlap.input.and_then(|place| self.accesses.get(place));
        let input = access.and_then(Access::as_input).cloned().unwrap_or_default();
        Hints::new(grid.blocks(), overlap.has_early_dependent, input)
    }

    fn cluster(&self) -> Option<[u32; 3]> {
        self.kernel.as_ref().and_then(|call| call.function.cluster(&call.grid))
    }

    /// The bytes that it touches, with those that stand for the order among closures.
    pub(super) fn touches(&self) -> impl Iterator<Item = Touch> {
        self.accesses.iter().flat_map(Access::touches).chain(self.closure_touches())
    }

    /// The touches that stand for the order among closures.
    pub(super) fn closure_touches(&self) -> impl Iterator<Item = Touch> {
        let byte = |start, write| Touch { area: Area::solid(start..start + 1), write };
        let order = self.keeps_order.then(|| byte(CLOSURE_ORDER, true));
        let set_up = match &self.work {
            Work::Child(child) => Some(byte(CLOSURE_SET_UP, child.closure.has_set_up)),
            _ => None,
        };
        order.into_iter().chain(set_up)
    }

    /// The buffers from outside the step that it keeps.
    pub(super) fn buffers(&self) -> impl Iterator<Item = &KeptBuffer> {
        self.accesses.iter().flat_map(|access| &access.buffer)
    }

    /// The node's code, and its event or its child graph. The values that a child keeps may hold its code.
    pub(crate) fn named(&self) -> impl Iterator<Item = Named> {
        let code = self.function().map(|function| function.code.clone() as Named);
        let other: Option<Named> = match &self.work {
            Work::Record(event) => Some(event.clone()),
            Work::Child(child) => Some(child.clone()),
            _ => None,
        };
        code.into_iter().chain(other)
    }

    /// Whether a graph's node that was built for `old` can be patched into it.
    ///
    /// A patch would succeed with another cluster shape, but the node would keep its old one. It
    /// would stay cooperative or not, too.
    pub(super) fn has_shape_of(&self, old: &Self) -> bool {
        let is_same_kind = match (&self.work, &old.work) {
            (Work::Child(new), Work::Child(old)) => {
                Arc::ptr_eq(new, old) || new.contents.can_replace(&old.contents)
            }
            (Work::Transfer(new), Work::Transfer(old)) => discriminant(new) == discriminant(old),
            (new, old) => discriminant(new) == discriminant(old),
        };
        let grid_cluster = |node: &Self| node.kernel.as_ref()?.grid.cluster_shape();
        let is_cooperative =
            |node: &Self| node.kernel.as_ref().is_some_and(|call| call.grid.is_cooperative());
        is_same_kind
            && self.priority == old.priority
            && self.overlaps() == old.overlaps()
            && self.cluster() == old.cluster()
            && grid_cluster(self) == grid_cluster(old)
            && is_cooperative(self) == is_cooperative(old)
    }

    /// Whether a graph's node that was built for `old` needs no patch.
    pub(super) fn has_work_of(&self, old: &Self) -> bool {
        let kernel = |node: &Self| node.kernel.as_ref().map(|call| (call.function.raw, call.grid));
        match (&self.work, &old.work) {
            (Work::Kernel, Work::Kernel) => {
                kernel(self) == kernel(old) && self.arguments == old.arguments
            }
            (Work::Simulated(new), Work::Simulated(old)) => {
                new.fingerprint.is_some() && new.fingerprint == old.fingerprint
            }
            (Work::Transfer(new), Work::Transfer(old)) => new == old,
            (Work::Record(new), Work::Record(old)) => Arc::ptr_eq(new, old),
            (Work::Child(new), Work::Child(old)) => Arc::ptr_eq(new, old),
            _ => false,
        }
    }

    /// Lends `take` its work, in the form that a backend takes.
    pub(crate) fn with_work<T>(&self, overlap: Overlap, take: impl FnOnce(NodeWork<'_>) -> T) -> T {
        let hints;
        let mut arguments = SmallVec::<[_; INLINE_ARGUMENTS]>::new();
        take(match &self.work {
            Work::Empty => NodeWork::Empty,
            Work::Kernel => {
                let KernelCall { function, grid, .. } =
                    self.kernel.as_ref().expect("it is a launch");
                arguments.extend(self.arguments.iter());
                if function.overlaps {
                    hints = self.hints(overlap).to_bytes();
                    arguments.push(RawArgument::Value(&hints));
                }
                NodeWork::Kernel(KernelLaunch {
                    kernel: function.raw,
                    grid: *grid,
                    arguments: &arguments,
                    indirect: &self.indirect,
                })
            }
            Work::Simulated(work) => NodeWork::Simulated(SimulatedWork {
                name: &self.name,
                duration: work.duration,
                body: work.body.clone(),
                module: self.function().and_then(|function| function.code.module.raw),
                cluster: self.cluster(),
            }),
            &Work::Transfer(Transfer::Copy { from, to, bytes }) => {
                NodeWork::Copy { from, to, bytes }
            }
            &Work::Transfer(Transfer::Copy2d(copy)) => NodeWork::Copy2d(copy),
            &Work::Transfer(Transfer::Fill { address, ref pattern, stride, count }) => {
                NodeWork::Fill { address, pattern, stride, count }
            }
            Work::Host(callback) => NodeWork::Host(callback.host_fn()),
            Work::Record(event) => NodeWork::Record(event.handle.raw),
            Work::Child(child) => NodeWork::Child(child.graph.raw()),
        })
    }
}
