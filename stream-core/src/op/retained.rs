//! What a graph keeps alive.
//!
//! A [`Retained`] is filled while its graph is recorded. Each launch then makes its stream a user of
//! every part, so the parts outlive that launch even if the graph is dropped first.

use std::sync::Weak;

use super::inputs::PinnedUses;
use super::{Code, KeptBuffer, Op, Part};
use crate::base::{Arc, AtomicU64, Mutex, Ordering, thread};
use crate::driver::{Context, Origin};
use crate::hub::{Action, GraphId};
use crate::memory::{
    Allocation, Backing, Block, GraphBlocks, LastingBuffer, Pinned, Uncapturable, Use, Writes,
};
use crate::queue::{Deferred, GraphEvent, Kept, RuntimeShared, Shortage, StreamState, Users};
use crate::{Error, ErrorKind, Result};

pub(crate) struct Retained {
    pub(crate) id: GraphId,
    pub(crate) runtime: Arc<RuntimeShared>,
    /// All that the graph's work refers to, but for the memory that the graph allocated itself.
    pub(crate) parts: Vec<Part>,
    /// Which of the pinned parts are free before a launch ends.
    pub(crate) pinned_uses: PinnedUses,
    /// The memory that the capture itself allocated.
    pub(crate) own_memory: GraphBlocks,
    /// The values that users gave it to keep. The mutex only makes it `Sync`.
    pub(crate) values: Mutex<Kept>,
    /// The streams that it was launched on. The values are dropped once those are done with it.
    pub(crate) users: Users,
    /// The contexts, other than the capturing stream's, in which its work runs.
    pub(crate) partitions: Vec<Arc<Context>>,
    /// If it was captured on a thread's default stream, this dies with that thread. A library that
    /// works on such a stream may keep memory with the thread, as candle does.
    capturing_thread: Option<Weak<()>>,
}

impl Retained {
    /// For a graph that is about to be recorded on `origin`.
    pub(crate) fn new(id: GraphId, origin: &StreamState) -> Self {
        let is_per_thread = matches!(origin.handle.origin, Origin::PerThread(_));
        Self {
            id,
            runtime: origin.runtime.clone(),
            parts: Vec::new(),
            pinned_uses: PinnedUses::default(),
            own_memory: GraphBlocks::default(),
            values: Mutex::default(),
            users: Users::default(),
            partitions: Vec::new(),
            capturing_thread: is_per_thread.then(thread::lifetime),
        }
    }

    /// Checks that the graph may use the memory of `op`, and keeps all that `op` needs but for its
    /// device buffers and its code. A capture adds those itself, and a plan's nodes have them.
    ///
    /// `is_foreign` is whether another library will launch the graph.
    pub(crate) fn add_op(
        &mut self,
        call: &'static str,
        op: &mut Op<'_>,
        is_foreign: bool,
    ) -> Result<()> {
        for used in op.uses {
            self.add_use(call, used, is_foreign).map_err(|error| used.region.blame(error))?;
        }
        if op.launch().is_none() {
            self.parts.extend(Part::besides_memory(op));
        }
        if let Some(values) = &mut op.kept {
            self.values.get_mut().append(values);
        }
        Ok(())
    }

    fn add_use(&mut self, call: &'static str, used: &Use<'_>, is_foreign: bool) -> Result<()> {
        match &used.region.backing {
            Backing::Device(allocation) if !allocation.is_from(self.id) => {
                allocation.use_outside_its_capture(call, used.writes())?;
            }
            Backing::Pinned(pinned) if is_foreign => self.lend(call, pinned.clone())?,
            Backing::Pinned(pinned) => {
                pinned.claim(call, self.id, &used.region.addresses, used.writes())?;
                let place = self.pinned_uses.add(pinned.id, self.parts.len());
                match self.parts.get_mut(place) {
                    Some(Part::Pinned { writes, .. }) => *writes = used.writes().max(*writes),
                    _ => {
                        pinned.add_graph();
                        self.parts
                            .push(Part::Pinned { buffer: pinned.clone(), writes: used.writes() });
                    }
                }
            }
            Backing::Staging(block) => self.parts.push(Part::Staging(block.clone())),
            Backing::Foreign(Some(Uncapturable { cure, .. })) => {
                let message = "the declared memory's owner would break the capture";
                return Err(Error::new(ErrorKind::Capture, call, message).with_help(*cure));
            }
            Backing::Device(_) | Backing::Foreign(None) => {}
        }
        Ok(())
    }

    /// Bars the host from pinned memory for as long as the graph lives.
    fn lend(&mut self, call: &'static str, pinned: Arc<Pinned>) -> Result<()> {
        pinned.lend(call)?;
        self.parts.push(Part::Loan(pinned));
        Ok(())
    }

    /// Keeps a buffer from outside the capture.
    pub(crate) fn add_buffer(&mut self, buffer: &KeptBuffer) {
        if self.mark_buffer_as_kept(&buffer.block, buffer.lasting.as_ref()) {
            self.parts.push(Part::Buffer(buffer.clone()));
        }
    }

    /// [`add_buffer`](Self::add_buffer) for the buffer of `allocation`.
    pub(crate) fn add_allocation(&mut self, allocation: &Arc<Allocation>) {
        if self.mark_buffer_as_kept(&allocation.block, allocation.lasting()) {
            self.parts.push(Part::Buffer(KeptBuffer::of(allocation)));
        }
    }

    /// A buffer that another capture allocated may share its block, so it has a mark of its own.
    fn mark_buffer_as_kept(&self, block: &Block, lasting: Option<&Arc<LastingBuffer>>) -> bool {
        self.mark_as_kept(lasting.map_or(&block.kept_by, |lasting| &lasting.kept_by))
    }

    pub(crate) fn add_code(&mut self, code: &Arc<Code>) {
        if self.mark_as_kept(&code.kept_by) {
            self.parts.push(Part::Code(code.clone()));
        }
    }

    /// Returns whether the marked thing is new to this graph. If another capture marks it between two
    /// calls, the only harm is that it is kept twice.
    fn mark_as_kept(&self, kept_by: &AtomicU64) -> bool {
        let is_new = kept_by.load(Ordering::Relaxed) != self.id.0;
        if is_new {
            kept_by.store(self.id.0, Ordering::Relaxed);
        }
        is_new
    }

    /// Takes over the buffers and the code of an earlier step, whose nodes had the same ones.
    pub(crate) fn inherit(&mut self, earlier: &mut Self) {
        let is_of_the_step = |part: &mut Part| !matches!(part, Part::Buffer(_) | Part::Code(_));
        let mut inherited = std::mem::take(&mut earlier.parts);
        earlier.parts.extend(inherited.extract_if(.., is_of_the_step));
        self.parts.append(&mut inherited);
    }

    /// The pinned buffers that each launch reserves, each with whether it is written.
    pub(crate) fn pinned(&self) -> impl Iterator<Item = (&Arc<Pinned>, bool)> {
        self.parts.iter().filter_map(|part| match part {
            Part::Pinned { buffer, writes } => Some((buffer, *writes > Writes::No)),
            _ => None,
        })
    }

    /// The events that each launch records, but for those that time it.
    pub(crate) fn events(&self) -> impl Iterator<Item = &Arc<GraphEvent>> {
        self.parts.iter().filter_map(|part| match part {
            Part::Event(event) => Some(event),
            _ => None,
        })
    }

    pub(crate) fn has_temporaries(&self) -> bool {
        !self.own_memory.blocks.is_empty()
    }

    /// Whether it uses a value that is kept with one of its streams.
    pub(crate) fn uses_locals(&self) -> bool {
        self.parts.iter().any(|part| matches!(part, Part::Local { .. }))
    }

    /// Whether a launch would set up a value that an earlier launch has, or that was built anew.
    pub(crate) fn would_repeat_a_set_up(&self) -> bool {
        self.parts.iter().any(|part| match part {
            Part::Local { local, sets_up: true } => !local.awaits_launch_of(self.id),
            _ => false,
        })
    }

    /// Whether it was captured on the default stream of a thread that has exited since.
    pub(crate) fn has_outlived_its_thread(&self) -> bool {
        self.capturing_thread.as_ref().is_some_and(|thread| thread.strong_count() == 0)
    }

    /// Whether it keeps memory that the user has dropped, of the kind that has run out.
    pub(crate) fn holds_dropped_memory(&self, shortage: Shortage) -> bool {
        self.parts.iter().any(|part| match (part, shortage) {
            (Part::Buffer(buffer), Shortage::Device(ordinal)) => {
                buffer.allocation.strong_count() == 0 && buffer.block.context.ordinal == ordinal
            }
            (Part::Pinned { buffer, .. }, Shortage::Pinned) => buffer.is_kept_only_by_graphs(),
            _ => false,
        })
    }

    /// Before a launch on `stream`, keeps pace with the stream's pending uploads if the graph adds to
    /// them. Otherwise each step that the host is ahead would pin more memory.
    pub(crate) fn wait_for_staging(&self, stream: &StreamState) {
        if self.parts.iter().any(|part| matches!(part, Part::Staging(_))) {
            self.runtime.wait_for_staging(stream);
        }
    }

    /// Lets the host touch the graph's pinned memory again, once its recording has had its effect.
    pub(crate) fn end_claims(&self) {
        for (pinned, _) in self.pinned() {
            pinned.end_claim(self.id);
        }
    }

    /// Marks its events as recorded and its local values as set up, as the driver has a launch of it.
    pub(crate) fn mark_launched(&self) {
        for part in &self.parts {
            match part {
                Part::Event(event) => event.note_launch(),
                Part::Local { local, .. } if local.awaits_launch_of(self.id) => {
                    local.await_launch_of(None)
                }
                _ => {}
            }
        }
    }

    /// Readies it for launches by another library, which this library will not see.
    pub(crate) fn hand_over(&mut self, call: &'static str) -> Result<()> {
        for block in &self.own_memory.blocks {
            block.wait_until_ready()?;
        }
        for place in 0..self.parts.len() {
            match &self.parts[place] {
                Part::Buffer(buffer) => buffer.block.wait_until_ready()?,
                Part::Pinned { buffer, .. } => self.lend(call, buffer.clone())?,
                _ => {}
            }
        }
        self.end_claims();
        for event in self.events() {
            event.assume_launched();
        }
        Ok(())
    }

    /// Keeps all of it for ever, as work that cannot be waited for may be using it.
    pub(crate) fn leak(&self) {
        for block in &self.own_memory.blocks {
            block.leak();
        }
        for part in &self.parts {
            part.leak();
        }
        std::mem::forget(std::mem::take(&mut *self.values.lock()));
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        let may_lock = !self.runtime.driver.has_forked();
        let mut values = std::mem::take(self.values.get_mut());
        // Local values are the user's too, so they also wait for the launches.
        for part in self.parts.extract_if(.., |part| matches!(part, Part::Local { .. })) {
            values.push(Box::new(part));
        }
        if !values.is_empty() {
            self.runtime.retire(self.users.take(), Deferred::Drop(values));
        }
        for part in &self.parts {
            match part {
                Part::Pinned { buffer, .. } if may_lock => buffer.remove_graph(self.id),
                Part::Loan(buffer) if may_lock => buffer.end_loan(),
                _ => {}
            }
        }
        self.runtime.emit_drop(|| Action::GraphDropped { graph: self.id });
    }
}
