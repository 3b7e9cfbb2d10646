//! Devices and their partitions.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::OnceLock;

use super::pools::{Pools, StreamInner};
use super::stream::SharedStreams;
use super::{Lifetime, Owner, thread_cache};
use crate::base::{Arc, Call, Lease, Ordering};
use crate::driver::{Context, Driver};
use crate::hub::{ResourceId, Scope};
use crate::queue::{ObservedPoint, RuntimeShared};
use crate::{Device, Result, Runtime};

/// A device's pools, and the streams that it holds for any caller.
pub(super) struct DeviceInner {
    pub(super) pools: Arc<Pools>,
    pub(super) default_stream: OnceLock<Lease<StreamInner>>,
    /// The shared streams of each priority level.
    pub(super) shared_streams: Box<[OnceLock<SharedStreams>]>,
}

impl DeviceInner {
    pub(super) fn new(pools: Arc<Pools>) -> Self {
        let shared_streams =
            pools.context.info.priorities.clone().map(|_| OnceLock::new()).collect();
        Self { pools, default_stream: OnceLock::new(), shared_streams }
    }
}

impl Drop for DeviceInner {
    fn drop(&mut self) {
        if !self.pools.context.driver.has_forked() {
            self.pools.close();
            thread_cache::forget_closed();
        }
    }
}

/// What a device's pools hold. A partition counts its own streams, and its device's events and
/// pinned memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Streams made by the pool or adopted, and not yet destroyed: those that
    /// [`Limits::streams_per_device`](crate::Limits) counts. Outside the pool, the library has one
    /// on each device for allocating and freeing and, where there are no graphs, a few for each cache
    /// of planned steps.
    pub live_streams: usize,
    /// Those of them that nobody holds.
    pub idle_streams: usize,
    /// Events made by the pool or adopted, and not yet destroyed.
    pub live_events: usize,
    /// Those of them that nobody holds.
    pub idle_events: usize,
    /// Bytes of pinned memory kept for reuse.
    pub idle_pinned_bytes: usize,
    /// Objects, on all of the runtime's devices, that were dropped and are not yet released.
    pub retired: usize,
}

impl Device {
    pub(super) fn inner(&self) -> &DeviceInner {
        match &*self.owner {
            Owner::Runtime(runtime) => runtime.devices[self.ordinal]
                .get()
                .expect("a `Device` is made only once it is open"),
            Owner::Context { device, .. } => device,
        }
    }

    pub(super) fn pools(&self) -> &Arc<Pools> {
        &self.inner().pools
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.pools().context
    }

    pub(super) fn shared(&self) -> &Arc<RuntimeShared> {
        &self.pools().runtime
    }

    pub(crate) fn driver(&self) -> &Driver {
        &self.context().driver
    }

    /// The handle of a partition or a foreign context on this device.
    pub(super) fn child(&self, context: Arc<Context>) -> Self {
        let Pools { pinned, recordings, .. } = &**self.pools();
        let owner = Arc::new_cyclic(|owner| {
            let (pinned, recordings) = (pinned.clone(), recordings.clone());
            let pools = Pools::new(context, pinned, recordings, owner.clone(), Lifetime::Handles);
            Owner::Context { device: DeviceInner::new(pools), parent: self.clone() }
        });
        self.owner.runtime().contexts.add(&owner);
        Self { owner, ordinal: self.ordinal }
    }

    /// The runtime that it belongs to.
    pub fn runtime(&self) -> Runtime {
        match &*self.owner {
            Owner::Runtime(_) => Runtime { owner: self.owner.clone() },
            Owner::Context { parent, .. } => parent.runtime(),
        }
    }

    /// Its place among the runtime's devices. A partition has its device's.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// The product's name.
    pub fn name(&self) -> &str {
        &self.context().info.name
    }

    /// The size of its memory in bytes, which partitions share.
    pub fn total_memory(&self) -> u64 {
        self.context().primary().info.memory
    }

    /// How many multiprocessors it has.
    pub fn multiprocessors(&self) -> u32 {
        self.context().info.multiprocessors
    }

    /// Its priority levels, from the least urgent to the most. 0 is the normal one.
    pub fn priority_range(&self) -> RangeInclusive<i32> {
        self.context().info.priorities.clone()
    }

    /// Whether it came from [`split`](Self::split).
    pub fn is_partition(&self) -> bool {
        self.context().is_partition()
    }

    /// Splits the multiprocessors into a partition with at least `multiprocessors` of them, and one
    /// with the rest. The two do not compete for multiprocessors, but the driver does not promise
    /// that their work runs at the same time: it may share a hardware queue. So a kernel must never
    /// spin until one on the other partition has run.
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
        self.driver().check_callable("split")?;
        let [first, rest] = self.context().split(multiprocessors)?;
        Ok((self.child(first), self.child(rest)))
    }

    /// Waits for all work on the device, other libraries' too, then releases what was dropped.
    /// Other threads wait meanwhile to begin a capture, or to call a planned step's device closure.
    ///
    /// It breaks another library's capture on a stream that the runtime neither owns nor has on
    /// loan, as it cannot see that one. Beside such a library, wait for streams or events instead.
    ///
    /// # Errors
    ///
    /// Inside a planned step, and while a stream that it knows on the device is capturing, as the
    /// driver would break that. Another thread's planned step captures only once it has called a
    /// device closure, or if another library has the handle of one of its streams.
    /// Also, once for each stream, if a callback panicked on one that was dropped, or on a shared,
    /// side, borrowed or default one.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        let call = Call::new("Device::synchronize");
        let runtime = self.shared();
        self.driver().check_callable(call.op)?;
        let pause = runtime.pause_captures(call.op, Some(self.ordinal))?;
        runtime.captures.check_no_own_step(call.op, self.ordinal)?;
        runtime.fence_retired(None);
        let others = self.other_contexts_in_use();
        let scopes = self.observed_scopes();
        // A partition's streams that were dropped may still have work.
        let mut dropped_streams = None;
        if self.is_partition() {
            let partition = ResourceId(self.context().serial);
            dropped_streams = ObservedPoint::after_users(runtime, partition, true, call.location);
        }
        runtime.hub.host_waits(&scopes, call, || {
            // The driver waits for one context at a time.
            self.context().synchronize()?;
            for other in &others {
                other.context().synchronize()?;
            }
            Ok(true)
        })?;
        if let Some(point) = dropped_streams {
            point.reached(call.location);
        }
        drop(pause);
        drop(others);
        runtime.release_finished_disruptively();
        runtime.panics.take(call.op, self.ordinal)
    }

    /// For a whole device, its partitions and foreign contexts that have streams.
    fn other_contexts_in_use(&self) -> Vec<Device> {
        if !self.context().is_primary() {
            return Vec::new();
        }
        let mut others = self.runtime().open_devices();
        others.retain(|other| {
            other.ordinal == self.ordinal && other != self && !other.pools().streams.is_empty()
        });
        others
    }

    /// What observers are told that a wait for this device covers.
    fn observed_scopes(&self) -> Vec<Scope> {
        if self.context().is_primary() {
            return vec![Scope::Device(self.ordinal)];
        }
        let streams = self.pools().streams.alive();
        let held = streams.iter().filter(|stream| stream.is_held());
        held.map(|stream| Scope::Stream(stream.state.id())).collect()
    }

    /// What the pools hold.
    pub fn pool_stats(&self) -> PoolStats {
        let pools = self.pools();
        let (live_events, idle_events) = self.context().event_counts();
        PoolStats {
            live_streams: pools.live.load(Ordering::Relaxed),
            idle_streams: pools.idle_streams(),
            live_events,
            idle_events,
            idle_pinned_bytes: pools.pinned.idle_bytes(),
            retired: pools.runtime.unreleased(),
        }
    }

    /// Destroys idle streams and events, and gives idle memory back to the system. The lanes of
    /// forks that are not open count as idle, unless they have [`local`](crate::Stream::local)
    /// values. Whatever is held stays: shared streams, and threads' cached streams and events.
    ///
    /// It waits for the work of partitions that were dropped, and freeing pinned memory makes the
    /// driver wait for the whole device. So that memory stays while any stream captures.
    pub fn trim(&self) -> Result<()> {
        let Pools { runtime, context, pinned, .. } = &**self.pools();
        context.driver.check_callable("trim")?;
        self.runtime().forget_returned_streams();
        thread_cache::forget_closed();
        runtime.release_finished_disruptively();
        self.pools().release_idle_lanes();
        self.pools().destroy_idle();
        for stream in runtime.streams.alive() {
            stream.forget_finished_fence();
        }
        // Destroying streams and dropping fences can retire more.
        runtime.release_finished_disruptively();
        pinned.unpin_idle();
        context.destroy_idle_events();
        context.primary().trim_memory()
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.context().is(other.context())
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
