//! Timing a graph's launches, to find out whether overlap makes it faster.
//!
//! The blocks of a kernel that starts early crowd onto the few multiprocessors that have room. That
//! costs nothing if the kernel mostly waits for memory, but one that computes for long can take five
//! times as long. Neither its code nor its grid tells which it is. So in a *trial* the graph's two
//! [`Variant`]s take turns, and the faster one is kept. They take turns at the launches that the user
//! makes anyway, and the host never waits for those.

use std::collections::VecDeque;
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
    /// The launches whose times have not been read, oldest first.
    pending: VecDeque<TimedLaunch>,
    /// The times that have been read, of the variant that overlaps and of the other one.
    with_overlap: Vec<Duration>,
    without_overlap: Vec<Duration>,
}

struct TimedLaunch {
    overlaps: bool,
    start: EventHandle,
    end: EventHandle,
}

impl Trial {
    /// Whether a trial begins at a graph's launch of this number, which counts from 1.
    pub(super) fn begins_at(launch: u64) -> bool {
        launch == FIRST_TRIAL || launch >= SECOND_TRIAL && launch.is_power_of_two()
    }

    /// Returns `None` if the `rival` could not be built.
    pub(super) fn new(rival: Result<Variant>) -> Option<Self> {
        Some(Self {
            rival: or_give_up(rival)?,
            pending: VecDeque::new(),
            with_overlap: Vec::new(),
            without_overlap: Vec::new(),
        })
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
        let start = or_give_up(self.start_launch(entry));
        if start.is_some() && self.is_rivals_turn() {
            // SAFETY: the caller's duty is the same.
            unsafe { self.rival.submit(entry) }?;
            swap(latest, &mut self.rival);
        } else {
            // SAFETY: as above.
            unsafe { latest.submit(entry) }?;
        }

        if self.times_read() == TURNS {
            let (with, without) = (usual(&self.with_overlap), usual(&self.without_overlap));
            log::debug(format_args!(
                "a graph takes {with:?} with overlap, and {without:?} without"
            ));
            return Ok(None);
        }
        let Some(start) = start else { return Ok(None) };
        let Some(end) = or_give_up(record(entry)) else { return Ok(None) };
        self.pending.push_back(TimedLaunch { overlaps: latest.overlaps, start, end });
        Ok(Some(self))
    }

    /// Readies the stream of `entry` for either variant, and marks where the launch starts.
    fn start_launch(&mut self, entry: &Entry<'_>) -> Result<EventHandle> {
        self.read_times()?;
        // The driver orders the launches of one executable graph, but not those of two.
        if let Some(last) = self.pending.back() {
            entry.wait(entry.call.op, &last.end)?;
        }
        record(entry)
    }

    /// Reads the times of the turns that have ended.
    fn read_times(&mut self) -> Result<()> {
        while self.times_read() < TURNS
            && let Some(launch) = self.pending.front()
            && launch.end.peek()?
        {
            let times =
                if launch.overlaps { &mut self.with_overlap } else { &mut self.without_overlap };
            times.push(launch.end.elapsed_since(&launch.start)?.unwrap_or_default());
            self.pending.pop_front();
        }
        Ok(())
    }

    fn times_read(&self) -> usize {
        self.with_overlap.len() + self.without_overlap.len()
    }

    fn is_rivals_turn(&self) -> bool {
        if self.times_read() == TURNS {
            let overlap_wins = usual(&self.with_overlap) <= usual(&self.without_overlap);
            return self.rival.overlaps == overlap_wins;
        }
        // The first launch is not the rival's, as it would have no event to wait for.
        (1..TURNS).contains(&(self.times_read() + self.pending.len()))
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
fn or_give_up<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| log::debug(format_args!("overlap was not timed: {error}"))).ok()
}
