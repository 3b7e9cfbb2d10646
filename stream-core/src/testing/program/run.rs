//! Running a program, through the public API alone.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::{Program, Source, Step, initial_bytes};
use crate::{Buffer, Device, Event, Fork, Priority, Result, Stream, StreamOptions};

pub(super) fn eagerly(program: &Program, device: &Device) -> Result<Vec<u8>> {
    on_fresh_memory(device, |home, memory| {
        let streams = take_streams(program, device, false)?;
        Machine::new(&streams, memory, None).run(&program.steps)?;
        streams.iter().try_for_each(|(stream, _)| home.wait_stream(stream))
    })
}

pub(super) fn captured(program: &Program, device: &Device) -> Result<Vec<u8>> {
    on_fresh_memory(device, |home, memory| {
        let streams = take_streams(program, device, true)?;
        let graph = home.capture(|home| {
            streams.iter().try_for_each(|(stream, _)| stream.wait_stream(home))?;
            Machine::new(&streams, memory, Some(home)).run(&program.steps)?;
            streams.iter().try_for_each(|(stream, _)| home.wait_stream(stream))
        })?;
        home.launch(&graph)
    })
}

/// Gives `body` the buffer, and a stream that it must leave ordered after all its work.
fn on_fresh_memory(
    device: &Device,
    body: impl FnOnce(&Stream, &Buffer<u8>) -> Result<()>,
) -> Result<Vec<u8>> {
    let home = device.stream()?;
    let memory = home.upload(&initial_bytes())?;
    home.synchronize()?;
    body(&home, &memory)?;
    home.download(&memory)
}

/// For a capture, all of them are non-blocking streams from the pool.
fn take_streams(
    program: &Program,
    device: &Device,
    for_capture: bool,
) -> Result<Vec<(Stream, Source)>> {
    let take = |(index, &source): (usize, &Source)| {
        let options = StreamOptions::new().name(format!("s{index}"));
        let stream = match source {
            Source::Default if for_capture => device.stream_with(options),
            Source::Default => device.default_stream(),
            Source::Pool { blocking, priority } => device.stream_with(
                options.blocking(blocking && !for_capture).priority(Priority::clamped(priority)),
            ),
        };
        Ok((stream?, source))
    };
    program.streams.iter().enumerate().map(take).collect()
}

struct Machine<'a> {
    memory: &'a Buffer<u8>,
    /// The streams that can be used now, by their numbers.
    streams: BTreeMap<usize, (Stream, Source)>,
    events: BTreeMap<usize, Event>,
    forks: Vec<Fork>,
    /// In a capture, the stream that does the host's waiting.
    host: Option<&'a Stream>,
}

impl<'a> Machine<'a> {
    fn new(streams: &[(Stream, Source)], memory: &'a Buffer<u8>, host: Option<&'a Stream>) -> Self {
        let streams = streams.iter().cloned().enumerate().collect();
        Self { memory, streams, events: BTreeMap::new(), forks: Vec::new(), host }
    }

    fn run(mut self, steps: &[Step]) -> Result<()> {
        steps.iter().try_for_each(|step| self.step(step))
    }

    /// The streams that the driver would order before an operation on one from `source`.
    fn implied_by(&self, source: Source) -> impl Iterator<Item = &Stream> {
        let is_implied = move |other| {
            matches!(
                (source, other),
                (Source::Default, Source::Pool { blocking: true, .. })
                    | (Source::Pool { blocking: true, .. }, Source::Default)
            )
        };
        self.streams.values().filter(move |(_, other)| is_implied(*other)).map(|(stream, _)| stream)
    }

    /// The stream, for its next operation. In a capture it first gets the waits that would be
    /// implicit outside one.
    fn ready(&self, index: usize) -> Result<Stream> {
        let (stream, source) = &self.streams[&index];
        if let Some(host) = self.host {
            self.implied_by(*source)
                .chain([host])
                .try_for_each(|other| stream.wait_stream(other))?;
        }
        Ok(stream.clone())
    }

    fn step(&mut self, step: &Step) -> Result<()> {
        let view = |bytes: &std::ops::Range<usize>| self.memory.slice(bytes.clone());
        match *step {
            Step::Fill { stream, ref bytes, value } => {
                self.ready(stream)?.fill(&view(bytes), value)
            }
            Step::Copy { stream, ref from, ref to } => {
                self.ready(stream)?.copy(&view(from), &view(to))
            }
            Step::Record { stream, event } => {
                let stream = self.ready(stream)?;
                match self.events.entry(event) {
                    Entry::Occupied(mut again) => again.get_mut().record(&stream),
                    Entry::Vacant(first) => stream.record().map(|event| _ = first.insert(event)),
                }
            }
            Step::Wait { stream, event } => self.ready(stream)?.wait(&self.events[&event]),
            Step::WaitStream { stream, other } => {
                let other = self.ready(other)?;
                self.ready(stream)?.wait_stream(&other)
            }
            Step::Fork { parent, ref lanes } => {
                let fork = self.ready(parent)?.begin_fork(1 + lanes.len())?;
                let source = self.streams[&parent].1.of_lanes();
                for (lane, index) in lanes.clone().zip(1..) {
                    self.streams.insert(lane, (fork.get(index)?.clone(), source));
                }
                self.forks.push(fork);
                Ok(())
            }
            Step::Join { parent, ref lanes } => {
                self.ready(parent)?;
                self.streams.retain(|index, _| !lanes.contains(index));
                self.forks.pop().expect("a join follows its fork").join()
            }
            Step::SynchronizeStream { stream } => match (&self.streams[&stream], self.host) {
                ((stream, _), None) => stream.synchronize(),
                ((stream, source), Some(host)) => {
                    let covered = self.implied_by(*source).filter(|_| *source == Source::Default);
                    covered.chain([stream]).try_for_each(|stream| host.wait_stream(stream))
                }
            },
            Step::SynchronizeEvent { event } => match self.host {
                None => self.events[&event].synchronize(),
                Some(host) => host.wait(&self.events[&event]),
            },
        }
    }
}
