//! The one path by which work reaches a stream: copies, fills, kernels, callbacks and launches.
//!
//! Outside a capture it notes which stream uses what, for the retire queue and for pinned memory.
//! Inside one it hands all that to the graph, whose launches come back through here.

use std::panic::Location;

use smallvec::SmallVec;

use super::latch::Pass;
use super::{Hold, Slot};
use crate::backend::{Dispatch, RawStream};
use crate::engine::log_failure;
use crate::graph::Member;
use crate::kernel::Code;
use crate::memory::{Backing, Claim, Pinned, Use};
use crate::observe::{Access, Action, GraphId, Milestone};
use crate::sync::{Arc, Ordering};
use crate::thread::InOperation;
use crate::{Error, ErrorKind, Result};

/// An operation under way. While it lasts, the stream neither enters nor leaves a capture of ours.
pub(crate) struct Entry<'a> {
    pub(crate) member: Option<Member>,
    _pass: Pass<'a>,
    _operation: InOperation,
}

impl Hold<Slot> {
    #[inline(always)]
    pub(crate) fn enter(&self, op: &'static str) -> Result<Entry<'_>> {
        self.admit(op)?;
        let pass = self.latch.pass();
        let member = if pass.flags == 0 { None } else { self.member(op, true)? };
        Ok(Entry { member, _pass: pass, _operation: InOperation::begin() })
    }

    /// [`enter`](Self::enter), for `what` has no place in a graph.
    #[inline]
    pub(crate) fn enter_uncaptured(&self, op: &'static str, what: &str) -> Result<Entry<'_>> {
        let entry = self.enter(op)?;
        if entry.member.is_some() { Err(self.uncapturable(op, what)) } else { Ok(entry) }
    }

    #[cold]
    pub(crate) fn uncapturable(&self, op: &'static str, what: &str) -> Error {
        let message =
            format!("{what} cannot be part of a graph, and {} is capturing", self.describe());
        Error::new(ErrorKind::Capture, op, message)
            .with_help("do it before the capture, or after the graph is launched")
    }
}

pub(crate) struct Submission<'a> {
    pub(crate) slot: &'a Hold<Slot>,
    pub(crate) op: &'static str,
    pub(crate) location: &'static Location<'static>,
    /// Whether memory of other devices may take part, as in a copy.
    pub(crate) any_device: bool,
    claims: Vec<Claim>,
    kept: SmallVec<[Box<dyn Send>; 2]>,
    /// The driver may have been given something that is not yet accounted for.
    unsettled: bool,
    pub(crate) entry: Entry<'a>,
}

impl<'a> Submission<'a> {
    #[inline]
    pub(crate) fn new(
        slot: &'a Hold<Slot>,
        entry: Entry<'a>,
        op: &'static str,
        location: &'static Location<'static>,
    ) -> Self {
        Self {
            slot,
            op,
            location,
            any_device: false,
            claims: Vec::new(),
            kept: SmallVec::new(),
            unsettled: false,
            entry,
        }
    }

    #[inline(always)]
    pub(crate) fn begin(
        slot: &'a Hold<Slot>,
        op: &'static str,
        location: &'static Location<'static>,
    ) -> Result<Self> {
        Ok(Self::new(slot, slot.enter(op)?, op, location))
    }

    #[inline]
    fn capture(&self) -> Option<GraphId> {
        self.entry.member.as_ref().map(|member| member.recording.id)
    }

    /// Keeps `value` for as long as the device may run the work.
    pub(crate) fn keep(&mut self, value: Box<dyn Send>) {
        match &self.entry.member {
            Some(member) => member.keep(value),
            None => self.kept.push(value),
        }
    }

    /// Keeps a kernel's code loaded for as long as the device may run the work.
    #[inline]
    pub(crate) fn keep_code(&mut self, code: &Arc<Code>) {
        match self.capture() {
            None => code.uses.add(self.slot),
            Some(GraphId(graph)) if code.kept_by.load(Ordering::Relaxed) == graph => {}
            Some(GraphId(graph)) => {
                self.keep(Box::new(code.clone()));
                code.kept_by.store(graph, Ordering::Relaxed);
            }
        }
    }

    /// Bars the host from pinned memory until the work is done.
    pub(crate) fn claim(&mut self, pinned: &Arc<Pinned>, write: bool) -> Result<()> {
        self.claims.push(pinned.claim(self.op, self.slot, write)?);
        Ok(())
    }

    /// Queues one piece of work, which `issue` gives to the driver.
    #[inline]
    pub(crate) fn work(
        &mut self,
        name: &str,
        uses: &[Use],
        issue: impl FnOnce(&Self, &Dispatch, RawStream) -> Result<()>,
    ) -> Result<()> {
        self.admit_uses(uses)?;
        // The graph's account must cover whatever a closure launched before it failed or panicked.
        let step = self.entry.member.as_ref().map(|member| member.step(name, uses));
        self.unsettled = step.is_none();
        let engine = &**self.slot.engine();
        let observed = engine.hub.is_active();
        if observed {
            self.announce();
        }
        let issued = issue(self, &engine.backend, self.slot.raw);
        drop(step);
        if observed && issued.is_ok() {
            self.report(name, uses);
        }
        issued.and(self.settle())
    }

    #[cold]
    fn announce(&self) {
        let action = || Action::Submitting { stream: self.slot.id() };
        self.slot.engine().hub.emit(self.capture(), self.location, action);
    }

    #[cold]
    fn report(&self, name: &str, uses: &[Use]) {
        let accesses: SmallVec<[Access; 4]> = uses.iter().filter_map(Use::access).collect();
        let action = || Action::Work { stream: self.slot.id(), name, accesses: &accesses };
        self.slot.engine().hub.emit(self.capture(), self.location, action);
    }

    /// Queues a launch of `graph`, whose memory the caller has tracked and claimed.
    pub(crate) fn launch(
        mut self,
        graph: GraphId,
        issue: impl FnOnce(&Dispatch, RawStream) -> Result<()>,
    ) -> Result<()> {
        let (slot, engine) = (self.slot, self.slot.engine());
        self.unsettled = true;
        if engine.hub.is_active() {
            self.announce();
        }
        let issued = issue(&engine.backend, slot.raw);
        if issued.is_ok() {
            engine.hub.emit(None, self.location, || Action::Launch { stream: slot.id(), graph });
        }
        issued.and(self.settle())
    }

    /// Mostly the stream, or its capture, has used all of the memory before, and nothing is to do.
    #[inline(always)]
    fn admit_uses(&mut self, uses: &[Use]) -> Result<()> {
        let (slot, home) = (&**self.slot, &**self.slot.device.primary());
        let is_known = |used: &Use| match (&used.region.backing, &self.entry.member) {
            (Backing::Device(allocation), _) if !allocation.block.device.is(home) => false,
            (Backing::Device(allocation), Some(member)) => member.already_keeps(allocation),
            (Backing::Device(allocation), None) => {
                allocation.birth.is_none() && allocation.block.uses.has(slot)
            }
            _ => false,
        };
        if uses.iter().all(is_known) { Ok(()) } else { self.admit_new_uses(uses) }
    }

    #[inline(never)]
    fn admit_new_uses(&mut self, uses: &[Use]) -> Result<()> {
        for used in uses {
            used.region.check_reachable(self.op, &self.slot.device, self.any_device)?;
        }
        if let Some(member) = &self.entry.member {
            return member.prepare(self.op, self.slot, uses);
        }
        for used in uses {
            let tracked = match &used.region.backing {
                Backing::Device(allocation) => allocation.track(self.op, self.slot),
                Backing::Pinned(pinned) => self.claim(pinned, used.write),
                Backing::Foreign { .. } => Ok(()),
            };
            tracked.map_err(|error| used.region.blame(error))?;
        }
        Ok(())
    }

    #[inline]
    fn settle(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.unsettled) {
            return Ok(());
        }
        self.slot.note_work();
        if self.slot.is_owned() && self.claims.is_empty() && self.kept.is_empty() {
            return Ok(());
        }
        self.settle_with_care()
    }

    fn settle_with_care(&mut self) -> Result<()> {
        let (slot, engine) = (self.slot, self.slot.engine());
        let Self { claims, kept, .. } = self;
        let mut result = Ok(());
        if !slot.is_owned() || !claims.is_empty() {
            match slot.seal() {
                Ok(fence) if !claims.is_empty() => {
                    let milestone = Milestone::record(engine, slot.id(), self.location);
                    claims.drain(..).for_each(|claim| claim.pending(&fence, &milestone));
                }
                Ok(_) => {}
                Err(error) => {
                    result = Err(error);
                    if !slot.wait_instead_of_fence() {
                        claims.drain(..).for_each(Claim::abandon);
                    }
                }
            }
        }
        if !kept.is_empty() {
            engine.retire_kept(slot, kept.drain(..));
        }
        result
    }
}

impl Drop for Submission<'_> {
    #[inline]
    fn drop(&mut self) {
        // A device closure panicked.
        if self.unsettled {
            log_failure(self.settle());
        }
    }
}
