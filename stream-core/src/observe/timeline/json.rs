//! Writing a timeline in Chrome's trace event format.
//!
//! The format groups tracks as threads of processes. Here the host is one process and each device
//! another.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Write as _};
use std::panic::Location;

use super::clock::{Nanos, Times};
use super::log::{Log, Point, What};
use crate::StreamId;
use crate::observe::{Access, GraphId, Scope};

const HOST: usize = 1;

#[derive(Clone, Copy)]
struct Track {
    process: usize,
    thread: usize,
}

struct Writer<'a> {
    out: String,
    log: &'a Log,
    times: &'a Times,
    streams: BTreeMap<StreamId, Track>,
    threads: BTreeMap<u64, Track>,
}

pub(super) fn render(log: &Log, times: &Times) -> String {
    let (streams, threads) = Default::default();
    let mut writer = Writer { out: String::new(), log, times, streams, threads };
    writer.tracks();
    writer.spans();
    writer.host_waits();
    writer.arrows();
    writer.marks();
    format!("{{\"displayTimeUnit\":\"ns\",\"traceEvents\":[{}\n]}}\n", writer.out)
}

impl Writer<'_> {
    fn event(&mut self, phase: char, track: Track, name: impl Display, rest: fmt::Arguments<'_>) {
        let (Track { process, thread }, name) = (track, Text(name));
        self.out.push_str(if self.out.is_empty() { "\n" } else { ",\n" });
        _ = write!(
            self.out,
            r#"{{"ph":"{phase}","pid":{process},"tid":{thread},"name":{name},{rest}}}"#
        );
    }

    fn label(&mut self, kind: &str, track: Track, name: impl Display) {
        self.event('M', track, kind, format_args!(r#""args":{{"name":{}}}"#, Text(name)));
    }

    fn slice(
        &mut self,
        track: Track,
        category: &str,
        name: impl Display,
        [start, end]: [Nanos; 2],
        location: &Location<'_>,
        accesses: &[Access],
    ) {
        let (ts, dur, at) = (Micros(start), Micros(end.saturating_sub(start)), Text(location));
        let rest = r#""args":{"at""#;
        let mut buffers = String::new();
        for (key, write) in [("reads", false), ("writes", true)] {
            let names = accesses.iter().filter(|access| access.write == write);
            let names: Vec<_> =
                names.filter_map(|a| Some(Text(a.name.as_ref()?).to_string())).collect();
            if !names.is_empty() {
                _ = write!(buffers, r#","{key}":[{}]"#, names.join(","));
            }
        }
        self.event(
            'X',
            track,
            name,
            format_args!(r#""cat":"{category}","ts":{ts},"dur":{dur},{rest}:{at}{buffers}}}"#),
        );
    }

    fn place(&self, (stream, stamp): Point) -> Option<(Track, Nanos)> {
        Some((*self.streams.get(&stream)?, self.times.of(stamp)?))
    }

    fn stream_name(&self, id: StreamId) -> String {
        let name = self.log.streams.get(&id).and_then(|track| track.name.as_deref());
        name.map_or_else(|| id.to_string(), str::to_owned)
    }

    fn tracks(&mut self) {
        let log = self.log;
        // Viewers take a thread whose number is its process's for the main one, so none is.
        let mut numbers = HOST + 1 + StreamId::DEVICES..;
        let mut next = |process| Track { process, thread: numbers.next().unwrap_or_default() };
        self.label("process_name", Track { process: HOST, thread: 0 }, "host");
        for device in log.streams.keys().map(|id| id.device()).collect::<BTreeSet<_>>() {
            let track = Track { process: HOST + 1 + device, thread: 0 };
            self.label("process_name", track, format_args!("device {device}"));
        }
        for (&token, name) in
            log.threads.iter().filter_map(|(t, track)| Some((t, track.name.as_ref()?)))
        {
            let track = next(HOST);
            self.threads.insert(token, track);
            self.label("thread_name", track, name);
        }
        for &id in log.streams.keys() {
            let track = next(HOST + 1 + id.device());
            self.streams.insert(id, track);
            self.label("thread_name", track, self.stream_name(id));
            let order = track.thread;
            self.event(
                'M',
                track,
                "thread_sort_index",
                format_args!(r#""args":{{"sort_index":{order}}}"#),
            );
        }
    }

    fn spans(&mut self) {
        let (log, times) = (self.log, self.times);
        for (id, stream) in &log.streams {
            let timed =
                stream.spans.iter().filter_map(|s| Some((times.of(s.end)?, times.of(s.start)?, s)));
            let mut spans: Vec<_> = timed.collect();
            spans.sort_by_key(|&(end, ..)| end);
            // Threads that share a stream may interleave their stamps, and spans may not overlap.
            let (track, mut free) = (self.streams[id], 0);
            for (end, start, span) in spans {
                let time = [start.max(free).min(end), end];
                match &span.what {
                    What::Work(name, named) => {
                        self.slice(track, "work", name, time, span.location, named)
                    }
                    What::Launch(GraphId(graph)) => {
                        self.slice(
                            track,
                            "graph",
                            format_args!("graph {graph}"),
                            time,
                            span.location,
                            &[],
                        );
                    }
                }
                free = end;
            }
        }
    }

    fn host_waits(&mut self) {
        let log = self.log;
        for (token, thread) in &log.threads {
            for wait in &thread.waits {
                let name = match wait.scope {
                    Scope::Stream(id) => format!("wait for {}", self.stream_name(id)),
                    Scope::Event(_) => "wait for an event".to_owned(),
                    Scope::Device(ordinal) => format!("wait for device {ordinal}"),
                };
                self.slice(
                    self.threads[token],
                    "host",
                    name,
                    [wait.start, wait.end],
                    wait.location,
                    &[],
                );
            }
        }
    }

    fn arrows(&mut self) {
        let log = self.log;
        for (id, arrow) in (1..).zip(&log.arrows) {
            let Some(((source, sent), (target, received))) =
                self.place(arrow.from).zip(self.place(arrow.to))
            else {
                continue;
            };
            // A stamp follows its record, so the waiting stream may get ahead of it.
            let ends =
                [('s', source, sent.min(received), "record"), ('f', target, received, "wait")];
            for (phase, track, time, name) in ends {
                // Viewers draw an arrow only between slices, so each end gets an empty one.
                self.slice(track, "order", name, [time; 2], arrow.location, &[]);
                let ts = Micros(time);
                self.event(
                    phase,
                    track,
                    "wait",
                    format_args!(r#""cat":"order","id":{id},"bp":"e","ts":{ts}"#),
                );
            }
        }
    }

    fn mark(
        &mut self,
        (track, time): (Track, Nanos),
        category: &str,
        name: impl Display,
        text: impl Display,
    ) {
        let (ts, text) = (Micros(time), Text(text));
        self.event(
            'i',
            track,
            name,
            format_args!(r#""cat":"{category}","s":"t","ts":{ts},"args":{{"text":{text}}}"#),
        );
    }

    fn marks(&mut self) {
        let (log, times) = (self.log, self.times);
        for mark in &log.marks {
            let on_span = mark.span.and_then(|point| self.place(point));
            let place = on_span.unwrap_or_else(|| (self.threads[&mark.thread], mark.time));
            self.mark(place, "finding", mark.finding.kind(), &mark.finding);
        }
        if let Some(error) = times.failure() {
            let place = (Track { process: HOST, thread: HOST }, 0);
            self.mark(place, "incomplete", "some work could not be timed", error);
        }
    }
}

/// A time in the format's unit, with no rounding.
struct Micros(Nanos);

impl Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nanos = self.0.max(0);
        write!(f, "{}.{:03}", nanos / 1000, nanos % 1000)
    }
}

/// A JSON string.
struct Text<T>(T);

impl<T: Display> Display for Text<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        for c in self.0.to_string().chars() {
            match c {
                '"' | '\\' => write!(f, "\\{c}"),
                // With the last four escaped, the trace can also be put inside an HTML script.
                ..' ' | '<' | '>' | '\u{2028}' | '\u{2029}' => write!(f, "\\u{:04x}", u32::from(c)),
                _ => f.write_char(c),
            }?;
        }
        f.write_char('"')
    }
}
