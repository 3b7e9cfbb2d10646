//! Devices and their partitions.

mod spare;
mod state;

use std::fmt;
use std::ops::RangeInclusive;
use std::panic::Location;
use std::sync::OnceLock;

pub(crate) use state::{DeviceState, Role};

use crate::backend::{DeviceInfo, Devices as _, Memory as _};
use crate::engine::Engine;
use crate::observe::Scope;
use crate::runtime::Anchor;
use crate::shared::Ref;
use crate::stream::{Hold, Ring, Slot};
use crate::sync::Ordering;
use crate::{Error, Result, Runtime};

/// A GPU, or a partition of one. It hands out streams and events.
#[derive(Clone)]
pub struct Device {
    pub(crate) anchor: Ref<Anchor>,
    pub(crate) ordinal: usize,
}

/// A device's pools, and the streams that it holds for all comers.
pub(crate) struct Home {
    pub(crate) state: Ref<DeviceState>,
    pub(crate) default_stream: OnceLock<Hold<Slot>>,
    /// The shared streams of each priority level.
    pub(crate) rings: Box<[OnceLock<Ring>]>,
}

impl Home {
    pub(crate) fn new(state: Ref<DeviceState>) -> Self {
        let rings = state.info.priorities.clone().map(|_| OnceLock::new()).collect();
        Self { state, default_stream: OnceLock::new(), rings }
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        if !self.state.engine.process.has_forked() {
            self.state.close();
            crate::stream::front::forget_closed();
        }
    }
}

/// What a device's pools hold. A partition counts its own streams, and its device's events and
/// pinned memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Streams made by the pool or adopted, and not yet destroyed.
    pub live_streams: usize,
    /// Those of them that nobody holds.
    pub idle_streams: usize,
    /// Events made by the pool or adopted, and not yet destroyed.
    pub live_events: usize,
    /// Those of them that nobody holds. Each other thread that records on a GPU holds one more.
    pub idle_events: usize,
    /// Bytes of pinned memory kept for reuse.
    pub idle_pinned_bytes: usize,
    /// Things, on all of the runtime's devices, that were dropped and are not yet released.
    pub retired: usize,
}

impl Device {
    #[inline]
    pub(crate) fn home(&self) -> &Home {
        match &*self.anchor {
            Anchor::World(world) => {
                world.homes[self.ordinal].get().expect("a `Device` is made only once it is open")
            }
            Anchor::Context { home, .. } => home,
        }
    }

    #[inline]
    pub(crate) fn state(&self) -> &Ref<DeviceState> {
        &self.home().state
    }

    #[inline]
    pub(crate) fn engine(&self) -> &Ref<Engine> {
        &self.state().engine
    }

    /// A partition or a foreign context on this device.
    pub(crate) fn child(&self, info: DeviceInfo, role: Role) -> Self {
        let home = Home::new(DeviceState::new(self.engine(), self.ordinal, info, role));
        let anchor = Ref::new(Anchor::Context { home, parent: self.clone() }, false);
        self.anchor.world().borrowed.lock().note_context(&anchor);
        Self { anchor, ordinal: self.ordinal }
    }

    /// The runtime that it belongs to.
    pub fn runtime(&self) -> Runtime {
        match &*self.anchor {
            Anchor::World(_) => Runtime { anchor: self.anchor.clone() },
            Anchor::Context { parent, .. } => parent.runtime(),
        }
    }

    /// Its place among the runtime's devices. A partition has its device's.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// The product's name.
    pub fn name(&self) -> &str {
        &self.state().info.name
    }

    /// The size of its memory in bytes, which partitions share.
    pub fn total_memory(&self) -> u64 {
        self.state().primary().info.memory
    }

    /// How many multiprocessors it has.
    pub fn multiprocessors(&self) -> u32 {
        self.state().info.multiprocessors
    }

    /// Its priority levels, from the least urgent to the most. 0 is the normal one.
    pub fn priority_range(&self) -> RangeInclusive<i32> {
        self.state().info.priorities.clone()
    }

    /// Whether it came from [`split`](Self::split).
    pub fn is_partition(&self) -> bool {
        matches!(self.state().role, Role::Partition { .. })
    }

    /// Splits the multiprocessors into a partition with at least `multiprocessors` of them, and one
    /// with the rest. Work on one never waits for a multiprocessor that the other's work holds.
    ///
    /// The driver rounds the count up, on Hopper to a multiple of 8. Both share the device's memory
    /// and events, and have only non-blocking streams and no default stream. Work on `self` can
    /// still use every multiprocessor.
    ///
    /// # Errors
    ///
    /// If either part would be empty, or as unsupported if the driver has no green contexts (they
    /// came with CUDA 12.4, and their streams with 12.5).
    pub fn split(&self, multiprocessors: u32) -> Result<(Device, Device)> {
        let state = self.state();
        state.engine.admit("split")?;
        if let Role::Foreign { .. } = state.role {
            return Err(Error::invalid("split", "another library's context cannot be split"));
        }
        let _relaxed = state.engine.relax();
        // SAFETY: the context lives as long as `state`.
        let parts = unsafe { state.engine.backend.split(state.info.context, multiprocessors) }?;
        let role = || Role::Partition { primary: state.primary().clone(), _parent: state.clone() };
        Ok(parts.map(|info| self.child(info, role())).into())
    }

    /// Waits for all work on the device, other libraries' too, then releases what was dropped.
    /// Captures that other threads want to begin wait meanwhile.
    ///
    /// # Errors
    ///
    /// While any stream of the device is capturing, because the driver would break that capture.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        const OP: &str = "Device::synchronize";
        let (state, engine) = (self.state(), self.engine());
        engine.admit(OP)?;
        let quiet = engine.hush(OP, Some(self.ordinal))?;
        engine.fence_retired(None);
        // The driver waits for one context, and a whole device may have partitions too.
        let whole = matches!(state.role, Role::Primary);
        let mut slots = engine.slots();
        slots.retain(|slot| {
            slot.device.is(state)
                || whole && slot.device.primary().is(state) && !slot.device.is_closed()
        });
        let mut contexts = vec![state.info.context];
        for slot in &slots {
            if !contexts.contains(&slot.raw.context) {
                contexts.push(slot.raw.context);
            }
        }
        let scopes: Vec<Scope> = if whole {
            vec![Scope::Device(self.ordinal)]
        } else {
            slots
                .iter()
                .filter(|slot| slot.is_held())
                .map(|slot| Scope::Stream(slot.id()))
                .collect()
        };
        engine.hub.host_waits(&scopes, Location::caller(), || {
            let _relaxed = engine.relax();
            // SAFETY: `state` and the slots keep their contexts alive.
            let wait = |&context| unsafe { engine.backend.synchronize_device(context) };
            contexts.iter().try_for_each(wait).map(|()| true)
        })?;
        drop(slots);
        drop(quiet);
        engine.reap_disruptive();
        Ok(())
    }

    /// What the pools hold.
    pub fn pool_stats(&self) -> PoolStats {
        spare::give_back();
        let (state, events) = (self.state(), self.state().event_owner());
        PoolStats {
            live_streams: state.live_streams.load(Ordering::Relaxed),
            idle_streams: state.idle_streams(),
            live_events: events.live_events.load(Ordering::Relaxed),
            idle_events: events.idle_events(),
            idle_pinned_bytes: state.primary().pinned.idle_bytes(),
            retired: state.engine.retired.len(),
        }
    }

    /// Destroys idle streams and events, and gives idle memory back to the system. Whatever is
    /// held stays: shared streams, lanes, and threads' cached streams and events.
    ///
    /// It waits for the work of partitions that were dropped, and freeing pinned memory makes the
    /// driver wait for the whole device.
    pub fn trim(&self) -> Result<()> {
        let (state, engine) = (self.state(), self.engine());
        engine.admit("trim")?;
        self.anchor.world().forget_returned_streams();
        crate::stream::front::forget_closed();
        let _relaxed = engine.relax();
        engine.reap_disruptive();
        state.destroy_idle_streams();
        engine.slots().iter().for_each(|slot| slot.forget_finished_fence());
        state.primary().pinned.clear();
        engine.reap_disruptive();
        spare::give_back();
        state.event_owner().destroy_idle_events();
        state.primary().settle_housekeeping()?;
        // SAFETY: the context lives as long as `state`.
        unsafe { engine.backend.trim_memory(state.primary().info.context) }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.state().is(other.state())
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("ordinal", &self.ordinal)
            .field("name", &self.name())
            .field("multiprocessors", &self.multiprocessors())
            .finish()
    }
}
