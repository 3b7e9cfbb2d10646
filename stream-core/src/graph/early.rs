//! Launching the [pieces](super::pieces) of a planned step while the rest of it is recorded.
//!
//! For as long as a step is recorded, an [`EarlyLaunches`] has the graphs of its key's last step. Each
//! time that the step passes a cut, the piece before that cut is patched and launched. The first piece
//! that cannot be patched or launched yet ends the early launches, and waits with the rest for the
//! step's end.

use super::mistakes::Strictness;
use super::planned_step::{PlannedStep, Runner};
use super::step::{Form, StepGraph};
use crate::base::{Arc, Call, Mutex, thread};
use crate::op::{Part, Queued, Retained};
use crate::sink::{LaunchEarly, Outer, OuterWatch, Recording};
use crate::{ErrorKind, Result};

pub(crate) struct EarlyLaunches {
    outer: Outer,
    strictness: Strictness,
    /// `None` during a launch, which may run users' destructors, and once the step has ended. Only the
    /// step's own thread comes here.
    lent: Mutex<Option<Lent>>,
}

struct Lent {
    previous: StepGraph,
    watch: Option<Arc<OuterWatch>>,
}

impl EarlyLaunches {
    /// Has the step of `recording` launch early, if the `previous` step of its key was in pieces. That
    /// step is then taken until the [end](Self::end). `watch` is the watch of the outer stream.
    pub(crate) fn begin(
        recording: &Recording,
        previous: &mut Option<StepGraph>,
        outer: Outer,
        watch: Option<Arc<OuterWatch>>,
        strictness: Strictness,
    ) -> Option<Arc<Self>> {
        let first_cut = previous.as_mut()?.pieces()?.next_cut()?;
        let lent = Mutex::new(Some(Lent { previous: previous.take()?, watch }));
        let launches = Arc::new(Self { outer, strictness, lent });
        recording.launch_early(launches.clone(), first_cut);
        Some(launches)
    }

    /// Gives back the `previous` step, and returns how many of its pieces were launched.
    pub(crate) fn end(&self, previous: &mut Option<StepGraph>) -> usize {
        let lent = self.lent.lock().take();
        *previous = lent.map(|lent| lent.previous);
        previous.as_mut().and_then(StepGraph::pieces).map_or(0, |pieces| pieces.launched())
    }
}

impl LaunchEarly for EarlyLaunches {
    fn launch_piece(&self, call: Call, recording: &Recording) -> Result<()> {
        let Outer { target, arena } = &self.outer;
        let lent = self.lent.lock().take();
        let mut lent = scopeguard::guard(lent, |lent| *self.lent.lock() = lent);
        let Some(Lent { previous, watch }) = &mut *lent else { return Ok(()) };
        let Form::Planned(PlannedStep { plan, runner: Runner::Graphs(pieces) }) =
            &mut previous.form
        else {
            return Ok(());
        };

        let needs = recording.edit_draft(call.op, |draft, log| {
            let retained = &log.retained;
            if must_be_launched_whole(retained) || self.strictness.check_closures(draft).is_err() {
                return Ok(None);
            }
            // SAFETY: the step was drafted from this plan, and no other step has had it since.
            let patched = unsafe { pieces.patch_next(plan, draft, log, &target.state) }?;
            Ok(patched.map(|mut parts| {
                parts.extend_from_slice(&retained.parts);
                (parts, retained.own_memory.blocks.clone())
            }))
        })?;
        let Some((parts, temporaries)) = needs else { return Ok(()) };

        // The step's own code may not use its outer stream, but this may.
        let enter = || target.enter_uncaptured(call, "a launch");
        let outer = thread::while_set(|thread| &thread.outer_stream, 0, enter)?;
        // Entering the stream has ended its watch. If that caught work, the step lacks it and will fail.
        if watch.as_ref().is_some_and(|watch| watch.has_failed()) {
            return Ok(());
        }
        arena.move_to(&outer)?;
        for block in &temporaries {
            block.track(&outer)?;
        }
        let next_cut = match Queued::parts(&outer, call, &parts) {
            // The host is using one of the pinned buffers, and may be done with it by the step's end.
            Err(error) if error.kind() == ErrorKind::Busy => None,
            queued => {
                let mut queued = queued?;
                recording.edit_draft(call.op, |_, log| {
                    log.retained.users.add(&outer);
                    // SAFETY: the outer stream is in no capture. It is now a user of what the piece's
                    // nodes have, and of all else that the step has retained so far.
                    unsafe { pieces.launch_next(plan, &outer) }
                })?;
                outer.report_partial_launch(recording.id);
                queued.settle()?;
                pieces.next_cut()
            }
        };
        drop(outer);

        if let Some(watch) = watch {
            watch.resume()?;
        }
        recording.edit_draft(call.op, |draft, _| {
            draft.next_cut = next_cut;
            Ok(())
        })
    }
}

/// Whether a step has work whose launch others must learn of: a callback, the record of an event, or
/// the set-up of a stream's value. They learn of it only from the launch that ends the step.
fn must_be_launched_whole(retained: &Retained) -> bool {
    retained.parts.iter().any(|part| {
        matches!(part, Part::Callback(_) | Part::Event(_) | Part::Local { sets_up: true, .. })
    })
}
