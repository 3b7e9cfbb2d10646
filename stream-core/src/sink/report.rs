//! Telling observers of the work that a stream is given.

use smallvec::SmallVec;

use super::entry::Entry;
use crate::hub::{Access, Action, Internal, MemoryId};
use crate::memory::Backing;
use crate::op::{Kind, Op, Retained};

impl Entry<'_> {
    /// Tells observers that the stream is about to get work.
    pub(super) fn announce(&self) {
        if self.runtime.hub.is_active() {
            self.emit(Action::Submitting { stream: self.reported_id() });
        }
    }

    /// Tells observers that the stream, its capture or its plan has taken `op`.
    #[inline]
    pub(super) fn report(&self, op: &Op<'_>) {
        if self.runtime.hub.is_active() {
            self.emit_work(op);
        }
    }

    fn emit_work(&self, op: &Op<'_>) {
        let stream = self.reported_id();
        if let Kind::Record(event) = op.kind {
            return self.emit(Action::RecordAtLaunch { stream, event: event.id });
        }
        let mut accesses = SmallVec::<[Access; 4]>::new();
        for used in op.uses {
            accesses.extend(used.accesses());
        }
        self.emit(Action::Work { stream, name: op.name, accesses: &accesses });
        for used in op.uses.iter().filter(|_| self.member().is_none()) {
            if let Backing::Pinned(pinned) = &used.region.backing {
                self.emit(Internal::Used { stream, resource: pinned.id.into(), write: used.write });
            }
        }
    }

    /// If `op` copies from a pinned buffer, and the graph can have an event after that copy, tells
    /// observers that each launch is done with the buffer there, and returns the buffer's id.
    pub(super) fn report_input(&self, op: &Op<'_>) -> Option<MemoryId> {
        let (Kind::Copy, [from, _]) = (&op.kind, op.uses) else { return None };
        let Backing::Pinned(pinned) = &from.region.backing else { return None };
        let recording = &self.member()?.recording;
        if !self.context().info.event_nodes || recording.is_foreign() {
            return None;
        }
        let stream = self.reported_id();
        self.emit(Internal::Used { stream, resource: pinned.id.into(), write: false });
        Some(pinned.id)
    }

    /// Tells observers that the stream has taken a launch of `graph`.
    pub(super) fn report_launch(&self, graph: &Retained) {
        if !self.runtime.hub.is_active() {
            return;
        }
        let stream = self.id();
        self.emit(Action::Launch { stream, graph: graph.id });
        let mut inputs = Vec::new();
        for (pinned, write) in graph.pinned() {
            if graph.pinned_uses.ends(pinned.id).next().is_some() {
                inputs.push(pinned.id);
            } else {
                self.emit(Internal::Used { stream, resource: pinned.id.into(), write });
            }
        }
        let observed = graph.events().filter(|event| event.is_observed);
        let events: Vec<_> = observed.map(|event| event.id).collect();
        self.emit(Internal::Launched { stream, graph: graph.id, events: &events, inputs: &inputs });
    }
}
