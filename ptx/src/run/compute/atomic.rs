//! The arithmetic of `atom` and `red`.

use super::decoder::{Decoded, Modifiers, bits_of, extend};
use super::float::{self, Extreme, Format, Mode};
use crate::syntax::Type::{self, *};
use crate::syntax::{Instruction, Space};

/// How an `atom` or a `red` combines one element of memory with its operands.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Combine {
    operator: Operator,
    /// The type of one element. An instruction with `.v2`, `.v4` or `.v8` has several.
    pub(crate) element: Type,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Operator {
    And,
    Or,
    Xor,
    Exchange,
    CompareAndSwap,
    Add,
    Increment,
    Decrement,
    Min,
    Max,
}

/// Each operator by its modifier, with the types that it takes.
const OPERATORS: &[(&str, (Operator, &[Type]))] = &[
    (".and", (Operator::And, &[B32, B64])),
    (".or", (Operator::Or, &[B32, B64])),
    (".xor", (Operator::Xor, &[B32, B64])),
    (".exch", (Operator::Exchange, &[B32, B64, B128])),
    (".cas", (Operator::CompareAndSwap, &[B16, B32, B64, B128])),
    (".add", (Operator::Add, &[U32, S32, U64, S64, F16, F16x2, Bf16, Bf16x2, F32, F64])),
    (".inc", (Operator::Increment, &[U32])),
    (".dec", (Operator::Decrement, &[U32])),
    (".min", (Operator::Min, &[U32, S32, U64, S64, F16, F16x2, Bf16, Bf16x2])),
    (".max", (Operator::Max, &[U32, S32, U64, S64, F16, F16x2, Bf16, Bf16x2])),
];

impl Combine {
    /// Reads the operation and the type among the modifiers, and ignores the others.
    pub(crate) fn decode(instruction: &Instruction<'_>) -> Decoded<Self> {
        let mut modifiers = Modifiers::of(instruction);
        let (operator, types) = modifiers.need_one(OPERATORS)?;
        Ok(Self { operator, element: modifiers.need_type(types)? })
    }

    /// Whether it is a `cas`, which has a second operand after the address.
    pub(crate) fn has_second_operand(self) -> bool {
        self.operator == Operator::CompareAndSwap
    }

    /// The value to store where `old` is, in the space that the address turned out to be in.
    /// Bits above the element's size are ignored in the arguments, and are zero in the result.
    pub(crate) fn apply(self, space: Space, old: u128, first: u128, second: u128) -> u128 {
        let bits = bits_of(self.element);
        let mask = u128::MAX >> (128 - bits);
        let (old, first) = (old & mask, first & mask);
        if self.element.is_float() {
            let of_element = |values| self.on_floats(space, values);
            return Format::map_elements(self.element, [old as u64, first as u64], of_element)
                .into();
        }
        let integer = |value: &u128| extend(value.cast_signed(), bits, self.element.is_signed());
        mask & match self.operator {
            Operator::And => old & first,
            Operator::Or => old | first,
            Operator::Xor => old ^ first,
            Operator::Exchange => first,
            Operator::CompareAndSwap if old == first => second,
            Operator::CompareAndSwap => old,
            Operator::Add => old + first,
            Operator::Increment if old >= first => 0,
            Operator::Increment => old + 1,
            Operator::Decrement if old == 0 || old > first => first,
            Operator::Decrement => old - 1,
            Operator::Min => std::cmp::min_by_key(old, first, integer),
            Operator::Max => std::cmp::max_by_key(old, first, integer),
        }
    }

    fn on_floats(self, space: Space, [old, operand]: [u64; 2]) -> u64 {
        let format = Format::of(self.element);
        if self.operator != Operator::Add {
            return Extreme::plain(self.operator == Operator::Max).apply(format, [old, operand]);
        }
        // Global memory has adders of its own. They flush singles, and pass on the NaNs of doubles.
        let is_global = space != Space::Shared;
        if is_global
            && format == Format::F64
            && let Some(nan) = [operand, old].into_iter().find(|&bits| format.is_nan(bits))
        {
            return nan;
        }
        let mode = Mode { flushes: is_global && format == Format::F32, ..Mode::default() };
        float::Operator::Add.apply(format, mode, [operand, old, 0])
    }
}
