//! Contexts and partitions.

use std::collections::BTreeMap;

use super::keys::Place;
use super::{State, Target};
use crate::{Code, Config, Context, ContextInfo, Error, Result};

/// Multiprocessors are split off in multiples of this.
const GRANULE: u32 = 8;
/// The handle of device 0's primary context. The others count up from it and are never reused.
const FIRST: usize = 0xC000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Primary,
    Created,
    Partition,
}

#[derive(Clone, Copy)]
pub(super) struct ContextState {
    pub(super) kind: Kind,
    pub(super) place: Place,
    /// The context whose events it uses: itself, unless it is a partition.
    pub(super) root: Context,
    multiprocessors: u32,
}

pub(super) struct Contexts {
    live: BTreeMap<Context, ContextState>,
    next: usize,
}

impl Contexts {
    pub(super) fn new(config: &Config) -> Self {
        let primary = |device| {
            let root = Context(FIRST + device);
            let place = Place { device, share: root, turns: config.concurrency };
            let multiprocessors = config.multiprocessors;
            (root, ContextState { kind: Kind::Primary, place, root, multiprocessors })
        };
        Self { live: (0..config.devices).map(primary).collect(), next: FIRST + config.devices }
    }

    pub(super) fn get(&self, context: Context) -> Result<ContextState> {
        let state = self.live.get(&context).copied();
        state.ok_or_else(|| Error::dead_handle("context", context.0 as u64))
    }

    /// How many created contexts and how many partitions are live.
    pub(super) fn created(&self) -> (usize, usize) {
        let count = |kind| self.live.values().filter(|context| context.kind == kind).count();
        (count(Kind::Created), count(Kind::Partition))
    }

    fn insert(&mut self, state: impl FnOnce(Context) -> ContextState) -> Context {
        let context = Context(self.next);
        self.next += 1;
        self.live.insert(context, state(context));
        context
    }
}

impl State {
    /// A live context whose device has no fault.
    pub(super) fn context(&self, context: Context) -> Result<ContextState> {
        let state = self.contexts.get(context)?;
        self.check_device(state.place.device)?;
        Ok(state)
    }

    pub(crate) fn device_of(&self, context: Context) -> Result<usize> {
        Ok(self.contexts.get(context)?.place.device)
    }

    pub(crate) fn open_device(&self, ordinal: usize) -> Result<ContextInfo> {
        if ordinal >= self.config.devices {
            let message = format!("no device {ordinal}: the mock has {}", self.config.devices);
            return Err(Error::new(Code::InvalidDevice, message));
        }
        self.describe_context(Context(FIRST + ordinal))
    }

    pub(crate) fn create_context(&mut self, ordinal: usize) -> Result<Context> {
        let primary = self.context(self.open_device(ordinal)?.context)?;
        Ok(self.contexts.insert(|root| ContextState { kind: Kind::Created, root, ..primary }))
    }

    pub(crate) fn split(&mut self, context: Context, count: u32) -> Result<[ContextInfo; 2]> {
        let whole = self.context(context)?;
        let total = whole.multiprocessors;
        let first = count.checked_next_multiple_of(GRANULE).filter(|&n| 0 < n && n < total);
        let Some(first) = first else {
            return Err(Error::invalid(format!(
                "cannot split {count} multiprocessors off {total}: the count is rounded up to a \
                 multiple of {GRANULE}, and neither part may be empty"
            )));
        };
        let [first, rest] = [first, total - first].map(|multiprocessors| {
            let turns = self.config.concurrency.map(|turns| {
                let scaled = u64::from(turns) * u64::from(multiprocessors);
                (scaled / u64::from(self.config.multiprocessors)).max(1) as u32
            });
            self.contexts.insert(|share| {
                let place = Place { share, turns, ..whole.place };
                ContextState { kind: Kind::Partition, place, multiprocessors, ..whole }
            })
        });
        Ok([self.describe_context(first)?, self.describe_context(rest)?])
    }

    pub(crate) fn destroy_context(&mut self, context: Context) -> Result<()> {
        let state = self.contexts.get(context)?;
        if state.kind == Kind::Primary {
            return Err(Error::invalid("a primary context cannot be destroyed"));
        }
        if self.streams.any_created_in(context) {
            return Err(Error::invalid("the context still has streams: destroy them first"));
        }
        self.contexts.live.remove(&context);
        self.check_device(state.place.device)
    }

    /// All work in the context and its partitions. Asking breaks their captures, in every mode.
    pub(crate) fn context_target(&mut self, context: Context) -> Result<Target> {
        let device = self.context(context)?.place.device;
        let inside = |stream: &super::stream::StreamState| {
            stream.context == context || stream.root == context
        };
        if self.break_captures_with(inside) {
            let message = "a context cannot be synchronised while one of its streams is capturing";
            return Err(Error::new(Code::CaptureUnsupported, message));
        }
        self.streams.prune(&self.scheduler);
        Ok(Target { device, tasks: self.streams.tails(inside).collect() })
    }

    fn describe_context(&self, context: Context) -> Result<ContextInfo> {
        let state = self.context(context)?;
        Ok(ContextInfo {
            context,
            device: state.place.device,
            priorities: self.config.priorities.clone(),
            memory: self.config.memory,
            multiprocessors: state.multiprocessors,
            is_partition: state.kind == Kind::Partition,
            overlap: self.config.overlap,
            event_nodes: self.config.event_nodes && self.config.graphs,
            graphs: self.config.graphs,
        })
    }
}
