//! Timing a graph's launches, to find out whether overlap makes it faster.
//!
//! The blocks of a kernel that starts early crowd onto the few multiprocessors that have room. That
//! costs nothing if the kernel mostly waits for memory, but one that computes for long can take five
//! times as long. Neither its code nor its grid tells which it is. So in a *trial* the graph's two
//! [`Variant`]s take turns, and the faster one is kept. They take turns at the launches that the user
//! makes anyway, and the host never waits for those.

use std::mem::swap;
use std::time::Duration;

use super::variant::Variant;
use crate::Result;
use crate::base::log;
use crate::driver::EventHandle;
use crate::sink::Entry;

/// The launch of a graph at which its first trial begins. A graph that is rebuilt sooner than this is
/// not worth a second variant.
const FIRST_TRIAL: u64 = 5;
/// Arguments may change how long the kernels take. So another trial begins at this launch, and each
/// time that the count of launches has doubled since.
const SECOND_TRIAL: u64 = 1024;
/// For how many launches the variants take turns.
const TURNS: usize = 12;

pub(super) struct Trial {
    /// The variant that was not launched last.
    pub(super) rival: Variant,
    /// Whether the variant that had won before this trial overlaps. In a first trial it is `false`.
    overlap_had_won: bool,
    turns: Vec<Turn>,
    /// The end of the latest launch, if that came after the turns.
    latest_end: Option<EventHandle>,
}

/// One timed launch.
struct Turn {
    overlaps: bool,
    start: EventHandle,
    end: EventHandle,
}

/// What a launch is to its trial.
enum Stage {
    /// It is a turn, which starts at this event.
    Turn(EventHandle),
    /// The turns are all queued, but the device has not finished them.
    Undecided,
    Decided {
        overlap_wins: bool,
    },
}

impl Trial {
    /// Whether a trial begins at a graph's launch of this number, which counts from 1.
    pub(super) fn begins_at(launch: u64) -> bool {
        launch == FIRST_TRIAL || launch >= SECOND_TRIAL && launch.is_power_of_two()
    }

    /// The trial that begins at that `launch`, or `None` if the `rival` could not be built.
    pub(super) fn new(launch: u64, rival: Result<Variant>) -> Option<Self> {
        let rival = or_give_up(rival)?;
        let overlap_had_won = launch > FIRST_TRIAL && !rival.overlaps;
        Some(Self { rival, overlap_had_won, turns: Vec::new(), latest_end: None })
    }

    /// Launches one of the variants on the stream of `entry`, and leaves that one in `latest`. Returns
    /// the trial, unless it is over.
    ///
    /// # Safety
    ///
    /// Both variants meet the conditions of [`Variant::submit`].
    pub(super) unsafe fn launch(
        mut self,
        latest: &mut Variant,
        entry: &Entry<'_>,
    ) -> Result<Option<Self>> {
        let mut stage = or_give_up(self.begin_launch(entry));
        let is_rivals_launch = match stage {
            // The first turn is not the rival's, as it would have no event to wait for.
            Some(Stage::Turn(_)) => !self.turns.is_empty(),
            Some(Stage::Undecided) => self.rival.overlaps == self.overlap_had_won,
            Some(Stage::Decided { overlap_wins }) => self.rival.overlaps == overlap_wins,
            None => false,
        };
        // SAFETY: the caller's duty is the same.
        unsafe {
            if !is_rivals_launch {
                latest.submit(entry)?;
            } else if or_give_up(self.rival.submit(entry)).is_some() {
                swap(latest, &mut self.rival);
            } else {
                stage = None;
                latest.submit(entry)?;
            }
        }
        Ok(stage.and_then(|stage| self.end_launch(stage, latest.overlaps, entry)))
    }

    /// Readies the stream of `entry` for either variant.
    fn begin_launch(&self, entry: &Entry<'_>) -> Result<Stage> {
        // The driver orders the launches of one executable graph, but not those of two.
        if let Some(end) = self.latest_end.as_ref().or(self.turns.last().map(|turn| &turn.end)) {
            entry.wait(entry.call.op, end)?;
        }
        Ok(match self.turns.get(TURNS - 1) {
            None => Stage::Turn(record(entry)?),
            Some(last) if last.end.peek()? => Stage::Decided { overlap_wins: self.decide()? },
            Some(_) => Stage::Undecided,
        })
    }

    /// Marks the end of a launch, and returns the trial if that goes on.
    fn end_launch(mut self, stage: Stage, overlaps: bool, entry: &Entry<'_>) -> Option<Self> {
        match stage {
            Stage::Turn(start) => {
                self.turns.push(Turn { overlaps, start, end: or_give_up(record(entry))? });
            }
            Stage::Undecided => self.latest_end = Some(or_give_up(record(entry))?),
            Stage::Decided { .. } => return None,
        }
        Some(self)
    }

    /// Whether overlap has won the turns, which have all ended.
    fn decide(&self) -> Result<bool> {
        let (mut with, mut without) = (Vec::new(), Vec::new());
        for Turn { overlaps, start, end } in &self.turns {
            let times = if *overlaps { &mut with } else { &mut without };
            times.push(end.elapsed_since(start)?.unwrap_or_default());
        }
        let (with, without) = (usual(&with), usual(&without));
        log::debug(format_args!("a graph takes {with:?} with overlap, and {without:?} without"));
        Ok(with <= without)
    }
}

/// The mean of some `times` but for the longest, which is likely that of a first launch or of a stall of
/// the host. The shortest would not do, as blocks crowd in some launches and not in others.
fn usual(times: &[Duration]) -> Duration {
    let longest = times.iter().max().copied().unwrap_or_default();
    (times.iter().sum::<Duration>() - longest) / (times.len() as u32 - 1)
}

fn record(entry: &Entry<'_>) -> Result<EventHandle> {
    let event = EventHandle::timed(entry.context())?;
    entry.handle.record(entry.call.op, &event)?;
    Ok(event)
}

/// A trial is only for speed, so a failure of its own ends the trial, and not the user's step.
pub(super) fn or_give_up<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| log::debug(format_args!("overlap was not timed: {error}"))).ok()
}
