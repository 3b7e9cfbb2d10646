//! What a timeline has seen, with stamps in place of the device's times.

use std::collections::{BTreeMap, HashMap};
use std::panic::Location;
use std::sync::Weak;

use super::clock::{Nanos, Stamp};
use crate::base::sync::Arc;
use crate::base::thread;
use crate::observe::{Access, Action, EventId, GraphId, Operation, Scope};
use crate::op::GraphSpan;
use crate::queue::StreamState;
use crate::{Finding, StreamId};

#[derive(Default)]
pub(super) struct Log {
    pub(super) streams: BTreeMap<StreamId, StreamTrack>,
    /// By thread token.
    pub(super) threads: BTreeMap<u64, ThreadTrack>,
    pub(super) arrows: Vec<Arrow>,
    pub(super) marks: Vec<Mark>,
    /// Each live event's latest record.
    records: HashMap<EventId, Point>,
}

pub(super) type Point = (StreamId, Stamp);

pub(super) struct StreamTrack {
    pub(super) name: Option<Arc<str>>,
    pub(super) spans: Vec<Span>,
    pub(super) launches: Vec<Launch>,
    state: Weak<StreamState>,
}

/// The inside of one launch of a graph.
pub(super) struct Launch {
    pub(super) graph: GraphId,
    pub(super) spans: Arc<[GraphSpan]>,
    /// What the spans' bounds are indices of.
    pub(super) stamps: Vec<Stamp>,
}

pub(super) struct Span {
    pub(super) what: What,
    pub(super) start: Stamp,
    pub(super) end: Stamp,
    pub(super) location: &'static Location<'static>,
}

pub(super) enum What {
    /// With the accesses to buffers that have names.
    Work(Box<str>, Vec<Access>),
    Launch(GraphId),
}

pub(super) struct Arrow {
    pub(super) from: Point,
    pub(super) to: Point,
    pub(super) location: &'static Location<'static>,
}

pub(super) struct Mark {
    pub(super) finding: Finding,
    /// The start of the span that it is about. With none, it goes on the thread's track.
    pub(super) span: Option<Point>,
    pub(super) thread: u64,
    pub(super) time: Nanos,
}

#[derive(Default)]
pub(super) struct ThreadTrack {
    pub(super) name: Option<String>,
    pub(super) waits: Vec<HostWait>,
    waiting_since: Vec<Nanos>,
    /// The start of the work that this thread is queuing, by stream, since a device closure may
    /// queue work on other streams meanwhile.
    submitting: HashMap<StreamId, Stamp>,
    /// The start of the span that its latest operation made, if that made one.
    latest: Option<Point>,
}

pub(super) struct HostWait {
    pub(super) scope: Scope,
    pub(super) start: Nanos,
    pub(super) end: Nanos,
    pub(super) location: &'static Location<'static>,
}

impl Log {
    pub(super) fn state(&self, stream: StreamId) -> Option<Arc<StreamState>> {
        self.streams.get(&stream)?.state.upgrade()
    }

    pub(super) fn add_stream(
        &mut self,
        id: StreamId,
        name: Option<Arc<str>>,
        state: &Arc<StreamState>,
    ) {
        let state = Arc::downgrade(state);
        let (spans, launches) = Default::default();
        self.streams.entry(id).or_insert(StreamTrack { name, spans, launches, state });
    }

    /// Notes this thread's operation. `stamp` follows it in its stream, if it could be timed.
    pub(super) fn note(&mut self, operation: &Operation<'_>, stamp: Option<Stamp>, now: Nanos) {
        let (token, location) = (thread::token(), operation.location);
        let thread = self.threads.entry(token).or_default();
        let latest = thread.latest.take();
        let mut span = |stream, what| {
            let start = thread.submitting.remove(&stream);
            if let Some((end, track)) = stamp.zip(self.streams.get_mut(&stream)) {
                let start = start.unwrap_or(end);
                track.spans.push(Span { what, start, end, location });
                thread.latest = Some((stream, start));
            }
        };
        match (operation.action, stamp) {
            (Action::Work { stream, name, accesses }, _) => {
                span(stream, What::Work(name.into(), Access::named(accesses.iter().cloned())));
            }
            (Action::Launch { stream, graph }, _) => span(stream, What::Launch(graph)),
            (Action::Submitting { stream }, Some(stamp)) => {
                thread.submitting.insert(stream, stamp);
            }
            (Action::Submitting { stream }, None) => _ = thread.submitting.remove(&stream),
            (Action::Record { stream, event }, Some(stamp)) => {
                self.records.insert(event, (stream, stamp));
            }
            (
                Action::Record { event, .. }
                | Action::RecordAtLaunch { event, .. }
                | Action::EventDropped { event },
                _,
            ) => {
                self.records.remove(&event);
            }
            (Action::Wait { stream, event }, Some(stamp)) => {
                if let Some(&from) = self.records.get(&event).filter(|from| from.0 != stream) {
                    self.arrows.push(Arrow { from, to: (stream, stamp), location });
                }
            }
            (Action::Synchronizing { .. }, _) => thread.waiting_since.push(now),
            // A poll that found the work unfinished is no wait, and there may be millions.
            (Action::Synchronized { scope, done }, _) => {
                if let Some(start) = thread.waiting_since.pop().filter(|_| done) {
                    thread.learn_name();
                    thread.waits.push(HostWait { scope, start, end: now, location });
                }
            }
            (Action::Found { finding }, _) => {
                thread.learn_name();
                thread.latest = latest;
                let finding = finding.clone();
                self.marks.push(Mark { finding, span: latest, thread: token, time: now });
            }
            _ => {}
        }
    }
}

impl ThreadTrack {
    fn learn_name(&mut self) {
        self.name.get_or_insert_with(|| match std::thread::current().name() {
            Some(name) => name.to_owned(),
            None => format!("thread {}", thread::token()),
        });
    }
}
