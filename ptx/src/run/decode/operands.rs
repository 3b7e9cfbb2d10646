//! Gives the operands of one function their rows, and its variables their places.

use std::collections::HashMap;

use super::padding::Padding;
use crate::run::address::{KERNEL_PARAMETERS, Storage, function_address};
use crate::run::code::{
    ALWAYS, Effect, Input, Layout, Passed, Pointer, SharedVariable, Value, align_up,
    parameter_offsets,
};
use crate::run::compute::{Decoded, Slots, refuse};
use crate::run::registers::{ALL_LANES, Condition, Predicate, Slot, rows_of};
use crate::run::special::Special;
use crate::syntax::{
    Address, Base, Body, FunctionId, Module, Operand, Register, Space, Symbol, Type,
};

/// The predicate that no step writes, so that it stays false.
const NEVER: Predicate = Predicate(1);

/// Where a variable of the body is, unless it is in shared memory.
#[derive(Clone, Copy)]
enum Home {
    KernelParameter { offset: u64 },
    Stack { offset: u64 },
}

pub(super) struct Operands<'a> {
    module: &'a Module,
    function: FunctionId,
    pub(super) body: &'a Body<'a>,
    pub(super) layout: Layout,
    pub(super) padding: Padding,
    /// The first row of each register, or the number of a predicate.
    registers: Vec<u32>,
    homes: Vec<Option<Home>>,
    /// The rows of each constant, by its bits and its count of rows.
    constants: HashMap<(u128, u32), Slot>,
    inputs: HashMap<Input, Slot>,
    /// What must run before the instruction that is being decoded, to compute its operands.
    pub(super) preparations: Vec<Effect>,
}

impl<'a> Operands<'a> {
    pub(super) fn new(module: &'a Module, function: FunctionId, body: &'a Body<'a>) -> Self {
        let mut operands = Self {
            module,
            function,
            body,
            layout: Layout { predicates: NEVER.0 + 1, ..Layout::default() },
            padding: Padding::new(body),
            registers: Vec::new(),
            homes: vec![None; body.variables.len()],
            constants: HashMap::new(),
            inputs: HashMap::new(),
            preparations: Vec::new(),
        };
        for &register_type in &body.registers {
            let number = match register_type {
                Type::Pred => operands.new_predicate().0,
                _ => operands.new_rows(rows_of(register_type)).0,
            };
            operands.registers.push(number);
        }
        operands.place_variables();
        operands
    }

    /// Lays out the frame. Local arrays come last, so that an overrun leaves the stack.
    fn place_variables(&mut self) {
        let function = &self.module[self.function];
        if function.is_kernel {
            let offsets = parameter_offsets(&function.parameters);
            for (parameter, offset) in self.body.parameters.iter().zip(offsets) {
                if let Operand::Symbol { symbol: Symbol::InBody(index), .. } = *parameter {
                    self.homes[index] = Some(Home::KernelParameter { offset });
                }
            }
        }
        for space in [Space::Param, Space::Local] {
            for (variable, home) in self.body.variables.iter().zip(&mut self.homes) {
                if variable.space == space && home.is_none() {
                    let offset = align_up(self.layout.stack_bytes, variable.align);
                    *home = Some(Home::Stack { offset });
                    self.layout.stack_bytes = offset.saturating_add(variable.size);
                    self.layout.stack_align = self.layout.stack_align.max(variable.align);
                }
            }
        }
    }

    fn new_rows(&mut self, rows: u32) -> Slot {
        self.layout.rows += rows;
        Slot(self.layout.rows - rows)
    }

    fn new_predicate(&mut self) -> Predicate {
        self.layout.predicates += 1;
        Predicate(self.layout.predicates - 1)
    }

    pub(super) fn constant(&mut self, bits: u128, rows: u32) -> Slot {
        if let Some(&slot) = self.constants.get(&(bits, rows)) {
            return slot;
        }
        let slot = self.new_rows(rows);
        for row in 0..rows {
            self.layout.constants.push((slot.plus(row), (bits >> (32 * row)) as u32));
        }
        self.constants.insert((bits, rows), slot);
        slot
    }

    fn input(&mut self, input: Input) -> Value {
        if let Some(&slot) = self.inputs.get(&input) {
            return Value { slot, rows: 2 };
        }
        let slot = self.new_rows(2);
        self.layout.inputs.push((slot, input));
        self.inputs.insert(input, slot);
        Value { slot, rows: 2 }
    }

    /// All the rows of a register, which must have enough for `wanted`.
    fn register(&self, register: Register, wanted: Type) -> Decoded<Value> {
        let declared = self.type_of(register);
        if declared == Type::Pred || rows_of(declared) < rows_of(wanted) {
            return refuse("a register's type does not suit it");
        }
        Ok(Value { slot: Slot(self.registers[register.0]), rows: rows_of(declared) })
    }

    pub(super) fn predicate(&self, register: Register) -> Decoded<Predicate> {
        match self.type_of(register) {
            Type::Pred => Ok(Predicate(self.registers[register.0])),
            _ => refuse("it needs a predicate where it has another register"),
        }
    }

    pub(super) fn condition(&mut self, operand: &Operand<'_>) -> Decoded<Condition> {
        Ok(match *operand {
            Operand::Not(register) => {
                Condition { predicate: self.predicate(register)?, flip: ALL_LANES }
            }
            _ => Condition { predicate: self.source_predicate(operand)?, flip: 0 },
        })
    }

    /// The rows that hold an operand of this type.
    pub(super) fn value(&mut self, operand: &Operand<'_>, wanted: Type) -> Decoded<Value> {
        Ok(Value { slot: self.source(operand, wanted)?, rows: rows_of(wanted) })
    }

    /// All the rows of a register that takes a result, which may be wider than its type.
    pub(super) fn result(&mut self, operand: &Operand<'_>, written: Type) -> Decoded<Value> {
        match *operand {
            Operand::Register(register) => self.register(register, written),
            Operand::Sink => {
                let rows = rows_of(written);
                Ok(Value { slot: self.new_rows(rows), rows })
            }
            _ => refuse("its result needs a register"),
        }
    }

    /// The offset among the kernel's parameters that an operand names, if it names one.
    pub(super) fn kernel_parameter(&self, operand: &Operand<'_>, bytes: u64) -> Option<usize> {
        let Address { base: Base::Symbol(Symbol::InBody(index)), offset } = operand.address()?
        else {
            return None;
        };
        let Home::KernelParameter { offset: start } = self.homes[index]? else { return None };
        let offset = u64::try_from(offset).ok()?;
        let at = start.checked_add(offset)?;
        let is_valid = offset + bytes <= self.body.variables[index].size && at % bytes == 0;
        is_valid.then_some(at as usize)
    }

    /// The address of a symbol within its own space.
    fn symbol(&mut self, symbol: Symbol) -> Decoded<Pointer> {
        let space = match symbol {
            Symbol::Variable(id) => Some(self.module[id].space),
            Symbol::InBody(index) => Some(self.body.variables[index].space),
            Symbol::Function(_) => None,
        };
        let (input, offset) = match (symbol, space) {
            (Symbol::Function(id), _) => (None, function_address(id)),
            (Symbol::Variable(id), Some(Space::Global | Space::Const))
                if self.module[id].element != Type::Opaque =>
            {
                (Some(Input::Global(id)), 0)
            }
            (Symbol::Variable(id), Some(Space::Shared)) => {
                (Some(Input::Shared(SharedVariable::InModule(id))), 0)
            }
            (Symbol::Variable(_), _) => return refuse("its kind of variable is not implemented"),
            (Symbol::InBody(index), _) => match self.homes[index] {
                Some(Home::KernelParameter { offset }) => {
                    (None, offset.wrapping_add(KERNEL_PARAMETERS.into()))
                }
                Some(Home::Stack { offset }) => (Some(Input::Frame), offset),
                None => {
                    let variable = SharedVariable::InBody { function: self.function, index };
                    (Some(Input::Shared(variable)), 0)
                }
            },
        };
        let base = match input {
            Some(input) => self.input(input),
            None => Value { slot: self.constant(0, 2), rows: 2 },
        };
        Ok(Pointer { base, offset, storage: space.map(Storage::of_space) })
    }

    /// An operand that is a number or an address of 32 or 64 bits, with no brackets around it.
    pub(super) fn number(&mut self, operand: &Operand<'_>) -> Decoded<Pointer> {
        let (register, offset) = match *operand {
            Operand::Register(register) => (register, 0),
            Operand::Sum { register, offset } => (register, offset),
            Operand::Symbol { symbol, offset } => {
                let start = self.symbol(symbol)?;
                return Ok(Pointer { offset: start.offset.wrapping_add_signed(offset), ..start });
            }
            _ => {
                return Ok(Pointer {
                    base: self.value(operand, Type::U64)?,
                    offset: 0,
                    storage: None,
                });
            }
        };
        let Value { slot, rows } = self.register(register, Type::U32)?;
        let base = Value { slot, rows: rows.min(2) };
        Ok(Pointer { base, offset: offset.cast_unsigned(), storage: None })
    }

    /// The address in a memory operand, for an access to `space` or else a generic one.
    pub(super) fn pointer(
        &mut self,
        operand: &Operand<'_>,
        space: Option<Space>,
    ) -> Decoded<Pointer> {
        let Some(Address { base, offset }) = operand.address() else {
            return refuse("it needs an address");
        };
        let pointer = match base {
            Base::Register(register) => self.number(&Operand::Sum { register, offset })?,
            Base::Symbol(symbol) => self.number(&Operand::Symbol { symbol, offset })?,
            Base::Zero => {
                let base = Value { slot: self.constant(0, 2), rows: 2 };
                Pointer { base, offset: offset.cast_unsigned(), storage: None }
            }
        };
        Ok(Pointer { storage: space.map(Storage::of_space).or(pointer.storage), ..pointer })
    }

    /// Where an argument, a parameter or a result of a call is.
    pub(super) fn passed(&mut self, operand: &Operand<'_>, is_written: bool) -> Decoded<Passed> {
        if let Operand::Symbol { symbol: Symbol::InBody(index), offset: 0 } = *operand
            && let Some(Home::Stack { offset }) = self.homes[index]
        {
            return Ok(Passed::OnStack { offset, bytes: self.body.variables[index].size });
        }
        let mut slots = Vec::new();
        for element in operand.elements() {
            let value = match *element {
                Operand::Register(register) => self.register(register, Type::B8)?,
                _ if is_written => self.result(element, Type::B64)?,
                Operand::Constant(_) => self.value(element, Type::B64)?,
                _ => return refuse("an argument is no register, constant or `.param` variable"),
            };
            slots.extend((0..value.rows).map(|row| value.slot.plus(row)));
        }
        Ok(Passed::InRegisters(slots))
    }

    fn special(&mut self, name: &str, component: Option<&str>) -> Decoded<Slot> {
        let shift = match name {
            "%clock" | "%clock64" | "%globaltimer" | "%globaltimer_lo" => 0,
            "%clock_hi" | "%globaltimer_hi" => 32,
            _ => {
                let Some(special) = Special::from_name(name, component) else {
                    let component = component.unwrap_or_default();
                    return refuse(format!("the register {name}{component} is not implemented"));
                };
                return Ok(self.input(Input::Special(special)).slot);
            }
        };
        let result = self.new_rows(2);
        self.preparations.push(Effect::ReadClock { result, shift });
        Ok(result)
    }
}

impl Slots for Operands<'_> {
    fn type_of(&self, register: Register) -> Type {
        self.body.registers[register.0]
    }

    fn source(&mut self, operand: &Operand<'_>, wanted: Type) -> Decoded<Slot> {
        let rows = rows_of(wanted);
        match *operand {
            Operand::Register(register) => Ok(self.register(register, wanted)?.slot),
            Operand::Constant(constant) => Ok(self.constant(constant.bits_as(wanted).into(), rows)),
            Operand::Special { name, component } if rows <= 2 => self.special(name, component),
            Operand::Symbol { .. } | Operand::Sum { .. } if rows <= 2 => {
                let base = self.number(operand)?;
                if base.offset == 0 && base.base.rows >= rows {
                    return Ok(base.base.slot);
                }
                let result = Value { slot: self.new_rows(rows), rows };
                self.preparations.push(Effect::Offset { result, base });
                Ok(result.slot)
            }
            _ => refuse("an operand is not of a kind that it takes"),
        }
    }

    fn destination(&mut self, operand: &Operand<'_>, written: Type) -> Decoded<Slot> {
        Ok(self.result(operand, written)?.slot)
    }

    fn source_predicate(&mut self, operand: &Operand<'_>) -> Decoded<Predicate> {
        match *operand {
            Operand::Register(register) => self.predicate(register),
            Operand::Constant(constant) if constant.integer() == Some(0) => Ok(NEVER),
            Operand::Constant(_) => Ok(ALWAYS),
            Operand::Special { name: "%is_explicit_cluster", .. } => {
                let result = self.new_predicate();
                self.preparations.push(Effect::HasClusters { result });
                Ok(result)
            }
            _ => refuse("it needs a predicate where it has another operand"),
        }
    }

    fn destination_predicate(&mut self, operand: &Operand<'_>) -> Decoded<Predicate> {
        match *operand {
            Operand::Register(register) => self.predicate(register),
            Operand::Sink => Ok(self.new_predicate()),
            _ => refuse("its result needs a predicate"),
        }
    }
}
