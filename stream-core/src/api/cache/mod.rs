//! Graph speed for steps whose arguments change.

mod options;

use std::fmt;
use std::hash::Hash;

use hashlink::LinkedHashMap;

use super::step::{Options, StepCapturer, StepClass};
use crate::base::{Arc, Call, nvtx, switch_is_on, thread};
use crate::graph::{Built, GraphSlot, StepGraph, declined};
use crate::{BoxError, Error, ErrorKind, Result, Stream};

const OP: &str = "GraphCache::run";

/// Runs a step of ordinary code as a graph, with new arguments each time.
///
/// Each [`run`](Self::run) calls the closure, brings the step's graph up to date, and launches it.
/// There are two kinds of step:
///
/// - A *captured* step, the default, is captured anew by the driver. Its forks become the graph's
///   branches. It takes any library's calls, however they reach the stream.
/// - A [*planned*](Self::planned) step is plain sequential code. The library finds its branches from
///   what each operation declares, and patches only the nodes that changed. It is much faster.
///
/// When a step's shape changes, its graph is built anew; give each shape a key to avoid that.
///
/// On a device with no graphs, such as OpenCL's, a captured step runs directly, as with
/// [`bypass`](Self::bypass), and a planned one runs its branches on a few streams. Nothing is
/// prepared there, and only a planned step with no device closure can be replayed.
///
/// The closure is given a stream of the cache's own, so it serves default and shared streams,
/// and no other thread's work gets into the graph. For a library that is tied to one stream, see
/// [`on_callers_stream`](Self::on_callers_stream).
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
/// another stream of the same priority, it first waits for the work so far on the last one. So does
/// a step that is [launched in pieces](Self::run_early_keyed). For steps that should overlap, use a
/// cache for each stream.
///
/// For each device and priority, a cache holds at most three times the bytes that its largest step
/// has live at once, or 16 MiB. A step that allocates otherwise than its key's last one may exceed
/// that, and the key's next step then packs its temporaries by the lifetimes that they had. Beyond
/// that limit, and before any allocation on the device fails for lack of room, the cache
/// gives back temporaries and returned buffers that were dropped. Before an allocation fails, each key
/// but the one that is running also lets go of the inputs that you have dropped. Those keys cannot be
/// [replayed](Self::replay_keyed) until they have run again.
///
#[doc = include_str!("temporaries.md")]
pub struct GraphCache<K = ()> {
    /// The least recently used first.
    entries: LinkedHashMap<(K, StepClass), Arc<GraphSlot>>,
    capturers: LinkedHashMap<StepClass, StepCapturer>,
    capacity: usize,
    options: Options,
    stats: CacheStats,
}

/// How a step on some stream runs. It follows from the options, the device and the stream's state.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// The step is simply called with that stream.
    Direct,
    /// The step is captured or planned, and launched as a graph.
    Graph,
    /// The step is planned and launched on a few streams, as the device has no graphs.
    Lanes,
}

/// When a step's graph is launched.
#[derive(Clone, Copy, PartialEq)]
enum Launch {
    Never,
    AtEnd,
    /// In pieces, from before the step's end.
    Early,
}

/// What a [`GraphCache`] has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStats {
    /// Steps that updated or patched a graph in place.
    pub updates: u64,
    /// The nodes that planned steps have patched, all told.
    pub patched_nodes: u64,
    /// Steps that made a new executable graph: a key's first, or after a change of shape.
    pub instantiations: u64,
    /// Pieces of steps that [`run_early`](GraphCache::run_early) launched before their steps ended.
    pub early_launches: u64,
    /// Launches with no capture.
    pub replays: u64,
    /// Steps run with no graph of their own: eager first calls, bypassed or audited ones, those inside
    /// an outer capture, and all on a device with no graphs.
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
    /// simply runs on it. The device's context is bound meanwhile, as in a device closure.
    ///
    /// Asking for the raw handle of `stream` fails the step too. If another library has that handle
    /// already, the driver captures `stream` while the step is recorded. Work that is queued through
    /// the handle then fails the step, and does not run. That holds for other threads' work too,
    /// unless they use this library, which ends the watch. Shared, blocking and default streams are not
    /// watched, as that would break other threads' work, and nor is a stream that another thread is
    /// waiting for. Work through the handle of a stream with no watch runs ahead of the step.
    ///
    /// Other threads may use the handle without your noticing, as when they drop a cudarc slice of that
    /// stream. If they do, run steps on a stream of their own, and order the two with
    /// [`wait_stream`](Stream::wait_stream).
    ///
    /// If `step` fails or panics, no graph is launched. But a step that has no graph queues its work
    /// as it goes, so what it queued before it failed still runs, ahead of `stream`'s later work.
    /// That is so with [`bypass`](Self::bypass) and [`audit`](Self::audit), and for a key's first
    /// step with [`eager_first`](Self::eager_first). If `stream` is capturing, that work stays in
    /// its capture. With `bypass`, `audit` or [`on_callers_stream`](Self::on_callers_stream), or in
    /// a capture, the given stream is `stream` itself.
    #[track_caller]
    pub fn run<T, E: From<Error>>(
        &mut self,
        stream: &Stream,
        step: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<T, E> {
        self.run_keyed((), stream, step)
    }

    /// [`run`](Self::run), which starts to launch a planned step while the rest of it is recorded. See
    /// [`run_early_keyed`](Self::run_early_keyed).
    #[track_caller]
    pub fn run_early<T, E: Into<BoxError>>(
        &mut self,
        stream: &Stream,
        step: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<T> {
        self.run_early_keyed((), stream, step)
    }

    /// Builds the graph of `step` and does not launch it. See
    /// [`prepare_keyed`](Self::prepare_keyed).
    #[track_caller]
    pub fn prepare<T, E: From<Error>>(
        &mut self,
        stream: &Stream,
        step: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<Option<T>, E> {
        self.prepare_keyed((), stream, step)
    }

    /// Launches the latest step again with no capture, for when nothing about it has changed. See
    /// [`replay_keyed`](Self::replay_keyed).
    #[track_caller]
    pub fn replay(&mut self, stream: &Stream) -> Result<()> {
        self.replay_keyed((), stream)
    }

    /// [`replay`](Self::replay), which returns `false` if there is no graph to launch. See
    /// [`try_replay_keyed`](Self::try_replay_keyed).
    #[track_caller]
    pub fn try_replay(&mut self, stream: &Stream) -> Result<bool> {
        self.try_replay_keyed((), stream)
    }
}

impl<K: Hash + Eq> GraphCache<K> {
    /// A cache with a graph for each key, such as a batch size.
    pub fn keyed() -> Self {
        Self {
            entries: LinkedHashMap::new(),
            capturers: LinkedHashMap::new(),
            capacity: 64,
            options: Options {
                audit: switch_is_on("STREAM_CORE_AUDIT"),
                bypass: switch_is_on("STREAM_CORE_NO_GRAPHS"),
                ..Options::default()
            },
            stats: CacheStats::default(),
        }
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
        entries.find_map(|(_, slot)| slot.read(StepGraph::to_dot))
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
        self.run_step(key, stream, Launch::AtEnd, &mut false, step)
    }

    /// [`run_keyed`](Self::run_keyed), which starts to launch a [planned](Self::planned) step while
    /// the rest of it is recorded. So the device need not wait for the host, and the result is the same.
    ///
    /// **A step that fails may have partly run**, as eager code has. The error
    /// [says whether it has](Error::has_partly_run), and [wraps](Error::other) an error of your own. The
    /// cache stays usable, but the key may be left with no graph to replay. Other threads' work on
    /// `stream` may run between two pieces of the step.
    ///
    /// The step is cut after 12, 24 and 48 operations, and then after every 48, or more in a long step. Each piece is a graph, and is
    /// launched as soon as it is recorded if the last step's graph can be patched into it. A piece
    /// waits for the step's end, with all later ones, in these cases:
    ///
    /// - it has changed its shape, or is of the key's first step;
    /// - the step has had a callback, the record of a timed or an external event, or the set-up of a
    ///   [`local`](Stream::local) value;
    /// - the host is using a pinned buffer that the step has used.
    ///
    /// A replay launches all of the pieces. It follows the cache's last launch in pieces, also if that
    /// was on another stream. If it fails between two pieces, its error says that it has partly run.
    ///
    /// The host can refill a pinned input no sooner than the end of the last piece that was launched
    /// early.
    ///
    /// A step is not cut if it is captured, runs [on the caller's stream](Self::on_callers_stream), or
    /// is seen inside by a timeline. `run` and `prepare` build one whole graph, so a key that changes
    /// between those and this is built anew.
    #[track_caller]
    pub fn run_early_keyed<T, E: Into<BoxError>>(
        &mut self,
        key: K,
        stream: &Stream,
        step: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<T> {
        let pieces_before = self.stats.early_launches;
        let mut may_have_launched = false;
        let step = |stream: &Stream| step(stream).map_err(Error::other);
        let result = self.run_step(key, stream, Launch::Early, &mut may_have_launched, step);
        let has_partly_run = may_have_launched || self.stats.early_launches > pieces_before;
        result.map_err(|error| if has_partly_run { error.after_partial_run() } else { error })
    }

    /// Runs a step in any mode. It sets `may_have_launched` before the driver can get any of the step,
    /// but for the pieces that are launched early.
    #[track_caller]
    fn run_step<T, E: From<Error>>(
        &mut self,
        key: K,
        stream: &Stream,
        launch: Launch,
        may_have_launched: &mut bool,
        step: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<T, E> {
        let _range = nvtx::range("step");
        let call = Call::new(OP);
        let mode = self.begin_step(call, stream)?;
        // The context is bound once here, so that each piece of work finds it current.
        let _binding = stream.context().bind()?;
        *may_have_launched = mode != Mode::Graph;
        if mode == Mode::Direct {
            self.stats.direct_runs += 1;
            let auditing = self.options.audit || thread::with(|thread| thread.auditing.get());
            return thread::while_set(|thread| &thread.auditing, auditing, || step(stream));
        }
        let key = (key, StepClass::of(stream));
        if self.options.eager_first && !self.has_warmed_up(&key) {
            let capturer = self.capturers.entry(key.1).or_insert_with(|| StepCapturer::new(stream));
            capturer.choose_stream(stream, self.options.on_callers_stream)?;
            *may_have_launched = true;
            let value = capturer.run_eagerly(call, stream, step)?;
            self.stats.direct_runs += 1;
            self.store(key, GraphSlot::new(stream.runtime()));
            return Ok(value);
        }
        let (value, launched) = self.build(call, key, mode, stream, launch, step)?;
        *may_have_launched = true;
        launched?;
        Ok(value)
    }

    /// Builds the graph of `key` from `step` and does not launch it, so that a server's first
    /// requests need not wait for that. It returns the value of `step`, whose buffers a later
    /// [`replay_keyed`](Self::replay_keyed) fills.
    ///
    /// It returns `None`, without calling `step`, if graphs are bypassed, steps are audited, the device
    /// has no graphs, or `stream` is capturing. It builds the graph even with
    /// [`eager_first`](Self::eager_first).
    #[track_caller]
    pub fn prepare_keyed<T, E: From<Error>>(
        &mut self,
        key: K,
        stream: &Stream,
        step: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<Option<T>, E> {
        let _range = nvtx::range("step");
        let call = Call::new(OP);
        if self.begin_step(call, stream)? != Mode::Graph {
            return Ok(None);
        }
        let _binding = stream.context().bind()?;
        let key = (key, StepClass::of(stream));
        let (value, _) = self.build(call, key, Mode::Graph, stream, Launch::Never, step)?;
        Ok(Some(value))
    }

    /// Makes the graph of `step`, launches it as `launch` says, and stores it under `key`. Returns the
    /// step's value, and what came of the launch at its end.
    ///
    /// If the step fails, the key keeps its graph. If the driver fails, or the step does after it began
    /// to launch early, the key is left with none.
    #[track_caller]
    fn build<T, E: From<Error>>(
        &mut self,
        call: Call,
        key: (K, StepClass),
        mode: Mode,
        stream: &Stream,
        launch: Launch,
        step: impl FnOnce(&Stream) -> Result<T, E>,
    ) -> Result<(T, Result<()>), E> {
        let capturer = self.capturers.entry(key.1).or_insert_with(|| StepCapturer::new(stream));
        capturer.choose_stream(stream, self.options.on_callers_stream)?;
        let turn = capturer.memory.arena.turn();
        let slot =
            self.entries.get(&key).cloned().unwrap_or_else(|| GraphSlot::new(stream.runtime()));
        let mut latest = slot.take();
        let early_launches = (launch == Launch::Early).then_some(&mut self.stats.early_launches);
        let (Built { mut graph, patched, leftovers }, value) =
            capturer.build(call, stream, &self.options, early_launches, &mut latest, step)?;
        match patched {
            _ if mode == Mode::Lanes => self.stats.direct_runs += 1,
            Some(_) => self.stats.updates += 1,
            None => self.stats.instantiations += 1,
        }
        self.stats.patched_nodes += patched.unwrap_or(0);
        let launched = match launch {
            Launch::Never => Ok(()),
            _ => capturer.memory.launch(call, &mut graph, stream.target()),
        };
        graph.retained.end_claims();
        *latest = Some(graph);
        drop(turn);
        drop(latest);
        capturer.memory.discard(leftovers);
        self.store(key, slot);
        Ok((value, launched))
    }

    /// Launches the latest step of `key` again with no capture. It uses the same buffers, and
    /// refills those that the step returned.
    ///
    /// # Errors
    ///
    /// Of kind [`NoGraph`](ErrorKind::NoGraph) if nothing was launched. Where that can be expected, use
    /// [`try_replay_keyed`](Self::try_replay_keyed), which lists the cases.
    #[track_caller]
    pub fn replay_keyed(&mut self, key: K, stream: &Stream) -> Result<()> {
        let _range = nvtx::range("replayed step");
        let (call, class) = (Call::new(OP), StepClass::of(stream));
        if self.begin_step(call, stream)? == Mode::Direct {
            return Err(declined(
                "steps run directly here: they are bypassed or audited, the stream is capturing, or \
                 the device has no graphs",
            ));
        }
        let Some(slot) = self.entries.to_back(&(key, class)) else {
            return Err(declined(
                "the key has not run on this device and at this priority, or it was evicted",
            ));
        };
        let mut latest = slot.take();
        let (Some(graph), Some(capturer)) = (&mut *latest, self.capturers.get_mut(&class)) else {
            return Err(declined(
                "the key's last step was eager or failed, or its graph made way for an allocation",
            ));
        };
        capturer.memory.replay(call, graph, stream.target())?;
        self.stats.replays += 1;
        Ok(())
    }

    /// [`replay_keyed`](Self::replay_keyed), which returns `false`, having done nothing, if there is no
    /// graph to launch. Then call `run_keyed`.
    ///
    /// That is so before the key's first graph at this stream's priority, after an eviction, when
    /// graphs are bypassed or `stream` is capturing, and when:
    ///
    /// - the step queued work to set up a [`local`](Stream::local) value, which has been done;
    /// - a launch would overwrite values of yours, in memory that was a temporary of the step;
    /// - the cache has given back some of the step's memory;
    /// - the step was captured on the default stream of a thread that has exited;
    /// - the device has no graphs, unless the step is planned and none of it ran as it was called.
    #[track_caller]
    pub fn try_replay_keyed(&mut self, key: K, stream: &Stream) -> Result<bool> {
        match self.replay_keyed(key, stream) {
            Err(error) if error.kind() == ErrorKind::NoGraph => Ok(false),
            replayed => replayed.map(|()| true),
        }
    }

    /// Whether the key has had its eager step. A library that set itself up for a thread must do so
    /// again once that thread has exited.
    fn has_warmed_up(&self, key: &(K, StepClass)) -> bool {
        let lost_its_thread = |graph: &StepGraph| graph.retained.has_outlived_its_thread();
        self.entries.get(key).is_some_and(|slot| slot.read(lost_its_thread) != Some(true))
    }

    /// Releases what earlier work is done with, and says how a step on `stream` runs now.
    fn begin_step(&self, call: Call, stream: &Stream) -> Result<Mode> {
        stream.state().check_usable(call.op)?;
        stream.runtime().release_finished();
        let Options { planned, on_callers_stream, audit, bypass, .. } = self.options;
        Ok(if bypass || audit || stream.target().member(call)?.is_some() {
            Mode::Direct
        } else if stream.context().info.graphs {
            Mode::Graph
        } else if planned && !on_callers_stream {
            // With no graphs, a plan could not see the work of a library that is tied to the stream.
            Mode::Lanes
        } else {
            Mode::Direct
        })
    }

    fn store(&mut self, key: (K, StepClass), slot: Arc<GraphSlot>) {
        self.entries.insert(key, slot);
        while self.entries.len() > self.capacity {
            self.entries.pop_front();
            self.stats.evictions += 1;
            let entries = &self.entries;
            self.capturers.retain(|class, _| entries.keys().any(|key| key.1 == *class));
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
