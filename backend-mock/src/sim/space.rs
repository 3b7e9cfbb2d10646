//! The address space as a device sees it: the bytes of device memory and of pinned memory.
//!
//! Pinned blocks are real heap memory, in other parts of which the host may hold references. So
//! they are touched only through raw pointers, and only at the bytes asked for. That no reference
//! covers those bytes meanwhile is the duty of whoever queued the access, by an `unsafe` call.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;

use super::fill::Fill;
use crate::{Code, Error, POISON, Result};

/// Device addresses start here, above any that a 64-bit host gives to a process.
pub(super) const DEVICE_BASE: u64 = 1 << 62;
const PAGE: usize = 1 << 14;
const PINNED_ALIGNMENT: usize = 4096;

/// Device memory. A page that was never written is absent.
struct Pages {
    len: usize,
    pages: BTreeMap<usize, Box<[u8]>>,
}

impl Pages {
    /// Cuts a range at the pages' borders: each page, the part of it, and the part of the range.
    fn cut(offset: usize, len: usize) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
        (offset / PAGE..(offset + len).div_ceil(PAGE)).map(move |page| {
            let base = page * PAGE;
            let (start, end) = (offset.max(base), (offset + len).min(base.saturating_add(PAGE)));
            (page, start - base..end - base, start - offset..end - offset)
        })
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) {
        for (page, inside, part) in Self::cut(offset, bytes.len()) {
            match self.pages.get(&page) {
                Some(page) => bytes[part].copy_from_slice(&page[inside]),
                None => bytes[part].fill(POISON),
            }
        }
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        for (page, inside, part) in Self::cut(offset, bytes.len()) {
            let size = PAGE.min(self.len - page * PAGE);
            let page = self.pages.entry(page).or_insert_with(|| vec![POISON; size].into());
            page[inside].copy_from_slice(&bytes[part]);
        }
    }
}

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
    Device(Pages),
    Pinned(Pinned),
}

impl Block {
    fn len(&self) -> usize {
        match self {
            Self::Device(pages) => pages.len,
            Self::Pinned(pinned) => pinned.layout.size(),
        }
    }
}

pub(crate) struct Space {
    blocks: BTreeMap<u64, Block>,
    pinned_blocks: usize,
    pinned_bytes: u64,
    pinned_limit: u64,
}

impl Space {
    pub(super) fn new(pinned_limit: u64) -> Self {
        Self { blocks: BTreeMap::new(), pinned_blocks: 0, pinned_bytes: 0, pinned_limit }
    }

    /// How many pinned blocks there are, and their bytes.
    pub(super) fn pinned(&self) -> (usize, u64) {
        (self.pinned_blocks, self.pinned_bytes)
    }

    pub(super) fn map(&mut self, address: u64, len: usize) {
        self.blocks.insert(address, Block::Device(Pages { len, pages: BTreeMap::new() }));
    }

    pub(super) fn unmap(&mut self, address: u64) {
        self.blocks.remove(&address);
    }

    pub(crate) fn alloc_pinned(&mut self, bytes: usize) -> Result<*mut u8> {
        if bytes == 0 {
            return Err(Error::invalid("cannot allocate 0 bytes"));
        }
        let (limit, left) = (self.pinned_limit, self.pinned_limit - self.pinned_bytes);
        let exhausted = || {
            let message = format!("cannot pin {bytes} bytes: {left} of {limit} are free");
            Error::new(Code::OutOfMemory, message)
        };
        let layout = Layout::from_size_align(bytes, PINNED_ALIGNMENT).ok();
        let layout = layout.filter(|_| bytes as u64 <= left).ok_or_else(exhausted)?;
        // SAFETY: the layout's size is not zero.
        let memory = NonNull::new(unsafe { alloc::alloc(layout) }).ok_or_else(exhausted)?;
        // SAFETY: the new allocation has that many bytes.
        unsafe { memory.write_bytes(POISON, bytes) };
        self.blocks.insert(memory.addr().get() as u64, Block::Pinned(Pinned { memory, layout }));
        self.pinned_blocks += 1;
        self.pinned_bytes += bytes as u64;
        Ok(memory.as_ptr())
    }

    pub(crate) fn free_pinned(&mut self, address: u64) -> Result<()> {
        let Some(block @ Block::Pinned(_)) = self.blocks.get(&address) else {
            return Err(Error::dead_address("block of pinned memory", address));
        };
        self.pinned_blocks -= 1;
        self.pinned_bytes -= block.len() as u64;
        self.blocks.remove(&address);
        Ok(())
    }

    pub(crate) fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        match self.find("read", address, bytes.len())? {
            (Block::Device(pages), offset) => pages.read(offset, bytes),
            // SAFETY: `find` has checked the bounds; the module's docs cover aliasing.
            (Block::Pinned(pinned), offset) => unsafe {
                pinned.memory.as_ptr().add(offset).copy_to(bytes.as_mut_ptr(), bytes.len());
            },
        }
        Ok(())
    }

    pub(crate) fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        match self.find("write", address, bytes.len())? {
            (Block::Device(pages), offset) => pages.write(offset, bytes),
            // SAFETY: `find` has checked the bounds; the module's docs cover aliasing.
            (Block::Pinned(pinned), offset) => unsafe {
                pinned.memory.as_ptr().add(offset).copy_from(bytes.as_ptr(), bytes.len());
            },
        }
        Ok(())
    }

    pub(super) fn copy(&mut self, from: u64, to: u64, bytes: usize) -> Result<()> {
        self.find("read", from, bytes)?;
        self.find("write", to, bytes)?;
        let mut buffer = [0; PAGE];
        for offset in (0..bytes).step_by(PAGE) {
            let part = &mut buffer[..PAGE.min(bytes - offset)];
            self.read(from + offset as u64, part)?;
            self.write(to + offset as u64, part)?;
        }
        Ok(())
    }

    pub(super) fn fill(&mut self, fill: &Fill) -> Result<()> {
        let &Fill { address, value, width, stride, span, .. } = fill;
        let (Block::Device(pages), start) = self.find("fill", address, span)? else {
            let message = format!("fill at {address:#x}, which is not device memory");
            return Err(Error::new(Code::IllegalAddress, message));
        };
        let pattern = &value[..width];
        let run = if stride == width { span.min(PAGE) } else { width };
        let bytes = pattern.repeat(run / width);
        for offset in (0..span).step_by(run.max(stride)) {
            pages.write(start + offset, &bytes[..run.min(span - offset)]);
        }
        Ok(())
    }

    /// The block that holds the whole range, and the range's offset in it.
    fn find(&mut self, access: &str, address: u64, len: usize) -> Result<(&mut Block, usize)> {
        let found = self.blocks.range_mut(..=address).next_back().and_then(|(base, block)| {
            let offset = usize::try_from(address - base).ok()?;
            (offset.checked_add(len)? <= block.len()).then_some((block, offset))
        });
        found.ok_or_else(|| {
            let message =
                format!("{access} of {len} bytes at {address:#x}, outside any live allocation");
            Error::new(Code::IllegalAddress, message)
        })
    }
}
