//! A device's blocks of memory: those in use, and those that are kept for reuse.
//!
//! OpenCL allocates outside any queue, and its free may wait for the whole device. So a block that
//! is freed is kept, with a marker of that point in its queue. The same queue may have it again at
//! once, and any other when the marker is reached.

use std::collections::{BTreeMap, VecDeque};

use crate::sys::Marker;

/// Shared virtual memory. Dropping this leaks it.
#[derive(Debug)]
pub(crate) struct Block {
    /// What the driver gave.
    pub(crate) base: usize,
    /// The first of its `size` aligned bytes.
    pub(crate) address: usize,
    pub(crate) size: usize,
}

impl Block {
    /// Whether `address` is in the block, or just past its end, as an empty slice's may be.
    pub(crate) fn contains(&self, address: usize) -> bool {
        (self.address..=self.address + self.size).contains(&address)
    }
}

#[derive(Debug, Default)]
pub(crate) struct BlockCache {
    /// By address.
    used: BTreeMap<usize, Block>,
    /// No list is empty, and each has its oldest block first. A queue reaches its markers in that
    /// order, so only the first needs a poll.
    freed: BTreeMap<FreeList, VecDeque<Freed>>,
    /// The size of the blocks in use, and of those that are reserved.
    pub(crate) used_bytes: u64,
    pub(crate) freed_bytes: u64,
    /// The most that `used_bytes` has been.
    peak_used_bytes: u64,
}

/// Names the blocks of one size that were freed on one queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct FreeList {
    size: usize,
    queue: u64,
}

#[derive(Debug)]
struct Freed {
    block: Block,
    marker: Marker,
}

fn oldest_is_idle(list: &VecDeque<Freed>) -> bool {
    list.front().is_some_and(|oldest| oldest.marker.is_reached().unwrap_or(false))
}

impl BlockCache {
    /// Puts back in use a freed block of that size that the queue may have, and returns its address.
    pub(crate) fn reuse(&mut self, size: usize, queue: u64) -> Option<usize> {
        let own = FreeList { size, queue };
        let key = if self.freed.contains_key(&own) {
            own
        } else {
            let of_size = FreeList { size, queue: 0 }..=FreeList { size, queue: u64::MAX };
            *self.freed.range(of_size).find(|(_, list)| oldest_is_idle(list))?.0
        };
        let list = self.freed.get_mut(&key)?;
        // A queue takes its own newest block, which leaves the idle ones for other queues.
        let freed = if key == own { list.pop_back() } else { list.pop_front() }?;
        if list.is_empty() {
            self.freed.remove(&key);
        }
        self.freed_bytes -= size as u64;
        self.used_bytes += size as u64;
        Some(self.insert(freed.block))
    }

    /// Counts a new block's bytes as used, unless all blocks would then have more than `limit`.
    pub(crate) fn reserve(&mut self, size: usize, limit: u64) -> bool {
        let has_room = size as u64 <= limit.saturating_sub(self.used_bytes + self.freed_bytes);
        if has_room {
            self.used_bytes += size as u64;
        }
        has_room
    }

    /// Undoes [`reserve`](Self::reserve).
    pub(crate) fn cancel_reservation(&mut self, size: usize) {
        self.used_bytes -= size as u64;
    }

    /// Lists a block whose bytes are counted as used, and returns its address.
    pub(crate) fn insert(&mut self, block: Block) -> usize {
        let address = block.address;
        self.used.insert(address, block);
        self.peak_used_bytes = self.peak_used_bytes.max(self.used_bytes);
        address
    }

    /// Whether it keeps far more than the program has ever used at once, on a device of that much
    /// `memory`. NVIDIA's driver backs each block with as much of the host's memory, which may run out
    /// before the device's does.
    pub(crate) fn keeps_too_much(&self, memory: u64) -> bool {
        self.freed_bytes > (2 * self.peak_used_bytes).max(memory / 8)
    }

    /// Keeps a block for reuse from `marker` on. Returns whether it was one of those in use.
    pub(crate) fn free(&mut self, address: usize, queue: u64, marker: Marker) -> bool {
        let Some(block) = self.used.remove(&address) else { return false };
        self.used_bytes -= block.size as u64;
        self.freed_bytes += block.size as u64;
        let list = self.freed.entry(FreeList { size: block.size, queue }).or_default();
        list.push_back(Freed { block, marker });
        true
    }

    /// Takes out the freed blocks whose queues have passed their last use.
    pub(crate) fn take_idle(&mut self) -> Vec<Block> {
        let mut idle = Vec::new();
        self.freed.retain(|_, list| {
            while oldest_is_idle(list) {
                idle.extend(list.pop_front().map(|freed| freed.block));
            }
            !list.is_empty()
        });
        self.freed_bytes -= idle.iter().map(|block| block.size as u64).sum::<u64>();
        idle
    }

    /// The block in use that has `address`.
    pub(crate) fn find(&self, address: usize) -> Option<&Block> {
        let (_, block) = self.used.range(..=address).next_back()?;
        block.contains(address).then_some(block)
    }
}
