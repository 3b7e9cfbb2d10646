//! Reads and writes memory for all the lanes of a warp.
//!
//! Lanes usually touch neighbouring bytes, and one check of the whole span then covers them all.
//! Otherwise each lane makes its own access, which also finds the lane that is at fault.

use std::ops::Range;

use super::Executor;
use super::access::Target;
use crate::run::address::Storage;
use crate::run::code::{MAX_ACCESS, Pointer};
use crate::run::outcome::Faulting;
use crate::run::registers::{LANES, Mask, Registers, Row, lanes_of};

/// An address for each lane.
pub(super) type Addresses = [u64; LANES];

/// The bytes of one access in each lane, as 32-bit words. Row 0 has each lane's first four bytes.
pub(super) type Words = [Row; MAX_ACCESS / 4];

pub(super) const NO_WORDS: Words = [[0; LANES]; MAX_ACCESS / 4];

/// One access by each of some lanes.
#[derive(Clone, Copy)]
pub(super) struct Request<'r> {
    pub(super) lanes: Mask,
    /// They are generic.
    pub(super) addresses: &'r Addresses,
    /// What they must point to, if the instruction names a space.
    pub(super) storage: Option<Storage>,
    /// A power of two, up to [`MAX_ACCESS`].
    pub(super) bytes: usize,
    pub(super) is_strong: bool,
}

/// The value of a pointer's register plus its offset, in each lane.
#[inline]
pub(super) fn sums(registers: &Registers, pointer: Pointer) -> Addresses {
    let low = registers.row(pointer.base.slot);
    if pointer.base.rows == 1 {
        return std::array::from_fn(|lane| u64::from(low[lane]).wrapping_add(pointer.offset));
    }
    let high = registers.row(pointer.base.slot.plus(1));
    std::array::from_fn(|lane| {
        (u64::from(low[lane]) | u64::from(high[lane]) << 32).wrapping_add(pointer.offset)
    })
}

/// The generic address that a pointer gives in each lane.
#[inline]
pub(super) fn addresses(registers: &Registers, pointer: Pointer) -> Addresses {
    let Some(storage @ (Storage::Shared | Storage::Private)) = pointer.storage else {
        return sums(registers, pointer);
    };
    // A GPU computes these in 32 bits.
    let (low, offset) = (registers.row(pointer.base.slot), pointer.offset as u32);
    std::array::from_fn(|lane| storage.window() + u64::from(low[lane].wrapping_add(offset)))
}

impl Request<'_> {
    pub(super) fn target(&self, lane: usize) -> Target {
        let address = self.addresses[lane];
        let storage = self.storage.unwrap_or_else(|| Storage::of_generic(address));
        Target { lane, address, storage, is_strong: self.is_strong }
    }

    /// The addresses from the lowest that it touches to the highest, if every lane's is aligned and
    /// all are in one kind of memory.
    #[inline]
    fn span(&self) -> Option<(Storage, Range<u64>)> {
        let (mut lowest, mut highest, mut all_bits) = (u64::MAX, 0, 0);
        for lane in lanes_of(self.lanes) {
            let address = self.addresses[lane];
            lowest = lowest.min(address);
            highest = highest.max(address);
            all_bits |= address;
        }
        let storage = self.storage.unwrap_or_else(|| Storage::of_generic(lowest));
        let is_plain = all_bits & (self.bytes as u64 - 1) == 0 && lowest >> 32 == highest >> 32;
        is_plain.then_some((storage, lowest..highest.checked_add(self.bytes as u64)?))
    }
}

#[inline(always)]
fn spread<const N: usize>(bytes: &[u8], lane: usize, words: &mut Words) {
    for (row, chunk) in words.iter_mut().zip(bytes[..N].chunks(4)) {
        let mut word = [0; 4];
        word[..chunk.len()].copy_from_slice(chunk);
        row[lane] = u32::from_le_bytes(word);
    }
}

#[inline(always)]
fn collect<const N: usize>(words: &Words, lane: usize) -> [u8; N] {
    let mut bytes = [0; N];
    for (row, chunk) in words.iter().zip(bytes.chunks_mut(4)) {
        chunk.copy_from_slice(&row[lane].to_le_bytes()[..chunk.len()]);
    }
    bytes
}

impl Executor<'_, '_> {
    /// Reads for each lane of a request.
    pub(super) fn read_lanes(&mut self, request: Request<'_>, words: &mut Words) -> Faulting<()> {
        match request.bytes {
            1 => self.read_sized::<1>(request, words),
            2 => self.read_sized::<2>(request, words),
            4 => self.read_sized::<4>(request, words),
            8 => self.read_sized::<8>(request, words),
            16 => self.read_sized::<16>(request, words),
            _ => self.read_sized::<MAX_ACCESS>(request, words),
        }
    }

    /// Writes for each lane of a request, from the lowest.
    pub(super) fn write_lanes(&mut self, request: Request<'_>, words: &Words) -> Faulting<()> {
        match request.bytes {
            1 => self.write_sized::<1>(request, words),
            2 => self.write_sized::<2>(request, words),
            4 => self.write_sized::<4>(request, words),
            8 => self.write_sized::<8>(request, words),
            16 => self.write_sized::<16>(request, words),
            _ => self.write_sized::<MAX_ACCESS>(request, words),
        }
    }

    fn read_sized<const N: usize>(
        &mut self,
        request: Request<'_>,
        words: &mut Words,
    ) -> Faulting<()> {
        let span = request.span();
        if let Some((Storage::Global, addresses)) = &span
            && let Some(bytes) = self.machine.global.try_read_span(addresses.clone())
        {
            for lane in lanes_of(request.lanes) {
                let offset = (request.addresses[lane] - addresses.start) as usize;
                spread::<N>(&bytes[offset..], lane, words);
            }
            return Ok(());
        }
        let is_in_shared = self.check_shared_span(span, N)?;
        for lane in lanes_of(request.lanes) {
            let (target, mut bytes) = (request.target(lane), [0; N]);
            if is_in_shared {
                self.read_shared(target, &mut bytes);
            } else {
                self.read(target, &mut bytes)?;
            }
            spread::<N>(&bytes, lane, words);
        }
        Ok(())
    }

    fn write_sized<const N: usize>(&mut self, request: Request<'_>, words: &Words) -> Faulting<()> {
        let is_in_shared = self.check_shared_span(request.span(), N)?;
        for lane in lanes_of(request.lanes) {
            let (target, bytes) = (request.target(lane), collect::<N>(words, lane));
            if is_in_shared {
                self.write_shared(target, &bytes, false);
            } else {
                self.write(target, &bytes)?;
            }
        }
        Ok(())
    }

    /// Whether a span lies within one shared variable. If so, that is made ready for the accesses.
    #[inline]
    fn check_shared_span(
        &mut self,
        span: Option<(Storage, Range<u64>)>,
        access_bytes: usize,
    ) -> Faulting<bool> {
        let Some((Storage::Shared, Range { start, end })) = span else { return Ok(false) };
        let layout = &self.machine.shared_layout;
        if !layout.holds(start as u32, (end - start) as usize) {
            return Ok(false);
        }
        self.block.shared.prepare(layout, access_bytes, &mut self.machine.budget)?;
        Ok(true)
    }
}
