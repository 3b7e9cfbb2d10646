//! A piece of device memory, from its allocation to its free.
//!
//! A block is allocated either [in a stream's order](Block::on_stream), for one buffer, or
//! [outside all streams](Block::outside_streams), for a graph. Each stream that uses the block is
//! [tracked](Block::track). When the block is dropped, or an arena [revokes](Block::revoke) it, its
//! memory is freed after the work of those streams.

use crate::Result;
use crate::base::{Arc, AtomicBool, AtomicU64, Mutex, Ordering, thread};
use crate::driver::{Context, MemoryHandle};
use crate::hub::{Action, MemoryId};
use crate::queue::{Deferred, Fence, Locked, RuntimeShared, StreamState, Users};

pub(crate) struct Block {
    pub(crate) runtime: Arc<RuntimeShared>,
    /// The primary context of the block's device.
    pub(crate) context: Arc<Context>,
    pub(super) address: u64,
    pub(super) size: usize,
    /// For a graph's block, its place in the order of allocation.
    pub(super) number: u64,
    pub(crate) users: Users,
    /// The point in one stream from which the memory is free to use. Until then that stream's
    /// earlier work may still be using it, so other streams wait for this before their first use.
    ready: Mutex<Option<Arc<Fence>>>,
    generation: AtomicU64,
    /// The id of the last graph that listed the block among its parts, so that it does so only once.
    pub(crate) kept_by: AtomicU64,
    is_revoked: AtomicBool,
    /// The id of the one allocation that the block serves, unless it is a graph's or another library's.
    pub(super) only_allocation: Option<MemoryId>,
    /// It is set if the memory is a variable of a module.
    pub(crate) variable: Option<VariableKind>,
    /// What frees the memory, or lets go of its owner. An empty block has nothing.
    release: Mutex<Option<Deferred>>,
}

/// How kernels reach a variable of a module without being given it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum VariableKind {
    Global,
    /// They read it through a cache that is not coherent.
    Constant,
    /// The library has not read the module, so any of its kernels may touch the variable.
    OfUnreadCode,
}

impl Block {
    /// A block whose memory `release` frees, or lets go of, once the device is done with it.
    pub(crate) fn with_release(
        runtime: &Arc<RuntimeShared>,
        context: &Arc<Context>,
        address: u64,
        size: usize,
        release: Option<Deferred>,
    ) -> Self {
        Self {
            runtime: runtime.clone(),
            context: context.primary().clone(),
            address,
            size,
            number: 0,
            users: Users::default(),
            ready: Mutex::default(),
            generation: AtomicU64::new(0),
            kept_by: AtomicU64::new(0),
            is_revoked: AtomicBool::new(false),
            only_allocation: None,
            variable: None,
            release: Mutex::new(release),
        }
    }

    fn new(runtime: &Arc<RuntimeShared>, memory: MemoryHandle) -> Self {
        let context = memory.context.clone();
        context.accounts.in_blocks.add(memory.size);
        let MemoryHandle { address, size, .. } = memory;
        Self::with_release(runtime, &context, address, size, Some(Deferred::Free(memory)))
    }

    /// Whether an allocation of `size` should free dropped memory. Small allocations seldom do, so
    /// that a loop's dropped blocks are still there to be reused.
    pub(crate) fn should_release(runtime: &RuntimeShared, size: usize) -> bool {
        size > 1 << 20 || runtime.retired.has_long_inbox()
    }

    /// Allocates in the order of a stream.
    ///
    /// # Safety
    ///
    /// The stream is in no capture.
    pub(crate) unsafe fn on_stream(stream: &Locked<'_>, size: usize) -> Result<Arc<Self>> {
        let runtime = &stream.runtime;
        let reused = runtime.retired.reuse(stream, size);
        // The stream's fences already cover a reused block's earlier uses. If the stream has flags,
        // another library may have used the block through its handle, unseen.
        let is_covered = reused.is_some() && stream.flags().is_empty();
        let memory = match reused {
            Some(memory) => memory,
            None => {
                if Self::should_release(runtime, size) {
                    runtime.fence_retired(Some(stream));
                }
                // SAFETY: the stream is in no capture.
                unsafe { MemoryHandle::allocate_on(&stream.handle, size) }?
            }
        };
        let mut block = Self::new(runtime, memory);
        block.users.add(stream);
        if !is_covered {
            stream.mark_unfenced();
        }
        match stream.current_fence() {
            Ok(ready) => *block.ready.get_mut() = Some(ready),
            Err(error) => {
                stream.wait_instead_of_fence();
                return Err(error);
            }
        }
        block.only_allocation = Some(MemoryId(thread::serial()));
        Ok(Arc::new(block))
    }

    /// Allocates memory that is ready at once for any stream, and for a graph.
    pub(crate) fn outside_streams(
        runtime: &Arc<RuntimeShared>,
        context: &Arc<Context>,
        size: usize,
    ) -> Result<Arc<Self>> {
        static MADE: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1);
        let mut block = Self::new(runtime, MemoryHandle::allocate(context, size)?);
        block.number = MADE.fetch_add(1, Ordering::Relaxed);
        block.context.synchronize_housekeeping()?;
        Ok(Arc::new(block))
    }

    /// A number that changes whenever the user gets or writes a buffer in the block. A graph that put
    /// a temporary there in an earlier generation would overwrite that buffer, and may not run again.
    pub(super) fn generation(&self) -> u64 {
        self.generation.load(Ordering::Relaxed)
    }

    pub(super) fn make_graphs_stale(&self) {
        self.generation.fetch_add(1, Ordering::Relaxed);
    }

    /// Marks the memory as no longer the block's, which makes the graphs that have the block stale.
    ///
    /// # Safety
    ///
    /// From now on, whoever would queue work on the block tests [`is_revoked`](Self::is_revoked) first.
    pub(super) unsafe fn revoke(&self) {
        self.is_revoked.store(true, Ordering::Release);
    }

    pub(super) fn is_revoked(&self) -> bool {
        self.is_revoked.load(Ordering::Acquire)
    }

    /// Frees a revoked block's memory once its uses so far are done, as dropping the block would.
    pub(super) fn free_revoked(&self) {
        let release = self.release.lock().take_if(|_| self.is_revoked());
        if let Some(release) = release {
            self.retire(self.users.list(), release);
        }
    }

    /// Keeps the memory for ever and out of later steps, as work that cannot be waited for may use it.
    pub(crate) fn leak(&self) {
        std::mem::forget(self.release.lock().take());
        self.is_revoked.store(true, Ordering::Release);
    }

    fn retire(&self, users: impl IntoIterator<Item = Arc<StreamState>>, release: Deferred) {
        if matches!(release, Deferred::Free(_)) {
            self.context.accounts.in_blocks.remove(self.size);
        }
        self.runtime.retire(users, release);
    }

    pub(super) fn report_freed(&self, id: Option<MemoryId>) {
        if let Some(memory) = id {
            self.runtime.emit_drop(|| Action::Freed { memory });
        }
    }

    /// Makes every stream but the fence's own wait for `fence` before its next use of the block.
    pub(super) fn set_ready(&self, fence: Arc<Fence>) {
        let _previous = self.ready.lock().replace(fence);
        self.users.forget_seen();
    }

    /// Waits on the host until the memory is free to use, for a graph that others will launch.
    pub(crate) fn wait_until_ready(&self) -> Result<()> {
        let ready = self.ready.lock().clone();
        ready.map_or(Ok(()), |fence| fence.wait())
    }

    /// Adds a stream that is in no capture to the block's users.
    #[inline]
    pub(crate) fn track(&self, stream: &Locked<'_>) -> Result<()> {
        if self.users.has(stream) { Ok(()) } else { self.add_user(stream) }
    }

    #[cold]
    fn add_user(&self, stream: &Locked<'_>) -> Result<()> {
        let ready = self.ready.lock().clone();
        if let Some(fence) = ready.filter(|fence| fence.stream != stream.serial) {
            if fence.has_passed() {
                self.ready.lock().take_if(|ready| Arc::ptr_eq(ready, &fence));
            } else {
                stream.wait("alloc", &fence.event)?;
            }
        }
        self.users.add(stream);
        Ok(())
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.report_freed(self.only_allocation);
        if let Some(release) = self.release.get_mut().take() {
            let users = self.users.take();
            self.retire(users, release);
        }
    }
}
