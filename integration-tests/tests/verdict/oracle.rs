//! The checker against a search of the whole dependency graph, operation by operation.
//!
//! The oracle is told what the test asked the library for, not what the library's observers saw. So
//! a call that the core fails to report, or reports wrongly, shows too.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::{Result, ensure};
use fastrand::Rng;
use futures_lite::future::block_on;
use integration_tests::harness::with_mock;
use stream_core::mock::Config;
use stream_core::{Buffer, Device, Event, Graph, Runtime, Stream, StreamKind, StreamOptions};

const LEN: usize = 24;

#[derive(Clone, Debug)]
struct Access {
    range: Range<usize>,
    write: bool,
}

/// One operation, and those that it directly follows.
struct Node {
    name: String,
    after: Vec<usize>,
    accesses: Vec<Access>,
}

struct Queue {
    stream: Stream,
    last: Option<usize>,
}

struct World<'a> {
    runtime: &'a Runtime,
    device: Device,
    memory: Buffer<u8>,
    rng: Rng,
    nodes: Vec<Node>,
    /// What the host has waited for.
    seen: Vec<usize>,
    /// Every operation so far on a blocking or default stream, and the last on the default one.
    blocking: Vec<usize>,
    legacy: Option<usize>,
    queues: Vec<Queue>,
    events: Vec<(Event, usize)>,
    /// Each has one piece of work, and knows its last launch.
    graphs: Vec<(Graph, Vec<Access>, Option<usize>)>,
    /// How many operations were judged clean, and how many racy.
    verdicts: [usize; 2],
}

impl World<'_> {
    fn node(&mut self, name: &str, mut after: Vec<usize>, accesses: Vec<Access>) -> usize {
        after.extend(&self.seen);
        self.nodes.push(Node { name: name.to_owned(), after, accesses });
        self.nodes.len() - 1
    }

    /// Adds an operation to a stream.
    fn queue(
        &mut self,
        on: usize,
        name: &str,
        also: Option<usize>,
        accesses: Vec<Access>,
    ) -> usize {
        let Queue { stream, last } = &self.queues[on];
        let (legacy, blocking) = (stream.id().kind() == StreamKind::Default, stream.is_blocking());
        let is_record = ["fork", "end", "record", "signal", "await"].contains(&name);
        let is_work = ["work", "fill", "launch", "download"].contains(&name);
        let name = format!("{name} on {stream:?}{}", if blocking { ", blocking" } else { "" });
        let mut after: Vec<usize> = last.iter().copied().chain(also).collect();
        if legacy {
            after.extend(&self.blocking);
        } else if blocking && is_work {
            after.extend(self.legacy);
        }
        let node = self.node(&name, after, accesses);
        self.queues[on].last = Some(node);
        self.blocking.extend(blocking.then_some(node));
        self.legacy = legacy.then_some(node).or(self.legacy);
        // An event of a blocking stream follows the legacy stream, although that stream does not.
        match self.legacy.filter(|_| blocking && is_record) {
            Some(legacy) => self.node(&name, vec![node, legacy], Vec::new()),
            None => node,
        }
    }

    fn host_waited_for(&mut self, on: usize) {
        let Queue { stream, last } = &self.queues[on];
        self.seen.extend(last);
        if stream.id().kind() == StreamKind::Default {
            self.seen.extend(&self.blocking);
        }
    }

    /// The elements on which the last node races with an earlier one.
    fn racing_elements(&self) -> HashSet<usize> {
        let (new, earlier) = self.nodes.split_last().expect("there is a node");
        let (mut before, mut frontier) = (HashSet::new(), new.after.clone());
        while let Some(node) = frontier.pop() {
            if before.insert(node) {
                frontier.extend(&earlier[node].after);
            }
        }
        let unordered = (0..earlier.len()).filter(|node| !before.contains(node));
        let mut elements = HashSet::new();
        for old in unordered.flat_map(|node| &earlier[node].accesses) {
            for new in new.accesses.iter().filter(|new| new.write || old.write) {
                elements.extend(old.range.clone().filter(|element| new.range.contains(element)));
            }
        }
        elements
    }

    fn judge(&mut self) -> Result<()> {
        let (racing, findings) = (self.racing_elements(), self.runtime.findings());
        ensure!(racing.is_empty() || !findings.is_empty(), "a miss, on {racing:?}");
        for finding in findings {
            let mut bytes = finding.offsets().expect("the memory is ours");
            ensure!(
                bytes.all(|byte| racing.contains(&(byte as usize))),
                "a false alarm: {finding}"
            );
        }
        self.verdicts[usize::from(!racing.is_empty())] += 1;
        Ok(())
    }

    fn access(&mut self, write: bool) -> Access {
        let start = self.rng.usize(..LEN);
        Access { range: start..LEN.min(start + self.rng.usize(1..8)), write }
    }

    fn some_accesses(&mut self) -> Vec<Access> {
        let writes = [self.rng.bool(), false];
        writes[..self.rng.usize(1..=2)].iter().map(|&write| self.access(write)).collect()
    }

    fn submit(&self, stream: &Stream, accesses: &[Access]) -> stream_core::Result<()> {
        let work = accesses.iter().fold(stream.work("work"), |work, Access { range, write }| {
            let view = self.memory.slice(range.clone());
            if *write { work.writes(&view) } else { work.reads(&view) }
        });
        work.submit()
    }

    fn new_queue(&mut self) -> Result<Queue> {
        let options = StreamOptions::new().blocking(self.rng.u8(..3) == 0);
        Ok(Queue { stream: self.device.stream_with(options)?, last: None })
    }

    fn fork(&mut self, on: usize, parent: &Stream) -> Result<()> {
        let point = self.queue(on, "fork", None, Vec::new());
        let first = self.queues.len();
        parent.fork(3, |lanes| {
            for index in 1..=self.rng.usize(1..3) {
                self.queues.push(Queue { stream: lanes.get(index)?.clone(), last: None });
                self.queue(self.queues.len() - 1, "start", Some(point), Vec::new());
                (0..self.rng.usize(..4)).try_for_each(|_| self.step())?;
            }
            anyhow::Ok(())
        })?;
        for lane in first..self.queues.len() {
            let end = self.queue(lane, "end", None, Vec::new());
            self.queue(on, "join", Some(end), Vec::new());
        }
        self.queues.truncate(first);
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        let on = self.rng.usize(..self.queues.len());
        let event = self.rng.usize(..self.events.len());
        let graph = self.rng.usize(..self.graphs.len());
        let stream = self.queues[on].stream.clone();
        match self.rng.u8(..40) {
            0..10 => {
                let accesses = self.some_accesses();
                self.submit(&stream, &accesses)?;
                self.queue(on, "work", None, accesses);
            }
            10..13 => {
                let access = self.access(true);
                stream.fill(&self.memory.slice(access.range.clone()), 1)?;
                self.queue(on, "fill", None, vec![access]);
            }
            13..16 => {
                let (graph_itself, accesses, last) = &self.graphs[graph];
                stream.launch(graph_itself)?;
                self.graphs[graph].2 = Some(self.queue(on, "launch", *last, accesses.clone()));
            }
            16 => {
                let access = self.access(false);
                stream.download(&self.memory.slice(access.range.clone()))?;
                let node = self.queue(on, "download", None, vec![access]);
                self.seen.push(node);
            }
            17 => {
                let access = self.access(true);
                self.runtime.host_writes(&self.memory.slice(access.range.clone()));
                let node = self.node("the host", Vec::new(), vec![access]);
                self.seen.push(node);
            }
            choice => return self.order(choice, on, stream, event),
        }
        self.judge()
    }

    /// A step that touches no memory.
    fn order(&mut self, choice: u8, on: usize, stream: Stream, event: usize) -> Result<()> {
        match choice {
            ..23 => {
                self.events[event].0.record(&stream)?;
                self.events[event].1 = self.queue(on, "record", None, Vec::new());
            }
            23..30 => {
                stream.wait(&self.events[event].0)?;
                self.queue(on, "wait", Some(self.events[event].1), Vec::new());
            }
            30..33 => {
                let other = self.rng.usize(..self.queues.len());
                stream.wait_stream(&self.queues[other].stream)?;
                let recorded = self.queue(other, "signal", None, Vec::new());
                self.queue(on, "wait", Some(recorded), Vec::new());
            }
            33 => stream.synchronize().map(|()| self.host_waited_for(on))?,
            34 if stream.query()? => self.host_waited_for(on),
            35 if self.events[event].0.query()? => self.seen.push(self.events[event].1),
            36 if self.rng.u8(..4) == 0 => {
                block_on(stream.completion())?;
                let node = self.queue(on, "await", None, Vec::new());
                self.seen.push(node);
            }
            37 if self.queues.len() < 8 => self.fork(on, &stream)?,
            // The new stream is likely to be the old one, recycled. An open fork keeps its parent.
            38 if self.queues.len() == 4 && on > 0 => {
                drop((stream, self.queues.remove(on)));
                let queue = self.new_queue()?;
                self.queues.insert(on, queue);
            }
            39 if self.rng.u8(..4) == 0 => {
                self.device.synchronize()?;
                self.seen = (0..self.nodes.len()).collect();
            }
            _ => {}
        }
        Ok(())
    }
}

fn run(runtime: &Runtime, seed: u64, steps: usize) -> Result<[usize; 2]> {
    let device = runtime.device(0)?;
    let (default, origin) = (device.default_stream()?, device.stream()?);
    let memory = origin.upload(&[0; LEN])?;
    let events = (0..3).map(|_| Ok((origin.record()?, 0))).collect::<Result<_>>()?;
    origin.synchronize()?;
    let mut world = World {
        runtime,
        device,
        memory,
        rng: Rng::with_seed(seed),
        nodes: vec![Node { name: "the start".into(), after: Vec::new(), accesses: Vec::new() }],
        seen: Vec::new(),
        blocking: Vec::new(),
        legacy: None,
        queues: vec![Queue { stream: default, last: None }],
        events,
        graphs: Vec::new(),
        verdicts: [0; 2],
    };
    for _ in 0..3 {
        let (queue, accesses) = (world.new_queue()?, world.some_accesses());
        let graph = origin.capture(|stream| world.submit(stream, &accesses))?;
        world.queues.push(queue);
        world.graphs.push((graph, accesses, None));
    }
    (0..steps).try_for_each(|_| world.step()).inspect_err(|_| {
        for (index, Node { name, after, accesses }) in world.nodes.iter().enumerate() {
            println!("{index}: {name}, {accesses:?}, after {after:?}");
        }
    })?;
    Ok(world.verdicts)
}

#[test]
fn the_checker_reports_an_operation_if_and_only_if_it_races() {
    let (mut clean, mut racy) = (0, 0);
    for seed in 0..400 {
        with_mock(&Config::new().seed(seed), |runtime, _| {
            let verdicts = run(runtime, seed, 80)?;
            (clean, racy) = (clean + verdicts[0], racy + verdicts[1]);
            Ok(())
        });
    }
    assert!(clean > 3000 && racy > 3000, "{clean} clean operations and {racy} racy ones");
}
