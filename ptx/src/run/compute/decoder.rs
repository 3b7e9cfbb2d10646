//! Reads the modifiers and the operands of one instruction.

use super::operation::{Operation, Slots, Unsupported};
use crate::run::registers::{ALL_LANES, Condition, Predicate, Registers, Slot};
use crate::syntax::{Instruction, Operand, Type};

pub(crate) type Decoded<T = Operation> = Result<T, Unsupported>;

/// The error for an instruction, from a clause that says what is wrong with it.
pub(crate) fn refuse<T>(reason: impl Into<String>) -> Decoded<T> {
    Err(Unsupported(reason.into()))
}

/// The width of a type in bits.
pub(super) fn bits_of(value_type: Type) -> u32 {
    8 * value_type.size() as u32
}

/// The integer that the low bits of `value` stand for.
#[inline]
pub(super) fn extend(value: i128, bits: u32, is_signed: bool) -> i128 {
    let unused = 128 - bits;
    if is_signed { value << unused >> unused } else { value & !(-1 << bits) }
}

/// The integer of this width and sign that is nearest to `value`.
pub(super) fn saturate(value: i128, bits: u32, is_signed: bool) -> i128 {
    if is_signed {
        value.clamp(-1 << (bits - 1), !(-1 << (bits - 1)))
    } else {
        value.clamp(0, !(-1 << bits))
    }
}

/// An operand of up to 64 bits.
#[derive(Clone, Copy, Debug)]
pub(super) struct Value {
    pub(super) slot: Slot,
    pub(super) value_type: Type,
}

impl Value {
    /// One lane. It is negative only if the type is a signed integer.
    pub(super) fn read(self, registers: &Registers, lane: usize) -> i128 {
        let bits = bits_of(self.value_type);
        let stored = match bits {
            64 => registers.lane(self.slot, 2, lane),
            _ => registers.row(self.slot)[lane].into(),
        };
        extend(stored.cast_signed(), bits, self.value_type.is_signed())
    }

    /// Writes the low bits of `value` to one lane.
    pub(super) fn write(self, registers: &mut Registers, lane: usize, value: i128) {
        match self.value_type.size() {
            8 => registers.set_lane(self.slot, 2, lane, value.cast_unsigned()),
            _ => registers.row_mut(self.slot)[lane] = value as u32,
        }
    }
}

/// The operands of an instruction that has one result.
#[derive(Clone, Copy, Debug)]
pub(super) struct Places<const N: usize> {
    pub(super) result: Value,
    pub(super) sources: [Value; N],
}

/// The modifiers of an instruction that have not been taken yet.
pub(super) struct Modifiers<'a> {
    left: Vec<&'a str>,
}

impl<'a> Modifiers<'a> {
    pub(super) fn of(instruction: &Instruction<'a>) -> Self {
        Self { left: instruction.modifiers.clone() }
    }

    /// Takes the first modifier that `meaning` knows.
    pub(super) fn take_with<T>(&mut self, meaning: impl Fn(&str) -> Option<T>) -> Option<T> {
        let index = self.left.iter().position(|modifier| meaning(modifier).is_some())?;
        meaning(self.left.remove(index))
    }

    /// Takes this modifier, and tells whether it was there.
    pub(super) fn take(&mut self, wanted: &str) -> bool {
        self.take_one(&[(wanted, ())]).is_some()
    }

    /// Takes the first modifier that is among the choices.
    pub(super) fn take_one<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        self.take_with(|modifier| {
            choices.iter().find(|(name, _)| *name == modifier).map(|&(_, meaning)| meaning)
        })
    }

    /// Takes the first modifier that is among the choices, of which there must be one.
    pub(super) fn need_one<T: Copy>(&mut self, choices: &[(&str, T)]) -> Decoded<T> {
        self.take_one(choices).ok_or_else(|| {
            let names: Vec<&str> = choices.iter().map(|&(name, _)| name).collect();
            Unsupported(format!("it needs {}", names.join(" or ")))
        })
    }

    /// Takes this modifier, which must be there.
    pub(super) fn need(&mut self, wanted: &str) -> Decoded<()> {
        self.need_one(&[(wanted, ())])
    }

    /// Takes the first type, which must be one of those that are allowed.
    pub(super) fn need_type(&mut self, allowed: &[Type]) -> Decoded<Type> {
        match self.take_with(Type::from_name) {
            Some(found) if allowed.contains(&found) => Ok(found),
            Some(_) => refuse("it is not implemented for that type"),
            None => refuse("it lacks a type, or has one that is not implemented"),
        }
    }
}

/// An instruction that is being decoded.
///
/// A modifier is taken when it is understood, and one that is left at the [end](Self::run) is an
/// error. So no modifier is ever ignored by mistake.
pub(super) struct Decoder<'a> {
    pub(super) opcode: &'a str,
    pub(super) modifiers: Modifiers<'a>,
    pub(super) operands: &'a [Operand<'a>],
    slots: &'a mut dyn Slots,
}

impl<'a> Decoder<'a> {
    /// Decodes an instruction with `decode`, and refuses it if that leaves a modifier.
    pub(super) fn run(
        instruction: &'a Instruction<'a>,
        slots: &'a mut dyn Slots,
        decode: fn(&mut Decoder<'_>) -> Decoded,
    ) -> Decoded {
        let modifiers = Modifiers::of(instruction);
        let mut decoder =
            Self { opcode: instruction.opcode, modifiers, operands: &instruction.operands, slots };
        let operation = decode(&mut decoder)?;
        match decoder.modifiers.left.first() {
            Some(modifier) => refuse(format!("its modifier {modifier} is not implemented here")),
            None => Ok(operation),
        }
    }

    fn expect_operands(&self, count: usize) -> Decoded<()> {
        match self.operands.len() {
            found if found == count => Ok(()),
            found => refuse(format!("it has {found} operands, where it needs {count}")),
        }
    }

    /// Its operands, of which there must be `N`.
    pub(super) fn exactly<const N: usize>(&self) -> Decoded<[&'a Operand<'a>; N]> {
        self.expect_operands(N)?;
        Ok(std::array::from_fn(|index| &self.operands[index]))
    }

    /// Its operands, which must be a result and then `N` sources, of these types.
    pub(super) fn places<const N: usize>(
        &mut self,
        result: Type,
        sources: [Type; N],
    ) -> Decoded<Places<N>> {
        self.expect_operands(1 + N)?;
        let result = self.destination(&self.operands[0], result)?;
        let mut values = [result; N];
        for (index, value_type) in sources.into_iter().enumerate() {
            values[index] = self.source(&self.operands[1 + index], value_type)?;
        }
        Ok(Places { result, sources: values })
    }

    /// [`places`](Self::places) where every operand has the same type.
    pub(super) fn places_of<const N: usize>(&mut self, value_type: Type) -> Decoded<Places<N>> {
        self.places(value_type, [value_type; N])
    }

    pub(super) fn source(&mut self, operand: &Operand<'_>, value_type: Type) -> Decoded<Value> {
        match operand {
            Operand::Register(_) | Operand::Sum { .. } => self.check_width(operand, value_type)?,
            Operand::Constant(_) | Operand::Special { .. } | Operand::Symbol { .. } => {}
            _ => return refuse("an operand is not a register or a constant"),
        }
        Ok(Value { slot: self.slots.source(operand, value_type)?, value_type })
    }

    pub(super) fn destination(
        &mut self,
        operand: &Operand<'_>,
        value_type: Type,
    ) -> Decoded<Value> {
        match operand {
            Operand::Register(_) => self.check_width(operand, value_type)?,
            Operand::Sink => {}
            _ => return refuse("its result is not a register"),
        }
        Ok(Value { slot: self.slots.destination(operand, value_type)?, value_type })
    }

    /// The elements of a vector that is read, of which there must be `count`.
    pub(super) fn sources(
        &mut self,
        vector: &Operand<'_>,
        count: usize,
        element: Type,
    ) -> Decoded<Vec<Value>> {
        elements(vector, count)?.iter().map(|operand| self.source(operand, element)).collect()
    }

    /// The elements of a vector that is written, of which there must be `count`.
    pub(super) fn destinations(
        &mut self,
        vector: &Operand<'_>,
        count: usize,
        element: Type,
    ) -> Decoded<Vec<Value>> {
        elements(vector, count)?.iter().map(|operand| self.destination(operand, element)).collect()
    }

    pub(super) fn condition(&mut self, operand: &Operand<'_>) -> Decoded<Condition> {
        if let Operand::Not(register) = *operand {
            let condition = self.condition(&Operand::Register(register))?;
            return Ok(Condition { flip: ALL_LANES, ..condition });
        }
        let is_plain = matches!(operand, Operand::Constant(_) | Operand::Special { .. });
        if !is_plain && self.declared_type(operand) != Some(Type::Pred) {
            return refuse("an operand is not a predicate");
        }
        Ok(Condition { predicate: self.slots.source_predicate(operand)?, flip: 0 })
    }

    pub(super) fn destination_predicate(&mut self, operand: &Operand<'_>) -> Decoded<Predicate> {
        if *operand != Operand::Sink && self.declared_type(operand) != Some(Type::Pred) {
            return refuse("its result is not a predicate");
        }
        self.slots.destination_predicate(operand)
    }

    /// Splits a result such as `%r|%p` into its first part and its predicate, if it has one.
    pub(super) fn split_pair(
        &mut self,
        operand: &'a Operand<'a>,
    ) -> Decoded<(&'a Operand<'a>, Option<Predicate>)> {
        match operand {
            Operand::Pair(pair) => Ok((&pair[0], Some(self.destination_predicate(&pair[1])?))),
            _ => Ok((operand, None)),
        }
    }

    /// The type of an operand's register, if it is one.
    pub(super) fn declared_type(&self, operand: &Operand<'_>) -> Option<Type> {
        match *operand {
            Operand::Register(register) => Some(self.slots.type_of(register)),
            _ => None,
        }
    }

    fn check_width(&self, operand: &Operand<'_>, wanted: Type) -> Decoded<()> {
        match self.declared_type(operand) {
            Some(Type::Pred) => refuse("it has a predicate where it needs a number"),
            Some(declared) if declared.size() < wanted.size() => refuse(format!(
                "it has a register of {} bits where it needs {}",
                bits_of(declared),
                bits_of(wanted)
            )),
            _ => Ok(()),
        }
    }
}

fn elements<'o, 'a>(vector: &'o Operand<'a>, count: usize) -> Decoded<&'o [Operand<'a>]> {
    match vector {
        Operand::Vector(elements) if elements.len() == count => Ok(elements),
        _ if count == 1 => Ok(std::slice::from_ref(vector)),
        _ => refuse(format!("an operand is not a vector of {count} registers")),
    }
}
