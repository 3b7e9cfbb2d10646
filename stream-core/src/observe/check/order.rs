//! Every source of order: streams, events, the legacy stream, launches and host waits.

use std::mem;

use super::chains::{Chains, Now};
use super::compact::Renaming;
use super::{Map, shrink};
use crate::base::clock::{Clock, Epoch};
use crate::observe::{EventId, GraphId, Scope};
use crate::{StreamId, StreamKind};

#[derive(Default)]
struct Queue {
    clock: Clock,
    chain: Option<usize>,
}

/// The clocks of a whole device, which outlive its streams.
#[derive(Default)]
struct Device {
    /// All that was queued on the device.
    all: Clock,
    /// All that was queued on its blocking streams and its legacy stream.
    blocking: Clock,
    /// `blocking` as of the latest operation on the legacy stream.
    legacy: Clock,
}

/// A host wait in progress.
struct HostWait {
    /// The token of the thread that waits.
    thread: u64,
    scope: Scope,
    covers: Clock,
}

/// The streams and their devices.
#[derive(Default)]
struct Queues {
    streams: Map<StreamId, Queue>,
    devices: Vec<Device>,
    /// Clock entries handled since the last `take_effort`.
    effort: usize,
}

impl Queues {
    /// Queues an operation that also waits for `after`. Only `work` gets an epoch.
    fn push(
        &mut self,
        chains: &mut Chains,
        stream: StreamId,
        after: Option<&Clock>,
        work: bool,
    ) -> (&Clock, Option<Epoch>) {
        if self.devices.len() <= stream.device() {
            self.devices.resize_with(stream.device() + 1, Device::default);
        }
        let device = &mut self.devices[stream.device()];
        let queue = self.streams.entry(stream).or_default();
        let legacy = stream.kind() == StreamKind::Default;
        let blocking = legacy || stream.is_blocking();

        // A blocking stream follows the legacy stream only once it is given work. Until then a host
        // wait for it can end while legacy work still runs. Its events always follow the legacy
        // stream, which `record` handles.
        if legacy || blocking && work {
            let implied = if legacy { &device.blocking } else { &device.legacy };
            queue.clock.join(chains.pending(implied.epochs()));
            self.effort += implied.epochs().len();
        }
        let mut add = |clock: &mut Clock, epochs: &[Epoch], chains: &Chains| {
            clock.join(chains.pending(epochs));
            device.all.join(chains.pending(epochs));
            if blocking {
                device.blocking.join(chains.pending(epochs));
            }
        };
        if let Some(after) = after {
            add(&mut queue.clock, after.epochs(), chains);
            self.effort += after.epochs().len();
        }
        let epoch = work.then(|| {
            let chain = *queue.chain.get_or_insert_with(|| chains.acquire(&queue.clock));
            let epoch = chains.tick(chain);
            add(&mut queue.clock, &[epoch], chains);
            epoch
        });
        if legacy {
            device.legacy = queue.clock.clone();
        }
        (&queue.clock, epoch)
    }
}

/// What is ordered before what, among running work or within one capture.
#[derive(Default)]
pub(super) struct Order {
    chains: Chains,
    queues: Queues,
    events: Map<EventId, Clock>,
    /// Each graph's latest launch.
    launches: Map<GraphId, Clock>,
    host_waits: Vec<HostWait>,
}

impl Order {
    /// Queues work, or a launch of `graph`.
    pub(super) fn step(&mut self, stream: StreamId, graph: Option<GraphId>) -> Now<'_> {
        let latest = graph.map(|graph| self.launches.entry(graph).or_default());
        let (clock, epoch) = self.queues.push(&mut self.chains, stream, latest.as_deref(), true);
        if let Some(latest) = latest {
            *latest = clock.clone();
        }
        Now { epoch, after: clock.epochs(), chains: &self.chains }
    }

    /// Where an access that the host makes now stands in the order.
    pub(super) fn host(&self) -> Now<'_> {
        Now { epoch: None, after: &[], chains: &self.chains }
    }

    pub(super) fn record(&mut self, stream: StreamId, event: EventId) {
        let mut clock = self.queues.push(&mut self.chains, stream, None, false).0.clone();
        if stream.is_blocking() {
            clock.join(self.chains.pending(self.queues.devices[stream.device()].legacy.epochs()));
        }
        self.queues.effort += clock.epochs().len();
        self.events.insert(event, clock);
    }

    pub(super) fn wait(&mut self, stream: StreamId, event: EventId) {
        self.queues.push(&mut self.chains, stream, self.events.get(&event), false);
    }

    pub(super) fn begin_sync(&mut self, thread: u64, scope: Scope) {
        let Queues { streams, devices, effort } = &mut self.queues;
        let covers = match scope {
            Scope::Stream(stream) if stream.kind() == StreamKind::Default => {
                devices.get(stream.device()).map(|device| &device.blocking)
            }
            Scope::Stream(stream) => streams.get(&stream).map(|queue| &queue.clock),
            Scope::Event(event) => self.events.get(&event),
            Scope::Device(ordinal) => devices.get(ordinal).map(|device| &device.all),
        };
        let covers = covers.cloned().unwrap_or_default();
        *effort += covers.epochs().len();
        self.host_waits.push(HostWait { thread, scope, covers });
    }

    pub(super) fn end_sync(&mut self, thread: u64, scope: Scope, done: bool) {
        let is_it = |wait: &HostWait| wait.thread == thread && wait.scope == scope;
        let Some(at) = self.host_waits.iter().rposition(is_it) else { return };
        let wait = self.host_waits.remove(at);
        if done {
            wait.covers.epochs().iter().for_each(|&epoch| self.chains.mark_done(epoch));
        }
    }

    pub(super) fn drop_stream(&mut self, stream: StreamId) {
        if let Some(chain) = self.queues.streams.remove(&stream).and_then(|queue| queue.chain) {
            self.chains.release(chain);
        }
    }

    /// Forgets the event's record, so that waiting for it adds no order.
    pub(super) fn forget(&mut self, event: EventId) {
        self.events.remove(&event);
    }

    pub(super) fn drop_graph(&mut self, graph: GraphId) {
        self.launches.remove(&graph);
    }

    pub(super) fn take_effort(&mut self) -> usize {
        mem::take(&mut self.queues.effort)
    }

    /// Begins a sweep.
    pub(super) fn renaming(&mut self) -> Renaming {
        let (clocks, chains) = self.clocks();
        Renaming::new(clocks.map(|clock| &*clock), chains)
    }

    /// Ends a sweep, after every access has been through `renaming`.
    pub(super) fn sweep(&mut self, renaming: &Renaming) {
        renaming.unused_chains().for_each(|chain| self.chains.write_off(chain));
        let (clocks, chains) = self.clocks();
        clocks.for_each(|clock| clock.retain(|epoch| !chains.is_done(epoch)));
        shrink(&mut self.queues.streams);
        shrink(&mut self.events);
        shrink(&mut self.launches);
    }

    /// Every clock from which a later one can be made. [`Renaming`] is unsound if one is missing.
    fn clocks(&mut self) -> (impl Iterator<Item = &mut Clock>, &Chains) {
        let Self { chains, queues, events, launches, host_waits } = self;
        let devices = queues.devices.iter_mut();
        let clocks = devices
            .flat_map(|Device { all, blocking, legacy }| [all, blocking, legacy])
            .chain(queues.streams.values_mut().map(|queue| &mut queue.clock))
            .chain(events.values_mut())
            .chain(launches.values_mut())
            .chain(host_waits.iter_mut().map(|wait| &mut wait.covers));
        (clocks, chains)
    }

    /// How many clocks and clock entries a sweep would visit.
    pub(super) fn size(&mut self) -> usize {
        self.clocks().0.map(|clock| 1 + clock.epochs().len()).sum()
    }

    #[cfg(test)]
    pub(super) fn chain_count(&self) -> usize {
        self.chains.count()
    }
}
