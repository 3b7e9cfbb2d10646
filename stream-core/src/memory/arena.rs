//! The memory that the graphs of one cache share.

use std::sync::Weak;

use super::Block;
use crate::Result;
use crate::base::{Arc, Mutex};
use crate::queue::{Locked, StreamState};

/// Blocks for the allocations of cached steps. Sharing them is sound because those steps' launches
/// run one after another.
#[derive(Default)]
pub(crate) struct Arena(pub(crate) Mutex<ArenaState>);

#[derive(Default)]
pub(crate) struct ArenaState {
    /// The blocks of temporaries, for as long as some graph has them.
    pub(crate) scratch: Vec<Weak<Block>>,
    /// The blocks of buffers that a step returned, and that were dropped since the last capture.
    pub(crate) spare: Vec<Arc<Block>>,
    /// The stream of the last launch, which is ordered after every use of the blocks above.
    pub(crate) last_stream: Option<Arc<StreamState>>,
    /// A small buffer was once returned unexpectedly, and took a large block with it.
    pub(crate) misjudged: bool,
}

impl Arena {
    /// Takes the block of a returned buffer that was dropped, if the next launch follows its uses.
    pub(super) fn offer(&self, block: &Arc<Block>) {
        let mut state = self.0.lock();
        if block.users.are_within(state.last_stream.as_deref()) {
            state.spare.push(block.clone());
        }
    }

    /// Orders `stream`, which is in no capture, after every use of the arena's blocks so far.
    pub(crate) fn move_to(&self, stream: &Locked<'_>) -> Result<()> {
        let mut state = self.0.lock();
        if state.last_stream.as_ref().is_some_and(|last| last.serial == stream.serial) {
            return Ok(());
        }
        let Some(previous) = state.last_stream.replace(Arc::clone(stream)) else { return Ok(()) };
        drop(state);
        // The fence passes the order on to the next stream, even if this one launches nothing.
        stream.follow(&previous).and_then(|()| stream.record_fence().map(drop)).inspect_err(|_| {
            let mut state = self.0.lock();
            state.last_stream = Some(previous.clone());
            let unordered = std::mem::take(&mut state.spare);
            drop(state);
            drop(unordered);
        })
    }
}
