//! Making programs.
//!
//! Proptest generates a list of drafts, any list of which is valid. A builder then picks their
//! streams, drops those that make no sense, and balances the forks.

use std::collections::BTreeSet;
use std::ops::Range;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::strategy::{NewTree, ValueTree};
use proptest::test_runner::TestRunner;

use super::order::Order;
use super::shrink::Shrinker;
use super::{BYTES, Program, Source, Step};

const STREAMS: usize = 4;
const EVENTS: usize = 3;
const LONGEST_ACCESS: usize = 12;

/// Programs of up to about `steps` steps. The longer they are, the likelier they race.
///
/// One that fails a test shrinks until no step and no stream can be taken out of it.
pub fn any_program(steps: usize) -> impl Strategy<Value = Program> {
    Programs { steps, clean: false }
}

/// [`any_program`], with no races: a step that would race is left out, or gets the waits that it
/// needs. They stay clean as they shrink.
pub fn clean_program(steps: usize) -> impl Strategy<Value = Program> {
    Programs { steps, clean: true }
}

#[derive(Debug)]
struct Programs {
    steps: usize,
    clean: bool,
}

impl Strategy for Programs {
    type Tree = Shrinker;
    type Value = Program;

    fn new_tree(&self, runner: &mut TestRunner) -> NewTree<Self> {
        let parts = (vec(source(), 1..=STREAMS), vec(draft(), 0..=self.steps));
        let (streams, drafts) = parts.new_tree(runner)?.current();
        let mut builder = Builder::new(streams, self.clean);
        drafts.into_iter().for_each(|draft| builder.add(draft));
        Ok(Shrinker::new(builder.finish(), self.clean))
    }
}

fn source() -> impl Strategy<Value = Source> {
    let pool = |(blocking, priority)| Source::Pool { blocking, priority };
    let pooled = (prop::bool::weighted(0.4), prop_oneof![3 => Just(0), 1 => -1..=3]);
    prop_oneof![4 => pooled.prop_map(pool), 1 => Just(Source::Default)]
}

#[derive(Clone, Debug)]
struct Draft {
    verb: Verb,
    /// Streams are picked, modulo their count, from those that can be used at that step.
    stream: usize,
    /// Whether a clean program adds waits to keep the step.
    insists: bool,
}

#[derive(Clone, Debug)]
enum Verb {
    Fill { start: usize, len: usize },
    Copy { from: usize, to: usize, len: usize },
    Record { event: usize },
    Wait { event: usize },
    WaitStream { other: usize },
    Fork { lanes: usize },
    Join,
    SynchronizeStream,
    SynchronizeEvent { event: usize },
}

fn draft() -> impl Strategy<Value = Draft> {
    let (place, len, stream) = (|| 0..BYTES, || 1..=LONGEST_ACCESS, || 0..12_usize);
    let verb = prop_oneof![
        6 => (place(), len()).prop_map(|(start, len)| Verb::Fill { start, len }),
        6 => (place(), place(), len()).prop_map(|(from, to, len)| Verb::Copy { from, to, len }),
        4 => (0..EVENTS).prop_map(|event| Verb::Record { event }),
        4 => (0..EVENTS).prop_map(|event| Verb::Wait { event }),
        2 => stream().prop_map(|other| Verb::WaitStream { other }),
        1 => (1..=3_usize).prop_map(|lanes| Verb::Fork { lanes }),
        1 => Just(Verb::Join),
        1 => Just(Verb::SynchronizeStream),
        1 => (0..EVENTS).prop_map(|event| Verb::SynchronizeEvent { event }),
    ];
    (verb, stream(), any::<bool>()).prop_map(|(verb, stream, insists)| Draft {
        verb,
        stream,
        insists,
    })
}

struct Builder {
    program: Program,
    /// Kept only for a clean program.
    order: Option<Order>,
    /// For each stream, the usable one that follows all its work: itself or, after a join, its
    /// parent.
    heirs: Vec<usize>,
    forks: Vec<(usize, Range<usize>)>,
    recorded: BTreeSet<usize>,
}

impl Builder {
    fn new(mut streams: Vec<Source>, clean: bool) -> Self {
        let defaults = streams.iter_mut().filter(|source| **source == Source::Default);
        defaults.skip(1).for_each(|source| *source = Source::Pool { blocking: true, priority: 0 });
        Self {
            order: clean.then(|| Order::new(&streams)),
            heirs: (0..streams.len()).collect(),
            forks: Vec::new(),
            recorded: BTreeSet::new(),
            program: Program { streams, steps: Vec::new() },
        }
    }

    fn pick(&self, choice: usize) -> usize {
        let usable: Vec<usize> = (0..self.heirs.len()).filter(|&i| self.heirs[i] == i).collect();
        usable[choice % usable.len()]
    }

    fn add(&mut self, draft: Draft) {
        let stream = self.pick(draft.stream);
        let Some(step) = self.step(stream, draft.verb) else { return };
        while let Some(rival) = self.order.as_ref().and_then(|order| order.rival(&step)) {
            if !draft.insists {
                return;
            }
            self.push(Step::WaitStream { stream, other: self.heirs[rival] });
        }
        self.push(step);
    }

    /// `None` if the verb makes no sense here.
    fn step(&self, stream: usize, verb: Verb) -> Option<Step> {
        let recorded = |event| self.recorded.get(&event).copied();
        Some(match verb {
            Verb::Fill { start, len } => {
                // It differs from the initial bytes, and from the fills near it.
                let value = 100 + (self.program.steps.len() % 150) as u8;
                Step::Fill { stream, bytes: start..BYTES.min(start + len), value }
            }
            Verb::Copy { from, to, len } => {
                let len = Some(len.min(from.abs_diff(to)).min(BYTES - from.max(to)));
                let len = len.filter(|&len| len > 0)?;
                Step::Copy { stream, from: from..from + len, to: to..to + len }
            }
            Verb::Record { event } => Step::Record { stream, event },
            Verb::Wait { event } => Step::Wait { stream, event: recorded(event)? },
            Verb::WaitStream { other } => {
                let other = Some(self.pick(other)).filter(|&other| other != stream)?;
                Step::WaitStream { stream, other }
            }
            Verb::Fork { lanes } => {
                Step::Fork { parent: stream, lanes: self.heirs.len()..self.heirs.len() + lanes }
            }
            Verb::Join => {
                let (parent, lanes) = self.forks.last()?.clone();
                Step::Join { parent, lanes }
            }
            Verb::SynchronizeStream => Step::SynchronizeStream { stream },
            Verb::SynchronizeEvent { event } => Step::SynchronizeEvent { event: recorded(event)? },
        })
    }

    fn push(&mut self, step: Step) {
        match &step {
            Step::Record { event, .. } => _ = self.recorded.insert(*event),
            Step::Fork { parent, lanes } => {
                self.heirs.extend(lanes.clone());
                self.forks.push((*parent, lanes.clone()));
            }
            Step::Join { parent, lanes } => {
                let joined = self.heirs.iter_mut().filter(|heir| lanes.contains(heir));
                joined.for_each(|heir| *heir = *parent);
                self.forks.pop();
            }
            _ => {}
        }
        if let Some(order) = &mut self.order {
            order.apply(&step);
        }
        self.program.steps.push(step);
    }

    fn finish(mut self) -> Program {
        while let Some(join) = self.step(0, Verb::Join) {
            self.push(join);
        }
        self.program
    }
}
