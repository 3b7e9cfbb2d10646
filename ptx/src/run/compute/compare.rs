//! Comparisons: `setp` and `set`.

use super::decoder::{Decoded, Decoder, Modifiers, bits_of, refuse};
use super::float::{Bf16, F16, Half, flush};
use super::lanes::{Lane, Results, Words, mask_of, reader};
use super::logic::Logic;
use super::operation::Operation;
use crate::run::registers::{Condition, Mask, Predicate, Registers, Slot};
use crate::syntax::{Operand, Type};

const COMPARED: &[Type] = {
    use Type::*;
    &[B16, B32, B64, U16, U32, U64, S16, S32, S64, F16, F16x2, Bf16, Bf16x2, F32, F64]
};

/// What a comparison gives for each order of two values: all ones if it holds, and otherwise zero.
#[derive(Clone, Copy, Debug)]
pub(super) struct Comparison {
    less: u32,
    equal: u32,
    greater: u32,
    /// One of the values is a NaN.
    unordered: u32,
}

impl Comparison {
    pub(super) fn take(modifiers: &mut Modifiers<'_>) -> Decoded<Self> {
        match modifiers.take_with(Self::from_name) {
            Some(comparison) => Ok(comparison),
            None => refuse("it needs a comparison such as .lt"),
        }
    }

    fn from_name(name: &str) -> Option<Self> {
        let (less, equal, greater) = match name {
            ".eq" | ".equ" => (false, true, false),
            ".ne" | ".neu" => (true, false, true),
            ".lt" | ".ltu" | ".lo" => (true, false, false),
            ".le" | ".leu" | ".ls" => (true, true, false),
            ".gt" | ".gtu" | ".hi" => (false, false, true),
            ".ge" | ".geu" | ".hs" => (false, true, true),
            ".num" => (true, true, true),
            ".nan" => (false, false, false),
            _ => return None,
        };
        let unordered = name.ends_with('u') || name == ".nan";
        let [less, equal, greater, unordered] =
            [less, equal, greater, unordered].map(|holds| u32::from(holds).wrapping_neg());
        Some(Self { less, equal, greater, unordered })
    }

    /// All ones if it holds, and otherwise zero.
    #[inline(always)]
    pub(super) fn apply<T: PartialOrd>(self, a: T, b: T) -> u32 {
        let all_ones = |holds: bool| u32::from(holds).wrapping_neg();
        let (less, equal, greater) = (all_ones(a < b), all_ones(a == b), all_ones(a > b));
        let unordered = !(less | equal | greater);
        less & self.less | equal & self.equal | greater & self.greater | unordered & self.unordered
    }
}

/// Where the outcome of a comparison goes. It is two masks: one for each half of a packed type, and
/// otherwise the comparison and its opposite.
#[derive(Clone, Copy)]
enum Output {
    Predicates {
        first: Predicate,
        second: Option<Predicate>,
    },
    /// A register that has these bits set for each mask that a lane is in.
    Number {
        slot: Slot,
        first: u32,
        second: u32,
    },
}

/// All of a `setp` or a `set` but its type.
#[derive(Clone, Copy)]
struct Test {
    comparison: Comparison,
    a: Slot,
    b: Slot,
    /// What the outcome is combined with.
    other: Option<(Logic, Condition)>,
    output: Output,
}

impl Test {
    /// The operation that compares each lane's values with this function.
    fn by<T: Lane>(self, compare: impl Fn(T, T) -> u32 + Send + Sync + 'static) -> Operation {
        Operation::vectorised(
            #[inline(always)]
            move |registers, mask| {
                let holds = self.lanes(registers, &compare);
                self.write(registers, mask, holds, !holds);
            },
        )
    }

    /// Integers of every type are changed to `i32` values that are in the same order.
    fn of_integers(self, compared: Type) -> Operation {
        let comparison = self.comparison;
        let flip = if compared.is_signed() { 0 } else { i32::MIN };
        if compared.size() <= 4 {
            let unused = 32 - bits_of(compared);
            return self.by(move |a: i32, b: i32| {
                comparison.apply(a << unused ^ flip, b << unused ^ flip)
            });
        }
        self.by(move |a: Words, b: Words| {
            let key = |words: Words| match a.high == b.high {
                true => words.low.cast_signed() ^ i32::MIN,
                false => words.high.cast_signed() ^ flip,
            };
            comparison.apply(key(a), key(b))
        })
    }

    /// Compares the low halves, and also the high halves if the type is packed.
    fn of_halves<H: Half>(self, is_packed: bool, flushes: bool) -> Operation {
        let key = move |bits: u32| H::widen(if flushes { H::flush(bits) } else { bits });
        Operation::vectorised(
            #[inline(always)]
            move |registers, mask| {
                let mut holds = [0; 2];
                for (half, holds) in holds.iter_mut().enumerate().take(1 + usize::from(is_packed)) {
                    *holds = self.lanes(registers, &|a: u32, b: u32| {
                        self.comparison.apply(key(a >> (16 * half)), key(b >> (16 * half)))
                    });
                }
                let [low, high] = holds;
                self.write(registers, mask, low, if is_packed { high } else { !low });
            },
        )
    }

    #[inline(always)]
    fn lanes<T: Lane>(&self, registers: &Registers, compare: &impl Fn(T, T) -> u32) -> Mask {
        let (a, b) = (reader(registers, self.a), reader(registers, self.b));
        mask_of(
            #[inline(always)]
            |lane| compare(a(lane), b(lane)),
        )
    }

    #[inline]
    fn write(&self, registers: &mut Registers, mask: Mask, mut holds: Mask, mut also: Mask) {
        if let Some((logic, other)) = self.other {
            holds = logic.apply(holds, other.read(registers));
            also = logic.apply(also, other.read(registers));
        }
        match self.output {
            Output::Predicates { first, second } => {
                registers.set_predicate(first, mask, holds);
                if let Some(second) = second {
                    registers.set_predicate(second, mask, also);
                }
            }
            Output::Number { slot, first, second } => {
                write_number(registers, slot, mask, [(holds, first), (also, second)]);
            }
        }
    }
}

/// Writes the bits of each mask to the lanes that are in it.
fn write_number(registers: &mut Registers, slot: Slot, mask: Mask, bits: [(Mask, u32); 2]) {
    let of_lane = |lane: usize| bits.map(|(lanes, bits)| (lanes >> lane & 1) * bits);
    Results::from_fn(|lane| of_lane(lane)[0] | of_lane(lane)[1]).write(registers, slot, mask);
}

pub(super) fn setp(decoder: &mut Decoder<'_>) -> Decoded {
    let compared = decoder.modifiers.need_type(COMPARED)?;
    let (first, second) = decoder.split_pair(result_of(decoder)?)?;
    let output = Output::Predicates { first: decoder.destination_predicate(first)?, second };
    compare(decoder, compared, output)
}

pub(super) fn set(decoder: &mut Decoder<'_>) -> Decoded {
    use Type::*;
    let result =
        decoder.modifiers.need_type(&[U16, S16, U32, S32, F16, F16x2, Bf16, Bf16x2, F32])?;
    let compared = decoder.modifiers.need_type(COMPARED)?;
    let slot = decoder.destination(result_of(decoder)?, result)?.slot;
    let truth = match result {
        F16 | F16x2 => 0x3c00,
        Bf16 | Bf16x2 => 0x3f80,
        F32 => 1f32.to_bits(),
        _ => u32::MAX,
    };
    let output = match compared {
        F16x2 | Bf16x2 => Output::Number { slot, first: truth & 0xffff, second: truth << 16 },
        _ => Output::Number { slot, first: truth, second: 0 },
    };
    compare(decoder, compared, output)
}

fn result_of<'a>(decoder: &Decoder<'a>) -> Decoded<&'a Operand<'a>> {
    decoder.operands.first().map_or_else(|| refuse("it has no operands"), Ok)
}

fn compare(decoder: &mut Decoder<'_>, compared: Type, output: Output) -> Decoded {
    let comparison = Comparison::take(&mut decoder.modifiers)?;
    let (a, b, other) = match decoder.modifiers.take_one(Logic::MODIFIERS) {
        Some(logic) => {
            let [_, a, b, other] = decoder.exactly()?;
            (a, b, Some((logic, decoder.condition(other)?)))
        }
        None => {
            let [_, a, b] = decoder.exactly()?;
            (a, b, None)
        }
    };
    let a = decoder.source(a, compared)?.slot;
    let b = decoder.source(b, compared)?.slot;
    let test = Test { comparison, a, b, other, output };

    let may_flush = matches!(compared, Type::F16 | Type::F16x2 | Type::F32);
    let flushes = may_flush && decoder.modifiers.take(".ftz");
    Ok(match compared {
        Type::F16 | Type::F16x2 => test.of_halves::<F16>(compared == Type::F16x2, flushes),
        Type::Bf16 | Type::Bf16x2 => test.of_halves::<Bf16>(compared == Type::Bf16x2, false),
        Type::F32 if flushes => test.by(move |a, b| comparison.apply(flush(a), flush(b))),
        Type::F32 => test.by(move |a: f32, b| comparison.apply(a, b)),
        Type::F64 => test.by(move |a: f64, b| comparison.apply(a, b)),
        _ => test.of_integers(compared),
    })
}
