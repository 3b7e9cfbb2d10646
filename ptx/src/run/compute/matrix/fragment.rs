//! How the elements of a matrix are spread over the registers of a warp.

use crate::run::compute::decoder::{Decoded, Modifiers, refuse};
use crate::run::compute::float::Format;
use crate::run::registers::LANES;
use crate::syntax::Instruction;

/// The sizes of a product: A is M by K, B is K by N, and C and D are M by N.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    pub(super) m: usize,
    pub(super) n: usize,
    pub(super) k: usize,
}

impl Shape {
    /// Takes a modifier such as `.m16n8k16`.
    pub(super) fn take(modifiers: &mut Modifiers<'_>) -> Decoded<Self> {
        let shape = modifiers.take_with(|name| {
            let (m, rest) = name.strip_prefix(".m")?.split_once('n')?;
            let (n, k) = rest.split_once('k')?;
            Some(Self { m: m.parse().ok()?, n: n.parse().ok()?, k: k.parse().ok()? })
        });
        shape.map_or_else(|| refuse("it needs a shape such as .m16n8k16"), Ok)
    }

    /// Whether `mma` has this shape for factors of this type.
    pub(super) fn is_of_mma(self, factor: Element) -> bool {
        let narrowest_k = (128 / factor.bits()).max(4);
        match (self.m, self.n) {
            (8, 8) if factor == Element::Float(Format::F16) => self.k == 4,
            (8, 8) => self.k == narrowest_k && (factor.is_integer() || factor.bits() == 64),
            (16, 8) if factor.bits() == 64 => matches!(self.k, 4 | 8 | 16),
            (16, 8) => self.k == narrowest_k || self.k == 2 * narrowest_k,
            _ => false,
        }
    }

    /// Whether `wmma` has this shape for factors of this type.
    pub(super) fn is_of_wmma(self, factor: Element) -> bool {
        match (self.m, self.n, self.k) {
            (16, 16, 16) | (32, 8, 16) | (8, 32, 16) => {
                factor.bits() == 16 || factor.is_integer() && factor.bits() == 8
            }
            (16, 16, 8) => factor == Element::Float(Format::TF32),
            (8, 8, 4) => factor.bits() == 64,
            (8, 8, 32) => factor.bits() == 4,
            (8, 8, 128) => factor.bits() == 1,
            _ => false,
        }
    }
}

/// The type of a matrix's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Element {
    Float(Format),
    Integer { bits: u32, is_signed: bool },
}

impl Element {
    const S32: Self = Self::Integer { bits: 32, is_signed: true };

    pub(super) fn take(modifiers: &mut Modifiers<'_>) -> Option<Self> {
        modifiers.take_one(&[
            (".e4m3", Self::Float(Format::E4M3)),
            (".e5m2", Self::Float(Format::E5M2)),
            (".f16", Self::Float(Format::F16)),
            (".bf16", Self::Float(Format::BF16)),
            (".tf32", Self::Float(Format::TF32)),
            (".f32", Self::Float(Format::F32)),
            (".f64", Self::Float(Format::F64)),
            (".b1", Self::Integer { bits: 1, is_signed: false }),
            (".u4", Self::Integer { bits: 4, is_signed: false }),
            (".s4", Self::Integer { bits: 4, is_signed: true }),
            (".u8", Self::Integer { bits: 8, is_signed: false }),
            (".s8", Self::Integer { bits: 8, is_signed: true }),
            (".s32", Self::S32),
        ])
    }

    /// The bits that it takes in a register.
    pub(super) fn bits(self) -> usize {
        match self {
            Self::Float(format) => format.bits().next_power_of_two() as usize,
            Self::Integer { bits, .. } => bits as usize,
        }
    }

    fn is_integer(self) -> bool {
        matches!(self, Self::Integer { .. })
    }

    /// Whether it can hold the sums of products of this type.
    pub(super) fn accumulates(self, factor: Self) -> bool {
        match factor {
            Self::Integer { bits, .. } => bits < 32 && self == Self::S32,
            Self::Float(Format::F64) => self == factor,
            Self::Float(Format::F32) => false,
            Self::Float(Format::BF16 | Format::TF32) => self == Self::Float(Format::F32),
            Self::Float(_) => matches!(self, Self::Float(Format::F16 | Format::F32)),
        }
    }
}

/// The part that a matrix plays in `D = A * B + C`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    A,
    B,
    Accumulator,
}

/// The part of a matrix that each lane holds, as on sm_80 and later.
///
/// A matrix is cut into tiles of eight lines, where a line is part of a row, or of a column if the
/// fragment is transposed. Four lanes in a row share a line, and each has a run of its elements. A
/// lane holds its runs of all the tiles one after another.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fragment {
    /// The matrix's rows. A is M by K, B is K by N, and C and D are M by N.
    pub(crate) rows: usize,
    /// The matrix's columns.
    pub(crate) columns: usize,
    /// The size of an element in bits: 1, 4, 8, 16, 32 or 64.
    pub(crate) element_bits: usize,
    /// The number of registers in the operand. They have 64 bits for `.f64`, and otherwise 32.
    pub(crate) registers: usize,
    /// The number of elements in a run.
    run: usize,
    is_transposed: bool,
    /// How many tiles lie on top of each other before the next ones along the lines. It is 1 or 2.
    stacked_tiles: usize,
}

impl Fragment {
    /// The fragment that a `wmma.load` or a `wmma.store` moves. It reads the matrix, the shape and
    /// the type among the modifiers, and ignores the others.
    pub(crate) fn decode(instruction: &Instruction<'_>) -> Decoded<Self> {
        let modifiers = &mut Modifiers::of(instruction);
        let role = modifiers.need_one(&[
            (".a", Role::A),
            (".b", Role::B),
            (".c", Role::Accumulator),
            (".d", Role::Accumulator),
        ])?;
        let shape = Shape::take(modifiers)?;
        let Some(element) = Element::take(modifiers) else { return refuse("it needs a type") };
        let exists = match role {
            Role::Accumulator => WMMA_FACTORS
                .iter()
                .any(|&factor| shape.is_of_wmma(factor) && element.accumulates(factor)),
            _ => shape.is_of_wmma(element),
        };
        if !exists {
            return refuse("it is not implemented for that shape and type");
        }
        Ok(Self::of_wmma(role, shape, element))
    }

    /// A fragment of `mma`, which holds each element once.
    pub(super) fn of_mma(role: Role, shape: Shape, element: Element) -> Self {
        let (rows, columns) = match role {
            Role::A => (shape.m, shape.k),
            Role::B => (shape.k, shape.n),
            Role::Accumulator => (shape.m, shape.n),
        };
        // The tensor cores take 16 rows at a time, so a flat product is computed as its transpose.
        let is_flat = shape.m < shape.n;
        let is_transposed = role == Role::B || role == Role::Accumulator && is_flat;
        let lines = if is_transposed { columns } else { rows };
        let is_right_factor = role == if is_flat { Role::A } else { Role::B };
        let per_register = (32 / element.bits()).max(1);
        Self {
            rows,
            columns,
            element_bits: element.bits(),
            registers: rows * columns / LANES / per_register,
            run: if role == Role::Accumulator { 2 } else { per_register },
            is_transposed,
            stacked_tiles: if is_right_factor || lines == 8 { 1 } else { 2 },
        }
    }

    /// A fragment of `wmma`. A factor of `.f16` repeats its elements to fill eight registers.
    pub(super) fn of_wmma(role: Role, shape: Shape, element: Element) -> Self {
        let mut fragment = Self::of_mma(role, shape, element);
        if role != Role::Accumulator && element == Element::Float(Format::F16) {
            fragment.registers = 8;
        }
        fragment
    }

    /// How many elements a lane holds. They fill its registers in order, from the lowest bits.
    pub(crate) fn elements(&self) -> usize {
        self.registers * self.element_bits.max(32) / self.element_bits
    }

    /// How many elements a lane holds before any repeats.
    pub(super) fn distinct_elements(&self) -> usize {
        self.rows * self.columns / LANES
    }

    /// The row and the column of one of a lane's elements. A fragment of A or B may hold an element
    /// of the matrix more than once.
    pub(crate) fn position(&self, lane: usize, element: usize) -> (usize, usize) {
        let length = if self.is_transposed { self.rows } else { self.columns };
        let tiles_along = length / (4 * self.run);
        let tile = element % self.distinct_elements() / self.run;
        let stack = tile / self.stacked_tiles;
        let tile_across = stack / tiles_along * self.stacked_tiles + tile % self.stacked_tiles;
        let line = 8 * tile_across + lane / 4;
        let along = (4 * (stack % tiles_along) + lane % 4) * self.run + element % self.run;
        if self.is_transposed { (along, line) } else { (line, along) }
    }
}

/// A type of factor for each shape and type of accumulator that `wmma` has.
const WMMA_FACTORS: [Element; 6] = [
    Element::Float(Format::F16),
    Element::Float(Format::TF32),
    Element::Float(Format::F64),
    Element::Integer { bits: 8, is_signed: true },
    Element::Integer { bits: 4, is_signed: true },
    Element::Integer { bits: 1, is_signed: false },
];
