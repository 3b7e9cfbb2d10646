//! Adding an operation to a planned step.
//!
//! Most operations become nodes with no call to the driver. Two kinds are *opaque*, and cannot: a
//! closure, as the library does not see into it, and a kernel on a partition, as only a capture ties a
//! node to one. Those are captured into a [`child`] graph or, where the driver has no graphs, run
//! [`early`].

mod child;
mod cuts;
mod early;

use super::entry::Entry;
use super::recording::{Log, PlanLog, Recording, RunsOn, ended};
use crate::base::{Arc, Mutex};
use crate::memory::{Allocation, Block, NeedsBlock, Request, Use};
use crate::op::{Barrier, Kind, Op, Part};
use crate::plan::{Likeness, Work};
use crate::queue::StreamState;
use crate::{Error, ErrorKind, Result};

/// An entered stream that is in a planned step.
pub(super) struct PlanSink<'a> {
    pub(super) entry: &'a Entry<'a>,
    pub(super) log: &'a Mutex<Option<PlanLog>>,
}

/// Whether an operation was the last step's over again, perhaps with new arguments.
enum Repeat {
    No,
    Yes { has_passed_a_cut: bool },
}

impl PlanSink<'_> {
    #[inline]
    pub(super) fn submit(&self, op: &mut Op<'_>) -> Result<()> {
        let has_passed_a_cut = match self.repeat(op)? {
            Repeat::No => self.add(op)?,
            Repeat::Yes { has_passed_a_cut } => {
                if self.entry.runtime.hub.is_active() {
                    self.entry.announce();
                    let first = self.edit(|plan| Ok(plan.planner.draft.len - 1))?;
                    self.report(op, first)?;
                }
                has_passed_a_cut
            }
        };
        if has_passed_a_cut { self.launch_due_piece() } else { Ok(()) }
    }

    /// Adds `op` if the last step had that launch at the same place, which proves its memory valid.
    /// Nearly every launch of a warm step ends here, so this must stay quick.
    #[inline]
    fn repeat(&self, op: &Op<'_>) -> Result<Repeat> {
        let Some(launch) = op.launch() else { return Ok(Repeat::No) };
        let mut plan = self.log.lock();
        let Some(plan) = &mut *plan else { return Ok(Repeat::No) };
        let context = self.entry.context();
        if !Arc::ptr_eq(&launch.function.code.module.context, context)
            || plan.is_setting_up()
            || plan.cannot_hold_back()
        {
            return Ok(Repeat::No);
        }
        let draft = &mut plan.planner.draft;
        match draft.compare(op, launch, plan.log.retained.id, self.entry.handle.priority) {
            Likeness::Same => draft.repeat(),
            Likeness::NewArguments => {
                launch.validate(context)?;
                plan.add_nodes(self.entry, op)?;
            }
            Likeness::Other => return Ok(Repeat::No),
        }
        plan.list_unlaunched(op);
        Ok(Repeat::Yes { has_passed_a_cut: plan.has_passed_a_cut() })
    }

    /// Adds any operation, and returns whether the step has passed a cut.
    fn add(&self, op: &mut Op<'_>) -> Result<bool> {
        if !self.entry.admit(op)? {
            return Ok(false);
        }
        let is_opaque = match op.kind {
            Kind::Closure { .. } => true,
            Kind::Kernel(_) => self.entry.context().is_partition(),
            _ => false,
        };
        let (first, runs_on) =
            self.edit(|plan| Ok((plan.planner.draft.len, plan.runs_on.clone())))?;
        match runs_on {
            RunsOn::Graph if is_opaque => child::add(self, op)?,
            RunsOn::Graph => self.add_commands(op)?,
            RunsOn::Lanes(outer) => early::add(self, &outer, op, is_opaque)?,
        }
        self.report(op, first)?;
        self.edit(|plan| Ok(plan.has_passed_a_cut()))
    }

    /// Adds the nodes of `op`, and keeps what those need.
    fn add_commands(&self, op: &mut Op<'_>) -> Result<()> {
        let call = self.entry.call;
        self.edit(|plan| {
            plan.check_not_nested(call.op, false)?;
            plan.log.retained.add_op(call.op, op, false)?;
            plan.list_unlaunched(op);
            plan.add_nodes(self.entry, op)
        })
    }

    /// Allocates a buffer of the step, unless that needs a block which is not `new_block`. The plan's
    /// edges order the uses of memory that is reused.
    pub(super) fn try_allocate(
        &self,
        bytes: usize,
        new_block: &mut Option<Arc<Block>>,
    ) -> Result<Result<Arc<Allocation>, NeedsBlock>> {
        self.edit(|plan| {
            plan.check_not_nested(self.entry.call.op, false)?;
            let Log { temporaries, retained, .. } = &mut plan.log;
            let request = Request { bytes, graph: retained.id, is_foreign: false, position: None };
            let place = temporaries.find_place(&request, &mut retained.own_memory, new_block);
            Ok(place.map(|place| temporaries.allocate(&request, place, &mut retained.own_memory)))
        })
    }

    /// Tells observers of `op`, whose nodes are those from `first` on, and logs where it ends.
    fn report(&self, op: &Op<'_>, first: usize) -> Result<()> {
        self.entry.report(op);
        let input = self.entry.report_input(op);
        self.edit(|PlanLog { log, planner, .. }| {
            let end = planner.draft.len;
            // An empty copy or fill has no node, and a record is no work.
            if let Some(spans) = &mut log.spans
                && first < end
                && !matches!(op.kind, Kind::Record(_))
            {
                spans.add(op, self.entry.call.location, [first, end - 1]);
            }
            if let Some(input) = input {
                log.retained.pinned_uses.end_copy_after(input, end);
            }
            Ok(())
        })
    }

    /// Runs `edit` under the log's lock, so it must drop nothing that reaches user code.
    fn edit<R>(&self, edit: impl FnOnce(&mut PlanLog) -> Result<R>) -> Result<R> {
        self.log.lock().as_mut().map_or_else(|| Err(ended(self.entry.call.op)), edit)
    }
}

impl PlanLog {
    /// Whether a stream's value is being built.
    fn is_setting_up(&self) -> bool {
        self.log.temporaries.setting_up > 0
    }

    /// Whether a device with no graphs must be given the next node at once. That is so if a running
    /// closure is about to use what the node sets up. It is also so if another library can queue work
    /// on the outer stream, as that work must keep its place among the nodes.
    fn cannot_hold_back(&self) -> bool {
        self.planner.closure.is_some()
            || matches!(&self.runs_on, RunsOn::Lanes(outer) if outer.target.state.is_exposed())
    }

    /// Adds a node for each of the commands of `op`.
    fn add_nodes(&mut self, entry: &Entry<'_>, op: &Op<'_>) -> Result<()> {
        op.commands(true, &mut |command| {
            self.add_node(entry, op, Work::of(command, op, entry.call));
            Ok(())
        })
    }

    fn add_node(&mut self, stream: &StreamState, op: &Op<'_>, work: Work) {
        let barrier = if self.is_setting_up() { Some(Barrier::SetsUp) } else { op.barrier() };
        // A repeated launch is not tracked, so after one no buffer can be proved to be an output.
        if !self.planner.draft.has_repeats() {
            Use::track_shared_blocks(op.uses, self.log.retained.id);
        }
        self.planner.draft.add(op, work, self.log.retained.id, stream.handle.priority, barrier);
    }

    /// On lanes, lists what `op` needs for the early launch that may include it.
    fn list_unlaunched(&mut self, op: &Op<'_>) {
        if let RunsOn::Lanes(_) = self.runs_on {
            self.planner.unlaunched.extend(Part::all_of(op));
        }
    }

    /// Refuses a call from inside a closure: an operation's place among the closure's own work would be
    /// lost, and a buffer's uses would be unknown. Only the set-up of a stream's value is allowed, and
    /// goes before the closure, unless it is opaque itself.
    fn check_not_nested(&self, op: &'static str, is_opaque: bool) -> Result<()> {
        if self.planner.closure.is_none() || self.is_setting_up() && !is_opaque {
            return Ok(());
        }
        let message = "a planned step cannot queue work or allocate from inside a device closure";
        Err(Error::new(ErrorKind::Capture, op, message)
            .with_help("do it before or after that `Work`"))
    }
}

impl Recording {
    /// Has a planned step watch a stream that has just joined it, if another library can reach it.
    pub(crate) fn watch_if_exposed(&self, stream: &Arc<StreamState>) {
        self.edit_plan(|plan| {
            if matches!(plan.runs_on, RunsOn::Graph) && stream.is_exposed() {
                plan.planner.watch(stream);
            }
        });
    }

    /// Guards a planned step against stray work on a stream whose raw handle is being given out. With no
    /// graphs nothing can be watched, so the step fails unless a closure is what asks.
    pub(crate) fn guard_against_stray_work(&self, stream: &Arc<StreamState>) {
        self.edit_plan(|PlanLog { planner, runs_on, .. }| match runs_on {
            RunsOn::Graph => planner.watch(stream),
            RunsOn::Lanes(_) if planner.closure.is_none() => planner.fail_for_stray_work(stream),
            RunsOn::Lanes(_) => {}
        });
    }
}
