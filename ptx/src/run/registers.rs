//! The registers of one warp.
//!
//! A register is stored as rows. A row holds 32 bits for each of the warp's 32 lanes, so an
//! instruction is a loop over whole rows, which the compiler vectorises.
//!
//! - A 32-bit register is one row. A 64-bit register is two rows in a row and a 128-bit register
//!   is four, with the lowest bits first.
//! - An 8-bit or a 16-bit value sits in the low bits of its lane. The lane's other bits are
//!   arbitrary, so whatever reads such a value must ignore them.
//! - A predicate is a [`Mask`], and so is the carry flag.

use crate::syntax::Type;

/// The number of threads in a warp.
pub(crate) const LANES: usize = 32;

/// One bit for each lane. Lane 0 has the lowest.
pub(crate) type Mask = u32;

/// The mask of every lane.
pub(crate) const ALL_LANES: Mask = Mask::MAX;

/// 32 bits for each lane.
pub(crate) type Row = [u32; LANES];

/// The index of a register's first row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slot(pub(crate) u32);

impl Slot {
    /// The slot that is this many rows further on.
    #[inline]
    pub(crate) fn plus(self, rows: u32) -> Self {
        Self(self.0 + rows)
    }
}

/// The index of a predicate. Predicates are numbered apart from rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Predicate(pub(crate) u32);

/// A predicate or its negation, as in `%p` or `!%p`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Condition {
    pub(crate) predicate: Predicate,
    /// Every lane if it is negated, and otherwise none.
    pub(crate) flip: Mask,
}

impl Condition {
    /// The lanes in which it holds.
    #[inline]
    pub(crate) fn read(self, registers: &Registers) -> Mask {
        registers.predicate(self.predicate) ^ self.flip
    }
}

/// How many rows a value of this type takes, unless it is a predicate.
pub(crate) fn rows_of(value_type: Type) -> u32 {
    value_type.size().div_ceil(4) as u32
}

/// The lanes of a mask, from the lowest.
#[inline]
pub(crate) fn lanes_of(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        if mask == 0 {
            return None;
        }
        let lane = mask.trailing_zeros() as usize;
        mask &= mask - 1;
        Some(lane)
    })
}

/// A row that starts on a cache line, so that no vector load straddles two.
#[derive(Clone, Copy, Debug)]
#[repr(align(64))]
struct AlignedRow(Row);

/// The registers of one warp. Its methods panic on a slot or a predicate that it does not have.
#[derive(Clone, Debug, Default)]
pub(crate) struct Registers {
    rows: Vec<AlignedRow>,
    predicates: Vec<Mask>,
    /// The carry flag of each lane, which `add.cc` writes and `addc` reads.
    pub(crate) carry: Mask,
}

impl Registers {
    /// Registers that all hold zero.
    pub(crate) fn new(rows: usize, predicates: usize) -> Self {
        Self { rows: vec![AlignedRow([0; LANES]); rows], predicates: vec![0; predicates], carry: 0 }
    }

    /// One row.
    #[inline]
    pub(crate) fn row(&self, slot: Slot) -> &Row {
        &self.rows[slot.0 as usize].0
    }

    /// One row, to change.
    #[inline]
    pub(crate) fn row_mut(&mut self, slot: Slot) -> &mut Row {
        &mut self.rows[slot.0 as usize].0
    }

    /// Writes the lanes of `mask` in one row.
    #[inline(always)]
    pub(crate) fn set_row(&mut self, slot: Slot, mask: Mask, values: &Row) {
        let row = self.row_mut(slot);
        if mask == ALL_LANES {
            *row = *values;
            return;
        }
        for lane in 0..LANES {
            // Arithmetic in place of a branch lets the loop vectorise.
            let chosen = (mask >> lane & 1).wrapping_neg();
            row[lane] = values[lane] & chosen | row[lane] & !chosen;
        }
    }

    /// One lane of a register of one to four rows.
    #[inline]
    pub(crate) fn lane(&self, slot: Slot, rows: u32, lane: usize) -> u128 {
        let mut value = 0;
        for row in 0..rows {
            value |= u128::from(self.row(slot.plus(row))[lane]) << (32 * row);
        }
        value
    }

    /// Writes one lane of a register of one to four rows.
    #[inline]
    pub(crate) fn set_lane(&mut self, slot: Slot, rows: u32, lane: usize, value: u128) {
        for row in 0..rows {
            self.row_mut(slot.plus(row))[lane] = (value >> (32 * row)) as u32;
        }
    }

    /// Gives every lane of a register of one to four rows the same value.
    pub(crate) fn fill(&mut self, slot: Slot, rows: u32, value: u128) {
        for row in 0..rows {
            *self.row_mut(slot.plus(row)) = [(value >> (32 * row)) as u32; LANES];
        }
    }

    /// The lanes in which a predicate is true.
    #[inline]
    pub(crate) fn predicate(&self, predicate: Predicate) -> Mask {
        self.predicates[predicate.0 as usize]
    }

    /// Writes the lanes of `mask` in a predicate.
    #[inline]
    pub(crate) fn set_predicate(&mut self, predicate: Predicate, mask: Mask, values: Mask) {
        let old = &mut self.predicates[predicate.0 as usize];
        *old = values & mask | *old & !mask;
    }
}
