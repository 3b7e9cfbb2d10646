//! A step that is being recorded, as edits to the plan of the step before it.
//!
//! Most of a step is what it was the last time. Such a launch is only [compared](Draft::compare) with
//! its node, which has already passed every check and keeps its memory alive. Any other operation is
//! [added](Draft::add) as an edit. The edits are [applied](Draft::apply) once the step has succeeded,
//! or [sooner](Draft::apply_before) for nodes that are launched early. The draft is then
//! [cleared](Draft::clear) and used for the next step, so that a warm edit allocates nothing.

use std::mem::swap;
use std::ops::Range;

use super::Plan;
use super::access::Access;
use super::child::Child;
use super::node::{Likeness, Node, Work};
use crate::base::Arc;
use crate::hub::GraphId;
use crate::op::{Barrier, Launch, Op};

#[derive(Default)]
pub(crate) struct Draft {
    /// The plan of the key's last step.
    pub(crate) base: Option<Arc<Plan>>,
    /// How many nodes the step has so far.
    pub(crate) len: usize,
    /// The first `edited` are this step's. The rest are kept for their vectors.
    edits: Vec<Edit>,
    edited: usize,
    /// How many of the edits have been applied.
    applied: usize,
    /// How many nodes were launched before the step's end, as the driver has no graphs.
    pub(crate) launched: usize,
    /// The user allows pieces of the step's graph to be launched before its end.
    pub(crate) launches_early: bool,
    /// Once the step has more nodes than this, the piece that ends there is due to be launched.
    pub(crate) next_cut: Option<usize>,
    /// The step's child graphs so far, in order.
    pub(crate) children: Vec<Arc<Child>>,
}

#[derive(Default)]
struct Edit {
    index: usize,
    /// The new node and, once the edit is applied, the old one.
    node: Node,
    /// The new node has no accesses yet, and takes over those of the old one.
    keeps_accesses: bool,
    needs_patch: bool,
    changes: Changes,
}

/// In what some nodes of a plan differ from those of the plan before.
#[derive(Clone, Copy, Default)]
pub(crate) struct Changes {
    /// The old graph cannot be patched into it.
    pub(crate) shape: bool,
    /// Its nodes touch other bytes, so it may have other edges.
    pub(crate) touches: bool,
    /// Its nodes keep other buffers or other code.
    pub(crate) kept: bool,
}

impl Draft {
    /// The base's node at the place of the next one.
    #[inline]
    fn earlier(&self) -> Option<&Node> {
        self.base.as_ref()?.nodes.get(self.len)
    }

    /// The base's child graph that has as many before it as the next one has.
    pub(super) fn earlier_child(&self) -> Option<&Arc<Child>> {
        self.base.as_ref()?.children.get(self.children.len())
    }

    /// Compares `op`, whose kernel launch is `launch`, with the base's node at the next place.
    #[inline]
    pub(crate) fn compare(
        &self,
        op: &Op<'_>,
        launch: &Launch<'_>,
        step: GraphId,
        priority: i32,
    ) -> Likeness {
        match self.earlier() {
            Some(node) if node.priority == priority && node.barrier != Some(Barrier::SetsUp) => {
                node.compare(op, launch, step)
            }
            _ => Likeness::Other,
        }
    }

    /// Takes the base's node as the next one.
    #[inline]
    pub(crate) fn repeat(&mut self) {
        self.len += 1;
    }

    /// Whether some node so far was [repeated](Self::repeat) rather than added.
    pub(crate) fn has_repeats(&self) -> bool {
        self.edited < self.len
    }

    /// Adds a node that does `work` for `op`.
    pub(crate) fn add(
        &mut self,
        op: &Op<'_>,
        work: Work,
        step: GraphId,
        priority: i32,
        barrier: Option<Barrier>,
    ) {
        if let Work::Child(child) = &work {
            self.children.push(child.clone());
        }
        let keeps_accesses = self.earlier().is_some_and(|node| node.has_uses(op.uses, step));
        if self.edited == self.edits.len() {
            self.edits.push(Edit::default());
        }
        let edit = &mut self.edits[self.edited];
        edit.index = self.len;
        edit.keeps_accesses = keeps_accesses;
        edit.node.set(op, work);
        edit.node.priority = priority;
        edit.node.barrier = barrier;
        if !keeps_accesses {
            edit.node.accesses.extend(op.uses.iter().map(|used| Access::new(used, step)));
        }
        self.len += 1;
        self.edited += 1;
    }

    /// The nodes that have not been launched, which count as launched from now on.
    pub(crate) fn take_unlaunched(&mut self) -> impl Iterator<Item = &Node> {
        let first = std::mem::replace(&mut self.launched, self.len);
        let edits = &self.edits[..self.edited];
        let base = self.base.as_deref();
        (first..self.len).map(move |index| {
            match edits.binary_search_by_key(&index, |edit| edit.index) {
                Ok(place) => &edits[place].node,
                Err(_) => &base.expect("the step repeats a node of its base").nodes[index],
            }
        })
    }

    /// Makes `plan`, which is the base or is empty, into the step's plan. Returns what that changed.
    pub(crate) fn apply(&mut self, plan: &mut Arc<Plan>) -> Changes {
        self.base = None;
        let plan = Arc::make_mut(plan);
        let is_resized = plan.nodes.len() != self.len;
        plan.nodes.resize_with(self.len, Node::default);
        swap(&mut plan.children, &mut self.children);
        self.apply_edits(plan, self.len);
        if is_resized {
            return Changes { shape: true, touches: true, kept: true };
        }
        self.changes(0..self.len)
    }

    /// Makes the nodes before `end` in `plan`, which is the base, into those of the step. The step goes
    /// on from there. Nothing is dropped.
    pub(crate) fn apply_before(&mut self, plan: &mut Arc<Plan>, end: usize) {
        self.base = None;
        self.apply_edits(Arc::make_mut(plan), end);
        self.base = Some(plan.clone());
    }

    fn apply_edits(&mut self, plan: &mut Plan, end: usize) {
        let pending = &mut self.edits[self.applied..self.edited];
        for edit in pending.iter_mut().take_while(|edit| edit.index < end) {
            edit.swap_with(&mut plan.nodes[edit.index]);
            self.applied += 1;
        }
    }

    fn applied_to(&self, nodes: Range<usize>) -> impl Iterator<Item = &Edit> {
        self.edits[..self.applied].iter().filter(move |edit| nodes.contains(&edit.index))
    }

    /// What the applied edits have changed in some `nodes`.
    pub(crate) fn changes(&self, nodes: Range<usize>) -> Changes {
        let mut all = Changes::default();
        for Edit { changes, .. } in self.applied_to(nodes) {
            all.shape |= changes.shape;
            all.touches |= changes.touches;
            all.kept |= changes.kept;
        }
        all
    }

    /// The places of those `nodes` whose work the applied edits have changed.
    pub(crate) fn to_patch(&self, nodes: Range<usize>) -> impl Iterator<Item = usize> {
        self.applied_to(nodes).filter(|edit| edit.needs_patch).map(|edit| edit.index)
    }

    /// Drops all that it has of this step and the last. That may run users' destructors.
    pub(crate) fn clear(&mut self) {
        let mut edits = std::mem::take(&mut self.edits);
        for edit in &mut edits[..self.edited] {
            edit.node.clear();
        }
        *self = Self { edits, ..Self::default() };
    }
}

impl Edit {
    /// Puts the new node in the place of `old`, and notes how the two differ.
    fn swap_with(&mut self, old: &mut Node) {
        let new = &mut self.node;
        let mut changes = Changes {
            shape: !new.has_shape_of(old),
            touches: new.barrier != old.barrier,
            kept: new.function().map(Arc::as_ptr) != old.function().map(Arc::as_ptr),
        };
        if self.keeps_accesses {
            changes.touches |= !new.closure_touches().eq(old.closure_touches());
            swap(&mut new.accesses, &mut old.accesses);
        } else {
            changes.touches |= !new.touches().eq(old.touches());
            changes.kept |= !new.buffers().eq(old.buffers());
        }
        // A view can shrink while its address stays, and the old prefetch would then reach past it.
        self.needs_patch = !new.has_work_of(old) || changes.touches && new.overlaps();
        self.changes = changes;
        swap(new, old);
    }
}
