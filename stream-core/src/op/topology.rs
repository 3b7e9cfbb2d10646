//! A graph's work and its order as the library saw them captured, and their export to DOT.

use std::fmt::Write as _;

use crate::StreamId;
use crate::base::edges::Edges;
use crate::base::{Clock, Epoch};
use crate::memory::Use;

pub(crate) struct Topology {
    /// The capture's streams, the origin first.
    pub(crate) streams: Vec<StreamId>,
    /// What happened on which of them, in order.
    events: Vec<(u32, Event)>,
    /// The clocks that were waited for.
    waits: Vec<Clock>,
    /// The labels of all work, end to end.
    labels: String,
    /// How many pieces of work there are.
    pub(super) work: usize,
}

enum Event {
    /// With where its label ends in `labels`.
    Work(u32),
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
            labels: String::with_capacity(512),
            work: 0,
        }
    }

    pub(super) fn clear(&mut self) {
        self.streams.clear();
        self.events.clear();
        self.waits.clear();
        self.labels.clear();
        self.work = 0;
    }

    /// Its label is its name, and a line for each buffer that has a name.
    #[inline]
    pub(super) fn add_work(&mut self, stream: usize, name: &str, uses: &[Use<'_>]) {
        self.work += 1;
        self.labels.push_str(name);
        for used in uses {
            if let Some(buffer) = &used.region.name {
                self.labels.push_str(if used.write { "\nwrites " } else { "\nreads " });
                self.labels.push_str(buffer);
            }
        }
        self.events.push((stream as u32, Event::Work(self.labels.len() as u32)));
    }

    pub(super) fn add_wait(&mut self, stream: usize, clock: &Clock) {
        self.events.push((stream as u32, Event::Wait(self.waits.len() as u32)));
        self.waits.push(clock.clone());
    }

    /// A planned step, whose order is `edges` and has nothing to do with its streams.
    pub(crate) fn plan_to_dot(&self, edges: &Edges) -> String {
        let (mut dot, mut label) = (String::from("digraph {\n  node [shape=box];\n"), 0..0);
        for (node, (_, event)) in self.events.iter().enumerate() {
            let &Event::Work(end) = event else { continue };
            label = label.end..end as usize;
            _ = writeln!(dot, "  n{node} [label=\"{}\"];", escape(&self.labels[label.clone()]));
            edges.before(node).iter().for_each(|from| _ = writeln!(dot, "  n{from} -> n{node};"));
        }
        dot + "}\n"
    }

    pub(crate) fn to_dot(&self) -> String {
        let mut now = vec![Clock::default(); self.streams.len()];
        // For each stream, the label of each piece of work and the clock just after it.
        let mut steps: Vec<Vec<(&str, Clock)>> = vec![Vec::new(); self.streams.len()];
        let (mut edges, mut label) = (String::new(), 0..0);
        for &(stream, ref event) in &self.events {
            let (stream, clock) = (stream as usize, &mut now[stream as usize]);
            match *event {
                Event::Wait(index) => clock.join(self.waits[index as usize].epochs()),
                Event::Work(end) => {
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
                    label = label.end..end as usize;
                    steps[stream].push((&self.labels[label.clone()], clock.clone()));
                }
            }
        }
        let mut dot = String::from("digraph {\n  node [shape=box];\n");
        for (member, (stream, steps)) in self.streams.iter().zip(&steps).enumerate() {
            _ = writeln!(dot, "  subgraph cluster_{member} {{\n    label=\"{stream}\";");
            for (n, (name, _)) in (1..).zip(steps) {
                _ = writeln!(dot, "    n{member}_{n} [label=\"{}\"];", escape(name));
            }
            dot.push_str("  }\n");
        }
        dot + &edges + "}\n"
    }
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
