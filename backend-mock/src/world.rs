//! The lock around the simulation, and the running of work on the threads that wait for it.
//!
//! User code never runs under the lock. The lock is released around each kernel's body and host
//! function. Anything that may own a user's value is put in the scheduler's trash list, and is
//! dropped after the lock is released.

use std::any::Any;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::sim::{Action, State, Step, Target, TaskId, ThreadKey};
use crate::{Code, Config, Error, Result};

pub(crate) struct World {
    state: Mutex<State>,
    changed: Condvar,
}

impl World {
    pub(crate) fn new(config: Config) -> Self {
        Self { state: Mutex::new(State::new(config)), changed: Condvar::new() }
    }

    pub(crate) fn lock(&self) -> Guard<'_> {
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        Guard { world: self, changes: state.scheduler.changes(), state: Some(state) }
    }
}

pub(crate) struct Guard<'a> {
    world: &'a World,
    /// `None` only while the guard is being given up.
    state: Option<MutexGuard<'a, State>>,
    /// The scheduler's count of changes when the lock was taken.
    changes: u64,
}

impl Guard<'_> {
    /// Runs work for as long as there is some and `wanted` says so.
    pub(crate) fn run_while(mut self, mut wanted: impl FnMut(&State) -> bool) -> Self {
        while wanted(&self) {
            match self.scheduler.step() {
                Step::Run { task, device, action } => self = self.run(task, device, action),
                Step::Moved => {}
                Step::Idle => break,
            }
        }
        self
    }

    /// Runs a seeded amount of work, and tells whether the target is then reached.
    pub(crate) fn poll(mut self, mut target: Target) -> Result<bool> {
        if self.reached(&mut target)? {
            return Ok(true);
        }
        let mut steps = 0..self.scheduler.poll_budget();
        self.run_while(|state| state.is_pending(&mut target) && steps.next().is_some())
            .reached(&mut target)
    }

    /// Runs work, or sleeps while other threads do, until the target is reached.
    pub(crate) fn wait(mut self, mut target: Target) -> Result<()> {
        let mut quiet: Option<(u64, Instant)> = None;
        loop {
            self = self.run_while(|state| state.is_pending(&mut target));
            if self.reached(&mut target)? {
                return Ok(());
            }
            if !self.running.is_empty() {
                self = self.sleep(&target, Duration::MAX);
                continue;
            }
            self.check_deadlock(&target)?;
            let changes = self.scheduler.changes();
            quiet.take_if(|(seen, _)| *seen != changes);
            let (_, since) = quiet.get_or_insert_with(|| (changes, Instant::now()));
            let patience = self.config.patience;
            let left = patience.saturating_sub(since.elapsed());
            if left.is_zero() {
                let message =
                    format!("the work is behind a gate that stayed shut for {patience:?}");
                return Err(Error::new(Code::Deadlock, message));
            }
            self = self.sleep(&target, left);
        }
    }

    fn run(mut self, task: TaskId, device: usize, action: Action) -> Self {
        let outcome = if action.is_user_code() {
            let world = self.world;
            self.enter_user_code(device, &action);
            drop(self);
            // The action moves in, so that a panic in dropping it is caught too.
            let outcome = catch_unwind(AssertUnwindSafe(move || call(world, device, action)));
            let outcome = outcome.unwrap_or_else(|panic| Err(panic_error(&*panic)));
            self = world.lock();
            self.leave_user_code();
            outcome
        } else {
            self.memory.apply(&action)
        };
        if let Err(fault) = outcome {
            self.raise_fault(device, fault);
        }
        self.scheduler.ran(task);
        self
    }

    /// Releases the lock until something changes. It may return early.
    fn sleep(mut self, target: &Target, limit: Duration) -> Self {
        let world = self.world;
        if self.scheduler.has_trash() {
            drop(self);
            return world.lock();
        }
        self.wake_sleepers();
        let thread = ThreadKey::current();
        let mut state = self.state.take().expect("the guard holds the lock");
        state.sleepers.insert(thread, target.clone());
        let woken = world.changed.wait_timeout(state, limit.min(Duration::from_secs(3600)));
        let (mut state, _) = woken.unwrap_or_else(PoisonError::into_inner);
        state.sleepers.remove(&thread);
        Guard { world, changes: state.scheduler.changes(), state: Some(state) }
    }

    fn wake_sleepers(&self) {
        if !self.sleepers.is_empty() && self.scheduler.changes() != self.changes {
            self.world.changed.notify_all();
        }
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        if self.state.is_some() {
            self.wake_sleepers();
            let trash = self.scheduler.take_trash();
            self.state = None;
            drop(trash);
        }
    }
}

impl Deref for Guard<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        self.state.as_ref().expect("the guard holds the lock")
    }
}

impl DerefMut for Guard<'_> {
    fn deref_mut(&mut self) -> &mut State {
        self.state.as_mut().expect("the guard holds the lock")
    }
}

fn call(world: &World, device: usize, action: Action) -> Result<()> {
    match action {
        Action::Kernel { body: Some(body), .. } => {
            let mut memory = DeviceMemory { world, device, kernel: &body.name };
            (body.function)(&mut memory).map_err(|text| {
                Error::new(Code::LaunchFailed, format!("kernel `{}` failed: {text}", body.name))
            })
        }
        Action::Host(function) => {
            function();
            Ok(())
        }
        _ => Ok(()),
    }
}

fn panic_error(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<&str>().copied();
    let text = text.or_else(|| panic.downcast_ref::<String>().map(String::as_str));
    let text = text.unwrap_or("no message");
    Error::new(Code::LaunchFailed, format!("a kernel or host function panicked: {text}"))
}

/// Device and pinned memory, as a kernel's body sees it.
///
/// An access that is not wholly inside one live allocation fails, and faults the device whatever
/// the body then returns.
pub struct DeviceMemory<'a> {
    world: &'a World,
    device: usize,
    kernel: &'a str,
}

impl DeviceMemory<'_> {
    /// Copies the bytes at `address` into `bytes`.
    pub fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.access(|state| state.memory.space.read(address, bytes))
    }

    /// Copies `bytes` to `address`.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        self.access(|state| state.memory.space.write(address, bytes))
    }

    fn access(&self, access: impl FnOnce(&mut State) -> Result<()>) -> Result<()> {
        let mut state = self.world.lock();
        if let Some(fault) = &state.faults[self.device] {
            return Err(fault.clone());
        }
        access(&mut state).inspect_err(|error| {
            let message = format!("kernel `{}` failed: {}", self.kernel, error.message());
            state.raise_fault(self.device, Error::new(error.code(), message));
        })
    }
}

impl fmt::Debug for DeviceMemory<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceMemory").field("device", &self.device).finish_non_exhaustive()
    }
}
