//! Graph speed for steps whose arguments change.

use std::fmt;
use std::hash::Hash;

use hashlink::LinkedHashMap;

use super::step::{StepCapturer, StepClass};
use crate::base::{Call, switch_is_on};
use crate::graph::StepGraph;
use crate::{Error, Result, Stream};

const OP: &str = "GraphCache::run";

/// Runs ordinary forked code as a graph, with new arguments each time.
///
/// Each [`run`](Self::run) captures the closure anew, updates the executable graph in place, and
/// launches it. That costs the host less than launching the kernels would, and the device runs the
/// lanes side by side with no gaps. When the driver refuses an update, as it does when the step's
/// shape changes, the graph is instantiated anew; give each shape a key to avoid that.
///
/// The closure is captured on a stream of the cache's own, so it serves default and shared streams,
/// and no other thread's work gets into the graph.
///
/// ```
/// # #[cfg(feature = "mock")] {
/// # let stream = stream_core::Runtime::mock().device(0)?.stream()?;
/// let mut cache = stream_core::GraphCache::keyed().capacity(8);
/// for (batch, token) in [(1, 7), (4, 8), (1, 9)] {
///     let out = cache.run_keyed(batch, &stream, |stream| {
///         let out = stream.alloc::<u32>(batch)?;
///         stream.fill(&out, token).map(|()| out)
///     })?;
///     assert_eq!(stream.download(&out)?, vec![token; batch]);
/// }
/// assert_eq!((cache.stats().instantiations, cache.stats().updates), (2, 1));
/// # }
/// # Ok::<(), stream_core::Error>(())
/// ```
///
/// Buffers that a step allocates and drops share memory across steps and keys, and so do the
/// [`local`](Stream::local) values of the cache's streams. So when a step that has either moves to
/// another stream of the same priority, it first waits for the work so far on the last one. For
/// steps that should overlap, use a cache for each stream.
pub struct GraphCache<K = ()> {
    /// The least recently used first. A key has no graph after its eager first step.
    entries: LinkedHashMap<(K, StepClass), Option<StepGraph>>,
    capturers: Vec<StepCapturer>,
    capacity: usize,
    eager_first: bool,
    bypass: bool,
    stats: CacheStats,
}

/// What a [`GraphCache`] has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStats {
    /// Captures that updated a graph in place.
    pub updates: u64,
    /// Captures that made a new executable graph: a key's first, or after a refused update.
    pub instantiations: u64,
    /// Launches with no capture.
    pub replays: u64,
    /// Steps run with no graph of their own: eager first calls, bypassed ones, and those inside an
    /// outer capture.
    pub direct_runs: u64,
    /// Keys dropped to make room.
    pub evictions: u64,
    /// Keys held now.
    pub entries: usize,
}

impl GraphCache {
    /// A cache for a step of one shape.
    pub fn new() -> Self {
        Self::keyed()
    }

    /// Runs `step` as a graph, after `stream`'s work so far and before its later work, and returns
    /// its value.
    ///
    /// `step` must use the stream that it is given; using `stream` itself is an error. If `stream`
    /// is the current stream, the given one is current meanwhile. If `stream` is capturing, `step`
    /// simply runs on it. If `step` fails or panics, nothing is launched. The
    /// device's context is bound meanwhile, as in a device closure.
    #[track_caller]
    pub fn run<T, E: From<Error>>(
        &mut self,
        stream: &Stream,
        step: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<T, E> {
        self.run_keyed((), stream, step)
    }

    /// Launches the latest step again with no capture, for when nothing about it has changed. See
    /// [`replay_keyed`](Self::replay_keyed).
    #[track_caller]
    #[must_use = "`Ok(false)` means that nothing was launched"]
    pub fn replay(&mut self, stream: &Stream) -> Result<bool> {
        self.replay_keyed((), stream)
    }
}

impl<K: Hash + Eq> GraphCache<K> {
    /// A cache with a graph for each key, such as a batch size.
    pub fn keyed() -> Self {
        Self {
            entries: LinkedHashMap::new(),
            capturers: Vec::new(),
            capacity: 64,
            eager_first: false,
            bypass: switch_is_on("STREAM_CORE_NO_GRAPHS"),
            stats: CacheStats::default(),
        }
    }

    /// How many graphs it keeps, at least one, before it drops the least recently used. 64 by
    /// default. A key counts once for each device and priority that it runs on.
    #[must_use]
    pub fn capacity(mut self, graphs: usize) -> Self {
        self.capacity = graphs.max(1);
        self
    }

    /// Whether each key's first step runs without capture, on the streams that later ones are
    /// captured on, for libraries that set themselves up on first use.
    #[must_use]
    pub fn eager_first(mut self, eager: bool) -> Self {
        self.eager_first = eager;
        self
    }

    /// Whether steps run directly on the caller's stream, with no graph, for debugging. It is on by
    /// default if `STREAM_CORE_NO_GRAPHS=1` is in the environment.
    #[must_use]
    pub fn bypass(mut self, bypass: bool) -> Self {
        self.bypass = bypass;
        self
    }

    /// What it has done so far.
    pub fn stats(&self) -> CacheStats {
        CacheStats { entries: self.entries.len(), ..self.stats }
    }

    /// Drops every graph, with what they keep alive. Pending launches are not disturbed.
    pub fn clear(&mut self) {
        self.entries.clear();
        self.capturers.clear();
    }

    /// The latest graph for `key`, in DOT; see [`Graph::to_dot`](crate::Graph::to_dot).
    pub fn to_dot(&self, key: &K) -> Option<String> {
        let mut entries = self.entries.iter().rev().filter(|((known, _), _)| known == key);
        entries.find_map(|(_, graph)| Some(graph.as_ref()?.retained.topology.to_dot()))
    }

    /// [`run`](GraphCache::run), with the graph of `key`. Keys are only for speed: a step of
    /// another shape under the same key is still run correctly.
    #[track_caller]
    pub fn run_keyed<T, E: From<Error>>(
        &mut self,
        key: K,
        stream: &Stream,
        step: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<T, E> {
        let call = Call::new(OP);
        let uses_graphs = self.uses_graphs(call, stream)?;
        // Bound once here, so that each piece of work finds it current.
        let _binding = stream.context().bind()?;
        if !uses_graphs {
            self.stats.direct_runs += 1;
            return step(stream);
        }
        let (key, index) = ((key, StepClass::of(stream)), self.capturer_for(stream)?);
        let (entry, capturer) = (self.entries.get(&key), &mut self.capturers[index]);
        if self.eager_first && entry.is_none() {
            let value = capturer.run_eagerly(call, stream, step)?;
            self.stats.direct_runs += 1;
            self.store(key, None);
            return Ok(value);
        }
        let (captured, value) =
            capturer.capture(call, stream, entry.and_then(Option::as_ref), step)?;
        // If the driver fails here, the key is left with no graph.
        let (mut graph, updated, _captured) =
            StepGraph::new(captured, self.entries.remove(&key).flatten(), stream.priority())?;
        *(if updated { &mut self.stats.updates } else { &mut self.stats.instantiations }) += 1;
        let launched = capturer.memory.launch(call, &mut graph, stream.target());
        self.store(key, Some(graph));
        Ok(launched.map(|()| value)?)
    }

    /// Launches the latest step of `key` again with no capture. It uses the same buffers, and
    /// refills those that the step returned.
    ///
    /// It returns `false`, having done nothing, if there is no such graph; then call `run_keyed`.
    /// That is so before the key's first capture at this stream's priority, after an eviction, when
    /// graphs are bypassed or `stream` is capturing, and when another key's step has since returned
    /// a buffer that was a temporary of this one's.
    #[track_caller]
    #[must_use = "`Ok(false)` means that nothing was launched"]
    pub fn replay_keyed(&mut self, key: K, stream: &Stream) -> Result<bool> {
        let (call, class) = (Call::new(OP), StepClass::of(stream));
        if self.uses_graphs(call, stream)?
            && let Some(Some(graph)) = self.entries.to_back(&(key, class))
            && !graph.retained.is_stale()
            && let Some(capturer) =
                self.capturers.iter_mut().find(|capturer| capturer.class() == class)
        {
            capturer.memory.launch(call, graph, stream.target())?;
            self.stats.replays += 1;
            return Ok(true);
        }
        Ok(false)
    }

    fn uses_graphs(&self, call: Call, stream: &Stream) -> Result<bool> {
        stream.state().check_usable(call.op)?;
        stream.runtime().release_finished();
        Ok(!self.bypass && stream.target().member(call)?.is_none())
    }

    /// The index of the capturer for `stream`'s steps, whose own stream nobody else holds.
    #[track_caller]
    fn capturer_for(&mut self, stream: &Stream) -> Result<usize> {
        let class = StepClass::of(stream);
        match self.capturers.iter().position(|capturer| capturer.class() == class) {
            Some(index) => self.capturers[index].renew().map(|()| index),
            None => {
                self.capturers.push(StepCapturer::new(stream)?);
                Ok(self.capturers.len() - 1)
            }
        }
    }

    fn store(&mut self, key: (K, StepClass), graph: Option<StepGraph>) {
        self.entries.insert(key, graph);
        while self.entries.len() > self.capacity {
            self.entries.pop_front();
            self.stats.evictions += 1;
            let entries = &self.entries;
            self.capturers.retain(|capturer| entries.keys().any(|key| key.1 == capturer.class()));
        }
    }
}

impl<K: Hash + Eq> Default for GraphCache<K> {
    fn default() -> Self {
        Self::keyed()
    }
}

impl<K> fmt::Debug for GraphCache<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphCache").field("entries", &self.entries.len()).finish_non_exhaustive()
    }
}
