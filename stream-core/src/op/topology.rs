//! A graph's work and its order as the library saw them captured, and their export to DOT.

use std::fmt::Write as _;
use std::sync::Arc;

use crate::StreamId;
use crate::base::{Clock, Epoch};
use crate::memory::Use;

pub(crate) struct Topology {
    /// The capture's streams, the origin first.
    pub(crate) streams: Vec<StreamId>,
    /// What happened on which of them, in order.
    events: Vec<(u32, Event)>,
    /// The clocks that were waited for.
    waits: Vec<Clock>,
    /// The names of all work, end to end.
    names: String,
    /// The named buffers of all work, each with whether it is read and written.
    buffers: Vec<(Arc<str>, [bool; 2])>,
    /// How many pieces of work there are. A planned step notes only this, and only for new nodes.
    pub(super) work: usize,
}

enum Event {
    /// With where its name ends in `names`, and its buffers in `buffers`.
    Work(u32, u32),
    /// With its place in `waits`.
    Wait(u32),
}

impl Topology {
    /// With room for a step of a few lanes, as a cache makes one of these at every step.
    pub(super) fn new() -> Self {
        Self {
            streams: Vec::with_capacity(8),
            events: Vec::with_capacity(40),
            waits: Vec::with_capacity(8),
            names: String::with_capacity(512),
            buffers: Vec::new(),
            work: 0,
        }
    }

    pub(super) fn clear(&mut self) {
        self.streams.clear();
        self.events.clear();
        self.waits.clear();
        self.names.clear();
        self.buffers.clear();
        self.work = 0;
    }

    #[inline(always)]
    pub(super) fn add_work(&mut self, stream: usize, name: &str, uses: &[Use<'_>]) {
        self.work += 1;
        self.names.push_str(name);
        for &Use { region, read, write } in uses {
            region.name.iter().for_each(|name| self.buffers.push((name.clone(), [read, write])));
        }
        let ends = Event::Work(self.names.len() as u32, self.buffers.len() as u32);
        self.events.push((stream as u32, ends));
    }

    fn labels(&self) -> impl Iterator<Item = String> {
        let (mut name, mut buffers) = (0..0, 0..0);
        self.events.iter().filter_map(move |(_, event)| {
            let &Event::Work(name_end, buffers_end) = event else { return None };
            (name, buffers) = (name.end..name_end as usize, buffers.end..buffers_end as usize);
            let buffers =
                self.buffers[buffers.clone()].iter().map(|(name, access)| (&**name, *access));
            Some(label(&self.names[name.clone()], buffers))
        })
    }

    pub(super) fn add_wait(&mut self, stream: usize, clock: &Clock) {
        self.events.push((stream as u32, Event::Wait(self.waits.len() as u32)));
        self.waits.push(clock.clone());
    }

    pub(crate) fn to_dot(&self) -> String {
        let mut now = vec![Clock::default(); self.streams.len()];
        // For each stream, the label of each piece of work and the clock just after it.
        let mut steps: Vec<Vec<(String, Clock)>> = vec![Vec::new(); self.streams.len()];
        let (mut edges, mut labels) = (String::new(), self.labels());
        for &(stream, ref event) in &self.events {
            let (stream, clock) = (stream as usize, &mut now[stream as usize]);
            match *event {
                Event::Wait(index) => clock.join(self.waits[index as usize].epochs()),
                Event::Work(..) => {
                    // An edge is drawn only where no other predecessor implies it.
                    for &Epoch { chain, tick } in clock.epochs() {
                        let implies = |other: &Epoch| {
                            other.chain != chain
                                && steps[other.chain][other.tick as usize - 1].1.get(chain) >= tick
                        };
                        if !clock.epochs().iter().any(implies) {
                            _ = writeln!(
                                edges,
                                "  n{chain}_{tick} -> n{stream}_{};",
                                clock.get(stream) + 1
                            );
                        }
                    }
                    clock.tick(stream);
                    steps[stream].extend(labels.next().map(|label| (label, clock.clone())));
                }
            }
        }
        let mut dot = String::from("digraph {\n  node [shape=box];\n");
        for (member, (stream, steps)) in self.streams.iter().zip(&steps).enumerate() {
            _ = writeln!(dot, "  subgraph cluster_{member} {{\n    label=\"{stream}\";");
            for (n, (label, _)) in (1..).zip(steps) {
                _ = writeln!(dot, "    n{member}_{n} [label=\"{label}\"];");
            }
            dot.push_str("  }\n");
        }
        dot + &edges + "}\n"
    }
}

/// The label of a piece of work, escaped: its name, and a line for each read and each write of its
/// named buffers.
pub(super) fn label<'a>(name: &str, buffers: impl Iterator<Item = (&'a str, [bool; 2])>) -> String {
    let mut label = name.to_owned();
    for (buffer, access) in buffers {
        for (verb, _) in ["reads", "writes"].iter().zip(access).filter(|(_, does)| *does) {
            _ = write!(label, "\n{verb} {buffer}");
        }
    }
    escape(&label)
}

/// Makes text safe between DOT's quotes, where backslashes and entities are read too.
fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '"' | '\\' => escaped.extend(['\\', c]),
            '&' => escaped.push_str("&amp;"),
            '\n' => escaped.push_str("\\n"),
            c if c.is_control() => _ = write!(escaped, "\\\\x{:02x}", c as u32),
            c => escaped.push(c),
        }
    }
    escaped
}
