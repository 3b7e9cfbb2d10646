//! Retired things that have their fences, in one line for each stream.
//!
//! A stream's fences pass in order, so only the first of each line is polled.

use std::collections::{BTreeMap, VecDeque};

use smallvec::SmallVec;

use super::{Deferred, Fence};
use crate::base::Arc;

pub(super) type Fences = SmallVec<[Arc<Fence>; 2]>;

struct Waiting {
    fences: Fences,
    deferred: Deferred,
    /// [`Lines::next_to_await`] has returned its fence.
    was_awaited: bool,
}

#[derive(Default)]
struct Line {
    entries: VecDeque<Waiting>,
    /// How many bytes of staging memory they hold.
    staged: usize,
}

#[derive(Default)]
pub(super) struct Lines {
    /// By the stream of each entry's last fence. None is empty.
    by_stream: BTreeMap<u64, Line>,
    /// The stream whose line had the latest turn to be polled.
    turn: u64,
    /// What the device is done with: the library's own, and users' values.
    ready: Vec<Deferred>,
    ready_values: Vec<Deferred>,
}

impl Lines {
    pub(super) fn push(&mut self, fences: Fences, deferred: Deferred) {
        match (fences.last(), &deferred) {
            (Some(fence), _) => {
                let line = self.by_stream.entry(fence.stream).or_default();
                line.staged += deferred.staged();
                line.entries.push_back(Waiting { fences, deferred, was_awaited: false });
            }
            (None, Deferred::Drop(_)) => self.ready_values.push(deferred),
            (None, _) => self.ready.push(deferred),
        }
    }

    /// Moves what the device is done with into `into`, and users' values only with `values`.
    pub(super) fn take_ready(&mut self, values: bool, into: &mut Vec<Deferred>) {
        if values {
            into.append(&mut self.ready_values);
        }
        into.append(&mut self.ready);
    }

    pub(super) fn fences(&self) -> Vec<Arc<Fence>> {
        let entries = self.by_stream.values().flat_map(|line| &line.entries);
        entries.flat_map(|waiting| waiting.fences.clone()).collect()
    }

    /// The first fence in the line of `stream`, if that line holds at least `staged` bytes of
    /// staging memory. Each is given once, so that nobody waits twice for a stream that is stuck.
    pub(super) fn next_to_await(&mut self, stream: u64, staged: usize) -> Option<Arc<Fence>> {
        let line = self.by_stream.get_mut(&stream).filter(|line| line.staged >= staged)?;
        let first = line.entries.front_mut().filter(|first| !first.was_awaited)?;
        first.was_awaited = true;
        first.fences.last().cloned()
    }

    /// Moves on the entries whose fences have passed: in the line of `first`, and then in the others
    /// in turn, until `max_busy` of those have proved to be still waiting.
    ///
    /// It returns the fences that passed, because dropping one can retire something.
    pub(super) fn advance(&mut self, first: Option<u64>, max_busy: usize) -> Vec<Arc<Fence>> {
        let (mut moved, mut passed, mut busy) = (Vec::new(), Vec::new(), 0);
        if let Some(stream) = first {
            self.advance_line(stream, &mut moved);
        }
        for _ in 0..self.by_stream.len() {
            let mut turns = self.by_stream.range(self.turn + 1..).chain(&self.by_stream);
            let Some((&stream, _)) = turns.next().filter(|_| busy < max_busy) else { break };
            self.turn = stream;
            busy += usize::from(Some(stream) != first && self.advance_line(stream, &mut moved));
        }
        for Waiting { mut fences, deferred, .. } in moved {
            while fences.last().is_some_and(|fence| fence.has_passed()) {
                passed.extend(fences.pop());
            }
            self.push(fences, deferred);
        }
        passed
    }

    /// Returns whether entries are left in the line.
    fn advance_line(&mut self, stream: u64, moved: &mut Vec<Waiting>) -> bool {
        let Some(line) = self.by_stream.get_mut(&stream) else { return false };
        while let Some(first) = line.entries.front() {
            if !first.fences.last().is_some_and(|fence| fence.has_passed()) {
                return true;
            }
            line.staged -= first.deferred.staged();
            moved.extend(line.entries.pop_front());
        }
        self.by_stream.remove(&stream);
        false
    }
}
