//! What a graph keeps alive, and the executable graph that runs it.

use std::panic::Location;

use super::outline::Outline;
use crate::Result;
use crate::backend::{Captures as _, GraphPriority, RawExec, RawGraph};
use crate::callback::Callback;
use crate::device::DeviceState;
use crate::engine::{Engine, log_failure};
use crate::memory::{Allocation, Block, Pinned};
use crate::observe::{Action, GraphId};
use crate::retire::Thing;
use crate::shared::Ref;
use crate::stream::{Local, Submission, Uses};
use crate::sync::{Arc, Mutex, Ordering};

/// Everything that one capture's work refers to. Each part outlives the launches that use it, also
/// when this is dropped first.
pub(super) struct Contents {
    pub(super) id: GraphId,
    pub(super) engine: Ref<Engine>,
    /// Buffers from outside the capture, and those that outlived it.
    pub(super) allocations: Vec<Arc<Allocation>>,
    /// The memory allocated in the capture, with each block's count of promotions at its end.
    pub(super) blocks: Vec<(Arc<Block>, u64)>,
    /// With whether it is written.
    pub(super) pinned: Vec<(Arc<Pinned>, bool)>,
    /// How many of `pinned` are barred to the host for as long as this lives.
    pub(super) pinned_on_loan: usize,
    pub(super) callbacks: Vec<Arc<Callback>>,
    pub(super) kept: Mutex<Vec<Box<dyn Send>>>,
    /// Other partitions than the origin's, on which lanes ran.
    pub(super) partitions: Vec<Ref<DeviceState>>,
    /// Whether it uses a value kept with one of its streams.
    pub(super) uses_locals: bool,
    /// Such values that its own work sets up, until it is first launched.
    pub(super) unbuilt_locals: Mutex<Vec<Arc<Local>>>,
    pub(super) outline: Outline,
    uses: Uses,
}

impl Contents {
    /// Boxed, as it is large and a cached step moves it several times.
    pub(super) fn new(engine: &Ref<Engine>, id: GraphId) -> Box<Self> {
        Box::new(Self {
            id,
            engine: engine.clone(),
            allocations: Vec::with_capacity(16),
            blocks: Vec::new(),
            pinned: Vec::new(),
            pinned_on_loan: 0,
            callbacks: Vec::new(),
            kept: Mutex::default(),
            partitions: Vec::new(),
            uses_locals: false,
            unbuilt_locals: Mutex::default(),
            outline: Outline::new(),
            uses: Uses::default(),
        })
    }

    /// Bars the host from the graph's pinned memory, as its launches will not be seen.
    pub(super) fn lend_pinned(&mut self, op: &'static str) -> Result<()> {
        while let Some((pinned, _)) = self.pinned.get(self.pinned_on_loan) {
            pinned.lend(op)?;
            self.pinned_on_loan += 1;
        }
        Ok(())
    }

    /// It is being launched, or is in the hands of someone who will.
    pub(super) fn note_locals_built(&self) {
        let locals = std::mem::take(&mut *self.unbuilt_locals.lock());
        locals.iter().for_each(|local| local.set_built_by(None));
    }

    /// Whether a later capture has made one of its temporaries into a lasting buffer.
    pub(super) fn is_stale(&self) -> bool {
        self.blocks.iter().any(|(block, seen)| block.promotions.load(Ordering::Relaxed) != *seen)
    }

    /// The priority mode that keeps urgent work urgent in a launch at level `launch`.
    pub(super) fn priority(&self, launch: i32) -> GraphPriority {
        let mut levels = self.outline.streams.iter().map(|stream| stream.priority());
        match levels.next() {
            Some(origin) if levels.any(|level| level != origin) => {
                if launch > origin {
                    GraphPriority::AtLeast(launch)
                } else {
                    GraphPriority::AsCaptured
                }
            }
            _ => GraphPriority::OfLaunch,
        }
    }

    /// Launches `exec`, which was made from, or last updated with, this capture. No other thread is
    /// using it.
    pub(super) fn launch(&self, exec: &Exec, mut submission: Submission<'_>) -> Result<()> {
        let slot = submission.slot;
        let blocks = self.allocations.iter().map(|allocation| &allocation.block);
        blocks.chain(self.blocks.iter().map(|(block, _)| block)).try_for_each(|b| b.track(slot))?;
        for (pinned, write) in &self.pinned {
            submission.claim(pinned, *write)?;
        }
        self.callbacks.iter().for_each(|callback| callback.report_to(slot));
        self.uses.add(slot);
        exec.uses.add(slot);
        submission.launch(self.id, |backend, stream| {
            let _relaxed = self.engine.relax();
            // SAFETY: both are live, and all that the capture used is now tracked and claimed.
            unsafe { backend.launch(exec.raw, stream) }?;
            if self.uses_locals {
                self.note_locals_built();
            }
            Ok(())
        })
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        let kept = std::mem::take(self.kept.get_mut());
        if !kept.is_empty() {
            self.engine.retire(self.uses.take(), Thing::Kept(kept));
        }
        if !self.engine.process.has_forked() {
            self.pinned[..self.pinned_on_loan].iter().for_each(|(pinned, _)| pinned.end_loan());
            self.engine
                .hub
                .emit(None, Location::caller(), || Action::GraphDropped { graph: self.id });
        }
    }
}

/// One of the driver's graphs, not instantiated.
pub(super) struct Template {
    pub(super) raw: RawGraph,
    pub(super) device: Ref<DeviceState>,
    pub(super) partitions: Vec<Ref<DeviceState>>,
    /// Cleared when it is handed to the user.
    pub(super) owned: bool,
}

impl Template {
    pub(super) fn instantiate(&mut self, priority: GraphPriority) -> Result<Exec> {
        let (engine, context) = (&self.device.engine, self.device.info.context);
        let _relaxed = engine.relax();
        // SAFETY: both are live, and `&mut self` excludes other threads.
        let raw = unsafe { engine.backend.instantiate(context, self.raw, priority) }?;
        let (device, partitions) = (self.device.clone(), self.partitions.clone());
        Ok(Exec { raw, priority, device, partitions, uses: Uses::default() })
    }

    /// Gives `exec`, of the same device, this graph's arguments if the driver agrees.
    pub(super) fn update(&mut self, exec: &mut Exec) -> Result<bool> {
        let _relaxed = self.device.engine.relax();
        for partition in &self.partitions {
            if !exec.partitions.iter().any(|known| known.is(partition)) {
                exec.partitions.push(partition.clone());
            }
        }
        // SAFETY: all are live, and the two `&mut` exclude other threads.
        unsafe { self.device.engine.backend.update(self.device.info.context, exec.raw, self.raw) }
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        let (raw, contexts) =
            (self.raw, (self.device.clone(), std::mem::take(&mut self.partitions)));
        if self.owned {
            self.device.engine.now_or_later(move |engine| {
                let (_relaxed, _alive) = (engine.relax(), &contexts);
                // SAFETY: this was its only owner, and its contexts are alive.
                log_failure(unsafe { engine.backend.destroy_graph(raw) });
                true
            });
        }
    }
}

/// One of the driver's executable graphs.
pub(super) struct Exec {
    raw: RawExec,
    pub(super) priority: GraphPriority,
    device: Ref<DeviceState>,
    partitions: Vec<Ref<DeviceState>>,
    uses: Uses,
}

impl Drop for Exec {
    fn drop(&mut self) {
        let (raw, contexts) =
            (self.raw, (self.device.clone(), std::mem::take(&mut self.partitions)));
        let destroy = move |engine: &Engine| {
            let _alive = &contexts;
            // SAFETY: this was its only owner, its launches are done, and its contexts are alive.
            log_failure(unsafe { engine.backend.destroy_exec(raw) });
            true
        };
        self.device.engine.retire(self.uses.take(), Thing::Chore(Box::new(destroy)));
    }
}
