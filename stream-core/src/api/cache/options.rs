//! The builder methods of a [`GraphCache`].

use std::hash::Hash;

use super::GraphCache;

impl<K: Hash + Eq> GraphCache<K> {
    /// How many graphs it keeps, at least one, before it drops the least recently used. 64 by
    /// default. A key counts once for each device and priority that it runs on.
    #[must_use]
    pub fn capacity(mut self, graphs: usize) -> Self {
        self.capacity = graphs.max(1);
        self
    }

    /// Whether steps are planned rather than captured.
    ///
    /// A planned step gives the result of running its operations one after another, in the order of
    /// the calls. Two of them run side by side unless one writes bytes that the other touches. The
    /// library reads that from a kernel's PTX. **Where there is no PTX, every access must be declared**;
    /// [`audit`](Self::audit) finds an `In` that is written.
    ///
    /// - Forks and waits for the step's own events are accepted, and add no order. A lane's priority and
    ///   partition count. To order the step with another stream, wait before it and record after it.
    /// - A callback, work that declares nothing, and the record of a timed or an
    ///   [external](crate::EventOptions::external) event run after all earlier work and before all later.
    /// - A [`Work`](crate::Work)'s device closure is captured into a child graph at every step, unless
    ///   it has a [key](crate::Work::key). It may not call this library to queue or allocate, except to
    ///   build a [`local`](crate::Stream::local) value. Nor may the library that it calls allocate in
    ///   stream order, as the driver takes no such child graph. The error names the work.
    /// - Closures keep the order of their calls, unless they are [independent](crate::Work::independent).
    /// - Work that is queued through [`Stream::raw`](crate::Stream::raw), outside a device closure, fails the step.
    /// - Kernels loaded with [`Source::overlap`](crate::Source::overlap) start before their
    ///   predecessors have ended.
    ///
    /// ```
    /// # #[cfg(feature = "mock")] {
    /// # let stream = stream_core::Runtime::mock().device(0)?.stream()?;
    /// let (x, y) = (stream.alloc::<u32>(4)?, stream.alloc::<u32>(4)?);
    /// let mut cache = stream_core::GraphCache::new().planned(true);
    /// for token in 0..3 {
    ///     cache.run(&stream, |stream| {
    ///         stream.fill(&x.slice(..2), token)?; // These two run side by side,
    ///         stream.fill(&x.slice(2..), 9)?;
    ///         stream.copy(&x, &y) // and this after both.
    ///     })?;
    /// }
    /// assert_eq!(stream.download(&y)?, [2, 2, 9, 9]);
    /// assert_eq!(cache.stats().patched_nodes, 2);
    /// # }
    /// # Ok::<(), stream_core::Error>(())
    /// ```
    ///
    #[doc = include_str!("planned.md")]
    #[must_use]
    pub fn planned(mut self, planned: bool) -> Self {
        self.options.planned = planned;
        self
    }

    /// Whether each step is captured or planned on the stream that it is run on, rather than on one
    /// of the cache's own. That is for a library that takes no other stream, such as candle.
    ///
    /// The stream must be one that can be [captured](crate::Stream::capture), and other threads cannot use
    /// it during a step. The graph can still be [replayed](Self::replay_keyed) on any stream of the
    /// same device and priority.
    #[must_use]
    pub fn on_callers_stream(mut self, on: bool) -> Self {
        self.options.on_callers_stream = on;
        self
    }

    /// Whether another library may copy from or to unpinned host memory in a step. By default that
    /// fails the step, and its key keeps the graph that it had. See
    /// [`CaptureOptions::allow_unpinned_copies`](crate::CaptureOptions::allow_unpinned_copies).
    #[must_use]
    pub fn allow_unpinned_copies(mut self, allowed: bool) -> Self {
        self.options.strictness.allow_unpinned_copies = allowed;
        self
    }

    /// Whether a step fails if another library allocates memory in it and does not free it. Its key
    /// then keeps the graph that it had. By default the step warns, once while its key repeats that.
    #[must_use]
    pub fn strict(mut self, strict: bool) -> Self {
        self.options.strictness.refuse_unfreed_allocations = strict;
        self
    }

    /// Whether steps run with no graph, one kernel at a time, and fail if a kernel changes an
    /// argument that is declared as [`In`](crate::In). The error names the kernel and the argument.
    ///
    /// It downloads each `In` before and after its kernel, so it is slow, and is for tests. It is on
    /// by default if `STREAM_CORE_AUDIT=1` is in the environment.
    #[must_use]
    pub fn audit(mut self, audit: bool) -> Self {
        self.options.audit = audit;
        self
    }

    /// Whether each key's first step runs without capture, on the streams that later ones are
    /// captured on, for libraries that set themselves up on first use. If that step fails, what it
    /// has queued still runs, and the key's next step is eager too.
    #[must_use]
    pub fn eager_first(mut self, eager: bool) -> Self {
        self.options.eager_first = eager;
        self
    }

    /// Whether steps run directly on the caller's stream, with no graph, for debugging. It is on by
    /// default if `STREAM_CORE_NO_GRAPHS=1` is in the environment.
    #[must_use]
    pub fn bypass(mut self, bypass: bool) -> Self {
        self.options.bypass = bypass;
        self
    }
}
