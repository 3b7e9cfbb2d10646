//! Captures, which are checked as they grow, and the summaries that they leave for launches.

use std::collections::hash_map::Entry;
use std::ops::Range;

use super::chains::Now;
use super::history::{History, Touch};
use super::order::Order;
use super::report::Report;
use super::shadow::Shadow;
use super::spans::Spans;
use super::{FindingKind, Map, Side};
use crate::StreamId;
use crate::base::thread;
use crate::observe::{GraphId, MemoryId};

/// What a body of work does to a run of bytes, as seen from outside it.
#[derive(Clone, Default, PartialEq)]
struct Usage {
    /// The first access, if that is a read: only it depends on what the bytes held before.
    read: Option<Side>,
    /// The last write.
    write: Option<Side>,
}

impl Usage {
    fn add(&mut self, side: &Side) {
        if side.write {
            self.write = Some(side.clone());
        } else if self.read.is_none() && self.write.is_none() {
            self.read = Some(side.clone());
        }
    }

    fn conflict(&self, side: &Side) -> Option<&Side> {
        self.write.as_ref().or(self.read.as_ref().filter(|_| side.write))
    }
}

#[derive(Clone, Default, PartialEq)]
struct Cell {
    history: History,
    usage: Usage,
}

/// What has been done to memory while a capture is open.
#[derive(Default)]
struct Footprints {
    captured: Map<Option<MemoryId>, Spans<Cell>>,
    /// By the capturing thread, outside the capture.
    uncaptured: Map<Option<MemoryId>, Spans<Usage>>,
}

/// An open capture.
pub(super) struct Capture {
    pub(super) graph: GraphId,
    /// The token of the thread that began it. Another library's capture has none: its end is never
    /// seen, so uncaptured work cannot be told from work that comes after it.
    pub(super) thread: Option<u64>,
    pub(super) order: Order,
    /// The allocations that each launch finds unwritten.
    pub(super) fresh: Vec<MemoryId>,
    footprints: Footprints,
}

impl Capture {
    pub(super) fn new(graph: GraphId) -> Self {
        let (order, footprints) = Default::default();
        Self { graph, thread: None, order, fresh: Vec::new(), footprints }
    }

    pub(super) fn is_this_threads(&self) -> bool {
        self.thread == Some(thread::token())
    }

    /// Captures work, or a launch of another graph.
    pub(super) fn node(&mut self, stream: StreamId, launched: Option<GraphId>) -> Node<'_> {
        Node {
            now: self.order.step(stream, launched),
            footprints: &mut self.footprints,
            foreign: self.thread.is_none(),
        }
    }

    /// Checks an access that the capturing thread makes outside the capture.
    pub(super) fn touch_uncaptured(&mut self, touch: &Touch<'_>, report: &mut Report) {
        self.report_captured(FindingKind::Uncaptured, touch, report);
        let uncaptured = self.footprints.uncaptured.entry(touch.memory).or_default();
        uncaptured.update(&touch.bytes, Usage::default, |_, usage| usage.add(touch.side));
    }

    /// Checks a free by the capturing thread. Later captured accesses to those addresses are to a
    /// new allocation.
    pub(super) fn free_foreign(&mut self, touch: &Touch<'_>, report: &mut Report) {
        self.report_captured(FindingKind::FreedInUse, touch, report);
        if let Some(uncaptured) = self.footprints.uncaptured.get_mut(&touch.memory) {
            uncaptured.retain_within(&touch.bytes, |_, _| false);
        }
    }

    fn report_captured(&self, kind: FindingKind, touch: &Touch<'_>, report: &mut Report) {
        let Some(captured) = self.footprints.captured.get(&touch.memory) else { return };
        for (run, cell) in captured.within(&touch.bytes) {
            if let Some(earlier) = cell.usage.conflict(touch.side) {
                report.add(kind, Some(earlier), touch, &run);
            }
        }
    }

    pub(super) fn finish(self) -> Graph {
        let (mut held, mut accesses) = (Vec::new(), Vec::<Summary>::new());
        for (&memory, cells) in &self.footprints.captured {
            held.extend(memory);
            for write in [false, true] {
                for (bytes, Cell { usage, .. }) in cells.iter() {
                    let Some(side) = (if write { &usage.write } else { &usage.read }) else {
                        continue;
                    };
                    match accesses.last_mut() {
                        Some(last)
                            if (last.memory, last.bytes.end) == (memory, bytes.start)
                                && last.side == *side =>
                        {
                            last.bytes.end = bytes.end;
                        }
                        _ => accesses.push(Summary { memory, bytes, side: side.clone() }),
                    }
                }
            }
        }
        Graph { accesses, held, fresh: self.fresh }
    }
}

/// One operation that is being captured.
pub(super) struct Node<'a> {
    now: Now<'a>,
    footprints: &'a mut Footprints,
    /// Whether the capture is another library's.
    foreign: bool,
}

impl Node<'_> {
    pub(super) fn touch(&mut self, touch: &Touch<'_>, shadow: &mut Shadow, report: &mut Report) {
        let Footprints { captured, uncaptured } = &mut *self.footprints;
        let cells = match captured.entry(touch.memory) {
            Entry::Occupied(cells) => cells.into_mut(),
            Entry::Vacant(cells) => {
                if let Some(memory) = touch.memory {
                    shadow.hold(memory);
                }
                cells.insert(Spans::default())
            }
        };
        cells.update(&touch.bytes, Cell::default, |run, cell| {
            cell.usage.add(touch.side);
            cell.history.add(touch.side, &self.now, |kind, earlier| {
                report.add(kind, Some(earlier), touch, &run);
            });
        });
        if self.foreign {
            shadow.assume_written(touch);
        }
        let Some(uncaptured) = uncaptured.get(&touch.memory) else { return };
        for (run, usage) in uncaptured.within(&touch.bytes) {
            if let Some(earlier) = usage.conflict(touch.side) {
                report.add(FindingKind::Uncaptured, Some(earlier), touch, &run);
            }
        }
    }
}

struct Summary {
    memory: Option<MemoryId>,
    bytes: Range<u64>,
    side: Side,
}

/// A finished capture, as one piece of work: at most one read and one write of each byte.
pub(super) struct Graph {
    /// For each allocation, the reads and then the writes.
    accesses: Vec<Summary>,
    held: Vec<MemoryId>,
    fresh: Vec<MemoryId>,
}

impl Graph {
    /// The allocations that each launch finds unwritten.
    pub(super) fn fresh(&self) -> &[MemoryId] {
        &self.fresh
    }

    pub(super) fn touches(&self) -> impl Iterator<Item = Touch<'_>> {
        self.accesses.iter().map(|Summary { memory, bytes, side }| Touch {
            memory: *memory,
            bytes: bytes.clone(),
            side,
        })
    }

    /// Tells `shadow` that this graph no longer needs its allocations' histories.
    pub(super) fn release(self, shadow: &mut Shadow) {
        self.held.into_iter().for_each(|memory| shadow.release(memory));
    }
}
