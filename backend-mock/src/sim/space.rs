//! The address space as a device sees it: the bytes of device memory and of pinned memory.
//!
//! Pinned blocks are real heap memory, and the host may be borrowing other bytes of a block. So
//! they are touched only through raw pointers, and only at the bytes asked for. Queuing the access
//! is an `unsafe` call, whose caller promises that the host does not borrow those bytes meanwhile.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;

use super::fill::Fill;
use super::pages::{PAGE, Pages};
use crate::POISON;
use crate::error::{Code, Failure, Result};

/// Device addresses start here, above any that a 64-bit host gives to a process.
pub(super) const DEVICE_BASE: u64 = 1 << 62;
const PINNED_ALIGNMENT: usize = 4096;

struct Pinned {
    memory: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns its allocation, which is tied to no thread.
unsafe impl Send for Pinned {}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the memory was allocated with this layout, and is freed only here.
        unsafe { alloc::dealloc(self.memory.as_ptr(), self.layout) }
    }
}

enum Block {
    /// Memory from a pool has a `home`, the only device that can reach it.
    Device {
        pages: Pages,
        home: Option<usize>,
    },
    Pinned(Pinned),
}

impl Block {
    fn len(&self) -> usize {
        match self {
            Self::Device { pages, .. } => pages.len,
            Self::Pinned(pinned) => pinned.layout.size(),
        }
    }
}

/// One side of a copy: its first byte, and the device that accesses it.
#[derive(Clone, Copy)]
pub(super) struct Side {
    pub(super) device: usize,
    pub(super) address: u64,
}

pub(crate) struct Space {
    blocks: BTreeMap<u64, Block>,
    pinned_bytes: u64,
    pinned_limit: u64,
}

impl Space {
    pub(super) fn new(pinned_limit: u64) -> Self {
        Self { blocks: BTreeMap::new(), pinned_bytes: 0, pinned_limit }
    }

    /// How many pinned blocks there are, and their bytes.
    pub(super) fn pinned(&self) -> (usize, u64) {
        (self.blocks.range(..DEVICE_BASE).count(), self.pinned_bytes)
    }

    /// Whether the address is the host's, and in no pinned block.
    pub(super) fn is_unpinned(&self, address: u64) -> bool {
        Self::is_on_host(address) && self.block_at(address).is_none()
    }

    pub(super) fn map(&mut self, address: u64, len: usize, home: Option<usize>) {
        self.blocks.insert(address, Block::Device { pages: Pages::new(len), home });
    }

    pub(super) fn unmap(&mut self, address: u64) {
        self.blocks.remove(&address);
    }

    pub(crate) fn alloc_pinned(&mut self, bytes: usize) -> Result<*mut u8> {
        if bytes == 0 {
            return Err(Failure::invalid("cannot allocate 0 bytes"));
        }
        let limit = self.pinned_limit;
        let left = self.pinned_limit - self.pinned_bytes;
        let exhausted = || {
            let message = format!("cannot pin {bytes} bytes: {left} of {limit} are free");
            Failure::new(Code::OutOfMemory, message)
        };
        let layout = Layout::from_size_align(bytes, PINNED_ALIGNMENT).ok();
        let layout = layout.filter(|_| bytes as u64 <= left).ok_or_else(exhausted)?;
        // SAFETY: the layout's size is not zero.
        let memory = NonNull::new(unsafe { alloc::alloc(layout) }).ok_or_else(exhausted)?;
        // SAFETY: the new allocation has that many bytes.
        unsafe { memory.write_bytes(POISON, bytes) };
        self.blocks.insert(memory.addr().get() as u64, Block::Pinned(Pinned { memory, layout }));
        self.pinned_bytes += bytes as u64;
        Ok(memory.as_ptr())
    }

    pub(crate) fn free_pinned(&mut self, address: u64) -> Result<()> {
        let Some(block @ Block::Pinned(_)) = self.blocks.get(&address) else {
            return Err(Failure::dead_address("block of pinned memory", address));
        };
        self.pinned_bytes -= block.len() as u64;
        self.blocks.remove(&address);
        Ok(())
    }

    /// Whether an address is in the host's memory, pinned or not.
    pub(crate) fn is_on_host(address: u64) -> bool {
        address < DEVICE_BASE
    }

    /// The addresses of the block that holds an address.
    pub(crate) fn block_at(&self, address: u64) -> Option<Range<u64>> {
        let (&base, block) = self.blocks.range(..=address).next_back()?;
        Some(base..base + block.len() as u64).filter(|addresses| addresses.contains(&address))
    }

    /// Returns the parts of `bytes` that nothing has written. Pinned memory has none, as the host
    /// writes it unseen.
    pub(crate) fn read(
        &mut self,
        device: usize,
        address: u64,
        bytes: &mut [u8],
    ) -> Result<Vec<Range<usize>>> {
        if bytes.is_empty() {
            return Ok(Vec::new());
        }
        match self.find(device, "read", address, bytes.len())? {
            (Block::Device { pages, .. }, offset) => return Ok(pages.read(offset, bytes)),
            // SAFETY: `find` has checked the bounds; the module's docs cover aliasing.
            (Block::Pinned(pinned), offset) => unsafe {
                pinned.memory.as_ptr().add(offset).copy_to(bytes.as_mut_ptr(), bytes.len());
            },
        }
        Ok(Vec::new())
    }

    pub(crate) fn write(&mut self, device: usize, address: u64, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        match self.find(device, "write", address, bytes.len())? {
            (Block::Device { pages, .. }, offset) => pages.write(offset, bytes),
            // SAFETY: `find` has checked the bounds; the module's docs cover aliasing.
            (Block::Pinned(pinned), offset) => unsafe {
                pinned.memory.as_ptr().add(offset).copy_from(bytes.as_ptr(), bytes.len());
            },
        }
        Ok(())
    }

    /// Bytes that nothing has written are still unwritten where they are copied to.
    pub(super) fn copy(&mut self, from: Side, to: Side, bytes: usize) -> Result<()> {
        self.find(from.device, "read", from.address, bytes)?;
        self.find(to.device, "write", to.address, bytes)?;
        let shared = self.share_pages(from, to, bytes).unwrap_or(0..0);
        let mut buffer = [0; PAGE];
        for rest in [0..shared.start, shared.end..bytes] {
            for offset in rest.clone().step_by(PAGE) {
                let part = &mut buffer[..PAGE.min(rest.end - offset)];
                let unwritten = self.read(from.device, from.address + offset as u64, part)?;
                self.write(to.device, to.address + offset as u64, part)?;
                for gap in unwritten {
                    if let Some((pages, start)) = self.device_pages(to) {
                        pages.mark_unwritten(start + offset + gap.start, gap.len());
                    }
                }
            }
        }
        Ok(())
    }

    /// Copies whole pages of device memory by sharing them, if the two sides' pages line up.
    /// Returns the part of the copy that this did.
    fn share_pages(&mut self, from: Side, to: Side, bytes: usize) -> Option<Range<usize>> {
        let whole = |offset: usize| offset.div_ceil(PAGE)..(offset + bytes) / PAGE;
        let (_, target) = self.device_pages(to)?;
        let (pages, source) = self.device_pages(from)?;
        if source % PAGE != target % PAGE || whole(source).is_empty() {
            return None;
        }
        let runs = pages.share(whole(source));
        self.device_pages(to)?.0.replace(whole(target), runs);
        Some(whole(target).start * PAGE - target..whole(target).end * PAGE - target)
    }

    /// The pages that hold one side of a copy, if it is device memory, and its offset in them.
    fn device_pages(&mut self, side: Side) -> Option<(&mut Pages, usize)> {
        match self.find(side.device, "copy", side.address, 1).ok()? {
            (Block::Device { pages, .. }, offset) => Some((pages, offset)),
            (Block::Pinned(_), _) => None,
        }
    }

    pub(super) fn fill(&mut self, device: usize, fill: &Fill) -> Result<()> {
        let &Fill { address, span, .. } = fill;
        let (Block::Device { pages, .. }, start) = self.find(device, "fill", address, span)? else {
            let message = format!("fill at {address:#x}, which is not device memory");
            return Err(Failure::new(Code::IllegalAddress, message));
        };
        pages.fill(start, fill);
        Ok(())
    }

    /// The block that holds the whole range, if `device` can reach it, and the range's offset in it.
    fn find(
        &mut self,
        device: usize,
        access: &str,
        address: u64,
        len: usize,
    ) -> Result<(&mut Block, usize)> {
        let found = self.blocks.range_mut(..=address).next_back().and_then(|(base, block)| {
            let offset = usize::try_from(address - base).ok()?;
            (offset.checked_add(len)? <= block.len()).then_some((block, offset))
        });
        let problem = match found {
            Some((&mut Block::Device { home: Some(home), .. }, _)) if home != device => {
                format!("in the pool of device {home}, which device {device} cannot reach")
            }
            Some(found) => return Ok(found),
            None => "outside any live allocation".to_owned(),
        };
        let message = format!("{access} of {len} bytes at {address:#x}, {problem}");
        Err(Failure::new(Code::IllegalAddress, message))
    }
}
