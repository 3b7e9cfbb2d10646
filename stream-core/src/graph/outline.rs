//! A graph's shape as the library saw it captured, and its export to DOT.

use std::fmt::Write as _;

use super::Clock;
use crate::StreamId;
use crate::memory::Use;

pub(super) struct Outline {
    pub(super) streams: Vec<StreamId>,
    events: Vec<(u32, Happening)>,
    /// The clocks that were waited for.
    waits: Vec<Clock>,
    names: String,
}

enum Happening {
    /// With where its label ends in `names`: its name, and a line for each named buffer.
    Step(u32),
    /// With its place in `waits`.
    Wait(u32),
}

impl Outline {
    /// With room for a step of a few lanes, as a cache makes one of these at every step.
    pub(super) fn new() -> Self {
        Self {
            streams: Vec::with_capacity(8),
            events: Vec::with_capacity(40),
            waits: Vec::with_capacity(8),
            names: String::with_capacity(512),
        }
    }

    #[inline]
    pub(super) fn step(&mut self, member: usize, name: &str, uses: &[Use]) {
        self.names.push_str(name);
        for used in uses {
            if let Some(buffer) = &used.region.name {
                self.names.push_str(if used.write { "\nwrites " } else { "\nreads " });
                self.names.push_str(buffer);
            }
        }
        self.events.push((member as u32, Happening::Step(self.names.len() as u32)));
    }

    pub(super) fn wait(&mut self, member: usize, clock: &Clock) {
        if !clock.is_zero() {
            self.events.push((member as u32, Happening::Wait(self.waits.len() as u32)));
            self.waits.push(clock.clone());
        }
    }

    pub(super) fn to_dot(&self) -> String {
        let members = self.streams.len();
        let mut now = vec![Clock::default(); members];
        // For each stream, each step's name and the clock just after it.
        let mut steps: Vec<Vec<(&str, Clock)>> = vec![Vec::new(); members];
        let mut edges = String::new();
        let mut name = 0..0;
        for (member, happening) in &self.events {
            let member = *member as usize;
            let clock = &mut now[member];
            match happening {
                Happening::Wait(index) => clock.merge(&self.waits[*index as usize]),
                Happening::Step(end) => {
                    name = name.end..*end as usize;
                    let this = clock.get(member) + 1;
                    let before = (0..members).map(|m| (m, clock.get(m))).filter(|&(_, n)| n > 0);
                    // An edge is drawn only where no other predecessor implies it.
                    for (from, n) in before.clone() {
                        let implies = |(m, k): (usize, u32)| {
                            m != from && steps[m][k as usize - 1].1.get(from) >= n
                        };
                        if !before.clone().any(implies) {
                            _ = writeln!(edges, "  n{from}_{n} -> n{member}_{this};");
                        }
                    }
                    clock.set(member, this);
                    steps[member].push((&self.names[name.clone()], clock.clone()));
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
