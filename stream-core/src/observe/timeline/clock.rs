//! Finding the times of stamps.
//!
//! A *stamp* is a timed event in a stream. A device reports only the time between two of its
//! events, so its times must be shifted onto the host's clock. It cannot reach an event before the
//! host records it, and on an idle stream it reaches it at once. So the right shift is the smallest
//! one that puts no stamp before the time at which the host recorded it.
//!
//! The driver is never asked about an event while the clocks are locked.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use stream_core_trace::{Nanos, Stamp};

use crate::base::sync::{Arc, Mutex};
use crate::driver::{Driver, EventHandle};
use crate::queue::{SpanEvents, StreamState, TimedLaunch};
use crate::{Error, Result, StreamId};

/// After this many stamps, the events that are done go back to the pool.
const SWEEP_EVERY: usize = 32;
/// CUDA gives an interval as an `f32`, so long ones are coarse. An event more than this after the
/// base becomes the new base.
const LONGEST_INTERVAL: Nanos = 500_000_000;

/// The host's clock and those of the devices, for one timeline.
pub(super) struct Clocks {
    began: Instant,
    /// The simulation's time when the timeline began.
    virtual_start: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By each device's ordinal, the event that its others are measured from.
    bases: HashMap<usize, Base>,
    /// By each device's ordinal, what to add to its times to get the host's.
    shifts: BTreeMap<usize, Nanos>,
    /// Each stream's stamps that have no time yet, in the order in which they will be reached.
    pending: HashMap<StreamId, VecDeque<Pending>>,
    /// How many stamps were added since the last sweep.
    unswept: usize,
    /// The first error that left a stamp without a time.
    failure: Option<Error>,
}

#[derive(Clone)]
struct Base {
    event: StampEvent,
    /// Its time since the device's first event.
    time: Nanos,
}

#[derive(Clone)]
struct Pending {
    event: StampEvent,
    stamp: Arc<Stamp>,
    /// A time on the host at which the event was not yet recorded.
    not_before: Nanos,
}

#[derive(Clone)]
enum StampEvent {
    Own(Arc<EventHandle>),
    InGraph { events: SpanEvents, index: usize },
}

impl StampEvent {
    fn handle(&self) -> &EventHandle {
        match self {
            Self::Own(event) => event,
            Self::InGraph { events, index } => &events[*index],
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

    /// The time on the host since the timeline began.
    pub(super) fn host_time(&self, driver: &Driver) -> Nanos {
        match driver.virtual_time() {
            Some(now) => nanos(now.saturating_sub(self.virtual_start)),
            None => nanos(self.began.elapsed()),
        }
    }

    /// Stamps the present end of a stream, whose handle must be valid on this thread.
    pub(super) fn stamp(&self, stream: &Arc<StreamState>) -> Option<Arc<Stamp>> {
        self.try_stamp(stream).unwrap_or_else(|error| {
            self.state.lock().failure.get_or_insert(error);
            None
        })
    }

    fn try_stamp(&self, stream: &Arc<StreamState>) -> Result<Option<Arc<Stamp>>> {
        let driver = &stream.context().driver;
        let device = stream.context().unpartitioned();
        driver.check_callable("timeline")?;
        if !device.is_primary() {
            // Its owner may destroy such a context while the timeline still has events in it.
            return Err(Error::unsupported("timeline", "timing in another library's context"));
        }
        if !self.state.lock().bases.contains_key(&device.ordinal) {
            let shift = self.host_time(driver);
            let first = Arc::new(EventHandle::timed(device)?);
            first.record_now()?;
            let base = Base { event: StampEvent::Own(first.clone()), time: 0 };
            let mut state = self.state.lock();
            state.bases.entry(device.ordinal).or_insert(base);
            state.shifts.entry(device.ordinal).or_insert(shift);
        }

        // Polling an event that went into a capture would break it. The guard keeps our captures
        // from beginning, and the second check catches one that another library began.
        let event = EventHandle::timed(device)?;
        let guard = stream.guard();
        if stream.is_capturing() {
            return Ok(None);
        }
        let not_before = self.host_time(driver);
        stream.handle.record("timeline", &event)?;
        if stream.is_capturing() {
            return Ok(None);
        }
        drop(guard);

        let stream_name = stream.holder.lock().name.clone();
        let stamp = Arc::new(Stamp { stream: stream.id(), stream_name, time: OnceLock::new() });
        let event = StampEvent::Own(Arc::new(event));
        self.add(Pending { event, stamp: stamp.clone(), not_before });
        Ok(Some(stamp))
    }

    /// A stamp for each event of a launch, or none if its device could not be stamped.
    pub(super) fn stamp_launch(&self, launch: &TimedLaunch) -> Vec<Arc<Stamp>> {
        let stream = launch.stream;
        let mut stamps = Vec::new();
        if self.state.lock().bases.contains_key(&stream.device()) {
            for index in 0..launch.events.len() {
                let stamp = Arc::new(Stamp { stream, stream_name: None, time: OnceLock::new() });
                let event = StampEvent::InGraph { events: launch.events.clone(), index };
                self.add(Pending { event, stamp: stamp.clone(), not_before: 0 });
                stamps.push(stamp);
            }
        }
        stamps
    }

    fn add(&self, pending: Pending) {
        let mut state = self.state.lock();
        state.pending.entry(pending.stamp.stream).or_default().push_back(pending);
        state.unswept += 1;
        if state.unswept >= SWEEP_EVERY {
            state.unswept = 0;
            drop(state);
            self.sweep(EventHandle::peek);
        }
    }

    /// Waits for every stamp. Returns the devices' shifts, and why some stamps have no time.
    pub(super) fn finish(&self) -> (BTreeMap<usize, Nanos>, Option<Error>) {
        self.sweep(|event| event.synchronize().map(|()| true));
        let mut state = self.state.lock();
        (state.shifts.clone(), state.failure.take())
    }

    /// Reads and releases the events that are done. `is_done` polls an event or waits for it. An
    /// event that fails leaves its stamp with no time. Several threads may sweep at once.
    fn sweep(&self, is_done: fn(&EventHandle) -> Result<bool>) {
        let streams: Vec<StreamId> = self.state.lock().pending.keys().copied().collect();
        for stream in streams {
            // The clones of events that are made here keep them from being released under the lock.
            let base = self.state.lock().bases[&stream.device()].clone();
            if let Ok(false) = is_done(base.event.handle()) {
                continue;
            }
            loop {
                let Some((next, base)) = self.state.lock().first_pending(stream) else { break };
                let time = match is_done(next.event.handle()) {
                    Ok(false) => break,
                    Ok(true) => base.time_of(next.event.handle()),
                    Err(error) => Err(error),
                };
                self.state.lock().resolve(&next, time);
            }
        }
    }
}

impl Base {
    /// The time of an event that is done, since the device's first event.
    fn time_of(&self, event: &EventHandle) -> Result<Nanos> {
        let base = self.event.handle();
        let interval = match event.elapsed_since(base)? {
            Some(after) => nanos(after),
            None => -base.elapsed_since(event)?.map_or(0, nanos),
        };
        Ok(self.time.saturating_add(interval))
    }
}

impl State {
    /// A stream's first pending stamp, and what to measure it from.
    fn first_pending(&self, stream: StreamId) -> Option<(Pending, Base)> {
        let first = self.pending.get(&stream)?.front()?;
        Some((first.clone(), self.bases[&stream.device()].clone()))
    }

    /// Gives a stream's first pending stamp its time, unless another thread has done so meanwhile.
    fn resolve(&mut self, first: &Pending, time: Result<Nanos>) {
        let stream = first.stamp.stream;
        let Some(pending) = self.pending.get_mut(&stream) else { return };
        if !Arc::ptr_eq(&pending[0].stamp, &first.stamp) {
            return;
        }
        pending.pop_front();
        if pending.is_empty() {
            self.pending.remove(&stream);
        }
        match time {
            Ok(time) => {
                _ = first.stamp.time.set(time);
                let shift = self.shifts.entry(stream.device()).or_default();
                *shift = first.not_before.saturating_sub(time).max(*shift);
                if time.saturating_sub(self.bases[&stream.device()].time) > LONGEST_INTERVAL {
                    self.bases.insert(stream.device(), Base { event: first.event.clone(), time });
                }
            }
            Err(error) => _ = self.failure.get_or_insert(error),
        }
    }
}
