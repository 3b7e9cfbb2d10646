//! What a graph keeps of the memory that its own capture allocated.

use super::forecast::Forecast;
use crate::base::Arc;
use crate::memory::{Block, LastingBuffer};

#[derive(Default)]
pub(crate) struct GraphBlocks {
    /// The blocks, in the order in which the capture took them.
    pub(crate) blocks: Vec<Arc<Block>>,
    /// The [generation](Block::generation) of each block when the capture ended.
    pub(super) generations: Vec<u64>,
    /// The buffers that outlived the capture.
    pub(super) lasting: Option<Arc<[Arc<LastingBuffer>]>>,
    /// The capture's buffers watch this, to learn when the graph can no longer be launched.
    pub(super) alive: Option<Arc<()>>,
    /// For a cached step, what the next step of its key should expect.
    pub(super) forecast: Option<Arc<Forecast>>,
}

impl GraphBlocks {
    /// Whether a launch would use memory that was given back, or overwrite values of the user's.
    pub(crate) fn is_stale(&self) -> bool {
        let mut blocks = self.blocks.iter().zip(&self.generations);
        blocks.any(|(block, &generation)| block.generation() != generation || block.is_revoked())
    }
}
