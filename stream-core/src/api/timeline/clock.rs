//! Turning points in streams into times on the host's clock.
//!
//! A *stamp* is a timed event in a stream. A device reports only the time between two of its
//! events, so its times must be shifted onto the host's clock. It cannot reach an event before the
//! host records it, and on an idle stream it reaches it at once. So the right shift is the smallest
//! one that puts no stamp before the time at which the host recorded it.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Deref;
use std::time::{Duration, Instant};

use crate::base::shared::Ref;
use crate::base::sync::{Arc, Mutex};
use crate::driver::{Context, Driver, EventHandle};
use crate::op::{SpanEvents, TimedLaunch};
use crate::queue::StreamState;
use crate::{Error, Result};

pub(super) type Nanos = i64;

/// After this many stamps, the events that are done go back to the pool.
const SWEEP_EVERY: usize = 32;
/// CUDA gives an interval as an `f32`, so long ones are coarse. An event more than this after the
/// base becomes the new base.
const LONGEST_INTERVAL: Nanos = 500_000_000;

/// A point in a stream, whose time is known once the device has reached it.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    device: usize,
    index: usize,
}

pub(super) struct Clocks {
    began: Instant,
    virtual_start: Duration,
    state: Mutex<Times>,
}

/// The times of the stamps so far.
#[derive(Default)]
pub(super) struct Times {
    devices: BTreeMap<usize, DeviceClock>,
    /// The first error that left a stamp without a time.
    pub(super) failure: Option<Error>,
}

struct DeviceClock {
    /// The event that others are measured from, and its time since the device's first.
    base: (StampEvent, Nanos),
    /// What to add to the device's times to get the host's.
    shift: Nanos,
    times: Vec<Option<Nanos>>,
    /// By stream, in the order in which they will be reached.
    pending: HashMap<u64, VecDeque<Pending>>,
    /// How many `times` there were at the last sweep.
    swept: usize,
}

struct Pending {
    event: StampEvent,
    index: usize,
    /// A time on the host at which it was not yet recorded.
    recorded: Nanos,
}

enum StampEvent {
    Own(EventHandle),
    /// One of the events of a graph's launch.
    InGraph(SpanEvents, usize),
}

impl Deref for StampEvent {
    type Target = EventHandle;

    fn deref(&self) -> &EventHandle {
        match self {
            Self::Own(event) => event,
            Self::InGraph(events, index) => &events[*index],
        }
    }
}

fn nanos(duration: Duration) -> Nanos {
    duration.as_nanos().try_into().unwrap_or(Nanos::MAX)
}

impl Clocks {
    pub(super) fn new(driver: &Driver) -> Self {
        let virtual_start = driver.virtual_time().unwrap_or_default();
        Self { began: Instant::now(), virtual_start, state: Mutex::default() }
    }

    pub(super) fn host_time(&self, driver: &Driver) -> Nanos {
        let since_start = |now: Duration| now.saturating_sub(self.virtual_start);
        nanos(driver.virtual_time().map_or_else(|| self.began.elapsed(), since_start))
    }

    /// Records a stamp. The stream's handle must be valid on this thread.
    pub(super) fn stamp(&self, stream: &Arc<StreamState>) -> Option<Stamp> {
        self.try_stamp(stream).unwrap_or_else(|error| {
            self.state.lock().failure.get_or_insert(error);
            None
        })
    }

    fn try_stamp(&self, stream: &Arc<StreamState>) -> Result<Option<Stamp>> {
        let (driver, device) = (&stream.context().driver, stream.context().unpartitioned());
        driver.check_callable("timeline")?;
        if !device.is_primary() {
            // Its owner may destroy such a context while the timeline still has events in it.
            return Err(Error::unsupported("timeline", "timing in another library's context"));
        }
        if !self.state.lock().devices.contains_key(&device.ordinal) {
            let clock = DeviceClock::start(device, self.host_time(driver))?;
            self.state.lock().devices.entry(device.ordinal).or_insert(clock);
        }

        // Polling an event that went into a capture would break it. The guard keeps our captures
        // from beginning, and the second check catches one that another library began.
        let (event, guard) = (EventHandle::timed(device)?, stream.guard());
        if stream.is_capturing() {
            return Ok(None);
        }
        let recorded = self.host_time(driver);
        stream.handle.record("timeline", &event)?;
        if stream.is_capturing() {
            return Ok(None);
        }
        drop(guard);

        Ok(self.add(device.ordinal, stream.serial, [StampEvent::Own(event)], recorded).pop())
    }

    /// A stamp for each event of a launch, or none if its stream could not be stamped.
    pub(super) fn adopt(&self, launch: &TimedLaunch) -> Vec<Stamp> {
        let TimedLaunch { stream, events, .. } = launch;
        let each = (0..events.len()).map(|index| StampEvent::InGraph(events.clone(), index));
        self.add(stream.device(), launch.serial, each, 0)
    }

    fn add(
        &self,
        device: usize,
        stream: u64,
        events: impl IntoIterator<Item = StampEvent>,
        recorded: Nanos,
    ) -> Vec<Stamp> {
        let Times { devices, failure } = &mut *self.state.lock();
        // It is gone if the timeline was finished meanwhile.
        let Some(clock) = devices.get_mut(&device) else { return Vec::new() };
        let (first, line) = (clock.times.len(), clock.pending.entry(stream).or_default());
        for (index, event) in (first..).zip(events) {
            clock.times.push(None);
            line.push_back(Pending { event, index, recorded });
        }
        if clock.times.len() >= clock.swept + SWEEP_EVERY {
            clock.sweep(EventHandle::peek, failure);
        }
        (first..clock.times.len()).map(|index| Stamp { device, index }).collect()
    }

    /// Waits for every stamp.
    pub(super) fn finish(&self) -> Times {
        let mut state = std::mem::take(&mut *self.state.lock());
        for clock in state.devices.values_mut() {
            clock.sweep(|event| event.synchronize().map(|()| true), &mut state.failure);
        }
        state
    }
}

impl DeviceClock {
    fn start(device: &Ref<Context>, now: Nanos) -> Result<Self> {
        let event = EventHandle::timed(device)?;
        event.record_now()?;
        let (times, pending) = Default::default();
        Ok(Self { base: (StampEvent::Own(event), 0), shift: now, times, pending, swept: 0 })
    }

    /// Reads and releases the events that are done. One that fails leaves its stamp with no time.
    fn sweep(&mut self, done: fn(&EventHandle) -> Result<bool>, failure: &mut Option<Error>) {
        self.swept = self.times.len();
        if let Ok(false) = done(&self.base.0) {
            return;
        }
        let mut pending = std::mem::take(&mut self.pending);
        pending.retain(|_, line| {
            while let Some(next) = line.pop_front() {
                let result = match done(&next.event) {
                    Ok(false) => {
                        line.push_front(next);
                        return true;
                    }
                    outcome => outcome.and_then(|_| self.read(next)),
                };
                *failure = failure.take().or(result.err());
            }
            false
        });
        self.pending = pending;
    }

    fn read(&mut self, Pending { event, index, recorded }: Pending) -> Result<()> {
        let interval = match event.elapsed_since(&self.base.0)? {
            Some(after) => nanos(after),
            None => -self.base.0.elapsed_since(&event)?.map_or(0, nanos),
        };
        let time = self.base.1.saturating_add(interval);
        self.times[index] = Some(time);
        self.shift = self.shift.max(recorded.saturating_sub(time));
        if interval > LONGEST_INTERVAL {
            self.base = (event, time);
        }
        Ok(())
    }
}

impl Times {
    pub(super) fn of(&self, stamp: Stamp) -> Option<Nanos> {
        let clock = self.devices.get(&stamp.device)?;
        Some(clock.times.get(stamp.index).copied()??.saturating_add(clock.shift))
    }
}
