//! The one thread that polls for every pending future of a runtime.
//!
//! It puts nothing in a stream, and polls in relaxed mode, so it disturbs no capture. It spins for
//! a short while after each new wait, when an answer is likeliest, then sleeps for longer and
//! longer, and blocks when nothing is awaited.

use std::collections::{BTreeMap, HashMap};
use std::panic::Location;
use std::sync::Condvar;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::{Checkpoint, RuntimeShared};
use crate::base::{Arc, AtomicBool, Mutex, Ordering, drop_contained, thread};
use crate::{Error, ErrorKind, Result};

/// How long polling goes on without sleeping.
const SPIN: Duration = Duration::from_micros(500);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);
/// The longest sleep while so many futures wait that polling them all is slow.
const LONGEST_CROWDED_SLEEP: Duration = Duration::from_millis(20);
/// A simulation moves only when polled, so it gets this many polls for each sleep.
const SIMULATED_BURST: u32 = 256;

/// Queued work that the host can wait for: a user's event, or a [`Checkpoint`].
pub(crate) trait Awaitable: Send + Sync {
    fn query(&self) -> Result<bool>;

    fn wait(&self) -> Result<()>;

    /// Tells observers that the host has seen it done.
    fn reached(&self, location: &'static Location<'static>);

    fn place(&self) -> Option<Place> {
        None
    }
}

/// Where work stands in a line of work that finishes in order.
pub(crate) struct Place {
    /// The serial of its stream.
    line: u64,
    position: u64,
}

impl Awaitable for Checkpoint {
    fn query(&self) -> Result<bool> {
        match self.shortcut() {
            Some(event) => event.query(),
            None => self.fence.query(),
        }
    }

    fn wait(&self) -> Result<()> {
        match self.shortcut() {
            Some(event) => event.synchronize(),
            None => self.fence.wait(),
        }
    }

    fn reached(&self, location: &'static Location<'static>) {
        if let Some(point) = &self.observed {
            point.reached(location);
        }
    }

    fn place(&self) -> Option<Place> {
        self.inside
            .is_none()
            .then_some(Place { line: self.fence.stream, position: self.fence.position })
    }
}

fn timed_out(op: &'static str) -> Error {
    Error::new(ErrorKind::Timeout, op, "the work was not done in time")
        .with_help("it is still queued")
}

fn deadlocked(op: &'static str) -> Error {
    Error::new(ErrorKind::Deadlock, op, "the work is behind a gate that stayed shut")
        .with_help("open the gate before waiting, or raise the mock's `Config::patience`")
}

/// Polls on this thread until `done`, or until the deadline.
pub(crate) fn poll_until(
    op: &'static str,
    runtime: &RuntimeShared,
    deadline: Option<Instant>,
    mut done: impl FnMut() -> Result<bool>,
) -> Result<()> {
    let mut pace = Pace::new(runtime);
    loop {
        let stalled = deadline.is_none() && runtime.driver.has_stalled(pace.since.elapsed());
        if done()? {
            return Ok(());
        } else if stalled {
            return Err(deadlocked(op));
        }
        let left = deadline.map_or(Duration::MAX, |d| d.saturating_duration_since(Instant::now()));
        match pace.pause() {
            _ if left.is_zero() => return Err(timed_out(op)),
            Some(pause) => std::thread::sleep(pause.min(left)),
            None => std::thread::yield_now(),
        }
    }
}

/// Paces a loop that polls.
struct Pace {
    /// When something last happened.
    since: Instant,
    rounds: u32,
    simulated: bool,
}

impl Pace {
    fn new(runtime: &RuntimeShared) -> Self {
        let simulated = runtime.driver.virtual_time().is_some();
        Self { since: Instant::now(), rounds: 0, simulated }
    }

    /// How long to sleep before the next poll: a sixteenth of the wait so far, or `None` to spin.
    fn pause(&mut self) -> Option<Duration> {
        self.rounds = self.rounds.wrapping_add(1);
        let waited = self.since.elapsed();
        let bursting = self.simulated && !self.rounds.is_multiple_of(SIMULATED_BURST);
        (waited > SPIN && !bursting).then(|| (waited / 16).min(LONGEST_SLEEP))
    }
}

/// One future's wait, which it shares with the polling thread.
pub(crate) struct Waiter {
    /// The target is polled under this lock, and is taken out when the wait is over. So the polling
    /// thread neither uses an event nor keeps a device after their future is gone.
    target: Mutex<Option<Arc<dyn Awaitable>>>,
    place: Place,
    deadline: Option<Instant>,
    /// It tells apart waiters that have the same place or deadline.
    serial: u64,
    /// Whether the wait was answered, or its future was dropped.
    is_over: AtomicBool,
    reply: Mutex<Reply>,
}

struct Reply {
    waker: Option<Waker>,
    answer: Option<Result<()>>,
}

impl Waiter {
    /// The answer, if it has come. Otherwise `waker` is woken when it does.
    pub(crate) fn poll(&self, waker: &Waker) -> Option<Result<()>> {
        // Cloning and dropping a waker run user code, so both are done outside the lock.
        let waker = waker.clone();
        let mut reply = self.reply.lock();
        let answer = reply.answer.take();
        let _previous = reply.waker.replace(waker);
        drop(reply);
        answer
    }

    pub(crate) fn cancel(&self) {
        self.is_over.store(true, Ordering::Relaxed);
        let _waker = self.reply.lock().waker.take();
        // A simulation runs callbacks inside the very poll that holds the lock.
        if !thread::with(|thread| thread.in_callback.get()) {
            let _target = self.target.lock().take();
        }
    }

    fn is_waiting(&self) -> bool {
        !self.is_over.load(Ordering::Relaxed)
    }

    /// Polls the target, unless the wait is over.
    fn query(&self) -> Option<Result<bool>> {
        let target = self.target.lock();
        target.as_ref().filter(|_| self.is_waiting()).map(|target| target.query())
    }

    /// Ends the wait and wakes the future, unless the wait is already over.
    fn answer(&self, result: Result<()>) {
        if self.is_over.swap(true, Ordering::Relaxed) {
            return;
        }
        // The future has another reference to the target, so this runs no user code.
        drop(self.target.lock().take());
        let mut reply = self.reply.lock();
        reply.answer = Some(result);
        let waker = reply.waker.take();
        drop(reply);
        if let Some(waker) = waker {
            _ = thread::contain(|| waker.wake());
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        // A future dropped in a callback leaves its event, and that event's owner, to this thread.
        drop_contained(self.target.get_mut().take());
    }
}

/// The polling thread, as other threads see it.
#[derive(Default)]
pub(crate) struct Poller {
    inbox: Mutex<Inbox>,
    wake: Condvar,
}

#[derive(Default)]
struct Inbox {
    /// The waits that the thread has not yet seen.
    new: Vec<Arc<Waiter>>,
    running: bool,
    asleep: bool,
    /// The runtime's last handle is gone.
    closed: bool,
}

impl Poller {
    /// Has the thread, which is started if need be, poll `target` and then wake `waker`.
    pub(crate) fn watch(
        runtime: &Arc<RuntimeShared>,
        target: Arc<dyn Awaitable>,
        deadline: Option<Instant>,
        waker: &Waker,
    ) -> Result<Arc<Waiter>> {
        let serial = thread::serial();
        let waiter = Arc::new(Waiter {
            place: target.place().unwrap_or(Place { line: serial, position: 0 }),
            target: Mutex::new(Some(target)),
            deadline,
            serial,
            is_over: AtomicBool::new(false),
            reply: Mutex::new(Reply { waker: Some(waker.clone()), answer: None }),
        });
        let mut inbox = runtime.poller.inbox.lock();
        if !inbox.running {
            let runtime = runtime.clone();
            let thread = std::thread::Builder::new().name("stream-core".into());
            if let Err(error) = thread.spawn(move || run(&runtime)) {
                let message = format!("the polling thread did not start: {error}");
                return Err(Error::new(ErrorKind::Other, "await", message));
            }
            inbox.running = true;
        }
        inbox.new.push(waiter.clone());
        if inbox.asleep {
            drop(inbox);
            runtime.poller.wake.notify_one();
        }
        Ok(waiter)
    }

    /// Lets the thread exit once nothing is awaited.
    pub(crate) fn close(&self) {
        self.inbox.lock().closed = true;
        self.wake.notify_one();
    }

    /// Sleeps until there is a new wait, for at most `limit`. Returns `false` if the thread should exit.
    fn sleep(&self, limit: Option<Duration>) -> bool {
        let mut inbox = self.inbox.lock();
        if !inbox.new.is_empty() {
            return true;
        }
        if limit.is_none() && inbox.closed {
            inbox.running = false;
            return false;
        }
        inbox.asleep = true;
        inbox = inbox.wait(&self.wake, limit);
        inbox.asleep = false;
        true
    }
}

/// Waiters in lines whose members finish in order, so that only each line's first is polled.
#[derive(Default)]
struct Lines {
    /// Each line is sorted by its waiters' positions, and then by their serials.
    lines: HashMap<u64, BTreeMap<(u64, u64), Arc<Waiter>>>,
    /// The waiters that have a deadline, sorted by that and then by their serials.
    deadlines: BTreeMap<(Instant, u64), Arc<Waiter>>,
    /// How many more waiters may come before abandoned ones are cleared out.
    room: usize,
}

impl Lines {
    fn add(&mut self, waiter: Arc<Waiter>) {
        if self.room == 0 {
            // Behind a wait that never ends, abandoned ones must not pile up.
            for line in self.lines.values_mut() {
                line.retain(|_, waiter| waiter.is_waiting());
            }
            self.deadlines.retain(|_, waiter| waiter.is_waiting());
            self.room = self.lines.values().map(BTreeMap::len).sum::<usize>().max(64);
        }
        self.room -= 1;
        if let Some(deadline) = waiter.deadline {
            self.deadlines.insert((deadline, waiter.serial), waiter.clone());
        }
        let line = self.lines.entry(waiter.place.line).or_default();
        line.insert((waiter.place.position, waiter.serial), waiter);
    }

    /// Answers the waits that are done or past their deadline. Returns whether any was done.
    fn sweep(&mut self, now: Instant) -> bool {
        let mut progress = false;
        self.lines.retain(|_, line| {
            while let Some(first) = line.first_entry() {
                let waiter = first.get();
                match waiter.query() {
                    Some(Ok(false)) => break,
                    Some(result) => {
                        waiter.answer(result.map(drop));
                        progress = true;
                    }
                    None => {}
                }
                if let Some(deadline) = waiter.deadline {
                    self.deadlines.remove(&(deadline, waiter.serial));
                }
                first.remove();
            }
            !line.is_empty()
        });
        while let Some(due) = self.deadlines.first_entry().filter(|entry| entry.key().0 <= now) {
            due.remove().answer(Err(timed_out("await")));
        }
        progress
    }
}

/// The polling thread.
fn run(runtime: &RuntimeShared) {
    let poller = &runtime.poller;
    let mut lines = Lines::default();
    let mut pace = Pace::new(runtime);
    loop {
        let new = std::mem::take(&mut poller.inbox.lock().new);
        for waiter in new {
            lines.add(waiter);
            pace.since = Instant::now();
        }
        let began = Instant::now();
        // Asked before the sweep, so that work which ends meanwhile is not taken for stalled.
        let stalled = runtime.driver.has_stalled(began.duration_since(pace.since));
        if lines.sweep(began) {
            pace.since = Instant::now();
        } else if stalled {
            let waiters = lines.lines.values().flat_map(BTreeMap::values);
            for waiter in waiters.filter(|waiter| waiter.deadline.is_none()) {
                waiter.answer(Err(deadlocked("await")));
            }
        }
        let limit = match pace.pause() {
            None => {
                std::thread::yield_now();
                continue;
            }
            Some(_) if lines.lines.is_empty() => None,
            Some(pause) => {
                // With many waiting, polling takes a tenth of a core.
                let pause = pause.max(began.elapsed() * 9).min(LONGEST_CROWDED_SLEEP);
                let due = lines.deadlines.keys().next().map(|&(deadline, _)| deadline);
                Some(due.map_or(pause, |due| pause.min(due.saturating_duration_since(began))))
            }
        };
        if !poller.sleep(limit) {
            return;
        }
    }
}
