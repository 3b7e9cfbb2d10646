//! A planned step as plain data: the nodes of its graph, and the memory that each touches.
//!
//! A plan's vectors are reused from step to step, so recording one allocates nothing once warm.

use std::ops::Range;
use std::panic::Location;
use std::time::Duration;

use bytemuck::{bytes_of, pod_read_unaligned};
use smallvec::SmallVec;

use super::{Callback, Kind, Op};
use crate::Grid;
use crate::backend::{
    INLINE_ARGUMENTS, KernelLaunch, NodeWork, RawArgument, RawKernel, RawModule, SimulatedBody,
    SimulatedWork,
};
use crate::base::edges::{Accesses, Touch};
use crate::base::{Arc, Mutex};
use crate::driver::GraphHandle;
use crate::memory::{Backing, Use};
use crate::queue::{Kept, Local};

#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) nodes: Vec<Node>,
    /// For each node, what it touches.
    pub(crate) accesses: Accesses,
    /// The nodes' arguments, end to end. Each is its size and, if that is 4 or 8, its bytes.
    arguments: Vec<[u64; 2]>,
    /// The bytes of the arguments of other sizes.
    bytes: Vec<u8>,
    /// Its child graphs, in order.
    pub(super) children: Vec<Arc<Child>>,
}

/// Stands in place of a size, before an address.
const ADDRESS: u64 = u64::MAX;

pub(crate) struct Node {
    work: Work,
    /// Its parts of the plan's two lists.
    arguments: Range<usize>,
    bytes: Range<usize>,
    pub(crate) priority: i32,
    /// It is a kernel that may start before its predecessors end, as it waits for them itself.
    pub(crate) overlaps: bool,
}

enum Work {
    Kernel(RawKernel, Grid),
    Simulated(Box<Simulated>),
    Copy {
        from: u64,
        to: u64,
        bytes: usize,
    },
    /// Its one argument is the pattern.
    Fill {
        address: u64,
        stride: usize,
        count: usize,
    },
    Host(Arc<Callback>),
    Child(Arc<Child>),
}

struct Simulated {
    name: String,
    duration: Duration,
    body: Option<Arc<SimulatedBody>>,
    module: Option<RawModule>,
    fingerprint: Option<Fingerprint>,
}

/// An operation that was captured into a graph of its own, because it cannot be made into nodes.
pub(super) struct Child {
    pub(super) graph: GraphHandle,
    /// A later operation with the same fingerprint can use the graph again.
    pub(super) fingerprint: Option<Fingerprint>,
    /// The serial of the stream that it was captured on.
    pub(super) stream: u64,
    /// The streams' values that it uses.
    pub(super) locals: Vec<Arc<Local>>,
    /// The mutex only makes it `Sync`.
    pub(super) _kept: Mutex<Kept>,
}

/// All that an operation's work depends on.
#[derive(PartialEq)]
pub(super) struct Fingerprint {
    name: String,
    location: &'static Location<'static>,
    touches: Vec<Touch>,
    duration: Option<Duration>,
    /// A kernel's function, twin and grid.
    kernel: Option<(RawKernel, usize, Grid)>,
    /// A kernel's arguments, or a closure's key.
    bytes: Vec<u8>,
    /// The serial of its stream's context, and that stream's priority.
    place: (u64, i32),
}

impl Fingerprint {
    /// `None` for a closure with no key, which may depend on anything.
    pub(super) fn of(
        op: &Op<'_>,
        location: &'static Location<'static>,
        place: (u64, i32),
    ) -> Option<Self> {
        let (kernel, bytes) = match &op.kind {
            Kind::Kernel(launch) => {
                let KernelLaunch { kernel, grid, arguments } = launch.raw();
                let bytes = arguments.iter().flat_map(RawArgument::bytes).copied().collect();
                (Some((kernel, op.simulation.map_or(0, |twin| twin.twin_id), grid)), bytes)
            }
            Kind::Closure { key, .. } => (None, (*key)?.to_vec()),
            _ => return None,
        };
        let touches = op.uses.iter().filter_map(touch).collect();
        let duration = op.simulation.map(|simulation| simulation.duration);
        Some(Self { name: op.name.to_owned(), location, touches, duration, kernel, bytes, place })
    }
}

/// `None` for what cannot conflict: no bytes, or a staging block, which one operation alone uses.
#[inline]
fn touch(used: &Use<'_>) -> Option<Touch> {
    let Range { start, end } = used.region.addresses;
    (start < end && !matches!(used.region.backing, Backing::Staging(_))).then_some(Touch {
        start,
        end,
        write: used.write,
    })
}

impl Plan {
    pub(crate) fn clear(&mut self) {
        self.nodes.clear();
        self.accesses.clear();
        self.arguments.clear();
        self.bytes.clear();
        self.children.clear();
    }

    /// Adds one of the commands of `op`, which was called at `location`.
    #[inline(always)]
    pub(super) fn add_command(
        &mut self,
        op: &Op<'_>,
        command: NodeWork<'_>,
        priority: i32,
        barrier: bool,
        location: &'static Location<'static>,
    ) {
        let (first_argument, first_byte) = (self.arguments.len(), self.bytes.len());
        let work = match (command, &op.kind) {
            (NodeWork::Kernel(launch), _) => {
                self.add_arguments(launch.arguments);
                Work::Kernel(launch.kernel, launch.grid)
            }
            (NodeWork::Simulated(SimulatedWork { name, duration, body, module }), _) => {
                let fingerprint = Fingerprint::of(op, location, (0, priority));
                Work::Simulated(Box::new(Simulated {
                    name: name.to_owned(),
                    duration,
                    body,
                    module,
                    fingerprint,
                }))
            }
            (NodeWork::Copy { from, to, bytes }, _) => Work::Copy { from, to, bytes },
            (NodeWork::Fill { address, pattern, stride, count }, _) => {
                self.add_arguments(&[RawArgument::Value(pattern)]);
                Work::Fill { address, stride, count }
            }
            (_, Kind::Host(callback)) => Work::Host(callback.clone()),
            _ => unreachable!("an operation has no other commands"),
        };
        let overlaps = matches!(&op.kind, Kind::Kernel(launch) if launch.code().module.overlaps);
        let (arguments, bytes) =
            (first_argument..self.arguments.len(), first_byte..self.bytes.len());
        self.add(Node { work, arguments, bytes, priority, overlaps }, op, barrier);
    }

    /// Adds the graph that `op` was captured into. Using one of `locals` counts as writing it.
    pub(super) fn add_child(
        &mut self,
        op: &Op<'_>,
        child: Arc<Child>,
        priority: i32,
        barrier: bool,
    ) {
        for local in &child.locals {
            let start = Arc::as_ptr(local).addr() as u64;
            self.accesses.touch(Touch { start, end: start + 1, write: true });
        }
        self.children.push(child.clone());
        self.add(
            Node {
                work: Work::Child(child),
                arguments: 0..0,
                bytes: 0..0,
                priority,
                overlaps: false,
            },
            op,
            barrier,
        );
    }

    /// An operation that declares nothing may touch anything, so it is a barrier.
    #[inline(always)]
    fn add(&mut self, node: Node, op: &Op<'_>, barrier: bool) {
        self.nodes.push(node);
        op.uses.iter().filter_map(touch).for_each(|touch| self.accesses.touch(touch));
        self.accesses.end_operation(barrier || op.uses.is_empty());
    }

    #[inline(always)]
    fn add_arguments(&mut self, arguments: &[RawArgument<'_>]) {
        for argument in arguments {
            self.arguments.push(match *argument {
                RawArgument::Address(address) => [ADDRESS, address],
                RawArgument::Value(&[a, b, c, d]) => {
                    [4, u64::from_ne_bytes([a, b, c, d, 0, 0, 0, 0])]
                }
                RawArgument::Value(bytes @ [_, _, _, _, _, _, _, _]) => {
                    [8, pod_read_unaligned(bytes)]
                }
                RawArgument::Value(bytes) => {
                    self.bytes.extend_from_slice(bytes);
                    [bytes.len() as u64, 0]
                }
            });
        }
    }

    fn arguments(&self, node: &Node) -> impl Iterator<Item = RawArgument<'_>> {
        let mut next = node.bytes.start;
        self.arguments[node.arguments.clone()].iter().map(move |[size, word]| match *size {
            ADDRESS => RawArgument::Address(*word),
            4 | 8 => RawArgument::Value(&bytes_of(word)[..*size as usize]),
            size => {
                next += size as usize;
                RawArgument::Value(&self.bytes[next - size as usize..next])
            }
        })
    }

    /// Lends `take` the work of node `index`, in the form that a backend takes.
    pub(crate) fn with_work<T>(&self, index: usize, take: impl FnOnce(NodeWork<'_>) -> T) -> T {
        let node = &self.nodes[index];
        let arguments: SmallVec<[_; INLINE_ARGUMENTS]> = self.arguments(node).collect();
        take(match node.work {
            Work::Kernel(kernel, grid) => {
                NodeWork::Kernel(KernelLaunch { kernel, grid, arguments: &arguments })
            }
            Work::Simulated(ref work) => {
                let Simulated { ref name, duration, ref body, module, .. } = **work;
                NodeWork::Simulated(SimulatedWork { name, duration, body: body.clone(), module })
            }
            Work::Copy { from, to, bytes } => NodeWork::Copy { from, to, bytes },
            Work::Fill { address, stride, count } => {
                NodeWork::Fill { address, pattern: arguments[0].bytes(), stride, count }
            }
            Work::Host(ref callback) => NodeWork::Host(callback.host_fn()),
            Work::Child(ref child) => NodeWork::Child(child.graph.raw()),
        })
    }

    /// The nodes whose work is not what it was in `before`. It is `None` if a graph that was built
    /// for `before` cannot be patched into this plan, whatever its edges.
    pub(crate) fn changes<'a>(
        &'a self,
        before: &'a Self,
    ) -> Option<impl Iterator<Item = usize> + 'a> {
        let shape =
            |node: &Node| (std::mem::discriminant(&node.work), node.priority, node.overlaps);
        let pairs = || self.nodes.iter().zip(&before.nodes);
        let is_same = |new: &Node, old: &Node| {
            new.work.is_same_as(&old.work)
                && self.arguments[new.arguments.clone()].as_flattened()
                    == before.arguments[old.arguments.clone()].as_flattened()
                && (new.bytes.is_empty()
                    || self.bytes[new.bytes.clone()] == before.bytes[old.bytes.clone()])
        };
        let can_patch = self.nodes.len() == before.nodes.len()
            && pairs().all(|(new, old)| shape(new) == shape(old));
        can_patch.then(|| {
            pairs()
                .enumerate()
                .filter(move |(_, (new, old))| !is_same(new, old))
                .map(|(index, _)| index)
        })
    }
}

impl Work {
    #[inline]
    fn is_same_as(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Kernel(a, a_grid), Self::Kernel(b, b_grid)) => (a, a_grid) == (b, b_grid),
            (Self::Simulated(a), Self::Simulated(b)) => {
                a.fingerprint.is_some() && a.fingerprint == b.fingerprint
            }
            (Self::Copy { from: a, to: b, bytes: c }, Self::Copy { from, to, bytes }) => {
                (a, b, c) == (from, to, bytes)
            }
            (
                Self::Fill { address: a, stride: b, count: c },
                Self::Fill { address, stride, count },
            ) => (a, b, c) == (address, stride, count),
            (Self::Child(a), Self::Child(b)) => Arc::ptr_eq(a, b),
            _ => false,
        }
    }
}
