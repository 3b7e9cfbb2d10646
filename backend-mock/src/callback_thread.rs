//! A thread for host functions, which its user can stop waiting for.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SendError, SyncSender, sync_channel};
use std::time::Duration;

use crate::Result;
use crate::sim::{Action, TaskId, ThreadKey};
use crate::world::World;

/// A host function that takes longer than this is left running.
const BLOCKED_AFTER: Duration = Duration::from_millis(500);

/// The thread ends when this is dropped, or when the function that it is running then returns.
pub(crate) struct CallbackThread {
    pub(crate) key: ThreadKey,
    jobs: SyncSender<(Arc<World>, TaskId, usize, Action)>,
    /// It has no buffer, so each outcome is either received or returned to the thread. The world
    /// comes back too, so that an idle thread keeps nothing alive.
    outcomes: Receiver<(Arc<World>, Result<()>)>,
}

impl CallbackThread {
    pub(crate) fn spawn() -> Self {
        let (jobs, inbox) = sync_channel::<(Arc<World>, _, _, _)>(1);
        let (key, (outbox, outcomes)) = (ThreadKey::reserve(), sync_channel(0));
        std::thread::spawn(move || {
            key.assume();
            for (world, task, device, action) in inbox {
                let outcome = world.call(device, action);
                if let Err(SendError((world, outcome))) = outbox.send((world, outcome)) {
                    drop(world.end_user_code(key, task, device, outcome));
                }
            }
        });
        Self { key, jobs, outcomes }
    }

    /// Runs a host function that was entered for this thread. If that takes too long the result is
    /// `None`, and the thread will end the task itself.
    pub(crate) fn run(
        self,
        world: &Arc<World>,
        task: TaskId,
        device: usize,
        action: Action,
    ) -> Option<(Self, Result<()>)> {
        self.jobs.send((world.clone(), task, device, action)).expect("the thread awaits a job");
        let (_, outcome) = self.outcomes.recv_timeout(BLOCKED_AFTER).ok()?;
        Some((self, outcome))
    }
}
